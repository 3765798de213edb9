"""The folder that an export is written to."""

import os
from pathlib import Path

from flash.client.export_changes import LARGEST_READ, MANIFEST_FILE, OTHER_CARD_FILE, Changes, has_card_mark
from flash.core.errors import FlashError
from flash.core.ids import file_digest
from flash.core.wire import ADAPTER_FILES
from flash.results.model_card import CARD_FILE


class ExportFolder:
    """As it is when this is made. It need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)
        self.names = {file.name for file in path.iterdir()} if path.exists() else set()

    def digest(self, name: str) -> str:
        if (self.path / name).is_dir():
            raise FlashError(f"{self.path / name} is a folder, where the export has a file; choose a new folder")
        return file_digest(self.path / name) if (self.path / name).is_file() else ""

    def read(self, name: str) -> bytes:
        file = self.path / name
        return file.read_bytes() if file.is_file() and file.stat().st_size <= LARGEST_READ else b""

    def apply(self, changes: Changes, scratch: Path) -> None:
        """Makes all of the changes or none. `scratch` is on the same disk, and is left with what was replaced."""
        replaced = scratch / "replaced"
        replaced.mkdir()
        (scratch / MANIFEST_FILE).write_bytes(changes.manifest.content())
        files = changes.files | {MANIFEST_FILE: scratch / MANIFEST_FILE}
        moves = [(self.path / name, replaced / name) for name in [*files, *changes.removed] if name in self.names]
        moves += [(file, self.path / name) for name, file in files.items()]
        self.path.mkdir(parents=True, exist_ok=True)
        begun = []
        try:
            for source, target in moves:
                begun.append((source, target))
                source.replace(target)
        except BaseException:
            for source, target in reversed(begun):
                if not os.path.lexists(source):
                    target.replace(source)
            raise


def destination(to: str, merge: bool, force: bool) -> Path:
    """Refuses a folder that holds another kind of model, before any work is done."""
    path = Path(os.path.expanduser(to)).resolve()
    if not to or (path.exists() and not path.is_dir()):
        raise FlashError(f"--to must name a folder, and `{to}` is not one")
    folder = ExportFolder(path)
    if merge and ADAPTER_FILES[0] in folder.names:
        raise FlashError(f"{path} holds an adapter; transformers would load it on top of the merged model")
    if "config.json" in folder.names:
        if not merge:
            raise FlashError(f"{path} looks like a model; transformers would load the adapter with it from then on")
        has_card = has_card_mark(folder, CARD_FILE) or has_card_mark(folder, OTHER_CARD_FILE)
        if not (has_card or MANIFEST_FILE in folder.names):  # It may well be the base.
            raise FlashError(f"{path} holds a model that was not exported by Flash; choose a new folder")
        if not force:
            raise FlashError(f"{path} holds another model; choose a new folder, or replace it with --force")
    return path
