"""Takes the probe that is saved with each checkpoint. Its text is fixed, so that it holds nothing of the rows."""

import math

import torch

from flash.chat.renderer import Renderer
from flash.core.probe import PROBE_CHAT, LogprobProbe, probe_tokens, scored_count
from flash.core.sample import Sample
from flash.engine.backend import Crew
from flash.engine.forward.base import Forward
from flash.engine.forward.reference_policy import ReferencePolicy


class Prober:
    def __init__(self, renderer: Renderer, forward: Forward, crew: Crew) -> None:
        self._renderer, self._forward, self._crew = renderer, forward, crew
        self._base: list[float] = []

    def take(self) -> LogprobProbe | None:
        """None where a log-prob is not finite."""
        tokens = probe_tokens(self._renderer.samples(PROBE_CHAT)[-1].tokens, self._renderer.positions)
        count = scored_count(tokens)
        samples = [Sample(tokens, list(range(len(tokens) - count, len(tokens))), [1.0] * count)]
        if not self._base:
            (self._base,) = self._crew.token_logprobs(self._crew.make(ReferencePolicy, self._forward, None), samples)
        (adapted,) = self._crew.token_logprobs(self._forward, samples)
        rounded = self._forward.policy.model.dtype != torch.float32
        is_finite = all(map(math.isfinite, adapted + self._base))
        return LogprobProbe(tokens=tokens, adapted=adapted, base=self._base, rounded=rounded) if is_finite else None
