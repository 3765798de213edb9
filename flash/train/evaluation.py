"""Measures the policy on the held-out cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from flash.chat.renderer import Renderer
from flash.core.ids import derive_seed
from flash.core.spec import RunSpec
from flash.core.verdict import Outcome
from flash.engine.forward import Forward
from flash.engine.scoring import reverse_kl, token_logprobs
from flash.train.data import Data, Row
from flash.train.reporter import Reporter
from flash.train.rollouts import Rollouts, readable_by

CASES_AT_ONCE = {"cpu": 64, "cuda": 512}
# Both models' states are held for these, and on the reference path states are whole logits.
KL_CASES_AT_ONCE = 16


def answer_limit(spec: RunSpec, data: Data, renderer: Renderer) -> int:
    """How many tokens a sampled answer may have."""
    if spec.has_rollouts:
        return spec.train.max_completion_tokens
    if not (spec.has_reward and data.held_out):
        return 0
    answered = [row for row in data.held_out if row.example.answer] or data.rows
    longest = max(len(row.samples[-1].tokens) - len(row.prompt) for row in answered)
    room = (renderer.positions or math.inf) - max(len(row.prompt) for row in data.held_out)
    # An answer much longer than every reference cannot match one exactly. Other rewards accept a sentence around it.
    slack = 4 if spec.environment.reward == "exact" else 64
    return int(max(1, min(longest * 1.25 + slack, room)))


@dataclass
class Evaluator:
    spec: RunSpec
    rows: Sequence[Row]
    answer_tokens: int
    forward: Forward
    teacher: Forward | None
    rollouts: Rollouts | None
    reporter: Reporter

    @property
    def metric(self) -> str:
        if self.spec.has_reward:
            return self.spec.environment.reward or "reward"
        return "kl" if self.teacher else "loss"

    def measure(self, phase: str) -> list[Outcome]:
        measure = self._reward if self.spec.has_reward else self._kl if self.teacher else self._loss
        size = CASES_AT_ONCE[self.forward.policy.device.type]
        # Cases of like length go together, so that little is padded.
        order = sorted(range(len(self.rows)), key=lambda index: len(self.rows[index].prompt))
        outcomes: list[Outcome] = []
        for start in range(0, len(order), size):
            self.reporter.progress(phase, start, len(order))
            seed = derive_seed(self.spec.seed, "evaluation", start)
            outcomes += measure([self.rows[index] for index in order[start : start + size]], seed)
        cut_off = sum(outcome.cut_off for outcome in outcomes)
        if self.metric != "exact" and 4 * cut_off > len(outcomes):
            self.reporter.warn(
                f"{phase}: {cut_off} of {len(outcomes)} answers were cut off at {self.answer_tokens} tokens, "
                "so the verdict partly measures brevity"
            )
        return [outcome for _, outcome in sorted(zip(order, outcomes, strict=True))]

    def _reward(self, rows: list[Row], seed: int) -> list[Outcome]:
        assert self.rollouts
        episodes = self.rollouts.sample(rows, self.answer_tokens, 0.0, seed)
        scores = self.rollouts.score(episodes)
        return [
            Outcome(score=score, answer=episode.text, cut_off=episode.completion.cut_off)
            for episode, score in zip(episodes, scores, strict=True)
        ]

    def _kl(self, rows: list[Row], seed: int) -> list[Outcome]:
        """The teacher's distance, along answers that the student samples."""
        assert self.rollouts and self.teacher
        temperature = self.spec.train.temperature
        episodes = self.rollouts.sample(rows, self.answer_tokens, temperature, seed)
        readable = readable_by(self.teacher, episodes)
        kls: dict[int, float] = {}
        for start in range(0, len(readable), KL_CASES_AT_ONCE):
            chosen = readable[start : start + KL_CASES_AT_ONCE]
            samples = [episodes[index].weighted(1.0) for index in chosen]
            kls.update(zip(chosen, reverse_kl(self.forward, self.teacher, samples, temperature), strict=True))
        return [Outcome(score=_finite(kls.get(at, math.nan)), answer=e.text) for at, e in enumerate(episodes)]

    def _loss(self, rows: list[Row], seed: int) -> list[Outcome]:
        logprobs = iter(token_logprobs(self.forward, [sample for row in rows for sample in row.samples]))
        cases = [[value for values in islice(logprobs, len(row.samples)) for value in values] for row in rows]
        return [Outcome(score=_finite(-sum(values) / len(values))) for values in cases]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
