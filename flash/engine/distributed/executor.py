"""Where the backend's work is done: in this process, or on all the ranks of a multi-GPU run."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from flash.core.sample import Sample
from flash.core.wire import ADAPTER_FILES
from flash.engine.distributed.partition import partition
from flash.engine.distributed.ranks import Ranks, broadcast, reduce_sum
from flash.engine.distributed.samplers import DataParallelSampler, TensorParallelSampler
from flash.engine.forward.base import Forward
from flash.engine.losses import add_gradients
from flash.engine.model.fsdp import shard
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Sampler

T = TypeVar("T")
# Stands in for a micro-batch that a rank lacks. No size in it is 1, for which a layer would be compiled again.
DUMMY = Sample([0] * 8, [4, 5, 6, 7], [0.0] * 4)


class Executor:
    """Works in this process, on one GPU or the CPU."""

    rank = 0
    size = 1
    nodes = 1
    sharded = False
    loads_at: str | None = None
    """Where a model is loaded, if not on its device."""

    def make(self, build: Callable[..., T], *arguments: Any) -> T:
        """Builds an object on every rank. An argument that was itself made so is, on each rank, that rank's own."""
        return build(*arguments)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function on every rank, and returns this rank's result."""
        return function(*arguments)

    def share(self, adapter: Path | None) -> Path | None:
        """`make` for the folder of a saved adapter, which ranks on other machines get a copy of."""
        return adapter

    def load(self, build: Callable[..., Policy], *arguments: Any) -> Policy:
        """`make` for a policy, whose weights are then sharded if the run's are."""
        return build(*arguments)

    def sampler(self, policy: Policy, build: Callable[..., Sampler], *arguments: Any) -> Sampler:
        """`make` for samplers, which then act as one. `policy` is the first argument of `build`."""
        return build(policy, *arguments)

    def add_gradients(
        self, forward: Forward, samples: Sequence[Sample], loss: str, temperature: float, divisor: int
    ) -> Tensor:
        """As `flash.engine.losses.add_gradients`."""
        return add_gradients(forward, samples, loss, temperature, divisor)

    def map(
        self, score: Callable[..., list[T]], forwards: list[Forward], samples: Sequence[Sample], temperature: float
    ) -> list[T]:
        """One of `flash.engine.logprobs`'s functions, with a result for each Sample."""
        return score(*forwards, samples, temperature)


ONE_PROCESS = Executor()


class MultiGpuExecutor(Executor):
    """Data parallel or FSDP2. Gradients are summed on rank 0, which alone has optimizers and sends the adapter out."""

    def __init__(self, ranks: Ranks, device: str, sharded: bool) -> None:
        self.rank = ranks.rank
        self.size = ranks.size
        self.nodes = ranks.nodes
        self.sharded = sharded
        if sharded:
            self.loads_at = "meta" if ranks.rank else "cpu"
        self._ranks = ranks
        self._device = device
        self._versions: dict[int, int] = {}

    def make(self, build: Callable[..., T], *arguments: Any) -> T:
        return self._ranks.make(build, *arguments)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._ranks.run(function, *arguments)

    def share(self, adapter: Path | None) -> Path | None:
        return adapter and self.make(Ranks.copy_files, self._ranks, adapter, ADAPTER_FILES)

    def load(self, build: Callable[..., Policy], *arguments: Any) -> Policy:
        policy = self.make(build, *arguments)
        if self.sharded:
            self.run(_shard, policy, self._device)
        return policy

    def sampler(self, policy: Policy, build: Callable[..., Sampler], *arguments: Any) -> Sampler:
        kind = TensorParallelSampler if self.sharded else DataParallelSampler
        return kind(self._ranks, self.make(build, policy, *arguments), lambda: self._broadcast_adapter(policy))

    def add_gradients(
        self, forward: Forward, samples: Sequence[Sample], loss: str, temperature: float, divisor: int
    ) -> Tensor:
        _, sums = self._scatter(_gradients, [forward], samples, (loss, temperature, divisor))
        self.run(_reduce_gradients, self._ranks, forward.policy)
        return torch.tensor(
            [sum(column) for column in zip(*sums, strict=True)], dtype=torch.float64, device=forward.policy.device
        )

    def map(
        self, score: Callable[..., list[T]], forwards: list[Forward], samples: Sequence[Sample], temperature: float
    ) -> list[T]:
        indexes, results = self._scatter(_scores, forwards, samples, (score, temperature))
        found = dict(zip(indexes, chain.from_iterable(results), strict=True))
        return [found[index] for index in range(len(samples))]

    def _scatter(
        self, work: Callable[..., T], forwards: list[Forward], samples: Sequence[Sample], settings: tuple[Any, ...]
    ) -> tuple[list[int], list[T]]:
        """The order in which the Samples went to the ranks, and each rank's result for its micro-batches."""
        self._broadcast_adapter(forwards[0].policy)
        # Sharded ranks must make the same passes, so a micro-batch has to be one pass for each of the models.
        is_packed = all(forward.packs for forward in forwards)
        by_rank = partition(samples, self.size, forwards[0].plan.pack_tokens if is_packed else None)
        batches = [[[samples[index] for index in batch] for batch in own] for own in by_rank]
        results = self._ranks.ask(work, [(own, settings, *forwards) for own in batches])
        return [index for own in by_rank for batch in own for index in batch], results

    def _broadcast_adapter(self, policy: Policy) -> None:
        if self._versions.get(id(policy)) != policy.version:
            self._versions[id(policy)] = policy.version
            self.run(_take_adapter, policy, policy.active, policy.version)


def _shard(policy: Policy, device: str) -> None:
    shard(policy.model, torch.device(device))


def _take_adapter(policy: Policy, adapter: str, version: int) -> None:
    policy.activate(adapter)
    if weights := list(policy.trainable().values()):
        broadcast(weights)
    policy.version = version


def _gradients(batches: list[list[Sample]], settings: tuple[Any, ...], forward: Forward) -> list[float]:
    loss, temperature, divisor = settings
    sums = [
        add_gradients(forward, batch or [DUMMY], loss if batch else "cross_entropy", temperature, divisor)
        for batch in batches
    ]
    return torch.stack(sums).sum(0).tolist()


def _reduce_gradients(ranks: Ranks, policy: Policy) -> None:
    gradients = []
    for weight in policy.trainable().values():
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        gradients.append(weight.grad)
    reduce_sum(gradients)
    if ranks.rank:
        policy.model.zero_grad()


def _scores(batches: list[list[Sample]], settings: tuple[Any, ...], *forwards: Forward) -> list[Any]:
    score, temperature = settings
    return [result for batch in batches for result in score(*forwards, batch or [DUMMY], temperature)[: len(batch)]]
