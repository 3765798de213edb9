"""Tells a failure that an answer causes from one of the scorer's own. The first is the answer's to pay for.

An answer is to blame if it fails again just after another answer to the same row has been scored.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from typing import NamedTuple, TypeVar

from flash.common.tracebacks import exception_of, is_outage
from flash.core.errors import InputError
from flash.core.messages import Message, Reply
from flash.data.task import EpisodeSession, Example, Score, Task, made_up_turn
from flash.train.reporter import Reporter
from flash.train.rollouts.episode import Episode

T = TypeVar("T")
R = TypeVar("R")
Script = list[tuple[Reply, list[int]]]
"""The assistant's turns of an episode, each with its tokens."""

MOST_CONTROLS = 4
# Tried where a row has no reference, and no answer has been scored yet.
MADE_UP_ANSWERS = ("1", "{}")


class _Replayed(NamedTuple):
    score: Score
    is_faithful: bool = False
    """Whether the environment said what it had said before, so that the score is that of the same episode."""


class FailureAttribution:
    """Replays failed episodes beside answers that are known to score."""

    def __init__(self, task: Task, reporter: Reporter) -> None:
        self._task = task
        self._reporter = reporter
        self._scored_script: Script = []
        """Of some answer that could be scored, for rows that have none of their own."""

    def assign(self, episodes: Sequence[Episode]) -> None:
        """Gives the lowest score to the answers that are to blame, and a second chance to the others."""
        scored = [episode for episode in episodes if episode.score.value is not None and episode.turns]
        self._scored_script = _script(scored[0]) if scored else self._scored_script
        failed = [episode for episode in episodes if episode.raised and episode.turns]
        if not failed:
            return
        rows: dict[int, list[Episode]] = defaultdict(list)
        for episode in episodes:
            rows[episode.row.example.number].append(episode)

        suspects = failed
        if self._task.scores_groups:  # One answer has failed its whole group.
            suspects = self._retry(failed)
        # A judge that is down fails every answer but those that the reward settles without it, so it could pass.
        suspects = [episode for episode in suspects if not is_outage(_kind(episode.score))]
        numbers = list(dict.fromkeys(episode.row.example.number for episode in suspects))
        working = dict(zip(numbers, self._map(self._can_score, [rows[number] for number in numbers]), strict=True))
        suspects = [episode for episode in suspects if working[episode.row.example.number]]

        kinds = {id(episode): _kind(episode.score) for episode in suspects}
        repeaters = self._retry(suspects)
        # An error that has come and gone for one answer is the scorer's own, also where it came twice.
        flaky = {kinds[id(episode)] for episode in suspects if not episode.raised}
        culprits = [episode for episode in repeaters if _kind(episode.score) == kinds[id(episode)] not in flaky]
        if self._task.scores_groups:
            numbers = list(dict.fromkeys(episode.row.example.number for episode in failed))
            self._map(self._score_together, [rows[number] for number in numbers])
        _charge(culprits, episodes)

    def is_answers_fault(self, episode: Episode) -> bool:
        """For one that has failed, while others are still under way."""
        if not (episode.raised and episode.turns) or is_outage(_kind(episode.score)):
            return False
        return self._map(self._can_score, [[episode]])[0]

    def score_by_now(self, answers: Sequence[tuple[Example, list[Message]]]) -> list[bool]:
        """For answers that were blamed earlier, each given as the messages after its prompt."""
        return self._map(lambda answer: self._scores(answer[0], _script_of(answer[1])), answers)

    def _retry(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Each alone. Returns those that fail again."""
        for episode, again in zip(episodes, self._map(self._play_again, episodes), strict=True):
            episode.raised = isinstance(again, InputError)
            if isinstance(again, InputError):
                episode.settle(Score(None, str(again)))
            elif again.is_faithful:
                episode.settle(again.score)
        return [episode for episode in episodes if episode.raised]

    def _play_again(self, episode: Episode) -> _Replayed | InputError:
        with closing(self._task.session(episode.row.example)) as session:
            try:
                messages = _play(session, _script(episode))
                score = self._task.score([session])[0] if self._is_scored(episode.row.example) else Score(None)
            except InputError as error:
                return error
        return _Replayed(score, episode.is_complete and messages == episode.messages)

    def _can_score(self, group: Sequence[Episode]) -> bool:
        example = group[0].row.example
        own = [_script(episode) for episode in group if episode.score.value is not None and episode.turns]
        reference = _script_of(example.answer)
        made_up = [[made_up_turn({"role": "assistant", "content": text})] for text in MADE_UP_ANSWERS]
        controls = [script for script in [*own[:1], reference, self._scored_script, *made_up] if script]
        return any(self._scores(example, script) for script in controls[:MOST_CONTROLS])

    def _scores(self, example: Example, script: Script) -> bool:
        with closing(self._task.session(example)) as session:
            try:
                _play(session, script)
                return not self._is_scored(example) or self._task.score([session])[0].value is not None
            except InputError:
                return False

    def _score_together(self, group: Sequence[Episode]) -> None:
        """A reward that takes a group may rank its answers, so their scores alone would mean something else."""
        others = [episode for episode in group if not episode.raised and not episode.score.error]
        if len(others) < 2:
            return
        with ExitStack() as stack:
            sessions = [stack.enter_context(closing(self._task.session(one.row.example))) for one in others]
            try:
                for session, episode in zip(sessions, others, strict=True):
                    _play(session, _script(episode))
                scores = self._task.score(sessions)
            except InputError as error:
                scores = [Score(None, str(error))] * len(others)
        for episode, score in zip(others, scores, strict=True):
            episode.settle(score)

    def _is_scored(self, example: Example) -> bool:
        return self._task.has_reward or bool(example.suite)

    def _map(self, call: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(max(1, self._task.concurrency)) as pool:
            futures = [pool.submit(call, item) for item in items]
            while wait(futures, timeout=1).not_done:
                self._reporter.tick()
        return [future.result() for future in futures]


def _charge(culprits: Sequence[Episode], episodes: Sequence[Episode]) -> None:
    lowest = min([0.0, *(episode.score.value for episode in episodes if episode.score.value is not None)])
    turn_rewards = [reward for episode in episodes for reward in episode.score.turns or ()]
    for episode in culprits:
        turns = [min(0.0, *turn_rewards)] * len(episode.turns) if turn_rewards else None
        episode.score = Score(lowest, episode.score.error, turns, crashed=True)


def _play(session: EpisodeSession, script: Script) -> list[Message]:
    messages = list(session.start().prompt)
    for reply, tokens in script:
        step = session.step(reply, tokens)
        messages += [reply.message, *step.messages]
        if step.done:
            break
    return messages


def _script(episode: Episode) -> Script:
    return [(turn.reply, turn.completion.tokens) for turn in episode.turns]


def _script_of(messages: Sequence[Message]) -> Script:
    return [made_up_turn(message) for message in messages if message["role"] == "assistant"]


def _kind(score: Score) -> str:
    return exception_of(score.error or "")
