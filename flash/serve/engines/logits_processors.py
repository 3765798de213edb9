"""Logit bias, penalties, grammar masks, temperature, min-p, top-k and top-p, in the order of vLLM's sampler."""

import random
from collections import Counter

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from flash.engine.forward.token_masks import MASKED_LOGIT, apply_token_masks
from flash.serve.engines.base import Generation, Token


def with_logprobs(token: int, logits: Tensor, top: int) -> Token:
    """The token with its log-prob, and those of the `top` likeliest tokens."""
    logprobs = logits.log_softmax(-1)
    values, ids = logprobs.topk(top)
    return Token(token, logprobs[token].item(), tuple(zip(ids.tolist(), values.tolist(), strict=True)))


class TokenSampler:
    """Samples one sequence's tokens from its logits, a call for each."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._sampling = generation.sampling
        self._random = random.Random(generation.seed)
        self._counts = Counter[int]()
        self._matcher = generation.grammar.matcher(generation.prompt.tokens) if generation.grammar else None
        self._seen = set(generation.prompt.tokens)

    def __call__(self, logits: Tensor) -> Token:
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are not numbers")
        token = self._sample(self._process(logits.cpu().clone()))
        self._counts[token] += 1
        self._seen.add(token)
        if self._matcher:
            self._matcher.consume(token)
            self._matcher.allowed.clear()  # Only training needs them.
        top = self._generation.top_logprobs
        return Token(token) if top is None else with_logprobs(token, logits, top)

    def _process(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        counts = self._counts
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        if sampling.repetition_penalty != 1:
            # An image's placeholder may lie beyond the model's output.
            seen = torch.tensor([[token for token in self._seen if token < len(logits)]])
            logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, logits[None])[0]
        if counts and (sampling.frequency_penalty or sampling.presence_penalty):
            times = torch.tensor(list(counts.values()))
            logits[list(counts)] -= sampling.frequency_penalty * times + sampling.presence_penalty
        if counts.total() < sampling.min_tokens:
            logits[list(self._generation.end_tokens)] = MASKED_LOGIT
        return apply_token_masks(logits[None], [self._matcher.mask()])[0] if self._matcher else logits

    def _sample(self, logits: Tensor) -> int:
        """Not transformers' warpers: their top-p sorts the whole vocabulary, and a seed would give other tokens."""
        sampling = self._sampling
        if sampling.is_greedy:
            return int(logits.argmax())
        probs = (logits.double() / sampling.temperature).softmax(-1)
        ids = torch.arange(len(logits))
        probs[probs < sampling.min_p * probs.max()] = 0
        if sampling.top_k > 0 or sampling.top_p < 1:
            probs, ids = probs.topk(min(sampling.top_k if sampling.top_k > 0 else len(ids), len(ids)))
            probs[probs.cumsum(0) - probs >= sampling.top_p * probs.sum()] = 0
        cumulative = probs.cumsum(0)
        return int(ids[torch.searchsorted(cumulative, cumulative[-1] * self._random.random(), right=True)])
