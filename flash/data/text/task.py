"""The environment of raw text: a column of data files, or files that are a document each."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flash.chat.tokenizing.documents import chunks_of
from flash.core.errors import InputError, did_you_mean
from flash.core.wording import counted
from flash.data.formats.columns import ColumnFinder, NoColumnError
from flash.data.formats.error_cells import ERROR_CELL, is_error_cell
from flash.data.formats.ratings import certain_rejection
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers import read_records
from flash.data.readers.document_file import TEXT_FIELD
from flash.data.task import EpisodeSession, Example, Score, Task, TriedAnswer
from flash.data.text.files import document_names
from flash.spec.schema import EnvironmentSpec

EXCERPT_CHARS = 200
# So many files get a note of their own on their code page.
NOTED_FILES = 10


class _Document(NamedTuple):
    where: SourceLocation
    text: str
    fault: str | None = None
    drop_reason: str | None = None


class TextTask(Task):
    """An example for each document, with only its start and its digests: `texts` reads the files again for the rest."""

    is_raw_text = True

    def __init__(self, spec: EnvironmentSpec, train: Sequence[Path], eval: Sequence[Path]) -> None:
        super().__init__(train[0].name if len(train) == 1 else Path(spec.dataset or "").name)
        self._column = spec.text or TEXT_FIELD
        self._encoding = spec.encoding
        self._files = {False: train, True: eval}  # By whether they are held out.
        self._finder = ColumnFinder(self._column, lenient=True)
        self._document_notes: dict[SourceLocation, str] = {}
        self.characters = 0
        """Of all documents, once they have been read."""

    def read(self) -> Iterator[Example]:
        self.characters = 0
        for number, (held_out, document) in enumerate(self._documents()):
            self.characters += len(document.text)
            example = _example_of(number, document)
            example.held_out = held_out
            yield example
        self._note_code_pages()

    def texts(self, numbers: Collection[int]) -> Iterator[tuple[int, str]]:
        """Each of these documents with its number, in the order of the files."""
        wanted = set(numbers)
        for number, (_, document) in enumerate(self._documents() if wanted else ()):
            if number in wanted:
                yield number, document.text
                wanted.remove(number)
            if not wanted:
                return

    def session(self, example: Example) -> EpisodeSession:
        raise InputError("raw text has no prompts to answer")

    def score(self, sessions: Sequence[EpisodeSession]) -> list[Score]:
        raise InputError("raw text has no reward")

    def try_answers(self, rows: Sequence[tuple[Example, list[str]]], seconds: float) -> Iterator[TriedAnswer]:
        return iter(())

    def close(self) -> None:
        """Nothing is held open."""

    def _documents(self) -> Iterator[tuple[bool, _Document]]:
        for held_out, files in self._files.items():
            names = document_names(files)
            # By name, so that a package gives the order that the user's own folder does.
            for file in [*(file for file in files if file not in names), *sorted(names, key=names.__getitem__)]:
                documents = [self._whole(file, names[file])] if file in names else self._rows(file)
                yield from ((held_out, document) for document in documents)

    def _whole(self, file: Path, name: str) -> _Document:
        """A fault is the document's own, so that one check lists those of all files."""
        note = self._document_notes.__setitem__
        try:
            (record,) = read_records(file, name, note, encoding=self._encoding, as_document=True)
        except LocatedError as error:
            return _Document(error.where, "", error.cause)
        return _Document(record.where, record.fields.get(TEXT_FIELD, ""), record.fault)

    def _rows(self, file: Path) -> Iterator[_Document]:
        """A row may lack the column. It is an error only when no row has it."""
        first: Record | None = None
        has_column = False
        for record in read_records(file, note=self._note, columns=self._finder.likely_names, encoding=self._encoding):
            if record.fault:
                yield _Document(record.where, "", record.fault)
                continue
            first = first or record
            fields = self._finder.with_nested(record.fields)
            try:
                value = fields[self._finder.find(fields).input]
                has_column = True
            except NoColumnError:
                value = None
            others = tuple(str(name) for name in record.fields if str(name).casefold() != self._column.casefold())
            if rejection := certain_rejection(record.fields, others):
                yield _Document(record.where, "", drop_reason=rejection.reason)
            elif is_error_cell(value, record.where.file):
                yield _Document(record.where, "", drop_reason=ERROR_CELL)
            elif isinstance(value, list | dict):
                kind = "a list" if isinstance(value, list) else "an object"
                yield _Document(record.where, "", f"`{self._column}` holds {kind}, and environment.text needs text")
            else:
                yield _Document(record.where, "" if value is None else str(value))
        if first and not has_column:
            names = list(map(str, first.fields))
            cause = f"environment.text is `{self._column}`, but the columns are {', '.join(names)}"
            raise LocatedError(first.where, cause + did_you_mean(self._column, names))

    def _note_code_pages(self) -> None:
        notes = list(self._document_notes.items())
        for where, text in notes[:NOTED_FILES]:
            self._note(where, text)
        if more := notes[NOTED_FILES:]:
            self._note(self.source, f"{counted(len(more), 'more file')} not in UTF-8, each read in its own code page")


def _example_of(number: int, document: _Document) -> Example:
    where, text, fault, drop_reason = document
    if fault:
        return Example.unreadable(number, where, fault)
    if not text or text.isspace():
        return Example(number, where, "", [], [], drop_reason=drop_reason or "empty document")
    exact = hashlib.blake2b(digest_size=8)
    folded = hashlib.blake2b(digest_size=8)
    excerpt = ""
    for chunk in chunks_of(text):
        exact.update(chunk.encode())
        folded.update("".join(chunk.casefold().split()).encode())
        excerpt = excerpt or " ".join(chunk.split(maxsplit=EXCERPT_CHARS)[:EXCERPT_CHARS])[:EXCERPT_CHARS]
    return Example(number, where, excerpt, [], [], variant=folded.hexdigest(), columns=exact.hexdigest())
