"""Packs an environment's code and data into one archive. A run keeps its own, whatever happens to the files later."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flash.common.archive import ArchiveCounter, ArchiveMember, unpack_archive, write_archive
from flash.common.package_contents import CODE, EVAL, PACKAGE_LIMITS, TRAIN, Contents, as_code, check_environment
from flash.common.scratch import scratch_folder
from flash.core.errors import InputError
from flash.core.ids import is_local
from flash.data.formats.image_files import BUNDLE, ImageBundle, ImageFolder
from flash.data.sources import data_files
from flash.envs.packaging.images import named_images
from flash.envs.packaging.selection import CONTRACT_FILE as CONTRACT_FILE
from flash.envs.packaging.selection import Selection, check_limits, entry_in, select_files
from flash.spec.schema import EnvironmentSpec


class PackageLayout(NamedTuple):
    """Where the files that a spec names lie in its package."""

    entry: Path | None
    train_files: list[Path]
    eval_files: list[Path]

    @classmethod
    def of(cls, spec: EnvironmentSpec, root: Path) -> "PackageLayout":
        """`root` holds the unpacked package."""

        def files(split: str, named: str | None) -> list[Path]:
            found = sorted(path for path in (root / split).rglob("*") if _is_data(path)) if named else []
            if named and not found:
                raise InputError(f"the run's package has nothing under {split}/, where {named} belongs")
            return found

        entry = root / CODE / entry_in(root / CODE) if spec.id else None
        # A run that was stored with a path as its id has no note of its entry.
        if spec.id and is_local(spec.id) and spec.id.endswith(".py"):
            named = root / CODE / Path(spec.id).name
            entry = named if named.is_file() else entry
        return cls(entry, files(TRAIN, spec.dataset), files(EVAL, spec.eval_dataset))


def pack_environment(selection: Selection, archive: Path) -> Contents:
    """Write what `flash env push` sends, and check it as the server will."""
    check_limits(selection)
    with archive.open("w+b") as file:
        write_archive(file, selection.members(), level=6)
        return check_environment(file)


def pack(spec: EnvironmentSpec, archive: Path, code: Path | None = None) -> None:
    """Write a run's package. `code` is the environment's archive; without it, `spec.id` must be a path."""
    with scratch_folder() as scratch:
        if spec.id and not code:
            pack_environment(select_files(Path(spec.id)), code := scratch / "code.tar.gz")
        with archive.open("wb") as file:
            write_archive(file, _members(spec, code, scratch), level=1)


def unpack(archive: Path, root: Path) -> None:
    unpack_archive(archive, root, PACKAGE_LIMITS)


def _is_data(path: Path) -> bool:
    return path.is_file() and path.name != BUNDLE


def _data(spec: EnvironmentSpec, scratch: Path) -> Iterator[ArchiveMember]:
    for split, reference in ((TRAIN, spec.dataset), (EVAL, spec.eval_dataset)):
        for number, file in enumerate(data_files(reference, split) if reference else []):
            # A folder for each file keeps their order, and their names even where two are alike.
            yield ArchiveMember.of(f"{split}/{number:05}/{file.name}", file)._replace(executable=False)
            if paths := named_images(spec, file):
                ImageBundle.write(bundle := scratch / f"{split}-{number}.zip", ImageFolder(file.parent), paths)
                yield ArchiveMember.of(f"{split}/{number:05}/{BUNDLE}", bundle)


def _members(spec: EnvironmentSpec, code: Path | None, scratch: Path) -> Iterator[ArchiveMember]:
    tally = ArchiveCounter(PACKAGE_LIMITS)
    data = []
    for member in _data(spec, scratch):
        tally.add(member.name, member.size)
        data.append(member)
    if code:
        with code.open("rb") as file:
            for member in as_code(file):
                tally.add(member.name, member.size)
                yield member
    yield from data
