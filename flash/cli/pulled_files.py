"""Copies pulled files into a user's folder, without losing what is there."""

import filecmp
import shutil
from collections.abc import Mapping
from pathlib import Path

from flash.common.package_contents import ENTRY_NOTE
from flash.core.errors import FlashError


def place_folder(source: Path, target: Path, force: bool) -> None:
    """As `place_files`, for all files under `source`."""
    files: dict[Path, Path | None] = {target / ENTRY_NOTE: None}  # One from an earlier pull would name a wrong entry.
    files |= {target / file.relative_to(source): file for file in sorted(source.rglob("*")) if file.is_file()}
    place_files(files, target, force)


def place_files(files: Mapping[Path, Path | None], root: Path, force: bool) -> None:
    """Give each path under `root` the content of its source, or remove it for None. All are checked first."""
    for path, source in files.items():
        for folder in path.parents:
            if (folder.is_symlink() and folder.is_relative_to(root)) or (folder.exists() and not folder.is_dir()):
                raise FlashError(f"{folder} is in the way: it is not a folder. Choose another place with -o")
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise FlashError(f"{path} is in the way: it is not a regular file. Choose another place with -o")
        if not force and path.exists() and not (source and filecmp.cmp(source, path, shallow=False)):
            raise FlashError(f"{path} exists and differs; choose another place with -o, or replace it with --force")
    for path, source in files.items():
        if source is None:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".flash-pull.part")
        try:
            draft.unlink(missing_ok=True)
            shutil.copy(source, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
