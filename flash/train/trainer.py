"""One training step, the same for every algorithm."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from flash.core.audit_record import SamplingRound, Update
from flash.core.errors import InputError
from flash.core.events import Metrics, Warned
from flash.core.ids import derive_seed
from flash.data.tables.rows import Row
from flash.engine.backend import Backend
from flash.engine.optimizer import AdamParams
from flash.plan.schedule import learning_rate
from flash.spec.schema import RunSpec
from flash.train.algorithms.base import Algorithm, Overlap
from flash.train.reporter import Reporter
from flash.train.rollouts.episode import Episode, Round, mean_lag
from flash.train.rollouts.generator import RolloutGenerator

MOST_BAD_STEPS = 3


class DivergedError(InputError):
    """It fails a run, and makes a sweep's trial lose."""


@dataclass
class StepResult:
    """What a step did. Callbacks may add to it."""

    step: int
    rows: int
    metrics: Metrics
    episodes: Sequence[Episode]
    update: Update
    sampled_from: SamplingRound | None = None


class Trainer:
    """Takes steps through a backend."""

    def __init__(
        self,
        spec: RunSpec,
        steps: int,
        backend: Backend,
        algorithm: Algorithm,
        reporter: Reporter,
        rollouts: RolloutGenerator | None = None,
    ) -> None:
        self._rollouts = rollouts
        self.algorithm = algorithm
        self._spec = spec
        self._steps = steps
        self._backend = backend
        self._reporter = reporter
        self._bad_steps = 0
        # A CPU's sums must repeat exactly, vLLM's sleep mode holds the trainer's memory, and ranks work in step.
        is_one_gpu = backend.policy.device.type == "cuda" and backend.executor.size == 1
        self.overlaps = is_one_gpu and not backend.model.plan.sleep
        """Whether finished groups are trained on while the environment is waited for. The weights change only after."""

    def step(self, number: int, rows: Sequence[Row], later: Sequence[Sequence[Row]] = ()) -> StepResult:
        """`later` has the rows of the next steps, as far as `max_off_policy_steps` lets them be sampled now."""
        started = time.perf_counter()
        train = self._spec.train
        rate = learning_rate(train, number, self._steps)

        if self._rollouts and train.max_off_policy_steps:
            rounds = [Round(its_rows, self._seed(step)) for step, its_rows in enumerate(later, number + 1)]
            self._rollouts.look_ahead(self._seed(number), rounds)
        batch = self.algorithm.batch(rows, self._seed(number), self._overlap())
        loss = self.algorithm.forward_backward(self._backend, rows, batch, train.temperature)
        update = self._backend.optim_step(AdamParams(rate, train.weight_decay, train.max_grad_norm))
        self._check_finite(number, loss.value, update.grad_norm)

        seconds = time.perf_counter() - started
        tokens = sum(len(sample.tokens) for sample in batch.samples)
        metrics = {"loss": loss.value, "grad_norm": update.grad_norm, "learning_rate": rate, **batch.metrics}
        metrics |= {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
        if self._spec.has_rollouts:
            metrics["sampler_gap"] = loss.sampler_gap
        if train.max_off_policy_steps:
            metrics["off_policy_steps"] = mean_lag(batch.episodes)
        # In fp8 the gap is the trainer's own rounding, which the batch's weights do not have.
        noise = 0 if train.precision == "fp8" else loss.sampler_gap or 0
        signal = self.algorithm.has_signal(batch, len(rows), noise)
        record = Update(step=number, signal=signal, applied=update.applied, moved=update.moved)
        return StepResult(number, len(rows), finite_metrics(metrics), batch.episodes, record)

    def _seed(self, step: int) -> int:
        return derive_seed(self._spec.seed, "step", step)

    def _overlap(self) -> Overlap | None:
        if not self.overlaps:
            return None
        temperature = self._spec.train.temperature
        train = partial(self._backend.forward_backward_early, loss=self.algorithm.loss, temperature=temperature)
        return Overlap(train, self._backend.model.plan.pack_tokens)

    def _check_finite(self, number: int, loss: float, grad_norm: float) -> None:
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self._bad_steps = 0
            return
        self._bad_steps += 1
        if self._bad_steps == MOST_BAD_STEPS:
            raise DivergedError(f"{MOST_BAD_STEPS} steps in a row had no finite gradient; lower train.learning_rate")
        culprit = "gradient" if math.isfinite(loss) else "loss"
        text = f"step {number} was not applied: its {culprit} is not finite. Lower train.learning_rate"
        if self._spec.info.objective == "reward":
            text += ", or keep rewards within a few units"
        self._reporter.send(Warned(code="not_finite", step=number, text=text, keys=["train.learning_rate"]))


def finite_metrics(metrics: Metrics) -> Metrics:
    """With None for each value that JSON cannot hold."""
    return {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}
