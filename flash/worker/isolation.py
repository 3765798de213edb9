"""What a run may read and change on a machine that other runs share: a pool member, or one of the warm pool."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants as hub

import flash
from flash.common.workspace import Workspace
from flash.core.accounts import OPERATORS
from flash.core.wire import Assignment
from flash.providers.host.isolation import PRIVATE_FOLDER, FileAccess, start_isolated

# Their paths lead to programs, libraries and certificates, which a run needs even where they lie in the home.
_TOOL_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "PIP_FIND_LINKS"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
)

T = TypeVar("T")


def start_run(start: Callable[..., T], variables: dict[str, str], workspace: Workspace) -> T:
    """Calls `start` with the run's variables as `env`. On any other machine than a pool member, that is all."""
    if PRIVATE_FOLDER not in variables:
        return start(env=variables)
    private = Path(variables.pop(PRIVATE_FOLDER))
    org = Assignment.model_validate_json(workspace.assignment.read_bytes()).org
    # Code that a run left in the installation would get the member's key at its next start.
    installation = [Path(sys.prefix), Path(sys.base_prefix), Path(flash.__file__).parents[1]]
    access = FileAccess(hidden=[private], read_only=installation, own=[workspace.root])
    folders = own_folders(workspace, links_home=org == OPERATORS)
    if org == OPERATORS:
        access.own += [Path(hub.HF_HOME), Path(hub.HF_HUB_CACHE)]
    else:
        folders |= _give_own_hub_cache(access, _hub_home(private, org))
        _hide_home(access, variables)
    if access.can_create_in(Path(tempfile.gettempdir())):
        del folders["TMPDIR"]  # The machine's is shorter, and a socket's path has only 107 bytes.
    return start_isolated(partial(start, env=variables | folders), access)


def hub_cache_of(org: str) -> Path:
    """Where that organisation's runs download to."""
    private = os.environ.get(PRIVATE_FOLDER)
    return _hub_home(Path(private), org) / "hub" if private and org != OPERATORS else Path(hub.HF_HUB_CACHE)


def _hub_home(private: Path, org: str) -> Path:
    return private / "hub" / org


def _give_own_hub_cache(access: FileAccess, home: Path) -> dict[str, str]:
    """The machine's holds its user's token, and the private models that the operators' runs have fetched."""
    home.mkdir(parents=True, exist_ok=True)
    access.own.append(home)
    access.hidden += [Path(hub.HF_HOME), Path(hub.HF_HUB_CACHE)]
    cache = home / "hub"
    if hub.HF_HUB_OFFLINE:  # No run has fetched anything, so the operators have put the models there for all.
        cache = Path(hub.HF_HUB_CACHE)
        access.read_only.append(cache)
    return {"HF_HOME": os.fspath(home), "HF_HUB_CACHE": os.fspath(cache)}


def _hide_home(access: FileAccess, variables: dict[str, str]) -> None:
    """It holds the user's SSH and cloud keys, and start-up files through which a run could outlive itself."""
    home = Path.home().resolve()
    if home == home.parent:  # A container's user without a home has the root.
        return
    named = [path for name in _TOOL_VARIABLES for path in variables.get(name, "").split(os.pathsep)]
    tools = [Path(path).resolve() for path in (*named, *sys.path, *flash.__path__) if path]
    access.hidden.append(home)
    access.read_only = [path for path in access.read_only if path.resolve() != home]
    access.read_only += [path for path in tools if home in path.parents]
    for name in [name for name in variables if name.startswith("XDG_")]:  # They lead into it.
        del variables[name]


def own_folders(workspace: Workspace, links_home: bool = True) -> dict[str, str]:
    """Makes a run's HOME and TMPDIR, and returns the variables. What it leaves there goes with its workspace."""
    own = workspace.root / "own"
    shutil.rmtree(own, ignore_errors=True)
    folders = {"HOME": own / "home", "TMPDIR": own / "tmp", "FLASH_DATA_DIR": own / "data"}
    for folder in folders.values():
        folder.mkdir(parents=True)
    with suppress(OSError):
        Path(hub.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
    if links_home:
        _link_entries(Path.home(), folders["HOME"], (".cache", "huggingface", "hub"))
    return {name: str(folder) for name, folder in folders.items()}


def _link_entries(real: Path, own: Path, through: Sequence[str]) -> None:
    """Links what the machine has in `real`. The folders on the way to the last of `through` are `own`'s own."""
    inner = through[0] if len(through) > 1 else None
    for entry in real.glob("*"):
        if entry.name != inner and not own.is_relative_to(entry):
            (own / entry.name).symlink_to(entry)
    if inner:
        (own / inner).mkdir()
        _link_entries(real / inner, own / inner, through[1:])
