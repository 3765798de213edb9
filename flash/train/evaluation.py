"""Measures the policy on the held-out cases, and on the suites of an `evaluations.py`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from flash.chat.vocabulary import Translator
from flash.core.ids import derive_seed
from flash.core.judging import judge
from flash.core.messages import answer_of
from flash.core.spec import RunSpec
from flash.core.verdict import Case, Outcome, Verdict
from flash.engine.crew import Crew
from flash.engine.forward import Forward
from flash.plan.memory import KL_CASES_AT_ONCE
from flash.train.data import Data
from flash.train.episode import Episode
from flash.train.reporter import Reporter
from flash.train.rollouts import Rollouts, Rules
from flash.train.rows import Row
from flash.train.teacher_api.teacher import ApiTeacher
from flash.train.teaching import Teacher, Teaching, mean_kl, readable_by, without_forced

CASES_AT_ONCE = {"cpu": 64, "cuda": 512}

Outcomes = dict[int, Outcome]
"""By the example's number."""


@dataclass
class Evaluator:
    spec: RunSpec
    data: Data
    answer_tokens: int
    forward: Forward
    teacher: Teacher | None
    rollouts: Rollouts | None
    reporter: Reporter
    crew: Crew
    translator: Translator | None = None

    @property
    def metric(self) -> str:
        if self.data.has_reward:
            return self.spec.environment.reward or "reward"
        return "kl" if self.teacher else "loss"

    def measure(self, phase: str) -> Outcomes:
        outcomes = self._measure(phase, self.data.held_out, self._own_measure)
        for name, rows in self.data.suites.items():
            outcomes |= self._measure(f"{phase}, suite {name}", rows, self._reward)
        return outcomes

    def score_choosing_cases(self) -> list[float | None]:
        """In the midst of training, so it is no phase of its own."""
        return [one.score for one in self._measure(None, self.data.choosing, self._own_measure).values()]

    def judge(self, before: Outcomes, after: Outcomes) -> tuple[Verdict | None, list[Case]]:
        """The verdict on the held-out cases, or else on the first suite, with the other suites' inside it."""
        verdicts, every_case = [], []
        for suite, rows in [(None, self.data.held_out), *self.data.suites.items()]:
            cases = [
                Case(input=e.input, expected=e.expected, suite=suite, before=before[e.number], after=after[e.number])
                for e in (row.example for row in rows)
                if e.number in before
            ]
            every_case += cases
            if verdict := judge(f"suite {suite}" if suite else self.metric, cases):
                verdicts.append(verdict)
            elif rows:
                subject = f"the suite `{suite}` has" if suite else "there is"
                self.reporter.warn(f"{subject} no verdict: fewer than two held-out cases could be scored both times")
        return verdicts[0].model_copy(update={"suites": verdicts[1:]}) if verdicts else None, every_case

    def _own_measure(self, rows: list[Row], seed: int) -> list[Outcome]:
        return (self._reward if self.data.has_reward else self._kl if self.teacher else self._loss)(rows, seed)

    def _measure(
        self, phase: str | None, rows: Sequence[Row], measure: Callable[[list[Row], int], list[Outcome]]
    ) -> Outcomes:
        size = CASES_AT_ONCE[self.forward.policy.device.type]
        rows = sorted(rows, key=lambda row: len(row.prompt))  # Like lengths go together, so that little is padded.
        outcomes: list[Outcome] = []
        for start in range(0, len(rows), size):
            self.reporter.progress(phase, start, len(rows)) if phase else self.reporter.tick()
            outcomes += measure(rows[start : start + size], derive_seed(self.spec.seed, "evaluation", start))
        cut_off = sum(outcome.cut_off for outcome in outcomes)
        if phase and self.metric != "exact" and 4 * cut_off > len(outcomes):
            self.reporter.warn(
                f"{phase}: {cut_off} of {len(outcomes)} answers were cut off at {self.answer_tokens} tokens, "
                "so the verdict partly measures brevity"
            )
        return {row.example.number: outcome for row, outcome in zip(rows, outcomes, strict=True)}

    def _reward(self, rows: list[Row], seed: int) -> list[Outcome]:
        assert self.rollouts
        episodes = self.rollouts.play(rows, Rules(self.answer_tokens, 0.0), seed)
        return [_outcome(episode, episode.score.value, episode.cut_off) for episode in episodes]

    def _kl(self, rows: list[Row], seed: int) -> list[Outcome]:
        """The teacher's distance, along answers that the student samples."""
        assert self.rollouts and self.teacher
        # An API scores at no other temperature.
        temperature = 1.0 if isinstance(self.teacher, ApiTeacher) else self.spec.train.temperature
        episodes = self.rollouts.play(rows, Rules(self.answer_tokens, temperature, whole_turns_only=True), seed)
        if self.translator or isinstance(self.teacher, ApiTeacher):  # Only what was sampled can be compared.
            found = map(mean_kl, Teaching(self.teacher, self.translator, self.crew, temperature).mark(episodes))
            return [_outcome(episode, kl and _finite(kl)) for episode, kl in zip(episodes, found, strict=True)]
        scored = {index: without_forced(episodes[index].samples()) for index in readable_by(self.teacher, episodes)}
        readable = [index for index, samples in scored.items() if samples]
        kls: dict[int, float] = {}
        for start in range(0, len(readable), KL_CASES_AT_ONCE):
            chosen = {index: scored[index] for index in readable[start : start + KL_CASES_AT_ONCE]}
            every = [sample for samples in chosen.values() for sample in samples]
            means = iter(self.crew.reverse_kl(self.forward, self.teacher, every, temperature))
            for index, samples in chosen.items():
                kls[index] = fmean(list(islice(means, len(samples))), [len(sample.trained) for sample in samples])
        return [_outcome(episode, _finite(kls.get(index, math.nan))) for index, episode in enumerate(episodes)]

    def _loss(self, rows: list[Row], seed: int) -> list[Outcome]:
        logprobs = iter(self.crew.token_logprobs(self.forward, [sample for row in rows for sample in row.samples]))
        cases = [[value for values in islice(logprobs, len(row.samples)) for value in values] for row in rows]
        return [Outcome(score=_finite(-sum(values) / len(values))) for values in cases]


def _outcome(episode: Episode, score: float | None, cut_off: bool = False) -> Outcome:
    answer = answer_of(episode.turns[-1].reply.message) if episode.turns else None
    played = episode.played
    return Outcome(score=score, answer=answer, cut_off=cut_off, messages=played if len(played) > 1 else None)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
