"""What every sampler takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """Exactly as sampled, with the end token if there was one."""
    logprobs: list[float]
    """At the sampling temperature. Empty for greedy decoding."""
    cut_off: bool


class Sampler(Protocol):
    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[Completion]:
        """Sample from the policy's current weights; temperature 0 is greedy."""
