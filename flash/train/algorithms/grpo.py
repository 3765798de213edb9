"""GRPO: each token of an episode is weighted by how far its reward lies above its group's mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from flash.core.spec import TrainSpec
from flash.train.algorithms import Batch
from flash.train.data import Row
from flash.train.rollouts import Rollouts, rollout_metrics


@dataclass
class Grpo:
    train: TrainSpec
    rollouts: Rollouts

    def batch(self, rows: Sequence[Row], seed: int) -> Batch:
        size = self.train.group_size
        repeated = [row for row in rows for _ in range(size)]
        episodes = self.rollouts.sample(repeated, self.train.max_completion_tokens, self.train.temperature, seed)
        rewards = self.rollouts.score(episodes)
        groups = [advantages(rewards[start : start + size]) for start in range(0, len(rewards), size)]
        weights = [advantage for group in groups for advantage in group]
        samples = [e.weighted(weight) for e, weight in zip(episodes, weights, strict=True) if weight is not None]
        without_signal = sum(not any(group) for group in groups)
        return Batch(samples, rollout_metrics(episodes, rewards) | {"groups_without_signal": without_signal})


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """An unscored episode has no advantage, and no say in the others'."""
    scored = [reward for reward in rewards if reward is not None]
    # The mean of equal rewards can differ from them in the last bit, which would pass for signal.
    baseline = fmean(scored) if len(set(scored)) > 1 else next(iter(scored), 0.0)
    return [None if reward is None else reward - baseline for reward in rewards]
