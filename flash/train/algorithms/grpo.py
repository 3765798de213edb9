"""GRPO: each token of an episode is weighted by how far its reward, or its turn's, lies above its group's mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import fmean
from typing import NamedTuple

from flash.core.sample import Sample
from flash.data.tokenizing import Row
from flash.engine.backend import ALONE, Crew
from flash.engine.forward.base import Forward
from flash.spec.schema import TrainSpec
from flash.train.algorithms import Batch, Early
from flash.train.algorithms.shaping import (
    reasoning_tokens,
    unforced,
    with_entropy_mask,
    with_kl_penalty,
    with_length_penalty,
)
from flash.train.algorithms.weighing import play_and_weigh
from flash.train.rollouts.episode import Episode, rollout_metrics
from flash.train.rollouts.generator import RolloutConfig, RolloutGenerator


class _Weighed(NamedTuple):
    samples: list[Sample]
    turnwise: bool
    has_signal: bool
    drift: float = 0
    """The sum of its tokens' estimates of the KL from the start."""


@dataclass
class Grpo:
    train: TrainSpec
    rollouts: RolloutGenerator
    forward: Forward | None = None
    """Needed for `entropy_quantile`."""
    start: Forward | None = None
    """Needed for `kl_penalty_coef`."""
    crew: Crew = ALONE

    def batch(self, rows: Sequence[Row], seed: int, early: Early | None = None) -> Batch:
        rules = RolloutConfig(self.train.max_completion_tokens, self.train.temperature, self.train.group_size)
        early = None if self.train.entropy_quantile else early  # The quantile is that of the whole step.
        episodes, groups = play_and_weigh(self.rollouts, rows, rules, seed, self._weigh, early)
        samples = [sample for group in groups for sample in group.samples]
        metrics = rollout_metrics(episodes, self.rollouts.task.multi_turn)
        metrics["groups_without_signal"] = sum(not group.has_signal for group in groups)
        if self.train.kl_penalty_coef:
            tokens = sum(len(sample.trained) for sample in samples)
            metrics["kl"] = sum(group.drift for group in groups) / tokens if tokens else None
        if self.train.thinking_length_penalty_coef:
            metrics["thinking_tokens"] = fmean(sum(reasoning_tokens(e, self.rollouts.renderer)) for e in episodes)
        if self.train.credit_assignment == "per_turn":
            metrics["groups_without_turn_rewards"] = sum(not group.turnwise for group in groups)
            if metrics["groups_without_turn_rewards"]:
                self.rollouts.reporter.warn_once(
                    "a group got credit by episode: per_turn needs RewardResult.metadata['per_turn_rewards'], "
                    "with one finite number for each of the assistant's turns"
                )
        return Batch(samples, metrics, episodes)

    def _weigh(self, groups: list[list[Episode]]) -> list[_Weighed]:
        weighed = [self._credit(group) for group in groups]
        if self.train.entropy_quantile:
            weighed = self._choose_tokens(weighed, self.train.entropy_quantile)
        return self._pull_back(weighed) if self.train.kl_penalty_coef else weighed

    def _credit(self, group: list[Episode]) -> _Weighed:
        scored = played = [episode for episode in group if episode.score.value is not None]
        if price := (self.train.thinking_length_penalty_coef or 0) / self.train.max_completion_tokens:
            scored = [
                with_length_penalty(e, [price * x for x in reasoning_tokens(e, self.rollouts.renderer)]) for e in scored
            ]
        # A turn's reward is never compared with an episode's, so one episode without them decides for its group.
        turnwise = self.train.credit_assignment == "per_turn" and all(episode.score.turns for episode in scored)
        credits = (per_turn if turnwise else per_episode)(scored)
        for episode, weights in zip(played, credits, strict=True):
            episode.advantages = weights
        samples = [unforced(x) for e, weights in zip(scored, credits, strict=True) for x in e.samples(weights)]
        return _Weighed(samples, turnwise, any(map(any, credits)))

    def _choose_tokens(self, groups: list[_Weighed], share: float) -> list[_Weighed]:
        assert self.forward
        if not (samples := [sample for group in groups if group.has_signal for sample in group.samples]):
            return groups
        entropies = self.crew.token_entropies(self.forward, samples, self.train.temperature)
        chosen = iter(with_entropy_mask(samples, entropies, share))
        return [g._replace(samples=list(islice(chosen, len(g.samples)))) if g.has_signal else g for g in groups]

    def _pull_back(self, groups: list[_Weighed]) -> list[_Weighed]:
        assert self.start
        samples, pulled = [sample for group in groups for sample in group.samples], []
        at_start = iter(self.crew.token_logprobs(self.start, samples, self.train.temperature) if samples else ())
        for group in groups:
            pairs = [with_kl_penalty(sample, next(at_start), self.train.kl_penalty_coef) for sample in group.samples]
            pulled.append(group._replace(samples=[one for one, _ in pairs], drift=sum(drift for _, drift in pairs)))
        return pulled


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
