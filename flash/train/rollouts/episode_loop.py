"""Runs episodes between a model and the environment. Each goes at its own pace."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from flash.core.errors import InputError, ScoringError
from flash.data.tables.rows import Row
from flash.data.task import EpisodeSession, LostError, Opening, Score, Step, Task
from flash.train.reporter import Reporter
from flash.train.rollouts.environment_calls import EnvironmentCalls
from flash.train.rollouts.episode import Episode, Turn
from flash.train.rollouts.scorer_failures import FailureAttribution

# A run stops when most of its recent episodes failed. A few must have been tried, unless none has ever worked.
FEWEST_SCORES = 8
# That is judged on whole batches, so that a few bad rows cannot decide it; but a batch of time-outs would take hours.
SLOW_SECONDS = 300
MOST_RESTARTS = 3
# With an environment that answers within this, a sampler that works in batches always forms the same ones.
GATHER_SECONDS = 0.5
OPENING_SECONDS = 5  # The checks have built every prompt once, so these calls are known to be quick.
# An environment that is silent for this long has left the GPU idle.
IDLE_SECONDS = 0.02

OnIdle = Callable[[dict[int, list[Episode]]], bool]
"""Gets the groups that are finished, by number, when the GPU is idle. Says whether it found work in them."""


class Actor(Protocol):
    """What takes the assistant's turns: the policy's sampler, or a deployed model."""

    @property
    def gathering(self) -> bool:
        """As a `Sampler`'s."""

    def ask(self, index: int, episode: Episode) -> bool:
        """Begins the episode's next turn. False if it is to have no more."""

    def step(self) -> dict[int, Turn | InputError]:
        """Works on the open turns for a moment, and returns those that have ended or failed."""


@dataclass
class EpisodeLoop:
    """A group of episodes for each row. Each goes from `_start` through `_answered` and `_stepped` to `_settle`."""

    actor: Actor
    task: Task
    reporter: Reporter
    attribution: FailureAttribution | None
    """With it, the loop gives up once the scorer has been failing for minutes."""
    rows: Sequence[Row]
    group_size: int = 1
    most_open: int | None = None
    """How many episodes may be under way at once, where each is a group of its own. Unset, all."""

    def __post_init__(self) -> None:
        self._calls = EnvironmentCalls(self.task.concurrency)
        self._episodes = [Episode(row) for row in self.rows for _ in range(self.group_size)]
        self._sessions: dict[int, EpisodeSession] = {}
        self._ended: set[int] = set()
        self._outcomes: list[str | None] = []
        self._settled: Counter[int] = Counter()
        self._finished: dict[int, list[Episode]] = {}
        self._restarts: Counter[int] = Counter()
        self._asked = self._turns = self._failures_in_a_row = 0
        self._last_failed: Episode | None = None

    def run(self, on_idle: OnIdle | None = None) -> list[Episode]:
        """In order. One that could not be scored has no score; it is not a zero."""
        started = time.monotonic()
        count = len(self._episodes)
        with closing(self._calls):
            while len(self._outcomes) < count:
                for index in range(len(self._sessions), min(count, len(self._outcomes) + (self.most_open or count))):
                    self._start(index)
                self._advance(on_idle)
                # Waiting counts as progress too, since every call has a time limit of its own.
                self.reporter.tick(f"{len(self._outcomes)}/{count} episodes, {self._turns} turns")
                is_stuck = self._failures_in_a_row >= 2 * FEWEST_SCORES and time.monotonic() - started > SLOW_SECONDS
                if is_stuck and self.attribution:
                    if not (self._last_failed and self.attribution.is_answers_fault(self._last_failed)):
                        stop_if_most_failed(self._outcomes)
                    started = time.monotonic()
        self.reporter.tick("")
        return self._episodes

    def _advance(self, on_idle: OnIdle | None) -> None:
        if self._asked:
            self._calls.finish()
        else:
            self._wait(on_idle)
        if self._asked:
            if self.actor.gathering:
                self._calls.gather(GATHER_SECONDS if self._turns else OPENING_SECONDS)
            for index, turn in self.actor.step().items():
                self._answered(index, turn)

    def _wait(self, on_idle: OnIdle | None) -> None:
        """Until the environment answers, or for a second if there is nothing else to do."""
        answered = bool(on_idle) and self._calls.finish(IDLE_SECONDS)
        while on_idle and not answered and on_idle(self._finished):
            answered = self._calls.finish()
        if not answered:
            self._calls.finish(1)

    def _start(self, index: int) -> None:
        self._sessions[index] = self.task.session(self._episodes[index].row.example)
        self._calls.begin(self._sessions[index].start, partial(self._opened, index), partial(self._failed, [index]))

    def _opened(self, index: int, opening: Opening) -> None:
        episode = self._episodes[index]
        episode.messages = list(opening.prompt)
        episode.prompt_length = len(opening.prompt)
        episode.tools = opening.tools
        self.actor.ask(index, episode)
        self._asked += 1

    def _answered(self, index: int, turn: Turn | InputError) -> None:
        self._asked -= 1
        if isinstance(turn, InputError):
            return self._give_up([index], turn, raised=False)
        episode = self._episodes[index]
        episode.turns.append(turn)
        episode.messages.append(turn.reply.message)
        self._turns += 1
        step = partial(self._sessions[index].step, turn.reply, turn.completion.tokens)
        self._calls.begin(step, partial(self._stepped, index), partial(self._failed, [index]))

    def _stepped(self, index: int, step: Step) -> None:
        episode = self._episodes[index]
        episode.messages += step.messages
        episode.tool_errors += step.tool_errors
        self._failures_in_a_row = 0
        if not step.done and self.actor.ask(index, episode):
            self._asked += 1
        else:
            episode.is_complete = True
            self._end(index)

    def _failed(self, indexes: list[int], error: InputError) -> None:
        if isinstance(error, LostError) and max(self._restarts[index] for index in indexes) < MOST_RESTARTS:
            self.reporter.warn_once("the environment's process hung or died; episodes that it held begin again")
            for index in indexes:
                self._restart(index)
            return
        self._give_up(indexes, error, raised=not isinstance(error, LostError))

    def _give_up(self, indexes: list[int], error: InputError, raised: bool) -> None:
        for index in indexes:
            self._episodes[index].raised = raised
        self._last_failed = self._episodes[indexes[0]]
        self._settle(indexes, [Score(None, str(error))] * len(indexes))
        if indexes[0] not in self._ended:  # Its group may have been waiting for it.
            self._end(indexes[0])

    def _restart(self, index: int) -> None:
        self._sessions[index].close()
        self._episodes[index] = Episode(self._episodes[index].row)
        self._ended.discard(index)
        self._restarts[index] += 1
        self._start(index)

    def _end(self, index: int) -> None:
        task = self.task
        size = self.group_size
        example = self._episodes[index].row.example
        self._ended.add(index)
        first = index - index % size
        together = range(first, first + size) if task.scores_groups else [index]
        unscored = [one for one in together if not self._episodes[one].score.error]
        if not unscored or not self._ended.issuperset(together):
            return
        if not (task.has_reward or example.suite):
            return self._settle(unscored, [Score(None)] * len(unscored))
        self._calls.begin(
            partial(task.score, [self._sessions[one] for one in unscored]),
            partial(self._settle, unscored),
            partial(self._failed, unscored),
            scoring=True,
        )

    def _settle(self, indexes: list[int], scores: list[Score]) -> None:
        for index, score in zip(indexes, scores, strict=True):
            episode = self._episodes[index]
            episode.settle(score)
            self._outcomes.append(episode.score.error)
            self._failures_in_a_row = self._failures_in_a_row + 1 if score.error else 0
            self._sessions[index].close()
            size = self.group_size
            group = index // size
            self._settled[group] += 1
            members = self._episodes[group * size : (group + 1) * size]
            # Where one has raised, the group's scores are not final before the round has ended.
            if self._settled[group] == size and not any(member.raised for member in members):
                self._finished[group] = members


def stop_if_most_failed(outcomes: Sequence[str | None]) -> None:
    """`outcomes` has each episode's error, or None."""
    errors = [error for error in outcomes if error]
    if 2 * len(errors) > len(outcomes):
        raise ScoringError(
            f"scoring failed for {len(errors)} of the last {len(outcomes)} answers. The latest:\n{errors[-1]}"
        )
