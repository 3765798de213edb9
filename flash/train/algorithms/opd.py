"""On-policy distillation: each sampled token is weighted by the teacher's log-prob minus the student's."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from flash.core.spec import TrainSpec
from flash.engine.forward import Forward
from flash.engine.scoring import token_logprobs
from flash.train.algorithms import Batch
from flash.train.data import Row
from flash.train.reporter import Reporter
from flash.train.rollouts import Episode, Rollouts, rollout_metrics


@dataclass
class Opd:
    train: TrainSpec
    rollouts: Rollouts
    teacher: Forward
    reporter: Reporter
    has_reward: bool
    """A reward plays no part in the update; it is scored to be watched."""

    def batch(self, rows: Sequence[Row], seed: int) -> Batch:
        size, temperature = self.train.group_size, self.train.temperature
        repeated = [row for row in rows for _ in range(size)]
        episodes = self.rollouts.sample(repeated, self.train.max_completion_tokens, temperature, seed)
        vocabulary = self.teacher.policy.shape.vocabulary
        kept = {index: episode for index, episode in enumerate(episodes) if is_distillable(episode, vocabulary)}
        if not kept:
            self.reporter.warn_once(
                "a step had nothing to distil: every answer was cut off, empty or garbled. "
                "If this goes on, raise train.max_completion_tokens or start from an SFT run"
            )
        taught = token_logprobs(self.teacher, [episode.weighted(0.0) for episode in kept.values()], temperature)
        samples, differences = [], []
        for episode, theirs in zip(kept.values(), taught, strict=True):
            ahead = [teacher - student for teacher, student in zip(theirs, episode.completion.logprobs, strict=True)]
            samples.append(episode.sample([self.train.kl_penalty_coef * difference for difference in ahead]))
            differences += ahead
        metrics = rollout_metrics(episodes, self.rollouts.score(episodes) if self.has_reward else [])
        metrics["kl"] = -fmean(differences) if differences else None
        metrics["not_distilled"] = len(episodes) - len(kept)
        metrics["groups_without_signal"] = len(rows) - len({index // size for index in kept})
        return Batch(samples, metrics)


def is_distillable(episode: Episode, teacher_vocabulary: int) -> bool:
    """A turn that is cut off, empty or garbled is not one that the teacher should grade."""
    whole = not episode.completion.cut_off and bool(episode.text.strip()) and "\ufffd" not in episode.text
    return whole and max(episode.completion.tokens) < teacher_vocabulary
