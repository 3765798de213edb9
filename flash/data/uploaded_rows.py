"""The examples, split and tokens that the CLI uploads with a large dataset, so that no other machine makes them again.

Where the archive has no examples, the trainer reads them from the run's package.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy
from pydantic import BaseModel, ValidationError

from flash.chat.renderer import Renderer
from flash.common.archive import ArchiveCounter, ArchiveMember, unpack_archive, write_archive
from flash.common.package_contents import ROWS_LIMITS
from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.ids import file_digest
from flash.data.prepare import PreparedData
from flash.data.prepare_cache import deciding_keys, derived_sizes, source_digest
from flash.data.tables.arrow import CacheEntry, TableCache, fewer_collections
from flash.data.tables.example_arrays import examples_from, has_examples, write_examples
from flash.data.tables.examples import ExampleTable
from flash.data.tables.row_arrays import rows_from, write_rows
from flash.data.tables.rows import Row, RowTable
from flash.data.task import Example, Task
from flash.data.text.pieces import PieceEncoder, document_of
from flash.data.text.task import TextTask
from flash.data.tokenizing import RowEncoder, context_limit, limit_name, with_limit_name
from flash.plan.schedule import count_steps
from flash.spec.schema import RunSpec

# Fewer are tokenized in about two seconds.
FEWEST_TOKENS = 2_000_000
# The trainer tokenizes about so many rows again, and at most one in a hundred.
CHECKED_ROWS = 256
# By minor version, since the worker's lock is seldom the user's.
_LIBRARIES = ("transformers", "tokenizers", "jinja2")
_NOTES = "notes.json"
_MOST_NOTES_BYTES = 2**24
_COUNTS = {"dropped", "dropped_tokens", "set_aside", "not_sampled", "eval_rows"}


class _Notes(BaseModel):
    key: dict[str, str]
    examples: str
    """Their digest, for a trainer that reads them itself."""
    held_out: dict[int, list[int]]
    """By each case's number, the messages of its prompt that have no weight."""
    choosing: dict[int, list[int]]
    clusters: dict[int, str]
    warnings: list[str]
    dropped: dict[str, int]
    dropped_tokens: int
    set_aside: int
    not_sampled: int
    eval_rows: int


def pack_rows(data: PreparedData, asked: RunSpec, renderer: Renderer, workspace: Workspace) -> Path | None:
    """The archive of the rows that were prepared for `asked`, or None where the trainer is to make its own."""
    spec = data.spec
    # An environment's code may make rows of secrets, or of files that stay on this machine.
    if spec.environment.id or data.images or sum(data.rows.sizes("tokens")) < FEWEST_TOKENS or not renderer.digest():
        return None
    if spec.info.preferences:  # Their cases are joined from two rows, which the notes cannot say.
        return None
    limits = limit_name(asked, renderer.positions), limit_name(spec, renderer.positions)
    notes = _Notes(
        key=_key(spec, renderer, workspace, split_by_input=False),
        examples=data.rows.source.digest(),
        held_out=_outline(data.held_out),
        choosing=_outline(data.choosing),
        clusters=data.clusters,
        warnings=with_limit_name(data.warnings, *limits),
        **{name: getattr(data, name) for name in _COUNTS},
    )
    try:
        with TemporaryDirectory(dir=workspace.root) as folder:
            members = _members(data, notes, Path(folder))
            with workspace.uploaded_rows.open("wb") as file:
                write_archive(file, members, level=1)
    except (InputError, OSError):  # Too large for the limits, or for this disk.
        workspace.uploaded_rows.unlink(missing_ok=True)
        return None
    return workspace.uploaded_rows


def _members(data: PreparedData, notes: _Notes, root: Path) -> list[ArchiveMember]:
    """Their files are written under `root`. The examples are among them if they can be."""
    tokens = root / "tokens"
    tokens.mkdir()
    (tokens / _NOTES).write_text(notes.model_dump_json(), encoding="utf-8")
    write_rows(data.rows, tokens)
    members = _within_limits(_files_of(tokens))
    examples = root / "examples"
    examples.mkdir()
    # The examples of raw text only stand for documents, which the trainer needs to read.
    if not data.spec.environment.text and write_examples(data.rows.source, examples):
        with suppress(InputError):
            return _within_limits(members + _files_of(examples))
    return members


def _files_of(folder: Path) -> list[ArchiveMember]:
    return [ArchiveMember.of(file.name, file) for file in sorted(folder.iterdir())]


def _within_limits(members: list[ArchiveMember]) -> list[ArchiveMember]:
    counter = ArchiveCounter(ROWS_LIMITS)
    for member in members:
        counter.add(member.name, member.size)
    return members


@fewer_collections()
def unpack_rows(
    spec: RunSpec, task: Task, renderer: Renderer, workspace: Workspace, split_by_input: bool = False
) -> PreparedData:
    """What `prepare` gives, from the workspace's archive, which is then deleted. An InputError says why it is unfit."""
    folder = workspace.root / "uploaded-rows"
    _require(workspace.uploaded_rows.exists(), "they could not be fetched")
    try:
        unpack_archive(workspace.uploaded_rows, folder, ROWS_LIMITS)
        with (folder / _NOTES).open("rb") as file:
            notes = _Notes.model_validate_json(file.read(_MOST_NOTES_BYTES))
        _require(not spec.environment.id, "an environment makes its own rows")
        _require(not spec.info.preferences, f"{spec.algorithm} makes its own rows")
        for part, digest in _key(spec, renderer, workspace, split_by_input).items():
            _require(notes.key.get(part) == digest, f"they were made with another {part}")
        is_uploaded = has_examples(folder) and not task.is_raw_text
        examples = examples_from(folder) if is_uploaded else _read_examples(task, notes, folder / "examples")
        _require(not examples.first_with("has_images"), "the data has images")
        # A character has four tokens at most, and a document one more.
        most_pieces = 4 * task.characters + len(examples) if isinstance(task, TextTask) else 0
        rows = rows_from(folder, examples, len(renderer.tokenizer), most_pieces)
        return _prepared(spec, task, renderer, notes, rows)
    except ValidationError:
        raise InputError(f"their {_NOTES} is malformed") from None
    except OSError as error:
        raise InputError(f"their files cannot be unpacked and read: {error.strerror}") from None
    finally:  # What is mapped stays readable.
        shutil.rmtree(folder, ignore_errors=True)
        workspace.uploaded_rows.unlink(missing_ok=True)


def _key(spec: RunSpec, renderer: Renderer, workspace: Workspace, split_by_input: bool) -> dict[str, str]:
    """A digest of each thing that decides the rows, by the name that a message gives it."""
    parts = {
        "version of Flash": source_digest(),
        **{f"version of {name}": version(name).split(".")[:2] for name in _LIBRARIES},
        "tokenizer or chat template": renderer.digest(),
        "package": file_digest(workspace.package),
        "spec": [deciding_keys(spec), derived_sizes(spec)],
        "split": [sorted(workspace.trained_by_ancestors()), split_by_input],
    }
    return {name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()}


def _outline(cases: list[Row]) -> dict[int, list[int]]:
    return {
        case.example.number: [index for index, one in enumerate(case.example.prompt) if not one.get("weight", 1)]
        for case in cases
    }


def _read_examples(task: Task, notes: _Notes, folder: Path) -> ExampleTable:
    """From the package. They are mapped from `folder`, if it has room."""
    examples = ExampleTable.of(task.read())
    _require(notes.examples == examples.digest(), "this machine reads the data differently")
    tables = TableCache(folder)
    tables.put("entry", CacheEntry({"examples": examples.table}, ""))
    entry = tables.get("entry")
    return ExampleTable(entry.tables["examples"]) if entry else examples


def _prepared(spec: RunSpec, task: Task, renderer: Renderer, notes: _Notes, rows: RowTable) -> PreparedData:
    """The cases are tokenized here, and the steps counted here."""
    if isinstance(task, TextTask):
        held_out, choosing = _checked_pieces(spec, task, renderer, notes, rows)
    else:
        _check_rows(spec, renderer, rows, cases={*notes.held_out, *notes.choosing})
        _check_tokens(spec, renderer, rows)
        encoder = RowEncoder(spec, renderer, held_out=True)
        held_out = _cases(encoder, rows.source, notes.held_out)
        choosing = _cases(encoder, rows.source, notes.choosing)
    _require(notes.clusters.keys() == {*notes.held_out, *notes.choosing}, "their clusters are not those of their cases")
    return PreparedData(
        spec=spec,
        rows=rows,
        held_out=held_out,
        suites={},
        choosing=choosing,
        clusters=notes.clusters,
        has_reward=task.has_reward,
        scorer=task.scorer,
        context=context_limit(spec, renderer.positions),
        steps=count_steps(spec, len(rows)),
        warnings=notes.warnings,
        images=False,
        image_replies=False,
        **notes.model_dump(include=_COUNTS),
    )


def _check_rows(spec: RunSpec, renderer: Renderer, rows: RowTable, cases: set[int]) -> None:
    numbers = rows.table["example"].to_numpy()
    barred = numpy.logical_or(rows.source.column("held_out"), rows.source.column("is_dropped"))
    _require(not barred[numbers].any() and cases.isdisjoint(numbers.tolist()), "a held-out or dropped row is trained")
    _require(rows.example_count() <= (spec.train.max_examples or len(rows)), "they are more than train.max_examples")
    encoder = RowEncoder(spec, renderer, held_out=False)
    _require(min(rows.sizes("prompt" if spec.has_rollouts else "trained")) > 0, "a row is empty")
    _require(rows.longest() <= encoder.limit, "a row is too long")


def _check_tokens(spec: RunSpec, renderer: Renderer, rows: RowTable) -> None:
    encoder = RowEncoder(spec, renderer, held_out=False)
    some = rows[:: max(len(rows) // CHECKED_ROWS, 100)]
    _require(encoder.rows((row.example for row in some), len(some)) == some, "this machine gives a row other tokens")


def _checked_pieces(
    spec: RunSpec, task: TextTask, renderer: Renderer, notes: _Notes, rows: RowTable
) -> tuple[list[Row], list[Row]]:
    """For raw text: the checks of the rows, and then the held-out cases and those that choose."""
    outlines = notes.held_out, notes.choosing
    judged, validating = ({document_of(case, rows.source) for case in outline} for outline in outlines)
    _check_rows(spec, renderer, rows, cases=judged | validating)
    encoder = PieceEncoder(spec, task, rows.source, renderer)
    firsts = rows.first_of_each_example()
    some = [rows[index] for index in firsts[:: max(len(firsts) // CHECKED_ROWS, 100)]]
    _require(encoder.begin_alike(some), "this machine gives a row other tokens")
    cases = encoder.cases(judged), encoder.cases(validating)
    for own, outline in zip(cases, outlines, strict=True):
        _require([case.example.number for case in own] == list(outline), "a case cannot be used")
    return cases


def _cases(encoder: RowEncoder, examples: ExampleTable, outline: dict[int, list[int]]) -> list[Row]:
    def as_case(number: int) -> Example:
        _require(0 <= number < len(examples), "a case is not in the data")
        example = examples[number]
        _require(example.number == number, "a case has another's number")
        unweighted = set(outline[number])
        prompt = [one | {"weight": 0} if index in unweighted else one for index, one in enumerate(example.prompt)]
        return replace(example, prompt=prompt)

    cases = encoder.rows(map(as_case, outline), len(outline), needs_answer=False)
    _require(len(cases) == len(outline), "a case cannot be used")
    return cases


def _require(holds: bool, cause: str) -> None:
    if not holds:
        raise InputError(cause)
