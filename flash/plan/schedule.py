"""Which rows and which learning rate each step gets. Both follow from the step's number alone."""

import math
import random
from functools import lru_cache

from flash.core.alerts import MOST_VALIDATION_CASES
from flash.core.ids import derive_seed
from flash.spec.schema import RunSpec, TrainSpec

# With dynamic sampling, a step samples at most this many times `prompts_per_step` rows.
MOST_OVERSAMPLING = 3


def count_steps(spec: RunSpec, rows: int) -> int:
    """The run's length."""
    return spec.train.max_steps or spec.train.epochs * math.ceil(rows / spec.rows_per_step)


def rows_of_step(spec: RunSpec, rows: int, step: int) -> list[int]:
    """The row numbers of `step` (from 1). An epoch holds every row once, so its last step may be short."""
    size = spec.rows_per_step
    epoch, place = divmod(step - 1, math.ceil(rows / size))
    return _shuffled(rows, derive_seed(spec.seed, "epoch", epoch))[place * size : (place + 1) * size]


def row_at(spec: RunSpec, rows: int, place: int) -> int:
    """The row number at a place (from 0) in the epochs, one after another."""
    epoch, place = divmod(place, rows)
    return _shuffled(rows, derive_seed(spec.seed, "epoch", epoch))[place]


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(rows), rows)


def learning_rate(train: TrainSpec, step: int, steps: int) -> float:
    """That of `step` (from 1), after warmup and decay."""
    if step <= train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    spent = (step - 1 - train.warmup_steps) / (steps - train.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - spent, "cosine": (1 + math.cos(math.pi * spent)) / 2}
    return train.learning_rate * factors[train.lr_schedule]


def is_save_step(train: TrainSpec, step: int) -> bool:
    """Whether the spec asks for a checkpoint after it."""
    return step in train.save_at_steps if train.save_at_steps else step % train.save_every == 0


def is_eval_step(train: TrainSpec, step: int, steps: int) -> bool:
    """Whether the validation cases are scored after it, to choose `RUN/best`."""
    return train.eval_every is not None and (step == steps or step % train.eval_every == 0)


def held_out_passes(train: TrainSpec, rows: int, cases: int, steps: int, from_step: int, more_rounds: int = 0) -> float:
    """How many times the verdict's cases would be gone through, to do the work of all the scoring that is left."""
    passes = 1 if from_step else 2
    if not (train.eval_every and cases):
        return passes
    rounds = math.ceil(steps / train.eval_every) - from_step // train.eval_every + (not from_step) + more_rounds
    return passes + rounds * min(rows / 8, train.eval_examples or math.inf, MOST_VALIDATION_CASES) / cases
