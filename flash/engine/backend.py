"""Who does a run's arithmetic: this process alone, or all the ranks. The loop asks the same of both."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from flash.core.sample import Sample
from flash.engine import logprobs, losses
from flash.engine.distributed.partition import partition
from flash.engine.distributed.ranks import Ranks, add_up, broadcast
from flash.engine.distributed.samplers import SamplersInStep, SamplersSideBySide
from flash.engine.forward.base import Forward
from flash.engine.model.fsdp import shard
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Sampler

T = TypeVar("T")
# Stands in for a pack that a rank lacks. No size in it is 1, for which a layer would be compiled again.
DUMMY = Sample([0] * 8, [4, 5, 6, 7], [0.0] * 4)


class Crew:
    """One GPU."""

    rank, size, sharded = 0, 1, False
    loads_at: str | None = None
    """Where a model is loaded, if not on its device."""

    def make(self, build: Callable[..., T], *arguments: Any) -> T:
        """Build it on every rank. An argument that was itself made so is, on each rank, that rank's own."""
        return build(*arguments)

    def load(self, build: Callable[..., Policy], *arguments: Any) -> Policy:
        """`make` for a policy, which is then split if the weights are sharded."""
        return build(*arguments)

    def sampler(self, policy: Policy, build: Callable[..., Sampler], *arguments: Any) -> Sampler:
        """`make` for samplers, which then act as one. `policy` is the first argument of `build`."""
        return build(policy, *arguments)

    def accumulate_gradients(self, forward: Forward, samples: Sequence[Sample], temperature: float) -> losses.Loss:
        return losses.accumulate_gradients(forward, samples, temperature)

    def token_logprobs(self, forward: Forward, samples: Sequence[Sample], temperature: float = 1) -> list[list[float]]:
        return logprobs.token_logprobs(forward, samples, temperature)

    def token_entropies(self, forward: Forward, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
        return logprobs.token_entropies(forward, samples, temperature)

    def reverse_kl(self, ours: Forward, theirs: Forward, samples: Sequence[Sample], temperature: float) -> list[float]:
        return logprobs.reverse_kl(ours, theirs, samples, temperature)


ALONE = Crew()


class RankCrew(Crew):
    """Gradients are summed on rank 0, which alone has an optimizer. The others get its adapter when they need it."""

    def __init__(self, ranks: Ranks, device: str, sharded: bool) -> None:
        self.rank, self.size, self.sharded = ranks.rank, ranks.size, sharded
        self.loads_at = ("meta" if ranks.rank else "cpu") if sharded else None
        self._ranks, self._device = ranks, device
        self._versions: dict[int, int] = {}

    def make(self, build: Callable[..., T], *arguments: Any) -> T:
        return self._ranks.make(build, *arguments)

    def load(self, build: Callable[..., Policy], *arguments: Any) -> Policy:
        policy = self.make(build, *arguments)
        if self.sharded:
            self._ranks.run(_shard, policy, self._device)
        return policy

    def sampler(self, policy: Policy, build: Callable[..., Sampler], *arguments: Any) -> Sampler:
        kind = SamplersInStep if self.sharded else SamplersSideBySide
        return kind(self._ranks, self.make(build, policy, *arguments), lambda: self._share_adapter(policy))

    def accumulate_gradients(self, forward: Forward, samples: Sequence[Sample], temperature: float) -> losses.Loss:
        active, trained_tokens = losses.active_samples(samples)
        _, sums = self._spread(_gradients, [forward], active, temperature, trained_tokens)
        self._ranks.run(_add_up_gradients, self._ranks, forward.policy)
        total, gap = map(sum, zip(*sums, strict=True))
        return losses.summary(active, total, gap)

    def token_logprobs(self, forward: Forward, samples: Sequence[Sample], temperature: float = 1) -> list[list[float]]:
        return self._each_sample(logprobs.token_logprobs, [forward], samples, temperature)

    def token_entropies(self, forward: Forward, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
        return self._each_sample(logprobs.token_entropies, [forward], samples, temperature)

    def reverse_kl(self, ours: Forward, theirs: Forward, samples: Sequence[Sample], temperature: float) -> list[float]:
        return self._each_sample(logprobs.reverse_kl, [ours, theirs], samples, temperature)

    def _each_sample(self, score: Any, forwards: list[Forward], samples: Sequence[Sample], temperature: float) -> Any:
        indexes, results = self._spread(_scores, forwards, samples, score, temperature)
        found = dict(zip(indexes, (result for of_rank in results for result in of_rank), strict=True))
        return [found[index] for index in range(len(samples))]

    def _spread(
        self, work: Callable[..., T], forwards: list[Forward], samples: Sequence[Sample], *settings: Any
    ) -> tuple[list[int], list[T]]:
        """The order in which the Samples were dealt, and each rank's result for its packs."""
        self._share_adapter(forwards[0].policy)
        # Sharded ranks must make the same passes, so a pack has to be one pass for each of the models.
        trees = all(forward.packs for forward in forwards)
        hands = partition(samples, self.size, forwards[0].plan.pack_tokens if trees else None)
        packs = [[[samples[index] for index in pack] for pack in hand] for hand in hands]
        results = self._ranks.ask(work, [(own, *settings, *forwards) for own in packs])
        return [index for hand in hands for pack in hand for index in pack], results

    def _share_adapter(self, policy: Policy) -> None:
        if self._versions.get(id(policy)) != policy.version:
            self._versions[id(policy)] = policy.version
            self._ranks.run(_take_adapter, policy, policy.version)


def _shard(policy: Policy, device: str) -> None:
    shard(policy.model, torch.device(device))


def _take_adapter(policy: Policy, version: int) -> None:
    if weights := list(policy.trainable().values()):
        broadcast(weights)
    policy.version = version


def _gradients(packs: list[list[Sample]], temperature: float, trained_tokens: int, forward: Forward) -> list[float]:
    sums = [losses.add_gradients(forward, pack or [DUMMY], temperature, trained_tokens) for pack in packs]
    return torch.stack(sums).sum(0).tolist()


def _add_up_gradients(ranks: Ranks, policy: Policy) -> None:
    weights = policy.trainable().values()
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    add_up([weight.grad for weight in weights if weight.grad is not None])
    if ranks.rank:
        policy.model.zero_grad()


def _scores(packs: list[list[Sample]], score: Any, temperature: float, *forwards: Forward) -> list[Any]:
    return [result for pack in packs for result in score(*forwards, pack or [DUMMY], temperature)[: len(pack)]]
