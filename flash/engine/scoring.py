"""What a model thinks of given tokens, without gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flash.core.sample import Sample
from flash.engine.forward import Forward


@torch.no_grad()
def token_logprobs(forward: Forward, samples: Sequence[Sample], temperature: float = 1.0) -> list[list[float]]:
    """For each Sample, the log-probs of its trained tokens."""
    found: dict[int, Tensor] = {}
    size = forward.plan.chunk_tokens
    for members, states in forward.passes(samples):
        targets = forward.to_device(np.concatenate([samples[index].targets for index in members]))
        chunks = zip(states.split(size), targets.split(size), strict=True)
        logprobs = torch.cat([forward.logprobs(rows, wanted, temperature) for rows, wanted in chunks])
        found.update(_by_member(logprobs, members, samples))
    return [found[index].tolist() for index in range(len(samples))]


@torch.no_grad()
def token_entropies(forward: Forward, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
    """For each Sample, the entropy of the choice of each of its trained tokens."""
    found: dict[int, Tensor] = {}
    size = max(1, forward.plan.chunk_tokens // 8)  # These are held in fp32, twice over.
    for members, states in forward.passes(samples):
        chances = ((forward.logits(rows).float() / temperature).softmax(-1) for rows in states.split(size))
        found.update(_by_member(torch.cat([torch.special.entr(p).sum(-1) for p in chances]), members, samples))
    return [found[index].tolist() for index in range(len(samples))]


@torch.no_grad()
def reverse_kl(student: Forward, teacher: Forward, samples: Sequence[Sample], temperature: float) -> list[float]:
    """For each Sample, KL(student || teacher) over the whole vocabulary, averaged over its trained tokens."""
    size = student.plan.chunk_tokens
    means = []
    for ours, theirs in zip(_states(student, samples), _states(teacher, samples), strict=True):
        total = 0.0
        for our_rows, their_rows in zip(ours.split(size), theirs.split(size), strict=True):
            logits = student.logits(our_rows), teacher.logits(their_rows)
            vocabulary = min(x.shape[1] for x in logits)  # Beyond it lies only padding.
            p, q = ((x[:, :vocabulary].float() / temperature).log_softmax(-1) for x in logits)
            total += (p.exp() * (p - q)).sum().item()
        means.append(total / len(ours))
    return means


def _states(forward: Forward, samples: Sequence[Sample]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for members, states in forward.passes(samples):
        found.update(_by_member(states, members, samples))
    return [found[index] for index in range(len(samples))]


def _by_member(rows: Tensor, members: list[int], samples: Sequence[Sample]) -> dict[int, Tensor]:
    return dict(zip(members, rows.split([len(samples[index].trained) for index in members]), strict=True))
