"""What can be asked of an environment's process."""

import contextlib
import gc
import hashlib
import json
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from flash.core.errors import InputError
from flash.core.messages import Reply, images_of
from flash.core.wording import HALF_A_PAIR
from flash.data.formats.columns import NoColumnError
from flash.data.formats.ratings import RejectedError
from flash.envs.datasets import use_encodings
from flash.envs.server import loader
from flash.envs.server.adapter import EnvironmentAdapter
from flash.envs.server.catalog import Catalog
from flash.envs.server.episode import EpisodeState
from flash.envs.server.rewards import Scored, Scorer
from flash.envs.server.trials import Trials
from flash.envs.server.user_calls import describe

PRINTING_ROWS = 5
_NOWHERE = Path(os.devnull).open("w")  # noqa: SIM115
_SURROGATE = re.compile("[\ud800-\udfff]")


class Handlers:
    def __init__(self) -> None:
        self._tried = count()
        self._episodes: dict[int, EpisodeState] = {}
        self._unplayed: dict[int, EpisodeState] = {}
        """Those that the last rows were described from. A check tries their references next."""

    def ping(self) -> None:
        """Answered at once, unless the process is frozen."""

    def load(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Build the environment, and say what it is like."""
        entry = Path(settings["entry"])
        params = settings["params"]
        random.seed(0)  # Rows are known by their numbers, so a shuffle must come out the same in every process.
        use_encodings(settings["encodings"], settings["default_encoding"])
        factory = loader.find_factory(entry)
        environment = loader.build(factory, entry.name, params, settings["offered"])
        data_file = settings["offered"].get("dataset_path")
        self._hosted = hosted = EnvironmentAdapter(
            environment, entry, settings["prompt_text"], settings["columns"], data_file
        )
        self._scorer = Scorer(hosted)
        self._rows = Catalog(hosted, entry, settings, "split" in loader.parameters_of(factory)[0])
        return {
            "has_reward": self._scorer.exists,
            "multi_turn": hosted.multi_turn,
            "image_observations": hosted.image_observations,
            "scores_groups": self._scorer.takes_groups,
            "concurrency": hosted.concurrency,
            "unread_parameters": loader.unread_parameters(factory, params, entry.parent),
            "wants_files": self._rows.wants_files,
        }

    def take_rows(self, spools: dict[str, tuple[str, list[str]]]) -> tuple[int, int | None]:
        """Returns how many rows there are, cases included, and a hash of those that the user's code made."""
        self._rows.complete(spools)
        gc.freeze()  # Or each collection would walk through all of the rows.
        gc.set_threshold(50_000)
        random.seed()
        self._inputs_repeat = self._rows.has_mostly_one_input()
        return len(self._rows), self._rows.outline()

    def examples(self, first: int, most: int) -> Iterator[Any]:
        self._unplayed = {}
        for number in range(first, min(first + most, len(self._rows))):
            part, index, raw = self._rows.find(number)
            fields: dict[str, Any] = {"input": "", "prompt": [], "answer": []}
            if part.held_out:
                fields |= {"held_out": True, "suite": part.suite and part.suite.name}
            try:
                self._unplayed[number] = episode = EpisodeState(self._hosted, self._rows.row(part, index, raw))
                fields |= _describe(episode, self._inputs_repeat)
            except NoColumnError as error:
                fields |= {"flaw": "empty input"} if index else {"fault": str(error)}
            except RejectedError as error:
                fields["flaw"] = str(error)
            except InputError as error:
                fields["fault"] = str(error)
            except Exception as error:
                fields["fault"] = f"the environment failed on this row\n{describe(error)}"
            yield raw.where, fields

    def place(self, number: int) -> Any:
        return self._rows.find(number)[2].where

    def start(self, key: int, number: int) -> Any:
        self._episodes[key] = episode = EpisodeState(self._hosted, self._rows.row(*self._rows.find(number)))
        return episode.prompt, episode.tools

    def step(self, key: int, turn: list[Any]) -> Any:
        return self._episodes[key].step(Reply(**turn[0]), turn[1])

    def score(self, keys: list[int]) -> list[Scored]:
        return self._score([self._episodes[key] for key in keys])

    def drop(self, key: int) -> None:
        self._episodes.pop(key, None)

    def try_answers(self, rows: list[tuple[int, bool, list[str]]], seconds: float) -> Iterator[Any]:
        trials = Trials(self._episode_to_try, self._score, self._scorer.takes_groups)
        deadline = time.monotonic() + seconds
        for number, has_reference, made_up in rows:
            # A reward that prints would bury the report.
            with contextlib.redirect_stdout(sys.stdout if next(self._tried) < PRINTING_ROWS else _NOWHERE):
                yield from trials.on_row(number, has_reference, made_up)
            if time.monotonic() > deadline:
                return

    def _episode_to_try(self, number: int) -> EpisodeState:
        return self._unplayed.pop(number, None) or EpisodeState(self._hosted, self._rows.row(*self._rows.find(number)))

    def _score(self, episodes: list[EpisodeState]) -> list[Scored]:
        suite = episodes[0].row.suite
        return [suite.score(episode) for episode in episodes] if suite else self._scorer.score(episodes)


def _describe(episode: EpisodeState, inputs_repeat: bool) -> dict[str, Any]:
    text = episode.hosted.input(episode.row)
    (answer, has_more) = episode.reference
    for part in (text, *(message["content"] for message in episode.prompt + answer)):
        if not part.isascii() and _SURROGATE.search(part):
            raise InputError(HALF_A_PAIR)
    columns = _columns(episode.row.example, _content).replace(str(Path.cwd()), "")  # It differs between machines.
    digest = hashlib.sha256(columns.encode()).hexdigest()
    fields: dict[str, Any] = {"input": text, "prompt": episode.prompt, "answer": answer, "columns": digest[:16]}
    if not (shown := images_of(episode.prompt)):
        if inputs_repeat:
            fields["variant"] = _columns(episode.row.example, lambda value: type(value).__name__)
    elif inputs_repeat or not episode.hosted.images(episode.row):
        # An image that the code draws may differ each time, so the columns that it is drawn from tell rows apart.
        fields["variant"] = digest
    if earlier := episode.hosted.earlier_turns(episode.row):
        fields["earlier_turns"] = earlier
    if episode.tools:
        fields["tools"] = episode.tools
    if has_more:
        fields["remark"] = "what follows the assistant's last turn is not used"
    if not ((text or shown) and episode.prompt):
        fields["flaw"] = "empty input"
    return fields


def _columns(example: Any, default: Callable[[Any], str]) -> str:
    columns = {key: value for key, value in getattr(example, "record", {}).items() if key != "id"}
    held = [getattr(example, "output", None), getattr(example, "metadata", None), sorted(columns.items(), key=str)]
    return json.dumps(held, default=default, skipkeys=True)


def _content(value: Any) -> str:
    """Of a file's bytes, a PIL image or an array. A path stands for itself."""
    if isinstance(value, Path):
        return str(value)
    data = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else type(value).__name__
