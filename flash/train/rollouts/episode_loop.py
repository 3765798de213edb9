"""Runs episodes between a model and the environment. Each goes at its own pace."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol

from flash.core.errors import InputError, ScoringError
from flash.data.tables.rows import Row
from flash.data.task import EpisodeSession, LostError, Opening, Score, Step, Task
from flash.train.reporter import Reporter
from flash.train.rollouts.environment_calls import EnvironmentCalls
from flash.train.rollouts.episode import Episode, Round, Turn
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
Reader = Callable[[list[Episode]], Future[None]]
"""Begins to work on a scored group in another thread. The group is finished when that is."""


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
    group_size: int = 1
    most_open: int | None = None
    """How many episodes may be under way at once, where each is a group of its own. Unset, all."""
    most_turns: int = 0
    """The groups of later rounds are begun while fewer turns than this are under way."""
    reader: Reader | None = None

    def __post_init__(self) -> None:
        self._calls = EnvironmentCalls(self.task.concurrency)
        self._episodes: dict[int, Episode] = {}
        """Those of the round at hand and of later ones, by an index that counts on from round to round."""
        self._round = range(0)
        self._begun = 0
        self._sessions: dict[int, EpisodeSession] = {}
        self._ended: set[int] = set()
        self._settled: set[int] = set()
        self._outcomes: list[str | None] = []
        """Those of the round at hand."""
        self._being_read: set[int] = set()
        self._finished: dict[int, list[Episode]] = {}
        """These two hold groups, each by the index of its first episode."""
        self._restarts: Counter[int] = Counter()
        self._asked = self._turns = self._failures_in_a_row = 0
        self._last_failed: Episode | None = None

    def run(self, rounds: Sequence[Round], on_idle: OnIdle | None = None) -> list[Episode]:
        """The first round's episodes, in order. One that could not be scored has no score; it is not a zero.

        Those of the other rounds fill the room that it leaves. The next call must bring these rounds again.
        """
        self._take_on(rounds)
        started = time.monotonic()
        count = len(self._round)
        while len(self._outcomes) < count or any(first in self._round for first in self._being_read):
            self._begin_more()
            self._advance(on_idle)
            # Waiting counts as progress too, since every call has a time limit of its own.
            self.reporter.tick(f"{len(self._outcomes)}/{count} episodes, {self._turns} turns")
            is_stuck = self._failures_in_a_row >= 2 * FEWEST_SCORES and time.monotonic() - started > SLOW_SECONDS
            if is_stuck and self.attribution:
                if not (self._last_failed and self.attribution.is_answers_fault(self._last_failed)):
                    stop_if_most_failed(self._outcomes)
                started = time.monotonic()
        self.reporter.tick("")
        self._ended.difference_update(self._round)
        self._settled.difference_update(self._round)
        self._finished = {first: group for first, group in self._finished.items() if first not in self._round}
        return [self._episodes.pop(index) for index in self._round]

    def stream(self, rows: Iterable[Row]) -> Iterator[Episode]:
        """In place of `run`: an episode for each row, as each ends. It keeps `most_open` under way, with no rounds."""
        assert self.most_open and self.group_size == 1
        waiting = iter(rows)
        while True:
            for row in islice(waiting, self.most_open - len(self._episodes)):
                self._episodes[self._begun] = Episode(row, number=self._begun)
                self._start(self._begun)
                self._begun += 1
            if not self._episodes:
                return
            self._advance(None)
            self.reporter.tick()
            while self._settled:
                index = self._settled.pop()
                self._ended.discard(index)
                self._finished.pop(index, None)
                yield self._episodes.pop(index)

    def wait_for_calls(self) -> None:
        """Between two runs: until the environment and the reader are doing nothing for later rounds."""
        while not self._calls.have_ended(within=1):
            self.reporter.tick()

    def close(self) -> None:
        self._calls.close()

    def _take_on(self, rounds: Sequence[Round]) -> None:
        index = self._round.stop
        self._round = range(index, index + len(rounds[0].rows) * self.group_size)
        for rows, seed in rounds:
            for number in range(len(rows) * self.group_size):
                if index not in self._episodes:
                    self._episodes[index] = Episode(rows[number // self.group_size], seed, number)
                index += 1
        self._outcomes = [self._episodes[index].score.error for index in self._round if index in self._settled]
        self._turns = 0

    def _begin_more(self) -> None:
        while self._begun in self._episodes:
            if self._begun in self._round:
                is_full = self.most_open and len(self._sessions) >= self.most_open
            else:
                is_full = self._asked + self._calls.turns_open >= self.most_turns
            if is_full:
                return
            for index in self._group_of(self._begun):
                self._start(index)
            self._begun += self.group_size

    def _group_of(self, index: int) -> range:
        first = index - index % self.group_size
        return range(first, first + self.group_size)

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
        while on_idle and not answered and on_idle(self._finished_of_round()):
            answered = self._calls.finish()
        if not answered:
            self._calls.finish(1)

    def _finished_of_round(self) -> dict[int, list[Episode]]:
        own = [group for first, group in self._finished.items() if first in self._round]
        return {group[0].number // self.group_size: group for group in own}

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
        lost = self._episodes[index]
        self._episodes[index] = Episode(lost.row, lost.seed, lost.number)
        self._ended.discard(index)
        self._restarts[index] += 1
        self._start(index)

    def _end(self, index: int) -> None:
        task = self.task
        example = self._episodes[index].row.example
        self._ended.add(index)
        together = self._group_of(index) if task.scores_groups else [index]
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
            self._settled.add(index)
            if index in self._round:
                self._outcomes.append(episode.score.failure)
            self._failures_in_a_row = self._failures_in_a_row + 1 if score.failure else 0
            self._sessions.pop(index).close()
        group = self._group_of(indexes[0])
        members = [self._episodes[index] for index in group]
        # Where one has raised, the group's scores are not final before the round has ended.
        if not self._settled.issuperset(group) or any(member.raised for member in members):
            return
        if not self.reader:
            return self._finish(group)
        self._being_read.add(group.start)
        self._calls.follow(self.reader(members), lambda _: self._finish(group), _raise)

    def _finish(self, group: range) -> None:
        self._being_read.discard(group.start)
        self._finished[group.start] = [self._episodes[index] for index in group]


def _raise(error: InputError) -> None:
    raise error


def stop_if_most_failed(outcomes: Sequence[str | None]) -> None:
    """`outcomes` has each episode's error, or None."""
    errors = [error for error in outcomes if error]
    if 2 * len(errors) > len(outcomes):
        raise ScoringError(
            f"scoring failed for {len(errors)} of the last {len(outcomes)} answers. The latest:\n{errors[-1]}"
        )
