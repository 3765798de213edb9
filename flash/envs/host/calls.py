"""What can be asked of an environment's process."""

import gc
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.messages import Reply
from flash.envs.api import as_text
from flash.envs.columns import NoColumnError
from flash.envs.conventions import EVALUATIONS_FILE
from flash.envs.host import building
from flash.envs.host.calling import describe
from flash.envs.host.episode import Episode
from flash.envs.host.hosted import Hosted, Row
from flash.envs.host.rewards import Scored
from flash.envs.host.rows import OwnRows, Raw, Rows, SpooledRows
from flash.envs.host.suites import Suite, load_suites
from flash.envs.host.trials import Trials

_SURROGATE = re.compile("[\ud800-\udfff]")


class _Part(NamedTuple):
    rows: Rows
    held_out: bool
    suite: Suite | None = None


class Calls:
    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._episodes: dict[int, Episode] = {}
        self._unplayed: dict[int, Episode] = {}
        """Those that the last rows were described from. A check tries their references next."""

    def ping(self) -> None:
        """Answered at once, unless the process is frozen."""

    def compare_math(self, response: str, expected: str) -> float:
        from flash.envs.rewards import math

        return float(math(response, expected))

    def load(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Build the environment, and say what it is like."""
        self._entry, params = Path(settings["entry"]), settings["params"]
        factory = building.find_factory(self._entry)
        environment = building.build(factory, self._entry.name, params, settings["offered"])
        self._hosted = hosted = Hosted(environment, self._entry.name, settings["prompt_text"], settings["columns"])
        self._own: dict[str, Rows] = {}
        if "records" in params:
            self._own["train"] = OwnRows(params["records"], "environment.params.records")
        elif not settings["rows_chosen"]:
            self._take_own("train", "row", "dataset", "examples")
            split = params.get("split", "train")
            if split != "train" and not ("train" in self._own and "split" in building.parameters_of(factory)[0]):
                raise InputError(f"environment.params.split: there is no dataset/{split}.jsonl, nor a file like it")
        if not settings["held_out_chosen"]:
            self._take_own("held_out", "held-out row", "eval_dataset")
        return {
            "has_reward": hosted.scorer.exists,
            "multi_turn": hosted.multi_turn,
            "scores_groups": hosted.scorer.takes_groups,
            "concurrency": hosted.concurrency,
            "unread_parameters": building.unread_parameters(factory, params, self._entry.parent),
            "wants_files": [part for part in ("train", "held_out") if part not in self._own],
        }

    def take_rows(self, spools: dict[str, str]) -> int:
        """Returns how many rows there are, with the held-out ones and the suites' cases."""
        found = {part: SpooledRows(path) for part, path in spools.items()} | self._own
        if "train" not in found:
            raise InputError(
                f"{self._entry.name} has no rows: give the environment a `dataset` attribute, "
                "put them in dataset/train.jsonl beside it, or set environment.dataset"
            )
        self._parts = [_Part(found[part], part == "held_out") for part in ("train", "held_out") if part in found]
        if (file := self._entry.with_name(EVALUATIONS_FILE)).is_file():
            self._parts += [_Part(suite.cases, True, suite) for suite in load_suites(file, self._hosted)]
        gc.freeze()  # Or each collection would walk through all of the rows.
        gc.set_threshold(50_000)
        return sum(len(part.rows) for part in self._parts)

    def examples(self, first: int, count: int) -> Iterator[Any]:
        self._unplayed = {}
        for number in range(first, min(first + count, sum(len(part.rows) for part in self._parts))):
            part, index, raw = self._find(number)
            fields: dict[str, Any] = {"input": "", "prompt": [], "answer": []}
            if part.held_out:
                fields |= {"held_out": True, "suite": part.suite and part.suite.name}
            try:
                self._unplayed[number] = episode = Episode(self._hosted, self._row(part, index, raw))
                fields |= _describe(episode)
            except NoColumnError as error:
                fields |= {"flaw": "empty input"} if index else {"fault": str(error)}
            except InputError as error:
                fields["fault"] = str(error)
            except Exception as error:
                fields["fault"] = f"the environment failed on this row\n{describe(error)}"
            yield raw.where, fields

    def place(self, number: int) -> Any:
        return self._find(number)[2].where

    def start(self, key: int, number: int) -> Any:
        self._episodes[key] = episode = Episode(self._hosted, self._row(*self._find(number)))
        return episode.prompt, episode.tools

    def step(self, key: int, turn: list[Any]) -> Any:
        return self._episodes[key].step(Reply(**turn[0]), turn[1])

    def score(self, keys: list[int]) -> list[Scored]:
        return self._score([self._episodes[key] for key in keys])

    def drop(self, key: int) -> None:
        self._episodes.pop(key, None)

    def try_answers(self, rows: list[tuple[int, bool, list[str]]], seconds: float) -> Iterator[Any]:
        trials = Trials(self._episode_to_try, self._score, self._hosted.scorer.takes_groups)
        deadline = time.monotonic() + seconds
        for number, has_reference, made_up in rows:
            yield from trials.on_row(number, has_reference, made_up)
            if time.monotonic() > deadline:
                return

    def _take_own(self, part: str, unit: str, *attributes: str) -> None:
        for name in attributes:
            if (rows := getattr(self._hosted.environment, name, None)) is not None:
                self._own[part] = OwnRows(rows() if callable(rows) else rows, self._entry.name, unit)
                return

    def _find(self, number: int) -> tuple[_Part, int, Raw]:
        for part in self._parts:
            if number < len(part.rows):
                break
            number -= len(part.rows)
        return part, number, part.rows[number]

    def _row(self, part: _Part, index: int, raw: Raw) -> Row:
        if raw.fault:
            raise InputError(raw.fault)
        return part.suite.row(self._hosted, raw.row, index) if part.suite else self._hosted.row(raw.row, index)

    def _episode_to_try(self, number: int) -> Episode:
        return self._unplayed.pop(number, None) or Episode(self._hosted, self._row(*self._find(number)))

    def _score(self, episodes: list[Episode]) -> list[Scored]:
        suite = episodes[0].row.suite
        return [suite.score(episode) for episode in episodes] if suite else self._hosted.scorer.score(episodes)


def _describe(episode: Episode) -> dict[str, Any]:
    text, (answer, has_more) = as_text(episode.row.example.input), episode.reference
    for part in (text, *(message["content"] for message in episode.prompt + answer)):
        if not part.isascii() and _SURROGATE.search(part):
            raise InputError("the text holds half of a surrogate pair, as a cut-off emoji does")
    fields: dict[str, Any] = {"input": text, "prompt": episode.prompt, "answer": answer}
    if episode.tools:
        fields["tools"] = episode.tools
    if has_more:
        fields["remark"] = "what follows the assistant's last turn is not used"
    if not (text and episode.prompt):
        fields["flaw"] = "empty input"
    return fields
