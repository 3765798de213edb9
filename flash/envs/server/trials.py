"""Plays given answers through an environment, so that a check can see what its reward makes of them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from flash.core.errors import InputError
from flash.core.messages import Message, Reply, answer_of
from flash.envs.server.episode import EpisodeState
from flash.envs.server.rewards import Scored
from flash.envs.server.user_calls import describe

MADE_UP_TURNS = 3


@dataclass
class Trials:
    start: Callable[[int], EpisodeState]
    score: Callable[[list[EpisodeState]], list[Scored]]
    in_groups: bool

    def on_row(self, number: int, has_reference: bool, made_up: list[str]) -> Iterator[Any]:
        """For the reference, if there is one, and each made-up answer: its score, and the seconds of one call.

        None is yielded between turns, since the time limit holds for each call and not for their sum.
        """
        answers = [*[None] * has_reference, *made_up]
        for together in [answers] if self.in_groups and answers else [[answer] for answer in answers]:
            started = time.monotonic()
            episodes = []
            calls = 0
            try:
                for answer in together:
                    episodes.append(episode := self.start(number))
                    for message in _script(episode, answer):
                        said, _, failures = episode.step(*made_up_turn(message))
                        if failures and answer is None and not _expects_errors(episode):
                            errors = [one["content"] for one in said if one["content"].startswith("Error: ")]
                            raise InputError(f"a tool failed on the reference's own call: {errors[0]}")
                        if episode.hosted.multi_turn:
                            calls += 1
                            yield None
                        if episode.done:
                            break
                scores = self.score(episodes)
            except (Exception, SystemExit) as error:
                scores = [Scored(None, describe(error))] * len(together)
            seconds = (time.monotonic() - started) / (calls + 1)
            for score in scores:
                yield score, seconds


def made_up_turn(message: Message) -> tuple[Reply, list[int]]:
    """A message that no model sampled, as a reply with about as many ids as it would have tokens."""
    text = answer_of(message)
    return Reply(message, text), list(text.encode()[::4])


def _script(episode: EpisodeState, answer: str | None) -> list[Message]:
    """The assistant's turns: a made-up answer several times over, or else those of the reference."""
    if answer is not None:
        return [{"role": "assistant", "content": answer} for _ in range(MADE_UP_TURNS)]
    turns = [message for message in episode.reference[0] if message["role"] == "assistant"]
    return turns if episode.hosted.multi_turn else turns[-1:]


def _expects_errors(episode: EpisodeState) -> bool:
    """Whether the reference shows a recovery from a failed call."""
    return any(one["role"] == "tool" and "error" in one["content"].casefold() for one in episode.reference[0])
