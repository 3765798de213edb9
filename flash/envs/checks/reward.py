"""Checks a reward on the reference answers and on some wrong ones."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from flash.core.reward_parts import mean_parts
from flash.data.location import SourceLocation
from flash.data.task import Example, Score, Task, TriedAnswer
from flash.envs.checks.report import CheckReport, ProblemCounter

SAMPLED_ROWS = 24
# A quick reward is tried on every reference. A slower one, which may also cost money, gets about this long.
REFERENCE_SECONDS = 4.0
SECONDS_PER_REFERENCE = 3e-5
SAMPLE_SECONDS = 3.0
SLOW_SECONDS = 0.25
LOW_GRADE = 0.5
WRONG = ("", "I do not know.", "lorem ipsum -918273.645 dolor " * 12)
_EMPTY = WRONG.index("")
_WRONG_INDICES = range(len(WRONG) + 1)  # With another row's answer.
# A reward may want the reference in a form that only the prompt spells out.
ANSWER_FORMS = ("<answer>{}</answer>", "\\boxed{{{}}}", "Final answer: {0}\n#### {0}")


class RewardCheck:
    """Finds a reward that fails, hangs, is slow or constant, or scores wrong answers as high as right ones."""

    def __init__(self, task: Task, report: CheckReport, is_trained_on: bool, every_reference: bool) -> None:
        self._task = task
        self._report = report
        self._is_trained_on = is_trained_on
        self._random = random.Random(0)
        self._samples = defaultdict[str | None, list[Example]](list)
        self._seen = 0
        self._seconds_left = math.inf if every_reference else REFERENCE_SECONDS
        self._failures: dict[str | None, ProblemCounter] = defaultdict(ProblemCounter)
        self._declined: dict[str | None, ProblemCounter] = defaultdict(lambda: ProblemCounter(1))
        self._declines_wrong_answers: set[str | None] = set()
        self._calls: dict[str | None, int] = defaultdict(int)
        self._seconds = self._reference_total = 0.0
        self._hung = False
        self._bad_turns = ProblemCounter(1)
        self._bad_parts = ProblemCounter(1)

    def take(self, examples: list[Example]) -> None:
        examples = [example for example in examples if self._task.has_reward or example.suite]
        for example in examples:
            self._sample(example)
        answered = [example for example in examples if example.answer]
        self._report.references += len(answered)
        self._seconds_left += SECONDS_PER_REFERENCE * len(answered)
        if answered and self._seconds_left > 0:
            started = time.monotonic()
            for trial in self._try([(example, []) for example in answered], self._seconds_left):
                self._report.references_scored += 1
                self._reference_total += trial.score.value or 0.0
            self._seconds_left -= time.monotonic() - started

    def conclude(self) -> None:
        report = self._report
        if report.references_scored:
            report.reference_reward = self._reference_total / report.references_scored
        for suite, sample in self._samples.items():
            self._compare_answers(suite, sample)
        for suite in self._calls:
            self._report_unscored(suite)
        for where, message in [*self._bad_turns.entries(), *self._bad_parts.entries()]:
            report.warn(where, message)
        each = self._seconds / max(sum(self._calls.values()), 1)
        if each > SLOW_SECONDS:
            at_once = max(self._task.concurrency, 1)
            report.warn(
                self._task.source,
                f"the reward is slow: {each:.2g} s a call. With {at_once} at once (max_score_concurrency), "
                f"512 answers take at least {each * 512 / at_once:,.0f} s",
            )

    def _report_unscored(self, suite: str | None) -> None:
        failures = self._failures[suite]
        declined = self._declined[suite]
        # One hang ends the check, so it says nothing about the other rows.
        nearly_all = not self._hung and failures.count + declined.count > 0.9 * self._calls[suite]
        for where, message in failures.entries():
            self._report.fail(where, message, stops_training=nearly_all)
        for where, message in declined.entries():
            if nearly_all or suite in self._declines_wrong_answers:
                advice = "a wrong answer needs a low score, and None is for faults that are not the model's"
                self._report.fail(where, f"{message}; {advice}", stops_training=nearly_all)
            else:
                self._report.warn(where, f"{message}, so such an episode is left out")

    def _sample(self, example: Example) -> None:
        """A reservoir sample of the rows, and each suite's first cases."""
        sample = self._samples[example.suite]
        self._seen += 1
        if len(sample) < SAMPLED_ROWS:
            sample.append(example)
        elif not example.suite:
            slot = int(self._random.random() * self._seen)
            if slot < SAMPLED_ROWS:
                sample[slot] = example

    def _try(self, rows: Sequence[tuple[Example, list[str]]], seconds: float) -> list[TriedAnswer]:
        """The trials that gave a score. The others are noted."""
        if self._hung:
            return []
        scored = []
        by_number = {example.number: (example, made_up) for example, made_up in rows}
        for trial in self._task.try_answers(rows, seconds):
            example, made_up = by_number[trial.number]
            self._calls[example.suite] += 1
            self._seconds += trial.seconds
            if trial.score.value is not None:
                scored.append(trial)
                if trial.score.turns == []:
                    problem = "per_turn_rewards is not one finite number for each assistant turn"
                    self._bad_turns.add(example.where, problem)
                if trial.score.parts_problem:
                    self._bad_parts.add(example.where, trial.score.parts_problem)
                continue
            answer = "its reference answer" if trial.answer is None else f"the answer {made_up[trial.answer][:30]!r}"
            if trial.score.is_declined:
                self._declined[example.suite].add(example.where, f"on {answer}, {trial.score.error}")
                continue
            verb = "hangs or crashes" if trial.hung else "fails"
            error = str(trial.score.error)
            message = f"the environment {verb} on {answer}" + ("\n" if "\n" in error else ": ") + error
            self._failures[example.suite].add(example.where, message, error.rpartition("\n")[0] or error)
            self._hung = trial.hung
            if trial.hung:
                break
        return scored

    def _compare_answers(self, suite: str | None, sample: list[Example]) -> None:
        by_row: dict[int, dict[int | None, float]] = defaultdict(dict)
        trials = self._try([(example, _made_up(example, sample)) for example in sample], SAMPLE_SECONDS)
        references = {trial.number: trial.score for trial in trials if trial.answer is None}
        for trial in trials:
            by_row[trial.number][trial.answer] = trial.score.value or 0.0
        wrong = [scores[at] for scores in by_row.values() for at in _WRONG_INDICES if at in scores]
        if not wrong:
            if references:
                self._declines_wrong_answers.add(suite)
            return
        if not suite:
            self._report.wrong_reward = fmean(wrong)
            self._report.reference_parts = mean_parts(score.parts for score in references.values())
            self._report.wrong_parts = mean_parts(one.score.parts for one in trials if one.answer in _WRONG_INDICES)
        name = f"the suite `{suite}`" if suite else "the reward"
        where = SourceLocation(sample[0].where.file) if suite else self._task.source
        answered = [example for example in sample if None in by_row.get(example.number, ())]
        # A model soon learns to say something, so telling that from nothing is no signal.
        levels = [{score for at, score in scores.items() if at != _EMPTY or not answered} for scores in by_row.values()]
        if not answered and any(example.answer for example in sample):
            return  # The references failed, and that has been reported.
        values = set().union(*levels)
        if self._task.is_judged and not answered and max(values) <= LOW_GRADE:
            return  # All the answers that were tried are wrong, and it has said so.
        if values and all(len(level) <= 1 for level in levels):
            gives = f"gives {min(values):g} to every answer" if len(values) == 1 else "does not depend on the answer"
            if not answered and not any(values):
                self._report.warn(where, f"{name} may be constant: it {gives} tried, but no row has a right one to try")
            else:
                # An episode may need more than its row's output to earn anything, so there this proves less.
                hopeless = self._is_trained_on and not suite and not (self._task.multi_turn and not any(values))
                self._report.fail(where, f"{name} is constant: it {gives}, right or wrong", stops_training=hopeless)
        elif not self._task.multi_turn:
            self._compare_references(name, answered, by_row, references)

    def _compare_references(
        self, name: str, rows: list[Example], by_row: dict[int, dict[int | None, float]], references: dict[int, Score]
    ) -> None:
        beaten = []
        for example in rows:
            scores = by_row[example.number]
            best = max(range(len(WRONG)), key=lambda at: scores.get(at, -math.inf))
            if scores.get(best, -math.inf) >= scores[None]:
                beaten.append((example, scores[None], WRONG[best][:30], scores[best]))
        if 4 * len(beaten) > len(rows):
            example, own, text, other = beaten[0]
            reason = references[example.number].reason
            explained = f". Its reason for the reference's score: {reason}" if reason else ""
            self._report.warn(
                example.where,
                f"{name} gives the reference answer {own:g}, and the wrong answer {text!r} {other:g}; "
                f"the reference does no better in {len(beaten)} of the {len(rows)} rows tried{explained}",
            )


def _made_up(example: Example, others: list[Example]) -> list[str]:
    """The wrong answers, then another row's answer, then the reference in other forms."""
    expected = example.expected
    if expected is None:
        return [*WRONG, "Yes. 42"]
    another = next((other.expected for other in others if other.expected not in (None, expected)), None)
    return [*WRONG, another or "Neither.", *(form.format(expected) for form in ANSWER_FORMS)]
