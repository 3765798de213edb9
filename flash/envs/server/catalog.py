"""All of an environment's rows under one numbering: training rows, held-out rows, then each suite's cases."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.data.conventions import EVALUATIONS_FILE
from flash.envs.server.adapter import AdaptedRow, EnvironmentAdapter
from flash.envs.server.ratings import RowRatings
from flash.envs.server.rows import OwnRows, Raw, Rows, SpooledRows
from flash.envs.server.suites import Suite, load_suites

INPUTS_COMPARED = 200


class CatalogSection(NamedTuple):
    rows: Rows
    held_out: bool
    suite: Suite | None = None


class Catalog:
    def __init__(self, hosted: EnvironmentAdapter, entry: Path, settings: dict[str, Any], reads_split: bool) -> None:
        """Takes the rows that the environment has itself. `reads_split` says that it picks its split itself."""
        self._hosted = hosted
        self._entry = entry
        params = settings["params"]
        self._own: dict[str, Rows] = {}
        self._parts: list[CatalogSection] = []
        self._ratings = RowRatings(hosted.finder, entry.parent, self._given_rows)
        if "records" in params:
            self._own["train"] = OwnRows(params["records"], "environment.params.records")
        elif not settings["rows_chosen"]:
            self._take_own("train", "row", "dataset", "examples")
            split = params.get("split", "train")
            if split != "train" and not ("train" in self._own and reads_split):
                raise InputError(f"environment.params.split: there is no dataset/{split}.jsonl, nor a file like it")
        if not settings["held_out_chosen"]:
            self._take_own("held_out", "held-out row", "eval_dataset")
        self.wants_files = [part for part in ("train", "held_out") if part not in self._own]
        if "train" in self._own and "file_rows" in settings and self._reworks(settings["file_rows"]):
            self.wants_files = []

    def complete(self, spools: dict[str, tuple[str, list[str]]]) -> None:
        """Add the rows of the files that it wanted, and the suites."""
        found = {part: SpooledRows(*spool) for part, spool in spools.items()} | self._own
        if "train" not in found:
            raise InputError(
                f"{self._entry.name} has no rows: give the environment a `dataset` attribute, "
                "put them in dataset/train.jsonl beside it, or set environment.dataset"
            )
        self._parts = [
            CatalogSection(found[part], part == "held_out") for part in ("train", "held_out") if part in found
        ]
        if (file := self._entry.with_name(EVALUATIONS_FILE)).is_file():
            self._parts += [CatalogSection(suite.cases, True, suite) for suite in load_suites(file, self._hosted)]

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self._parts)

    def find(self, number: int) -> tuple[CatalogSection, int, Raw]:
        """Its part, its index there, and a copy of it."""
        for part in self._parts:
            if number < len(part.rows):
                break
            number -= len(part.rows)
        return part, number, part.rows[number]

    def row(self, part: CatalogSection, index: int, raw: Raw) -> AdaptedRow:
        if raw.fault:
            raise InputError(raw.fault)
        if part.suite:
            return part.suite.row(self._hosted, raw.row, index)
        row = self._hosted.row(raw.row, index, file=raw.file)
        self._ratings.apply(row, raw.row)
        return row

    def outline(self) -> int | None:
        """A hash of the rows that the user's code made, if it made any."""
        own = [part.rows for part in self._parts if isinstance(part.rows, OwnRows)]
        return hash(tuple(rows.outline(self._hosted.raw_input) for rows in own)) if own else None

    def has_mostly_one_input(self) -> bool:
        """As a game has that always opens with the same words, and differs in a secret."""
        inputs = []
        count = len(self._parts[0].rows)
        for number in range(0, count, max(1, count // INPUTS_COMPARED)):
            with contextlib.suppress(InputError):
                inputs.append(self._hosted.input(self.row(*self.find(number))))
        return 4 * len(set(inputs)) <= len(inputs)

    def _given_rows(self) -> Iterator[Any]:
        for part in self._parts:
            if not part.suite:
                yield from (part.rows[index].row for index in range(len(part.rows)))

    def _take_own(self, part: str, unit: str, *attributes: str) -> None:
        for name in attributes:
            if (rows := getattr(self._hosted.environment, name, None)) is not None:
                self._own[part] = OwnRows(rows() if callable(rows) else rows, self._entry.name, unit)
                return

    def _reworks(self, file_rows: list[dict[str, Any]]) -> bool:
        """Whether its own rows differ from those of its training file. A held-out file beside that is then raw."""

        def outline(row: Any) -> str:
            example = self._hosted.row(row).example
            columns = sorted({*map(str, getattr(example, "record", ())), "id"})
            return repr((getattr(example, "input", None), getattr(example, "output", None), columns))

        rows = self._own["train"]
        try:
            own = {outline(rows[index].row) for index in range(min(len(rows), len(file_rows)))}
            return own.isdisjoint(outline(row) for row in file_rows if row)
        except InputError:
            return True
