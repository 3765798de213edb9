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
from flash.train.rollouts import Episode, Rollouts, readable_by, rollout_metrics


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
        # The teacher also reads what will not be distilled: over the rest alone, the KL estimate would be too low.
        graded = readable_by(self.teacher, episodes)
        taught = token_logprobs(self.teacher, [episodes[index].weighted(0.0) for index in graded], temperature)
        samples, leads = {}, []
        for index, theirs in zip(graded, taught, strict=True):
            ours = episodes[index].completion.logprobs
            lead = [teacher - student for teacher, student in zip(theirs, ours, strict=True)]
            leads += lead
            if is_whole(episodes[index]):
                samples[index] = episodes[index].sample([self.train.kl_penalty_coef * ahead for ahead in lead])
        if not samples:
            self.reporter.warn_once(
                "a step had nothing to distil: every answer was cut off, empty or garbled. "
                "If this goes on, raise train.max_completion_tokens or start from an SFT run"
            )
        metrics = rollout_metrics(episodes, self.rollouts.score(episodes) if self.has_reward else [])
        metrics["kl"] = -fmean(leads) if leads else None
        metrics["not_distilled"] = len(episodes) - len(samples)
        metrics["groups_without_signal"] = len(rows) - len({index // size for index in samples})
        return Batch(list(samples.values()), metrics)


def is_whole(episode: Episode) -> bool:
    """A turn that is cut off, empty or garbled is not distilled."""
    return not episode.completion.cut_off and bool(episode.text.strip()) and "\ufffd" not in episode.text
