"""Plays given answers through an environment, so that a check can see what its reward makes of them."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from flash.core.messages import Message, Reply, answer_of
from flash.envs.host.calling import describe
from flash.envs.host.episode import Episode
from flash.envs.host.rewards import Scored

MADE_UP_TURNS = 3


@dataclass
class Trials:
    start: Callable[[int], Episode]
    score: Callable[[list[Episode]], list[Scored]]
    in_groups: bool

    def on_row(self, number: int, reference: list[Message], made_up: list[str]) -> Iterator[Any]:
        """For the reference, if there is one, and each made-up answer: its score, and the seconds of one call.

        None is yielded between turns, since the time limit holds for each call and not for their sum.
        """
        scripts = [[message for message in reference if message["role"] == "assistant"]] if reference else []
        scripts += [[{"role": "assistant", "content": text}] * MADE_UP_TURNS for text in made_up]
        for together in [scripts] if self.in_groups and scripts else [[script] for script in scripts]:
            started, episodes = time.monotonic(), []
            try:
                for script in together:
                    episodes.append((yield from self._play(number, script)))
                scores = self.score(episodes)
            except (Exception, SystemExit) as error:
                scores = [(None, describe(error), None)] * len(together)
            seconds = (time.monotonic() - started) / max(1, sum(episode.turns for episode in episodes))
            yield from ((score, seconds) for score in scores)

    def _play(self, number: int, script: list[Message]) -> Generator[None, None, Episode]:
        episode = self.start(number)
        for message in script if episode.multi_turn else script[-1:]:
            text = answer_of(message)
            episode.step(Reply(dict(message), text), list(text.encode()[::4]))  # Stand-ins, about as many as tokens.
            if episode.multi_turn:
                yield None
            if episode.done:
                break
        return episode
