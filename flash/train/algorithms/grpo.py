"""GRPO: each token of an episode is weighted by how far its reward, or its turn's, lies above its group's mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

from flash.core.sample import Sample
from flash.core.spec import TrainSpec
from flash.train.algorithms import Batch, Early
from flash.train.algorithms.weighing import play_and_weigh
from flash.train.episode import Episode, rollout_metrics
from flash.train.rollouts import Rollouts, Rules
from flash.train.rows import Row


class _Weighed(NamedTuple):
    samples: list[Sample]
    turnwise: bool


@dataclass
class Grpo:
    train: TrainSpec
    rollouts: Rollouts

    def batch(self, rows: Sequence[Row], seed: int, early: Early | None = None) -> Batch:
        rules = Rules(self.train.max_completion_tokens, self.train.temperature, self.train.group_size)
        episodes, groups = play_and_weigh(self.rollouts, rows, rules, seed, self._weigh, early)
        samples = [sample for group in groups for sample in group.samples]
        metrics = rollout_metrics(episodes, self.rollouts.task.multi_turn)
        metrics["groups_without_signal"] = sum(not any(any(x.weights) for x in group.samples) for group in groups)
        if self.train.credit_assignment == "per_turn":
            metrics["groups_without_turn_rewards"] = sum(not group.turnwise for group in groups)
            if metrics["groups_without_turn_rewards"]:
                self.rollouts.reporter.warn_once(
                    "a group got credit by episode: per_turn needs RewardResult.metadata['per_turn_rewards'], "
                    "with one finite number for each of the assistant's turns"
                )
        return Batch(samples, metrics, episodes)

    def _weigh(self, groups: list[list[Episode]]) -> list[_Weighed]:
        weighed = []
        for group in groups:
            scored = [episode for episode in group if episode.score.value is not None]
            # A turn's reward is never compared with an episode's, so one episode without them decides for its group.
            turnwise = self.train.credit_assignment == "per_turn" and all(episode.score.turns for episode in scored)
            credits = zip(scored, (per_turn if turnwise else per_episode)(scored), strict=True)
            weighed.append(_Weighed([x for episode, weights in credits for x in episode.samples(weights)], turnwise))
        return weighed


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
