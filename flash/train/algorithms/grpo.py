"""GRPO: each token of an episode is weighted by how far its reward, or its turn's, lies above its group's mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

from flash.core.spec import TrainSpec
from flash.train.algorithms import Batch
from flash.train.episode import Episode, rollout_metrics
from flash.train.rollouts import Rollouts, Rules
from flash.train.rows import Row


@dataclass
class Grpo:
    train: TrainSpec
    rollouts: Rollouts

    def batch(self, rows: Sequence[Row], seed: int) -> Batch:
        size = self.train.group_size
        episodes = self.rollouts.play(rows, Rules(self.train.max_completion_tokens, self.train.temperature, size), seed)
        groups = [
            [episode for episode in episodes[start : start + size] if episode.score.value is not None]
            for start in range(0, len(episodes), size)
        ]
        by_turn = self.train.credit_assignment == "per_turn"
        # A turn's reward is never compared with an episode's, so one episode without them decides for its group.
        turnwise = [by_turn and all(episode.score.turns for episode in group) for group in groups]
        credits = [(per_turn if fine else per_episode)(group) for group, fine in zip(groups, turnwise, strict=True)]
        samples = [
            sample
            for group, credit in zip(groups, credits, strict=True)
            for episode, weights in zip(group, credit, strict=True)
            for sample in episode.samples(weights)
        ]
        metrics = rollout_metrics(episodes, self.rollouts.task.multi_turn)
        metrics["groups_without_signal"] = sum(not any(map(any, credit)) for credit in credits)
        if by_turn:
            metrics["groups_without_turn_rewards"] = turnwise.count(False)
            if not all(turnwise):
                self.rollouts.reporter.warn_once(
                    "a group got credit by episode: per_turn needs RewardResult.metadata['per_turn_rewards'], "
                    "with one finite number for each of the assistant's turns"
                )
        return Batch(samples, metrics, episodes)


def per_episode(group: Sequence[Episode]) -> list[list[float]]:
    """For each episode, its turns' weights."""
    ahead = advantages([episode.score.value for episode in group])
    return [[advantage or 0.0] * len(episode.turns) for episode, advantage in zip(group, ahead, strict=True)]


def per_turn(group: Sequence[Episode]) -> list[list[float]]:
    """A turn is compared with the turns at the same place, in the episodes that got that far."""
    places = [advantages(rewards) for rewards in zip_longest(*(episode.score.turns or () for episode in group))]
    return [[place[index] or 0.0 for place in places[: len(e.turns)]] for index, e in enumerate(group)]


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """What has no reward has no advantage, and no say in the others'."""
    scored = [reward for reward in rewards if reward is not None]
    # The mean of equal rewards can differ from them in the last bit, which would pass for signal.
    baseline = fmean(scored) if len(set(scored)) > 1 else next(iter(scored), 0.0)
    return [None if reward is None else reward - baseline for reward in rewards]
