"""All of an environment's rows under one numbering: training rows, held-out rows, then each suite's cases."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.data.formats.columns import ColumnFinder, Columns
from flash.data.formats.error_cells import ERROR_CELL, has_error_in_prompt, is_error_cell
from flash.data.formats.ratings import Ratings, RejectedError, Table
from flash.data.formats.repeats import Repeats
from flash.envs.conventions import EVALUATIONS_FILE
from flash.envs.datasets import USUAL_NAMES
from flash.envs.server.adapter import AdaptedRow, EnvironmentAdapter
from flash.envs.server.rows import OwnRows, RawRow, Rows, SpooledRows
from flash.envs.server.suites import Suite, load_suites

_MADE_BY_CODE = ColumnFinder("input", "target")
_KEY_OR_PARAMETER = re.compile(r"""["'(,]\s*(\w+)(?=\s*["'),:])""")

INPUTS_COMPARED = 200
_SPLITS = ("train", "held_out")


class CatalogSection(NamedTuple):
    """The training rows, the held-out rows, or one suite's cases."""

    rows: Rows
    held_out: bool
    suite: Suite | None = None


class Catalog:
    """Numbers the environment's own rows and its files'. `reads_split` says that it picks its split itself."""

    def __init__(self, adapter: EnvironmentAdapter, entry: Path, settings: dict[str, Any], reads_split: bool) -> None:
        self._adapter = adapter
        self._entry = entry
        params = settings["params"]
        self._own: dict[str, Rows] = {}
        self._sections: list[CatalogSection] = []
        self._ratings = Ratings(self._table)
        self._repeats = Repeats(self._table, self._ratings)
        if "records" in params:
            self._own["train"] = OwnRows(params["records"], "environment.params.records")
        elif not settings["rows_chosen"]:
            self._take_own("train", "row", "dataset", "examples")
            split = params.get("split", "train")
            if split != "train" and not ("train" in self._own and reads_split):
                raise InputError(f"environment.params.split: there is no dataset/{split}.jsonl, nor a file like it")
        if not settings["held_out_chosen"]:
            self._take_own("held_out", "held-out row", "eval_dataset")
        self.wants_files = [part for part in _SPLITS if part not in self._own]
        if "train" in self._own and "file_rows" in settings and self._reworks(settings["file_rows"]):
            self.wants_files = []

    def complete(self, spools: dict[str, tuple[str, list[str]]]) -> None:
        """Add the rows of the files that it wanted, and the suites."""
        found = {part: SpooledRows(path, sources) for part, (path, sources) in spools.items()} | self._own
        if "train" not in found:
            raise InputError(
                f"{self._entry.name} has no rows: give the environment a `dataset` attribute, "
                "put them in dataset/train.jsonl beside it, or set environment.dataset"
            )
        self._sections = [CatalogSection(found[part], part == "held_out") for part in _SPLITS if part in found]
        file = self._entry.with_name(EVALUATIONS_FILE)
        if file.is_file():
            self._sections += [CatalogSection(suite.cases, True, suite) for suite in load_suites(file, self._adapter)]

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self._sections)

    def find(self, number: int) -> tuple[CatalogSection, int, RawRow]:
        """Its section, its index there, and a copy of it."""
        for part in self._sections:
            if number < len(part.rows):
                break
            number -= len(part.rows)
        return part, number, part.rows[number]

    def row(self, number: int) -> AdaptedRow:
        part, index, raw = self.find(number)
        return self.adapt(part, index, raw)

    def adapt(self, part: CatalogSection, index: int, raw: RawRow) -> AdaptedRow:
        if raw.fault:
            raise InputError(raw.fault)
        if part.suite:
            return part.suite.row(self._adapter, raw.row, index)
        row = self._adapter.row(raw.row, index, file=raw.file)
        if self._adapter.needs_answers:
            _require_no_error_cell(row, raw.file)
            self._apply_ratings(row, raw.row)
        return row

    def fingerprint(self) -> int | None:
        """A hash of the rows that the user's code made, if it made any."""
        own = [part.rows for part in self._sections if isinstance(part.rows, OwnRows)]
        return hash(tuple(rows.fingerprint(self._adapter.raw_input) for rows in own)) if own else None

    def has_mostly_one_input(self) -> bool:
        """As a game has that always opens with the same words, and differs in a secret."""
        inputs = []
        count = len(self._sections[0].rows)
        for number in range(0, count, max(1, count // INPUTS_COMPARED)):
            with suppress(InputError):
                inputs.append(self._adapter.input(self.row(number)))
        return 4 * len(set(inputs)) <= len(inputs)

    def _take_own(self, part: str, unit: str, *attributes: str) -> None:
        for name in attributes:
            rows = getattr(self._adapter.environment, name, None)
            if rows is not None:
                self._own[part] = OwnRows(rows() if callable(rows) else rows, self._entry.name, unit)
                return

    def _reworks(self, file_rows: list[dict[str, Any]]) -> bool:
        """Whether its own rows differ from those of its training file. A held-out file beside that is then raw."""

        def fingerprint(row: Any) -> str:
            example = self._adapter.row(row).example
            columns = sorted({*map(str, getattr(example, "record", ())), "id"})
            return repr((getattr(example, "input", None), getattr(example, "output", None), columns))

        rows = self._own["train"]
        try:
            own = {fingerprint(rows[index].row) for index in range(min(len(rows), len(file_rows)))}
            return own.isdisjoint(fingerprint(row) for row in file_rows if row)
        except InputError:
            return True

    def _apply_ratings(self, row: AdaptedRow, given: Any) -> None:
        """Keep a rejected answer from being trained or scored against. Raises RejectedError to drop its row."""
        if getattr(row.example, "output", None) is None:
            return
        fields, columns = self._cells(given)
        is_log = row.columns and row.columns.is_conversation
        in_history = self._repeats.mask_history(row.conversation()) if is_log else None
        rejection = self._ratings.rejection(fields, columns) or in_history or self._repeats.of_row(fields, columns)
        if not rejection:
            return
        # The code may train a judge on this very column. It keeps the row, but Flash takes no reference from that.
        if rejection.column.rpartition(".")[2] in self._names_in_code:
            row.is_rejected = True
            return
        rejection.require_certain()
        raise RejectedError(rejection.reason)

    @cached_property
    def _names_in_code(self) -> set[str]:
        code = (file.read_text(errors="replace") for file in self._entry.parent.rglob("*.py"))
        return {name for text in code for name in _KEY_OR_PARAMETER.findall(text)}

    def _table(self) -> Table:
        for rows in (section.rows for section in self._sections if not section.suite):
            for index in range(len(rows)):
                given = rows[index].row
                with suppress(InputError):  # It is reported when its turn comes.
                    yield self._cells(given)

    def _cells(self, given: Any) -> tuple[dict[str, Any], Columns]:
        """With their roles, also where the user's code made the example itself."""
        if isinstance(given, dict):
            fields = self._adapter.finder.with_nested(given)
            return fields, self._adapter.finder.find(fields)
        output = getattr(given, "output", None)
        fields = getattr(given, "record", None) or {}
        with suppress(InputError):
            columns = USUAL_NAMES.find(fields)
            if columns.is_conversation or str(fields.get(columns.output or "")) == str(output):
                return fields, columns
        # The cell that the output was taken from does not rate it.
        fields = {name: cell for name, cell in fields.items() if str(cell) != str(output)}
        fields |= {"input": getattr(given, "input", None), "target": output}
        return fields, _MADE_BY_CODE.find(fields)


def _require_no_error_cell(row: AdaptedRow, file: str | None) -> None:
    """Raises RejectedError to drop the row."""
    cells = (getattr(row.example, name, None) for name in ("input", "output"))
    in_prompt = row.columns and has_error_in_prompt(row.example.record, row.columns, file)
    if in_prompt or any(is_error_cell(cell, file) for cell in cells):
        raise RejectedError(ERROR_CELL)
