"""A run's own home and temporary folder, on a machine that takes other runs too."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from flash.common.workspace import Workspace

_HUB_IN_HOME = (".cache", "huggingface", "hub")


def own_folders(workspace: Workspace) -> dict[str, str]:
    """Makes them, and returns their variables. What a run leaves there, such as a login, goes with its workspace."""
    own = workspace.root / "own"
    shutil.rmtree(own, ignore_errors=True)
    folders = {"HOME": own / "home", "TMPDIR": own / "tmp", "FLASH_DATA_DIR": own / "data"}
    for folder in folders.values():
        folder.mkdir(parents=True)
    with contextlib.suppress(OSError):
        Path(HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
    _lend(Path.home(), folders["HOME"], _HUB_IN_HOME)
    return {name: str(folder) for name, folder in folders.items()}


def _lend(real: Path, own: Path, through: Sequence[str]) -> None:
    """Links what the machine has in `real`. The folders on the way to the last of `through` are `own`'s own."""
    inner = through[0] if len(through) > 1 else None
    for entry in real.glob("*"):
        if entry.name != inner and not own.is_relative_to(entry):
            (own / entry.name).symlink_to(entry)
    if inner:
        (own / inner).mkdir()
        _lend(real / inner, own / inner, through[1:])
