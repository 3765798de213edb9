"""The environment server's RPC methods."""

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
from flash.core.messages import Message, Reply, images_of
from flash.core.wording import HALF_A_PAIR
from flash.data.formats.columns import NoColumnError
from flash.data.formats.ratings import RejectedError
from flash.data.task import made_up_turn
from flash.envs.datasets import use_encodings
from flash.envs.server.adapter import EnvironmentAdapter
from flash.envs.server.catalog import Catalog
from flash.envs.server.episode import EpisodeState
from flash.envs.server.rewards import Scored, Scorer
from flash.envs.server.user_code import build, describe, find_factory, parameters_of, unread_parameters

MADE_UP_TURNS = 3

PRINTING_ROWS = 5
_NOWHERE = Path(os.devnull).open("w")  # noqa: SIM115
_SURROGATE = re.compile("[\ud800-\udfff]")


class Handlers:
    """Each public method answers the request of its name."""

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
        factory = find_factory(entry)
        environment = build(factory, entry.name, params, settings["offered"])
        self._adapter = EnvironmentAdapter(environment, entry, settings)
        self._scorer = Scorer(self._adapter)
        self._catalog = Catalog(self._adapter, entry, settings, "split" in parameters_of(factory)[0])
        return {
            "has_reward": self._scorer.exists,
            "multi_turn": self._adapter.multi_turn,
            "image_observations": self._adapter.image_observations,
            "scores_groups": self._scorer.takes_groups,
            "concurrency": self._adapter.concurrency,
            "unread_parameters": unread_parameters(factory, params, entry.parent),
            "wants_files": self._catalog.wants_files,
        }

    def take_rows(self, spools: dict[str, tuple[str, list[str]]]) -> tuple[int, int | None]:
        """Returns how many rows there are, cases included, and a hash of those that the user's code made."""
        self._catalog.complete(spools)
        gc.freeze()  # Or each collection would walk through all of the rows.
        gc.set_threshold(50_000)
        random.seed()
        self._inputs_repeat = self._catalog.has_mostly_one_input()
        return len(self._catalog), self._catalog.fingerprint()

    def examples(self, first: int, limit: int) -> Iterator[Any]:
        self._unplayed = {}
        for number in range(first, min(first + limit, len(self._catalog))):
            section, index, raw = self._catalog.find(number)
            fields: dict[str, Any] = {"input": "", "prompt": [], "answer": []}
            if section.held_out:
                fields |= {"held_out": True, "suite": section.suite and section.suite.name}
            try:
                episode = EpisodeState(self._adapter, self._catalog.adapt(section, index, raw))
                self._unplayed[number] = episode
                fields |= _describe(episode, self._inputs_repeat)
            except NoColumnError as error:
                fields |= {"drop_reason": "empty input"} if index else {"fault": str(error)}
            except RejectedError as error:
                fields["drop_reason"] = str(error)
            except InputError as error:
                fields["fault"] = str(error)
            except Exception as error:
                fields["fault"] = f"the environment failed on this row\n{describe(error)}"
            yield raw.where, fields

    def locate(self, number: int) -> Any:
        return self._catalog.find(number)[2].where

    def start(self, key: int, number: int) -> Any:
        episode = EpisodeState(self._adapter, self._catalog.row(number))
        self._episodes[key] = episode
        return episode.prompt, episode.tools

    def step(self, key: int, turn: list[Any]) -> Any:
        return self._episodes[key].step(Reply(**turn[0]), turn[1])

    def score(self, keys: list[int]) -> list[Scored]:
        return self._score([self._episodes[key] for key in keys])

    def drop(self, key: int) -> None:
        self._episodes.pop(key, None)

    def try_answers(self, rows: list[tuple[int, list[str | None]]], seconds: float) -> Iterator[Any]:
        """For each answer to each row, where None is its reference: the score, and the seconds of one call."""
        deadline = time.monotonic() + seconds
        for number, answers in rows:
            groups = [answers] if self._scorer.takes_groups and answers else [[answer] for answer in answers]
            # A reward that prints would bury the report.
            with contextlib.redirect_stdout(sys.stdout if next(self._tried) < PRINTING_ROWS else _NOWHERE):
                for group in groups:
                    yield from self._try_group(number, group)
            if time.monotonic() > deadline:
                return

    def _try_group(self, number: int, answers: list[str | None]) -> Iterator[Any]:
        """None is yielded between turns, since the time limit holds for each call and not for their sum."""
        started = time.monotonic()
        episodes = []
        calls = 0
        try:
            for answer in answers:
                episode = self._unplayed.pop(number, None) or EpisodeState(self._adapter, self._catalog.row(number))
                episodes.append(episode)
                for message in _script(episode, answer):
                    reply, tokens = made_up_turn(message)
                    said, _, failures = episode.step(reply, tokens)
                    if failures and answer is None and not _expects_errors(episode):
                        errors = [one["content"] for one in said if one["content"].startswith("Error: ")]
                        raise InputError(f"a tool failed on the reference's own call: {errors[0]}")
                    if self._adapter.multi_turn:
                        calls += 1
                        yield None
                    if episode.done:
                        break
            scores = self._score(episodes)
        except (Exception, SystemExit) as error:
            scores = [Scored(None, describe(error))] * len(answers)
        seconds = (time.monotonic() - started) / (calls + 1)
        for score in scores:
            yield score, seconds

    def _score(self, episodes: list[EpisodeState]) -> list[Scored]:
        suite = episodes[0].row.suite
        return [suite.score(episode) for episode in episodes] if suite else self._scorer.score(episodes)


def _describe(episode: EpisodeState, inputs_repeat: bool) -> dict[str, Any]:
    text = episode.adapter.input(episode.row)
    answer, has_more = episode.reference
    for piece in (text, *(message["content"] for message in episode.prompt + answer)):
        if not piece.isascii() and _SURROGATE.search(piece):
            raise InputError(HALF_A_PAIR)
    columns = _columns(episode.row.example, _content).replace(str(Path.cwd()), "")  # It differs between machines.
    digest = hashlib.sha256(columns.encode()).hexdigest()
    fields: dict[str, Any] = {"input": text, "prompt": episode.prompt, "answer": answer, "columns": digest[:16]}
    shown = images_of(episode.prompt)
    if not shown:
        if inputs_repeat:
            fields["variant"] = _columns(episode.row.example, lambda value: type(value).__name__)
    elif inputs_repeat or not episode.adapter.images(episode.row):
        # An image that the code draws may differ each time, so the columns that it is drawn from tell rows apart.
        fields["variant"] = digest
    if earlier := episode.adapter.earlier_turns(episode.row):
        fields["earlier_turns"] = earlier
    if episode.tools:
        fields["tools"] = episode.tools
    if has_more:
        fields["warning"] = "what follows the assistant's last turn is not used"
    if not ((text or shown) and episode.prompt):
        fields["drop_reason"] = "empty input"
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


def _script(episode: EpisodeState, answer: str | None) -> list[Message]:
    """The assistant's turns: a made-up answer several times over, or else those of the reference."""
    if answer is not None:
        return [{"role": "assistant", "content": answer} for _ in range(MADE_UP_TURNS)]
    turns = [message for message in episode.reference[0] if message["role"] == "assistant"]
    return turns if episode.adapter.multi_turn else turns[-1:]


def _expects_errors(episode: EpisodeState) -> bool:
    """Whether the reference shows a recovery from a failed call."""
    return any(one["role"] == "tool" and "error" in one["content"].casefold() for one in episode.reference[0])
