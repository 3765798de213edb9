"""Supervised fine-tuning: the reference answers' tokens, each with weight one."""

from collections.abc import Sequence
from dataclasses import replace

from flash.data.tokenizing import Row
from flash.train.algorithms import Batch, Early


class Sft:
    def batch(self, rows: Sequence[Row], seed: int, early: Early | None = None) -> Batch:
        return Batch([replace(sample, latent=seed) for row in rows for sample in row.samples], {})
