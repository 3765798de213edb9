"""Packs an environment's code and data into one archive. A run keeps its own, whatever happens to the files later."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from flash.common.archive import ArchiveCounter, ArchiveMember, unpack_archive, write_archive
from flash.common.package_contents import CODE, EVAL, INIT, PACKAGE_LIMITS, TRAIN, Contents, as_code, check_environment
from flash.common.scratch import scratch_folder
from flash.core.errors import InputError
from flash.core.ids import is_local
from flash.core.images import ImageData
from flash.data.formats.columns import ColumnFinder
from flash.data.formats.conversations import to_conversation
from flash.data.formats.images import (
    BUNDLE,
    SUFFIXES,
    UNREAD,
    ImageBundle,
    ImageFolder,
    cell_images,
    path_of,
    source_of,
)
from flash.data.private_documents import refuse_keys
from flash.data.readers import read_records
from flash.data.readers.data_file import DataFile, format_of
from flash.data.sources import data_files
from flash.data.text.files import document_names
from flash.envs.packaging.selection import Selection, check_limits, entry_in, select_files
from flash.spec.schema import EnvironmentSpec

_SUFFIX = re.compile(rf"\.(?i:{SUFFIXES})".encode())
_NOT_SEARCHABLE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b")
_PLAIN_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")


class PackageLayout(NamedTuple):
    """Where the files that a spec names lie in its package."""

    entry: Path | None
    train_files: list[Path]
    eval_files: list[Path]

    @classmethod
    def of(cls, spec: EnvironmentSpec, root: Path) -> "PackageLayout":
        """`root` holds the unpacked package."""

        def files(split: str, named: str | None) -> list[Path]:
            if not named:
                return []
            found = sorted(path for path in (root / split).rglob("*") if path.is_file() and path.name != BUNDLE)
            if not found:
                raise InputError(f"the run's package has nothing under {split}/, where {named} belongs")
            return found

        entry = root / CODE / entry_in(root / CODE) if spec.id else None
        # A run that was stored with a path as its id has no note of its entry.
        if spec.id and is_local(spec.id) and spec.id.endswith(".py"):
            named = root / CODE / Path(spec.id).name
            entry = named if named.is_file() else entry
        return cls(entry, files(TRAIN, spec.dataset), files(EVAL, spec.eval_dataset))


def pack_environment(selection: Selection, archive: Path) -> Contents:
    """Write what `flash env push` sends, and check it as the control plane will."""
    check_limits(selection)
    with archive.open("w+b") as file:
        write_archive(file, selection.members(), level=6)
        return check_environment(file)


def pack(spec: EnvironmentSpec, archive: Path, code: Path | None = None, adapter: Sequence[Path] = ()) -> None:
    """Write a run's package. `code` is the environment's archive; without it, `spec.id` must be a path.

    `adapter` has the files of a PEFT adapter that the run starts from.
    """
    with scratch_folder() as scratch:
        if spec.id and not code:
            code = scratch / "code.tar.gz"
            pack_environment(select_files(Path(spec.id)), code)
        with archive.open("wb") as file:
            write_archive(file, _members(spec, code, adapter, scratch), level=1)


def files_to_pack(spec: EnvironmentSpec, split: str) -> list[Path]:
    """The data files of TRAIN or EVAL. A document that holds a key is refused."""
    reference = spec.dataset if split == TRAIN else spec.eval_dataset
    if not reference:
        return []
    files = data_files(reference, split, documents=bool(spec.text))
    if spec.text:
        refuse_keys(reference, files)
    return files


def unpack(archive: Path, root: Path) -> None:
    """Extract a run's package, within the limits on its size."""
    unpack_archive(archive, root, PACKAGE_LIMITS)


def _members(
    spec: EnvironmentSpec, code: Path | None, adapter: Sequence[Path], scratch: Path
) -> Iterator[ArchiveMember]:
    counter = ArchiveCounter(PACKAGE_LIMITS)
    data = []
    for member in chain(_data(spec, scratch), (ArchiveMember.of(f"{INIT}/{file.name}", file) for file in adapter)):
        counter.add(member.name, member.size)
        data.append(member)
    if code:
        with code.open("rb") as file:
            for member in as_code(file):
                counter.add(member.name, member.size)
                yield member
    yield from data


def _data(spec: EnvironmentSpec, scratch: Path) -> Iterator[ArchiveMember]:
    for split, reference in ((TRAIN, spec.dataset), (EVAL, spec.eval_dataset)):
        files = files_to_pack(spec, split)
        documents = document_names(files) if spec.text else {}
        if len(documents) >= PACKAGE_LIMITS.entries:
            most = f"a run takes under {PACKAGE_LIMITS.entries:,} files"
            advice = "put them in a JSONL or Parquet file, a row each, and name its column as environment.text"
            raise InputError(f"{reference} has {len(documents):,} documents, and {most}; {advice}")
        for file, name in documents.items():
            yield ArchiveMember.of(f"{split}/documents/{name}", file)._replace(executable=False)
        for number, file in enumerate(file for file in files if file not in documents):
            # A folder for each file keeps their order, and their names even where two are alike.
            yield ArchiveMember.of(f"{split}/{number:05}/{file.name}", file)._replace(executable=False)
            if not spec.text and (paths := _named_images(spec, file)):
                bundle = scratch / f"{split}-{number}.zip"
                ImageBundle.write(bundle, ImageFolder(file.parent), paths)
                yield ArchiveMember.of(f"{split}/{number:05}/{BUNDLE}", bundle)


def _named_images(spec: EnvironmentSpec, file: Path) -> list[str]:
    """The image paths in a data file. What cannot be read is passed over here, and reported when the rows load."""
    paths: dict[str | None, None] = {}

    def note(given: Any) -> ImageData:
        paths[path_of(source_of(given))] = None
        return UNREAD

    finder = ColumnFinder(spec.input, spec.output, lenient=bool(spec.id))
    with suppress(InputError, OSError):
        records = read_records(file, columns=finder.likely_names, encoding=spec.encoding)
        for _, fields, _ in records if _may_name_any(file) else ():
            with suppress(InputError):
                nested = finder.with_nested(fields)
                to_conversation(nested, finder.find(nested), note)
            for cell in fields.values() if spec.id else ():  # An environment's code may show any column.
                with suppress(InputError):
                    for one in cell_images(cell):
                        note(one)
    return [path for path in paths if path]


def _may_name_any(file: Path) -> bool:
    """A quick look, which spares most files of text from being parsed once more."""
    if format_of(file) == ".parquet":
        from flash.data.readers.parquet_file import may_contain

        return may_contain(DataFile(file, file.name), _SUFFIX)
    if file.suffix.lower() not in _PLAIN_TEXT:
        return True
    with file.open("rb") as content:
        end = content.read(256)
        if end.startswith(_NOT_SEARCHABLE) or 0 in end or _SUFFIX.search(end):  # NULs are UTF-16's or UTF-32's.
            return True
        while block := content.read(2**20):
            if _SUFFIX.search(end + block):
                return True
            end = block[-8:]
    return False
