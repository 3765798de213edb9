"""The CPU's sampler: batched decoding with a cache, straight from the policy's own model."""

import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flash.engine.forward import why_no_tree
from flash.engine.packs import shared_length
from flash.engine.policy import Policy
from flash.engine.sampler import Completion, Request
from flash.engine.stops import NO_STOPS, Stops

MOST_SEQUENCES = 64


@dataclass
class _Sequence:
    key: int
    request: Request
    chance: random.Random
    """Its own, so that what it samples does not depend on which others share its batch."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class TransformersSampler:
    def __init__(
        self,
        policy: Policy,
        end_tokens: Collection[int],
        cache_tokens: int,
        tick: Callable[[], None] = lambda: None,
        stops: Stops = NO_STOPS,
    ) -> None:
        self._stops = stops
        self._policy, self._end_tokens, self._cache_tokens, self._tick = policy, end_tokens, cache_tokens, tick
        self._waiting: dict[int, Request] = {}
        self._batches: list[dict[int, Request]] = []
        self._decoding: Iterator[dict[int, Completion]] | None = None
        self._open = 0

    @property
    def gathering(self) -> bool:
        return not (self._open or self._batches)

    def add(self, key: int, request: Request) -> None:
        self._waiting[key] = request

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        if self.gathering:
            self._batches, self._waiting = list(self._batched(self._waiting)), {}
        if not self._open:
            self._open, self._decoding = len(self._batches[0]), self._decode(self._batches.pop(0))
        assert self._decoding
        ended = next(self._decoding)
        self._open -= len(ended)
        if not self._open:
            self._decoding = None  # It holds the batch's cache.
        return ended

    def rest(self) -> None:
        """It holds nothing between batches."""

    def _batched(self, requests: dict[int, Request]) -> Iterator[dict[int, Request]]:
        """Prompts of like length go together, so that little is padded and a group stays whole."""
        batch: dict[int, Request] = {}
        for key in sorted(requests, key=lambda at: (len(requests[at].prompt), requests[at].prompt, at)):
            length = len(requests[key].prompt) + requests[key].max_tokens
            if batch and (len(batch) == MOST_SEQUENCES or (len(batch) + 1) * length > self._cache_tokens):
                yield batch
                batch = {}
            batch[key] = requests[key]
        if batch:
            yield batch

    def _decode(self, requests: dict[int, Request]) -> Iterator[dict[int, Completion]]:
        """For each token in turn, the requests that it ends."""
        logits, cache, mask = self._prefill([request.prompt for request in requests.values()])
        live = [_Sequence(key, request, random.Random(request.seed)) for key, request in requests.items()]
        while True:
            chosen = _choose(logits, live)
            going_on, ended = [], {}
            for row, one in enumerate(live):
                cut_off = one.tokens[-1] not in self._end_tokens and not self._stops.reached(one.tokens)
                if cut_off and len(one.tokens) < one.request.max_tokens:
                    going_on.append(row)
                else:
                    ended[one.key] = Completion(one.tokens, one.logprobs, cut_off)
            yield ended
            if ended:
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


def _choose(logits: Tensor, live: list[_Sequence]) -> Tensor:
    """Add a token to each sequence, and return them as a column."""
    temperatures = torch.tensor([[one.request.temperature] for one in live])
    chosen = logits.argmax(-1, keepdim=True)
    if temperatures.any():
        distribution = (logits / temperatures.where(temperatures > 0, 1)).log_softmax(-1)
        chosen = _draw(distribution, [one.chance.random() for one in live]).where(temperatures > 0, chosen)
        for one, logprob in zip(live, distribution.gather(1, chosen)[:, 0].tolist(), strict=True):
            one.logprobs += [logprob] if one.request.temperature else []
    for one, token in zip(live, chosen[:, 0].tolist(), strict=True):
        one.tokens.append(token)
    return chosen


def _draw(logprobs: Tensor, chances: list[float]) -> Tensor:
    # One random number a row. torch.multinomial draws one for every word of the vocabulary, which is slow on a CPU.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = torch.tensor(chances, dtype=torch.float64)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=logprobs.shape[1] - 1)
