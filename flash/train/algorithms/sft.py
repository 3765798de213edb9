"""Supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import replace

from flash.data.tables.rows import Row
from flash.train.algorithms.base import Algorithm, Batch, Overlap


class Sft(Algorithm):
    """The reference answers' tokens, each with weight one."""

    loss = "cross_entropy"

    def batch(self, rows: Sequence[Row], seed: int, overlap: Overlap | None = None) -> Batch:
        return Batch([replace(sample, latent=seed) for row in rows for sample in row.samples], {})
