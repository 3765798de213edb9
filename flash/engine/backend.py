"""The backend computes, for any of the named adapters on one frozen base. The loop above it only decides what."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from flash.core.sample import Sample
from flash.core.wire import OPTIMIZER_FILE
from flash.engine import logprobs
from flash.engine.distributed.executor import ONE_PROCESS, Executor
from flash.engine.forward.base import Forward
from flash.engine.forward.reference_policy import ReferencePolicy
from flash.engine.losses import backward_pass
from flash.engine.model.policy import DEFAULT_ADAPTER, Policy
from flash.engine.optimizer import AdamParams, AdapterOptimizer, OptimResult
from flash.engine.sampling.base import Completion, Sampler, SampleRequest
from flash.spec.schema import TrainSpec

CustomLoss = Callable[[list[Tensor]], Tensor]
"""From the log-probs of each Sample's trained tokens."""


class LossResult(NamedTuple):
    """What `forward_backward` measured."""

    value: float
    sampler_gap: float | None = None
    """The mean distance between the sampler's and the trainer's log-prob of a token that these weights sampled."""


@dataclass
class _Training:
    """One adapter's optimizer, and what has been accumulated since its last update."""

    optimizer: AdapterOptimizer
    sums: Tensor
    """What `add_gradients` has returned for a `forward_backward` that is under way."""
    early: dict[int, Sample] = field(default_factory=dict)
    """By identity, since two answers can be equal."""
    is_finite: bool = True


class Backend:
    """Log-probs, gradients, updates, samples and checkpoints, on one GPU or several."""

    def __init__(
        self,
        model: Forward,
        executor: Executor = ONE_PROCESS,
        sampler: Sampler | None = None,
        adapter: str = DEFAULT_ADAPTER,
    ) -> None:
        self.model = model
        self.policy = model.policy
        self.executor = executor
        self.sampler = sampler
        """Takes requests one by one, for the active adapter."""
        self.adapter = adapter
        """The one that is meant where a method is told of none."""
        self._training: dict[str, _Training] = {}

    def add_adapter(self, adapter: str, train: TrainSpec, seed: int) -> None:
        """A new LoRA adapter beside the others."""
        self.executor.run(Policy.add_adapter, self.policy, train, seed, adapter)

    def forward(
        self, samples: Sequence[Sample], temperature: float = 1, adapter: str | None = None
    ) -> list[list[float]]:
        """For each Sample, the log-probs of its trained tokens."""
        self.policy.activate(adapter or self.adapter)
        return self.executor.map(logprobs.token_logprobs, [self.model], samples, temperature) if samples else []

    def entropies(self, samples: Sequence[Sample], temperature: float, adapter: str | None = None) -> list[list[float]]:
        """For each Sample, the entropy at each of its trained tokens."""
        self.policy.activate(adapter or self.adapter)
        return self.executor.map(logprobs.token_entropies, [self.model], samples, temperature)

    def reverse_kl(
        self, teacher: "Backend", samples: Sequence[Sample], temperature: float, adapter: str | None = None
    ) -> list[float]:
        """For each Sample, KL(policy || teacher) over the whole vocabulary."""
        self.policy.activate(adapter or self.adapter)
        return self.executor.map(logprobs.reverse_kl, [self.model, teacher.model], samples, temperature)

    def reference_model(self, folder: Path | None) -> "Backend":
        """For `forward` alone: this model with the saved adapter in `folder`, or with none."""
        folder = self.executor.share(folder)
        return Backend(self.executor.make(ReferencePolicy, self.model, folder), self.executor, adapter=self.adapter)

    def forward_backward(
        self, samples: Sequence[Sample], loss: str, temperature: float = 1, adapter: str | None = None
    ) -> LossResult:
        """Adds the gradient of a loss in `LOSSES`, as a mean over all the trained tokens of `samples`."""
        if not samples:
            return LossResult(0)
        training = self._train(adapter)
        tokens = sum(len(sample.trained) for sample in samples)
        # Samples without weight count in the mean but need no pass. One is run regardless, to measure the gap.
        weighted = [sample for sample in samples if any(sample.weights)] or list(samples[:1])
        if training.early:
            weights = training.optimizer.weights.values()
            torch._foreach_div_([weight.grad for weight in weights if weight.grad is not None], tokens)
            training.sums[0] /= tokens
        if rest := [sample for sample in weighted if id(sample) not in training.early]:
            training.sums += self.executor.add_gradients(self.model, rest, loss, temperature, tokens)
        value, gap = training.sums.tolist()
        training.sums.zero_()
        training.early.clear()
        training.is_finite &= math.isfinite(value)
        fresh = sum(len(sample.trained) - sample.stale for sample in weighted if sample.sampler_logprobs is not None)
        return LossResult(value, gap / fresh if fresh else None)

    def forward_backward_early(
        self, samples: Sequence[Sample], loss: str, temperature: float = 1, adapter: str | None = None
    ) -> None:
        """Begins on some of the very Samples that the step's one `forward_backward` will get."""
        training = self._train(adapter)
        if weighted := [sample for sample in samples if any(sample.weights)]:
            training.sums += self.executor.add_gradients(self.model, weighted, loss, temperature, 1)
            training.early |= {id(sample): sample for sample in weighted}

    def forward_backward_custom(
        self, samples: Sequence[Sample], loss: CustomLoss, adapter: str | None = None
    ) -> LossResult:
        """Adds the gradient of any function of the Samples' log-probs.

        That costs one more forward pass, unless they are one of `micro_batches`.
        """
        if not self._scores_while_training or len(self.model.members(samples)) != 1:
            value, weighted = _as_cross_entropy(samples, self.forward(samples, adapter=adapter), loss)
            self.forward_backward(weighted, "cross_entropy", adapter=adapter)
            return LossResult(value)
        training = self._train(adapter)
        ((members, states),) = self.model.passes(samples)
        found = logprobs.logprobs_in_pass(self.model, samples, members, states)
        value, weighted = _as_cross_entropy(samples, found, loss)
        tokens = sum(map(len, found))
        backward_pass(self.model, [weighted[index] for index in members], states, "cross_entropy", 1, tokens)
        training.is_finite &= math.isfinite(value)
        return LossResult(value)

    def micro_batches(self, groups: Sequence[Sequence[Sample]]) -> list[list[int]]:
        """Splits groups of Samples, by index, so that `forward_backward_custom` is quickest on one part at a time."""
        if not self._scores_while_training:
            return [list(range(len(groups)))]
        owners = [number for number, group in enumerate(groups) for _ in group]
        parts = []
        for members in self.model.members([sample for group in groups for sample in group]):
            held = Counter(owners[index] for index in members)
            parts.append([number for number, count in held.items() if count == len(groups[number])])
        cut_apart = sorted(set(owners).difference(*parts))
        return [part for part in (*parts, cut_apart) if part]

    def optim_step(self, params: AdamParams, adapter: str | None = None) -> OptimResult:
        """Applies the accumulated gradients, unless they are zero, or they or a loss were not finite."""
        training = self._train(adapter)
        result = training.optimizer.step(params, skip=not training.is_finite)
        training.is_finite = True
        if result.applied:
            self.policy.version += 1
        return result

    def sample(self, requests: Sequence[SampleRequest], adapter: str | None = None) -> list[Completion]:
        """Each request's completion, in order."""
        assert self.sampler
        self.policy.activate(adapter or self.adapter)
        for key, request in enumerate(requests):
            self.sampler.add(key, request)
        completions: dict[int, Completion] = {}
        while len(completions) < len(requests):
            completions |= self.sampler.step()
        self.sampler.sleep()
        return [completions[key] for key in range(len(requests))]

    def save_state(self, adapter: str | None = None) -> Callable[[Path], None]:
        """Copies the adapter and its optimizer to the host. The result writes them to a folder, from any thread."""
        moments = self._train(adapter).optimizer.state_dict()
        write_adapter = self.policy.snapshot_adapter()

        def write(folder: Path) -> None:
            write_adapter(folder)
            save_file(moments, folder / OPTIMIZER_FILE)

        return write

    def load_state(self, folder: Path, adapter: str | None = None) -> None:
        """Reads what `save_state` wrote, also under a new name. Without the optimizer's file, that starts afresh."""
        adapter = adapter or self.adapter
        if adapter not in self.policy.adapters:
            self.executor.run(Policy.load_adapter, self.policy, self.executor.share(folder), True, adapter)
        else:
            self.policy.activate(adapter)
            self.policy.set_weights(self.policy.stored_weights(folder))
        self.load_optimizer(folder, adapter)

    def load_optimizer(self, folder: Path, adapter: str | None = None) -> None:
        """The half of `load_state` that is left where the policy was loaded with that adapter."""
        optimizer = self._train(adapter).optimizer
        stored = load_file(folder / OPTIMIZER_FILE) if (folder / OPTIMIZER_FILE).exists() else {}
        optimizer.load_state_dict({self.policy.own_name(key): value for key, value in stored.items()})

    @property
    def _scores_while_training(self) -> bool:
        """Whether a pass that trains can give its own log-probs. In fp8 they would not match a reference's."""
        return self.executor.size == 1 and not self.model.plan.fp8

    def _train(self, adapter: str | None) -> _Training:
        adapter = adapter or self.adapter
        self.policy.activate(adapter)
        if adapter not in self._training:
            sums = torch.zeros(2, dtype=torch.float64, device=self.policy.device)
            self._training[adapter] = _Training(AdapterOptimizer(self.policy.trainable()), sums)
        return self._training[adapter]


def _as_cross_entropy(
    samples: Sequence[Sample], found: list[list[float]], loss: CustomLoss
) -> tuple[float, list[Sample]]:
    """The loss of the log-probs `found`, and the Samples weighted so that their cross-entropy has its gradient."""
    inputs = [torch.tensor(values, requires_grad=True) for values in found]
    value = loss(inputs)
    derivatives = torch.autograd.grad(value * sum(map(len, found)), inputs, materialize_grads=True)
    return value.item(), [replace(one, weights=(-its).tolist()) for one, its in zip(samples, derivatives, strict=True)]
