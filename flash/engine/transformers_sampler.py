"""The CPU's sampler: batched decoding with a cache, straight from the policy's own model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flash.engine.forward import why_no_tree
from flash.engine.packs import shared_length
from flash.engine.policy import Policy
from flash.engine.sampler import Completion, Request

MOST_SEQUENCES = 64


class TransformersSampler:
    def __init__(
        self, policy: Policy, end_tokens: Collection[int], cache_tokens: int, tick: Callable[[], None] = lambda: None
    ) -> None:
        self._policy, self._end_tokens, self._cache_tokens, self._tick = policy, end_tokens, cache_tokens, tick

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[Completion]:
        generator = torch.Generator().manual_seed(seed)
        done: dict[int, Completion] = {}
        for batch in self._batches(requests):
            completions = self._decode([requests[index] for index in batch], temperature, generator)
            done.update(zip(batch, completions, strict=True))
        return [done[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Prompts of like length go together, so that little is padded and a group stays whole."""
        batch: list[int] = []
        for index in sorted(range(len(requests)), key=lambda at: (len(requests[at].prompt), requests[at].prompt)):
            length = len(requests[index].prompt) + requests[index].max_tokens
            if batch and (len(batch) == MOST_SEQUENCES or (len(batch) + 1) * length > self._cache_tokens):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _decode(self, requests: list[Request], temperature: float, generator: torch.Generator) -> list[Completion]:
        logits, cache, mask = self._prefill([request.prompt for request in requests])
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        live = list(range(len(requests)))
        while True:
            if temperature:
                distribution = (logits / temperature).log_softmax(-1)
                chosen = _draw(distribution, generator)
                for index, logprob in zip(live, distribution.gather(1, chosen)[:, 0].tolist(), strict=True):
                    logprobs[index].append(logprob)
            else:
                chosen = logits.argmax(-1, keepdim=True)
            going_on = []
            for row, (index, token) in enumerate(zip(live, chosen[:, 0].tolist(), strict=True)):
                tokens[index].append(token)
                if token not in self._end_tokens and len(tokens[index]) < requests[index].max_tokens:
                    going_on.append(row)
            if not going_on:
                return [Completion(t, p, t[-1] not in self._end_tokens) for t, p in zip(tokens, logprobs, strict=True)]
            if len(going_on) < len(live):
                cache.reorder_cache(torch.tensor(going_on))
                live, chosen, mask = [live[row] for row in going_on], chosen[going_on], mask[going_on]
            mask = torch.cat([mask, torch.ones_like(chosen)], dim=1)
            logits, cache = self._extend(chosen, mask, cache)

    def _prefill(self, prompts: list[list[int]]) -> tuple[Tensor, Any, Tensor]:
        """Read each distinct prompt once, and what all of them begin with only once."""
        distinct = sorted(set(map(tuple, prompts)))
        common, cache = 0, None
        if not why_no_tree(self._policy):  # Padding then stands after the prefix, which only full attention allows.
            common = min(shared_length(np.array(distinct[0]), np.array(distinct[-1])), min(map(len, distinct)) - 1)
        if common:
            prefix = torch.tensor([distinct[0][:common]])
            _, cache = self._extend(prefix, torch.ones_like(prefix), None)
            cache.reorder_cache(torch.zeros(len(distinct), dtype=torch.long))
        width = max(map(len, distinct))
        rests = torch.tensor([[0] * (width - len(prompt)) + list(prompt[common:]) for prompt in distinct])
        mask = torch.tensor([[1] * common + [0] * (width - len(p)) + [1] * (len(p) - common) for p in distinct])
        logits, cache = self._extend(rests, mask, cache)
        rows = torch.tensor([distinct.index(tuple(prompt)) for prompt in prompts])
        cache.reorder_cache(rows)
        return logits[rows], cache, mask[rows]

    def _extend(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._policy.model(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
        )
        self._tick()
        return output.logits[:, -1].float(), output.past_key_values


def _draw(logprobs: Tensor, generator: torch.Generator) -> Tensor:
    # One random number a row. torch.multinomial draws one for every word of the vocabulary, which is slow on a CPU.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = torch.rand(len(logprobs), 1, generator=generator, dtype=torch.float64) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=logprobs.shape[1] - 1)
