"""Picks one sequence's tokens from its logits, in the order in which vLLM applies the same settings."""

import random
from collections import Counter

import torch
from torch import Tensor

from flash.engine.forward.token_masks import RULED_OUT, among
from flash.serve.engines.base import Generation, Token


def scored(token: int, logits: Tensor, top: int) -> Token:
    """With its log-prob, and those of the `top` likeliest tokens."""
    logprobs = logits.log_softmax(-1)
    values, ids = logprobs.topk(top)
    return Token(token, logprobs[token].item(), tuple(zip(ids.tolist(), values.tolist(), strict=True)))


class TokenSampler:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._sampling = generation.sampling
        self._chance = random.Random(generation.seed)
        self._counts = Counter[int]()
        self._matcher = generation.grammar.matcher(generation.prompt.tokens) if generation.grammar else None
        self._seen = set(generation.prompt.tokens)

    def __call__(self, logits: Tensor) -> Token:
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are not numbers")
        token = self._draw(self._adjusted(logits.cpu().clone()))
        self._counts[token] += 1
        self._seen.add(token)
        if self._matcher:
            self._matcher.consume(token)
            self._matcher.allowed.clear()  # Only training needs them.
        if (count := self._generation.top_logprobs) is None:
            return Token(token)
        return scored(token, logits, count)

    def _adjusted(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        counts = self._counts
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            # An image's placeholder may lie beyond the model's output.
            seen = [token for token in self._seen if token < len(logits)]
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if counts and (sampling.frequency_penalty or sampling.presence_penalty):
            times = torch.tensor(list(counts.values()))
            logits[list(counts)] -= sampling.frequency_penalty * times + sampling.presence_penalty
        if counts.total() < sampling.min_tokens:
            logits[list(self._generation.end_tokens)] = RULED_OUT
        return among(logits[None], [self._matcher.mask()])[0] if self._matcher else logits

    def _draw(self, logits: Tensor) -> int:
        sampling = self._sampling
        if sampling.is_greedy:
            return int(logits.argmax())
        chances = (logits.double() / sampling.temperature).softmax(-1)
        ids = torch.arange(len(logits))
        chances[chances < sampling.min_p * chances.max()] = 0
        if sampling.top_k > 0 or sampling.top_p < 1:
            chances, ids = chances.topk(min(sampling.top_k if sampling.top_k > 0 else len(ids), len(ids)))
            chances[chances.cumsum(0) - chances >= sampling.top_p * chances.sum()] = 0
        cumulative = chances.cumsum(0)
        return int(ids[torch.searchsorted(cumulative, cumulative[-1] * self._chance.random(), right=True)])
