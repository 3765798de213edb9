"""A dataset whose answers a judge scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import cast

from flash.core.audit_record import short_digest
from flash.core.errors import ScoringError
from flash.core.messages import images_of
from flash.data.location import LocatedError
from flash.data.task import EpisodeSession, Example, Score, Task, TriedAnswer
from flash.envs.dataset_task import DatasetTask, OneAnswer
from flash.envs.judge.client import Judge
from flash.envs.judge.grades import JudgeRefusedError, NoGradeError

# Every call is paid for, so a check scores only so many references, and this many wrong answers on so many rows.
TRIED_REFERENCES = 4
TRIED_ROWS = 2
TRIED_ANSWERS = 4
# If the judge grades this, a row's prompt and reference are not why it refuses another answer.
CONTROL_ANSWER = "I do not know."


class JudgedTask(Task):
    """The rows of `rows`, which need no reference. An answer that the judge keeps refusing has crashed the scorer."""

    is_judged = True

    def __init__(self, rows: DatasetTask, judge: Judge, has_reward: bool = True) -> None:
        super().__init__(rows.source.file)
        self._rows = rows
        self._is_deferred = False
        self._references_left = TRIED_REFERENCES
        self.judge = judge
        self.notes = rows.notes
        self.has_reward = has_reward
        self.scores_groups = judge.spec.mode == "rank"
        self.concurrency = judge.spec.concurrency
        # Held-out answers are scored alone in either mode, so the mode plays no part.
        self.scorer = short_digest(repr([judge.api.url, judge.spec.model, judge.spec.rubric]).encode())
        self.is_tried = True
        """Whether the checks may call the judge."""

    def read(self) -> Iterator[Example]:
        for example in self._rows.read():
            if images_of(example.prompt):
                raise LocatedError(example.where, "the row has an image, and a judge is shown only text")
            if example.answer and example.answer[-1].get("weight") == 0:
                example.answer = []  # It is marked as not to train, so it is no reference either.
            yield example

    def session(self, example: Example) -> EpisodeSession:
        return OneAnswer(example)

    def score(self, sessions: Sequence[EpisodeSession]) -> list[Score]:
        """Several are ranked. One alone, as every held-out answer is, gets the rubric's own score."""
        played = cast(Sequence[OneAnswer], sessions)
        if self._is_deferred:
            return [Score(None)] * len(played)
        # Equal answers share a grade, so that the judge's noise is not taken for signal.
        distinct = list(dict.fromkeys(one.response for one in played))
        by_answer = dict(zip(distinct, self._scores(played[0].example, distinct), strict=True))
        return _ranked([by_answer[one.response] for one in played])

    def _scores(self, example: Example, answers: Sequence[str]) -> list[Score]:
        """In one call or, if that fails and the row is not the cause, each alone."""
        try:
            return self._graded(example, answers)
        except NoGradeError as error:
            was_refused = isinstance(error, JudgeRefusedError)
            if (was_refused or len(answers) > 1) and self._second_try(example, CONTROL_ANSWER).value is not None:
                return [self._second_try(example, answer, was_refused) for answer in answers]
            return [Score(None, str(error))] * len(answers)

    def _second_try(self, example: Example, answer: str, was_refused: bool = False) -> Score:
        try:
            return self._graded(example, [answer])[0]
        except NoGradeError as error:
            is_to_blame = was_refused and isinstance(error, JudgeRefusedError)
            return Score(0.0 if is_to_blame else None, str(error), crashed=is_to_blame)

    def _graded(self, example: Example, answers: Sequence[str]) -> list[Score]:
        return [Score(grade.score, reason=grade.reason or None) for grade in self.judge.grade(example, answers)]

    def score_alone(
        self, answers: Sequence[tuple[Example, str]], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[Score]:
        """In order, and as many at once as the judge takes. `on_wait` is called every second meanwhile."""
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            for call in [pool.submit(self.score, [OneAnswer(*answer)]) for answer in answers]:
                while wait([call], timeout=1).not_done:
                    on_wait()
                yield call.result()[0]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Meanwhile, answers get no score and cost nothing."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def try_answers(self, rows: Sequence[tuple[Example, list[str]]], seconds: float) -> Iterator[TriedAnswer]:
        if not self.is_tried:
            return
        if any(made_up for _, made_up in rows):
            rows = rows[:TRIED_ROWS]
        elif math.isfinite(seconds):
            rows = rows[: self._references_left]
            self._references_left -= len(rows)
        trials = [
            (example, index, answer)
            for example, made_up in rows
            for index, answer in [(None, example.expected), *enumerate(made_up[:TRIED_ANSWERS])]
            if answer is not None
        ]
        try:
            scores = list(self.score_alone([(example, answer) for example, _, answer in trials]))
        except ScoringError as error:
            scores = [Score(None, str(error))] * len(trials)
        for (example, index, _), score in zip(trials, scores, strict=True):
            shown = Score(None, score.error) if score.crashed else score  # A check reports a failure, whoever's it is.
            yield TriedAnswer(example.number, index, shown, seconds=0)  # Any judge is slow, and the quote says so.

    def close(self) -> None:
        self.judge.api.close()
        self._rows.close()


def _ranked(scores: list[Score]) -> list[Score]:
    """The share of the other answers that each graded one beats, where a tie is half. One that crashed beats none."""
    grades = [-math.inf if one.crashed else one.value for one in scores if one.value is not None]

    def ranked(score: Score) -> Score:
        if score.value is None or score.crashed:
            return score
        beaten = sum(grade < score.value for grade in grades)
        tied = grades.count(score.value) - 1
        return score._replace(value=(beaten + tied / 2) / (len(grades) - 1), parts={"score": score.value})

    return list(map(ranked, scores)) if len(grades) > 1 else scores
