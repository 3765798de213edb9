"""Kahneman-Tversky optimization."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import torch
from torch import Tensor

from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.data.preferences import count_labels, with_answer
from flash.engine.backend import Backend
from flash.engine.preference_losses import kto_loss
from flash.train.algorithms.base import AlgorithmContext
from flash.train.algorithms.preference import MeanLoss, PreferenceAlgorithm
from flash.train.reference_model import answer_logprobs


@dataclass
class Kto(PreferenceAlgorithm):
    """Makes good answers likelier than the reference model has them, and bad ones less likely."""

    policy: Backend
    good_weight: float
    bad_weight: float
    longest: int
    """The most tokens that the Plan has room for in one sequence."""

    @classmethod
    def build(cls, context: AlgorithmContext) -> Self:
        assert context.preferences
        reference, known, rows, longest = context.preferences
        good, bad = count_labels(rows)
        # Both kinds weigh the same in all, or the commoner would pull every answer its way.
        half = (good + bad) / 2
        return cls(context.train.beta, reference, known, context.backend, half / good, half / bad, longest)

    def step_loss(self, samples: list[Sample], is_good: Tensor, metrics: Metrics) -> MeanLoss:
        # The good ones first, so that the two answers of a pair are not each other's neighbours.
        order = is_good.argsort(descending=True, stable=True).tolist()
        kl = metrics["kl"] = self._kl([samples[index] for index in order])

        def loss(log_ratios: Tensor, is_good: Tensor) -> Tensor:
            weights = torch.where(is_good, self.good_weight, self.bad_weight)
            return kto_loss(log_ratios, is_good, weights, kl, self.beta)

        return loss

    def _kl(self, samples: Sequence[Sample]) -> float:
        """The reference point: the mean log-ratio of each prompt with its neighbour's answer, and 0 at least."""
        if len(samples) < 2:
            return 0.0
        mismatched = [with_answer(one, samples[index - 1], self.longest) for index, one in enumerate(samples)]
        now = fmean(answer_logprobs(self.policy, mismatched))
        return max(now - fmean(answer_logprobs(self.reference, mismatched)), 0.0)
