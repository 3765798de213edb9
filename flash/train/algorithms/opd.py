"""On-policy distillation: each sampled token is weighted by the teacher's log-prob minus the student's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from flash.chat.vocabulary import Translator
from flash.core.sample import Sample, joined
from flash.data.tokenizing import Row
from flash.engine.backend import ALONE, Crew
from flash.engine.forward.base import Forward
from flash.spec.schema import TrainSpec
from flash.train.algorithms import Batch, Early
from flash.train.algorithms.weighing import play_and_weigh
from flash.train.rollouts.episode import Episode, rollout_metrics
from flash.train.rollouts.generator import RolloutConfig, RolloutGenerator
from flash.train.teachers.api.teacher import ApiTeacher
from flash.train.teachers.scoring import Marks, Teacher, Teaching, mean_kl


class _Weighed(NamedTuple):
    samples: list[Sample]
    marks: list[Marks]
    turns: int
    """How many are distilled."""


@dataclass
class Opd:
    """A reward plays no part in the update; it is scored to be watched."""

    train: TrainSpec
    rollouts: RolloutGenerator
    teacher: Teacher
    crew: Crew = ALONE
    translator: Translator | None = None
    """For a teacher with another tokenizer."""
    student: Forward | None = None

    def batch(self, rows: Sequence[Row], seed: int, early: Early | None = None) -> Batch:
        rules = RolloutConfig(self.train.max_completion_tokens, self.train.temperature, self.train.group_size, True)
        meter = self.teacher.meter if isinstance(self.teacher, ApiTeacher) else None
        spent = meter.spent if meter else 0
        episodes, groups = play_and_weigh(self.rollouts, rows, rules, seed, self._weigh, early)
        samples, marks = [x for group in groups for x in group.samples], [x for group in groups for x in group.marks]
        if not samples:
            too_long = ", or too long for the teacher" if self.translator or meter else ""
            forced = ", or left no choice by train.structured_outputs" if self.train.structured_outputs else ""
            self.rollouts.reporter.warn_once(
                f"a step had nothing to distil: every answer was cut off, empty or garbled{too_long}{forced}. "
                "If this goes on, raise train.max_completion_tokens or start from an SFT run"
            )
        metrics = rollout_metrics(episodes, self.rollouts.task.multi_turn)
        metrics["kl"] = mean_kl(marks)
        metrics["not_distilled"] = sum(len(e.turns) for e in episodes) - sum(group.turns for group in groups)
        metrics["groups_without_signal"] = sum(not group.turns for group in groups)
        if meter:
            metrics["teacher_usd"] = meter.spent - spent
        if self.translator or meter:
            tokens = sum(one.tokens for one in marks)
            metrics["aligned"] = sum(one.aligned for one in marks) / tokens if tokens else None
        return Batch(samples, metrics, episodes)

    def _weigh(self, groups: list[list[Episode]]) -> list[_Weighed]:
        # The teacher also reads what will not be distilled: over the rest alone, the KL estimate would be too low.
        teaching = Teaching(self.teacher, self.translator, self.crew, self.train.temperature, self.student)
        marks = iter(teaching.mark([episode for group in groups for episode in group]))
        return [self._distil(group, list(islice(marks, len(group)))) for group in groups]

    def _distil(self, group: list[Episode], marks: list[list[Marks]]) -> _Weighed:
        samples, distilled = [], 0
        for episode, of_turns in zip(group, marks, strict=True):
            episode.kl = mean_kl(of_turns)
            turns = [
                turn.sample([self.train.kl_penalty_coef * lead for lead in one.leads])
                for turn, one in zip(episode.turns, of_turns, strict=True)
                if turn.is_whole and one.aligned
            ]
            samples += joined(turns)
            distilled += len(turns)
        return _Weighed(samples, [one for of_turns in marks for one in of_turns], distilled)
