"""On-policy distillation: each sampled token is weighted by the teacher's log-prob minus the student's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean

from flash.core.sample import joined
from flash.core.spec import TrainSpec
from flash.engine.crew import ALONE, Crew
from flash.engine.forward import Forward
from flash.train.algorithms import Batch
from flash.train.episode import Episode, rollout_metrics
from flash.train.rollouts import Rollouts, Rules
from flash.train.rows import Row


@dataclass
class Opd:
    """A reward plays no part in the update; it is scored to be watched."""

    train: TrainSpec
    rollouts: Rollouts
    teacher: Forward
    crew: Crew = ALONE

    def batch(self, rows: Sequence[Row], seed: int) -> Batch:
        size, temperature = self.train.group_size, self.train.temperature
        episodes = self.rollouts.play(rows, Rules(self.train.max_completion_tokens, temperature, size, True), seed)
        # The teacher also reads what will not be distilled: over the rest alone, the KL estimate would be too low.
        graded = readable_by(self.teacher, episodes)
        read = [sample for index in graded for sample in episodes[index].samples()]
        taught = chain.from_iterable(self.crew.token_logprobs(self.teacher, read, temperature) if read else ())
        samples, leads, groups, distilled = [], [], set(), 0
        for index in graded:
            turns = []
            for turn in episodes[index].turns:
                ours = turn.completion.logprobs
                lead = [teacher - student for teacher, student in zip(islice(taught, len(ours)), ours, strict=True)]
                leads += lead
                if turn.is_whole:
                    turns.append(turn.sample([self.train.kl_penalty_coef * ahead for ahead in lead]))
                    groups.add(index // size)
            samples += joined(turns)
            distilled += len(turns)
        if not samples:
            self.rollouts.reporter.warn_once(
                "a step had nothing to distil: every answer was cut off, empty or garbled. "
                "If this goes on, raise train.max_completion_tokens or start from an SFT run"
            )
        metrics = rollout_metrics(episodes, self.rollouts.task.multi_turn)
        metrics["kl"] = -fmean(leads) if leads else None
        metrics["not_distilled"] = sum(len(episode.turns) for episode in episodes) - distilled
        metrics["groups_without_signal"] = len(rows) - len(groups)
        return Batch(samples, metrics, episodes)


def readable_by(teacher: Forward, episodes: Sequence[Episode]) -> list[int]:
    """Which episodes have turns, of ids that the teacher has. A student with more padding can sample beyond them."""
    vocabulary = teacher.policy.model.config.get_text_config().vocab_size
    highest = [max((max(turn.completion.tokens) for turn in e.turns), default=vocabulary) for e in episodes]
    return [index for index, token in enumerate(highest) if token < vocabulary]
