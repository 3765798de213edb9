"""Batched decoding with a cache, straight from the policy's own model: on a CPU, and for models that vLLM lacks."""

import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from flash.chat.grammar import Grammar, Matcher
from flash.core.audit_record import WeightChecksums
from flash.core.sample import told_apart
from flash.engine.forward.token_masks import among
from flash.engine.model.policy import Policy
from flash.engine.model.weight_checksums import ModelReader
from flash.engine.packing import shared_length
from flash.engine.sampling.base import Completion, SampleRequest
from flash.engine.sampling.kv_cache import DecodeBatch
from flash.engine.sampling.stop_sequences import NO_STOPS, StopSequences

MOST_SEQUENCES = 64


@dataclass
class _Sequence:
    key: int
    request: SampleRequest
    chance: random.Random
    """Its own, so that what it samples does not depend on which others share its batch."""
    matcher: Matcher | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class TransformersSampler:
    def __init__(
        self,
        policy: Policy,
        end_tokens: Collection[int],
        cache_tokens: int,
        tick: Callable[[], None] = lambda: None,
        stops: StopSequences = NO_STOPS,
        grammar: Grammar | None = None,
    ) -> None:
        self._stops = stops
        self._grammar = grammar
        self._policy = policy
        self._end_tokens = end_tokens
        self._cache_tokens = cache_tokens
        self._tick = tick
        self._waiting: dict[int, SampleRequest] = {}
        self._batches: list[dict[int, SampleRequest]] = []
        self._decoding: Iterator[dict[int, Completion]] | None = None
        self._open = 0
        self._reader = ModelReader(policy)

    @property
    def gathering(self) -> bool:
        return not (self._open or self._batches)

    def add(self, key: int, request: SampleRequest) -> None:
        self._waiting[key] = request

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        if self.gathering:
            self._batches = list(self._batched(self._waiting))
            self._waiting = {}
        if not self._open:
            self._open, self._decoding = len(self._batches[0]), self._decode(self._batches.pop(0))
        assert self._decoding
        ended = next(self._decoding)
        self._open -= len(ended)
        if not self._open:
            self._decoding = None  # It holds the batch's cache.
        return ended

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        return [self._reader.read(afresh)]

    def sleep(self) -> None:
        """It holds nothing between batches."""

    def _batched(self, requests: dict[int, SampleRequest]) -> Iterator[dict[int, SampleRequest]]:
        """Prompts of like length go together, so that little is padded and a group stays whole."""
        batch: dict[int, SampleRequest] = {}
        for key in sorted(requests, key=lambda at: (len(requests[at].prompt), requests[at].prompt, at)):
            length = len(requests[key].prompt) + requests[key].max_tokens
            if batch and (len(batch) == MOST_SEQUENCES or (len(batch) + 1) * length > self._cache_tokens):
                yield batch
                batch = {}
            batch[key] = requests[key]
        if batch:
            yield batch

    def _decode(self, requests: dict[int, SampleRequest]) -> Iterator[dict[int, Completion]]:
        """For each token in turn, the requests that it ends."""
        logits, batch = self._prefill(list(requests.values()))
        live = [_Sequence(key, request, random.Random(request.seed)) for key, request in requests.items()]
        for one in live:
            one.matcher = self._grammar.matcher(one.request.prompt) if self._grammar else None
        while True:
            _choose(logits, live)
            going_on = []
            ended = {}
            for row, one in enumerate(live):
                cut_off = one.tokens[-1] not in self._end_tokens and not self._stops.reached(one.tokens)
                if cut_off and len(one.tokens) < one.request.max_tokens:
                    going_on.append(row)
                else:
                    allowed = one.matcher.allowed if one.matcher else None
                    ended[one.key] = Completion(one.tokens, one.logprobs, cut_off, allowed)
            yield ended
            if ended:
                batch.keep(going_on)
                live = [live[row] for row in going_on]
            logits = batch.extend(np.array([one.tokens[-1:] for one in live]))
            self._tick()

    def _prefill(self, requests: list[SampleRequest]) -> tuple[Tensor, DecodeBatch]:
        """Read each distinct prompt once, and what all of them begin with only once."""
        keys = [(one.latent, *told_apart(one.prompt, one.images)) for one in requests]
        distinct = dict(sorted(zip(keys, requests, strict=True), key=lambda pair: pair[0]))
        prompts = list(distinct.values())
        sight = self._policy.multimodal
        common = 0
        # Padding then stands after the prefix, which only full attention allows.
        if _attends_fully(self._policy):
            common = shared_length(np.array(min(keys)), np.array(max(keys))) - 1
            common = max(0, min(common, *(one.images[0].at if one.images else len(one.prompt) - 1 for one in prompts)))
        batch = DecodeBatch(self._policy, [one.latent for one in prompts[: 1 if common else None]])
        if common:
            batch.extend(np.array([prompts[0].prompt[:common]]))
            batch.keep([0] * len(prompts))
        width = max(len(one.prompt) for one in prompts) - common
        tokens = np.zeros((len(prompts), width), dtype=int)
        positions = []
        images = []
        gaps = [width + common - len(one.prompt) for one in prompts]
        for row, (one, gap) in enumerate(zip(prompts, gaps, strict=True)):
            tokens[row, gap:] = one.prompt[common:]
            positions.append(np.pad(sight.positions(len(one.prompt), one.images)[:, common:], ((0, 0), (gap, 0))))
            images.append([replace(image, at=image.at - common + gap) for image in one.images])
        logits = batch.extend(tokens, np.arange(width) >= np.array(gaps)[:, None], np.stack(positions, axis=1), images)
        self._tick()
        places = {key: row for row, key in enumerate(distinct)}
        batch.keep(rows := [places[key] for key in keys])
        return logits[rows], batch


def _attends_fully(policy: Policy) -> bool:
    windowed = getattr(policy.model.config.get_text_config(), "sliding_window", None)
    return policy.shape.packs and not windowed and not policy.shape.state_width


def _choose(logits: Tensor, live: list[_Sequence]) -> None:
    """Add a token to each sequence."""
    logits = among(logits, [one.matcher.mask() for one in live if one.matcher])
    temperatures = logits.new_tensor([[0 if one.request.choose else one.request.temperature] for one in live])
    chosen = logits.argmax(-1, keepdim=True)
    if temperatures.any():
        distribution = (logits / temperatures.where(temperatures > 0, 1)).log_softmax(-1)
        chosen = _draw(distribution, [one.chance.random() for one in live]).where(temperatures > 0, chosen)
        for one, logprob in zip(live, distribution.gather(1, chosen)[:, 0].tolist(), strict=True):
            one.logprobs += [logprob] if one.request.temperature and not one.request.choose else []
    for row, (one, token) in enumerate(zip(live, chosen[:, 0].tolist(), strict=True)):
        one.tokens.append(one.request.choose(logits[row]) if one.request.choose else token)
        if one.matcher:
            one.matcher.consume(one.tokens[-1])


def _draw(logprobs: Tensor, chances: list[float]) -> Tensor:
    # One random number a row. torch.multinomial draws one for every word of the vocabulary, which is slow on a CPU.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = cumulative.new_tensor(chances)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=logprobs.shape[1] - 1)
