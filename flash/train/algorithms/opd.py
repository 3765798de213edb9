"""On-policy distillation: each sampled token is weighted by the teacher's log-prob minus the student's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

from flash.core.sample import Sample, joined
from flash.core.spec import TrainSpec
from flash.engine.crew import ALONE, Crew
from flash.engine.forward import Forward
from flash.train.algorithms import Batch, Early
from flash.train.algorithms.weighing import play_and_weigh
from flash.train.episode import Episode, rollout_metrics
from flash.train.rollouts import Rollouts, Rules
from flash.train.rows import Row


class _Weighed(NamedTuple):
    samples: list[Sample]
    leads: list[float]
    turns: int
    """How many are distilled."""


@dataclass
class Opd:
    """A reward plays no part in the update; it is scored to be watched."""

    train: TrainSpec
    rollouts: Rollouts
    teacher: Forward
    crew: Crew = ALONE

    def batch(self, rows: Sequence[Row], seed: int, early: Early | None = None) -> Batch:
        rules = Rules(self.train.max_completion_tokens, self.train.temperature, self.train.group_size, True)
        episodes, groups = play_and_weigh(self.rollouts, rows, rules, seed, self._weigh, early)
        samples, leads = [x for group in groups for x in group.samples], [x for group in groups for x in group.leads]
        if not samples:
            self.rollouts.reporter.warn_once(
                "a step had nothing to distil: every answer was cut off, empty or garbled. "
                "If this goes on, raise train.max_completion_tokens or start from an SFT run"
            )
        metrics = rollout_metrics(episodes, self.rollouts.task.multi_turn)
        metrics["kl"] = -fmean(leads) if leads else None
        metrics["not_distilled"] = sum(len(e.turns) for e in episodes) - sum(group.turns for group in groups)
        metrics["groups_without_signal"] = sum(not group.turns for group in groups)
        return Batch(samples, metrics, episodes)

    def _weigh(self, groups: list[list[Episode]]) -> list[_Weighed]:
        # The teacher also reads what will not be distilled: over the rest alone, the KL estimate would be too low.
        graded = [[group[index] for index in readable_by(self.teacher, group)] for group in groups]
        read = [sample for group in graded for episode in group for sample in episode.samples()]
        scores = self.crew.token_logprobs(self.teacher, read, self.train.temperature) if read else ()
        taught = chain.from_iterable(scores)
        return [self._against(taught, group) for group in graded]

    def _against(self, taught: Iterator[float], group: list[Episode]) -> _Weighed:
        samples, leads, distilled = [], [], 0
        for episode in group:
            turns = []
            for turn in episode.turns:
                ours = turn.completion.logprobs
                lead = [teacher - student for teacher, student in zip(islice(taught, len(ours)), ours, strict=True)]
                leads += lead
                if turn.is_whole:
                    turns.append(turn.sample([self.train.kl_penalty_coef * ahead for ahead in lead]))
            samples += joined(turns)
            distilled += len(turns)
        return _Weighed(samples, leads, distilled)


def readable_by(teacher: Forward, episodes: Sequence[Episode]) -> list[int]:
    """Which episodes have turns, of ids that the teacher has. A student with more padding can sample beyond them."""
    vocabulary = teacher.policy.model.config.get_text_config().vocab_size
    highest = [max((max(turn.completion.tokens) for turn in e.turns), default=vocabulary) for e in episodes]
    return [index for index, token in enumerate(highest) if token < vocabulary]
