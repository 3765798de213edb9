"""Direct preference optimization."""

from typing import Self

from torch import Tensor

from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.engine.preference_losses import dpo_loss
from flash.train.algorithms.base import AlgorithmContext
from flash.train.algorithms.preference import MeanLoss, PreferenceAlgorithm


class Dpo(PreferenceAlgorithm):
    """Makes each pair's chosen answer likelier against its rejected one than the reference model has it."""

    @classmethod
    def build(cls, context: AlgorithmContext) -> Self:
        assert context.preferences
        return cls(context.train.beta, context.preferences.reference, context.preferences.known)

    def step_loss(self, samples: list[Sample], is_good: Tensor, metrics: Metrics) -> MeanLoss:
        return lambda log_ratios, is_good: dpo_loss(log_ratios[is_good], log_ratios[~is_good], self.beta)

    def reward_metrics(self, chosen: Tensor, rejected: Tensor) -> Metrics:
        return super().reward_metrics(chosen, rejected) | {"accuracy": (chosen > rejected).double().mean().item()}
