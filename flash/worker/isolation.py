"""What a run on a pool member may read and change. Runs of several organisations share that machine and its user."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants as hub

import flash
from flash.common.workspace import Workspace
from flash.core.accounts import OPERATORS
from flash.core.wire import Assignment
from flash.providers.host.isolation import PRIVATE_FOLDER, FileAccess, start_isolated
from flash.worker.home import own_folders

T = TypeVar("T")


def start_run(start: Callable[[dict[str, str]], T], variables: dict[str, str], workspace: Workspace) -> T:
    """Calls `start` with the run's variables. On any other machine than a member, that is all."""
    if PRIVATE_FOLDER not in variables:
        return start(variables)
    private = Path(variables.pop(PRIVATE_FOLDER))
    org = Assignment.model_validate_json(workspace.assignment.read_bytes()).org
    # Code that a run left in the installation would get the member's key at its next start.
    installation = [Path(sys.prefix), Path(sys.base_prefix), Path(flash.__file__).parents[1]]
    access = FileAccess(hidden=[private], read_only=installation, own=[workspace.root])
    folders = own_folders(workspace)
    if org == OPERATORS:
        access.own += [Path(hub.HF_HOME), Path(hub.HF_HUB_CACHE)]
    else:
        folders |= _give_own_hub_cache(access, private / "hub" / org)
    if access.can_create_in(Path(tempfile.gettempdir())):
        del folders["TMPDIR"]  # The machine's is shorter, and a socket's path has only 107 bytes.
    return start_isolated(partial(start, variables | folders), access)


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
