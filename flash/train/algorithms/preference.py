"""What DPO and KTO share: a loss over whole answers, which reads how far each has moved from the reference model."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.data.preferences import labels_of
from flash.data.tables.rows import Row
from flash.engine.backend import Backend, LossResult
from flash.train.algorithms.base import Algorithm, Batch, Overlap
from flash.train.reference_model import RowLogprobs, scored_once

MeanLoss = Callable[[Tensor, Tensor], Tensor]
"""Over some whole rows, from each of their answers' log-ratio and whether it is a good one."""


@dataclass
class PreferenceAlgorithm(Algorithm):
    """Its Samples are the rows' answers, in order. Those of one prompt share it in the pack."""

    beta: float
    reference: Backend
    known: RowLogprobs | None
    """What the reference gave the rows so far. None where no row is visited twice."""

    loss = "cross_entropy"  # What `forward_backward_custom` turns it into.

    def batch(self, rows: Sequence[Row], seed: int, overlap: Overlap | None = None) -> Batch:
        return Batch([sample for row in rows for sample in row.samples], {})

    def forward_backward(self, backend: Backend, rows: Sequence[Row], batch: Batch, temperature: float) -> LossResult:
        samples, metrics, _ = batch
        is_good = torch.tensor([label for row in rows for label in labels_of(row.example)])
        known = {} if self.known is None else self.known
        reference = torch.tensor(scored_once(self.reference, rows, known), dtype=torch.float64)
        mean_loss = self.step_loss(samples, is_good, metrics)
        log_ratios = torch.zeros_like(reference)

        def loss(places: list[int], logprobs: list[Tensor]) -> Tensor:
            own = torch.stack([values.double().sum() for values in logprobs]) - reference[places]
            log_ratios[places] = own.detach()
            return mean_loss(own, is_good[places]) * len(places) / len(samples)

        places_by_row = torch.arange(len(samples)).split([len(row.samples) for row in rows])
        value = 0.0
        for part in backend.micro_batches([row.samples for row in rows]):
            places = torch.cat([places_by_row[number] for number in part]).tolist()
            value += backend.forward_backward_custom([samples[at] for at in places], partial(loss, places)).value
        rewards = self.beta * log_ratios
        metrics |= self.reward_metrics(rewards[is_good], rewards[~is_good])
        return LossResult(value)

    @abstractmethod
    def step_loss(self, samples: list[Sample], is_good: Tensor, metrics: Metrics) -> MeanLoss:
        """The loss of the step that has these Samples. It may add to `metrics`."""

    def reward_metrics(self, chosen: Tensor, rejected: Tensor) -> Metrics:
        return {
            "chosen_reward": chosen.mean().item() if len(chosen) else None,
            "rejected_reward": rejected.mean().item() if len(rejected) else None,
            "margin": (chosen.mean() - rejected.mean()).item(),
        }
