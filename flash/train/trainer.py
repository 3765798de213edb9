"""One training step, the same for every algorithm."""

import math
import time
from collections.abc import Sequence

import torch

from flash.core.audit_record import Update
from flash.core.errors import InputError
from flash.core.events import Metrics, Warned
from flash.core.ids import derive_seed
from flash.data.tokenizing import Row
from flash.engine.backend import ALONE, Crew
from flash.engine.forward.base import Forward
from flash.engine.losses import HeadStart, Loss
from flash.plan.schedule import learning_rate
from flash.spec.schema import RunSpec
from flash.train.algorithms import Algorithm, Early
from flash.train.callbacks.reward_curves import RewardCurves
from flash.train.reporter import Reporter
from flash.train.rollouts.episode import Episode
from flash.train.update_checks import Movement, has_signal

MOST_BAD_STEPS = 3


class Trainer:
    def __init__(
        self, spec: RunSpec, steps: int, forward: Forward, algorithm: Algorithm, reporter: Reporter, crew: Crew = ALONE
    ) -> None:
        self._spec, self._steps, self._forward = spec, steps, forward
        self.algorithm, self._reporter, self._crew = algorithm, reporter, crew
        self._weights = list(forward.policy.trainable().values())
        self._bad_steps = 0
        self._part_curves = RewardCurves(reporter)
        self.episodes: Sequence[Episode] = ()
        """Those of the last step."""
        self.update = Update(step=0, signal=False, applied=False, moved=False)
        """What it did."""
        # A CPU's sums must repeat exactly, a sampler that sleeps holds the trainer's memory, and ranks work in step.
        self.starts_early = forward.policy.device.type == "cuda" and not forward.plan.sleep and crew.size == 1
        """Whether finished groups are trained on while the environment is waited for. The weights change only after."""
        self.optimizer = torch.optim.AdamW(self._weights, weight_decay=spec.train.weight_decay, fused=True)

    def step(self, number: int, rows: Sequence[Row]) -> Metrics:
        started = time.perf_counter()
        rate = learning_rate(self._spec.train, number, self._steps)
        seed, temperature = derive_seed(self._spec.seed, "step", number), self._spec.train.temperature
        head_start = HeadStart(self._forward, temperature)
        early = Early(head_start.add, self._forward.plan.pack_tokens) if self.starts_early else None
        samples, metrics, self.episodes = self.algorithm.batch(rows, seed, early)
        if head_start.taken:
            loss = head_start.finish(samples)
        else:
            loss = self._crew.accumulate_gradients(self._forward, samples, temperature) if samples else Loss(0, None)
        grad_norm = self._update(number, rate, loss.value)
        seconds, tokens = time.perf_counter() - started, sum(len(sample.tokens) for sample in samples)
        metrics = {"loss": loss.value, "grad_norm": grad_norm, "learning_rate": rate, **metrics}
        metrics |= {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
        if self._spec.has_rollouts:
            metrics["sampler_gap"] = loss.sampler_gap
            metrics |= self._part_curves.measure(self.episodes)
        self.update.signal = has_signal(self._spec, samples, len(rows), metrics)
        return {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}

    def _update(self, number: int, rate: float, loss: float) -> float:
        self.update = Update(step=number, signal=False, applied=False, moved=False)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._spec.train.max_grad_norm).item()
        self._bad_steps = 0 if math.isfinite(norm) and math.isfinite(loss) else self._bad_steps + 1
        if self._bad_steps == MOST_BAD_STEPS:
            raise InputError(f"{MOST_BAD_STEPS} steps in a row had no finite gradient; lower train.learning_rate")
        if self._bad_steps:
            rewards = ", or keep rewards within a few units" * (self._spec.algorithm == "grpo")
            text = f"step {number} was not applied: its {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
            advice = f". Lower train.learning_rate{rewards}"
            self._reporter.send(
                Warned(code="not_finite", step=number, text=text + advice, keys=["train.learning_rate"])
            )
        elif norm:  # With no signal, Adam would still move the weights on momentum alone.
            self.optimizer.param_groups[0]["lr"] = rate
            movement = Movement(self._weights)
            self.optimizer.step()
            self.update.applied, self.update.moved = True, movement.is_beyond_decay(rate, self._spec.train.weight_decay)
            self._forward.policy.version += 1
        self.optimizer.zero_grad()
        return norm
