"""What a model thinks of given tokens, without gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flash.core.sample import Sample
from flash.engine.forward.base import Chunk, Forward
from flash.engine.forward.token_masks import apply_token_masks


def token_logprobs(forward: Forward, samples: Sequence[Sample], temperature: float = 1.0) -> list[list[float]]:
    """For each Sample, the log-probs of its trained tokens."""
    return _each_token(forward, samples, lambda states, chunk: forward.score(states, chunk, temperature))


@torch.no_grad()
def logprobs_in_pass(
    forward: Forward, samples: Sequence[Sample], members: list[int], states: Tensor
) -> list[list[float]]:
    """`token_logprobs` from the states of a pass that held all of `samples`."""
    chunks = forward.chunks([samples[index] for index in members])
    found = _by_member(torch.cat([forward.score(states[one.rows], one, 1) for one in chunks]).cpu(), members, samples)
    return [found[index].tolist() for index in range(len(samples))]


def token_entropies(forward: Forward, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
    """For each Sample, the entropy of the choice of each of its trained tokens."""

    def entropies(states: Tensor, chunk: Chunk) -> Tensor:
        chances = (apply_token_masks(forward.logits(states), chunk.allowed).float() / temperature).softmax(-1)
        return torch.special.entr(chances).sum(-1)

    return _each_token(forward, samples, entropies, whole_logits=True)


@torch.no_grad()
def reverse_kl(student: Forward, teacher: Forward, samples: Sequence[Sample], temperature: float) -> list[float]:
    """For each Sample, KL(student || teacher) over the whole vocabulary, averaged over its trained tokens."""
    means = []
    for sample, ours, theirs in zip(samples, _states(student, samples), _states(teacher, samples), strict=True):
        total = 0.0
        for rows, _, allowed in student.chunks([sample]):
            logits = student.logits(ours[rows]), teacher.logits(theirs[rows])
            vocabulary = min(x.shape[1] for x in logits)  # Beyond it lies only padding.
            p, q = (
                (apply_token_masks(x[:, :vocabulary], allowed).float() / temperature).log_softmax(-1) for x in logits
            )
            total += (p.exp() * (p - q)).sum().item()
        means.append(total / len(ours))
    return means


@torch.no_grad()
def _each_token(
    forward: Forward, samples: Sequence[Sample], measure: Callable[[Tensor, Chunk], Tensor], whole_logits: bool = False
) -> list[list[float]]:
    found: dict[int, Tensor] = {}
    for members, states in forward.passes(samples):
        chunks = forward.chunks([samples[index] for index in members], whole_logits)
        found.update(_by_member(torch.cat([measure(states[one.rows], one) for one in chunks]), members, samples))
    return [found[index].tolist() for index in range(len(samples))]


def _states(forward: Forward, samples: Sequence[Sample]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for members, states in forward.passes(samples):
        found.update(_by_member(states, members, samples))
    return [found[index] for index in range(len(samples))]


def _by_member(rows: Tensor, members: list[int], samples: Sequence[Sample]) -> dict[int, Tensor]:
    return dict(zip(members, rows.split([len(samples[index].trained) for index in members]), strict=True))
