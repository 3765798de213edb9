"""A few log-probs that are saved with a checkpoint, by which whatever loads it can show that it has the same model."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

PROBE_FILE = "probe.json"
PROBE_TOKENS = 128
SCORED_TOKENS = 32
PROBE_CHAT = [
    {"role": "user", "content": "My card has not arrived, and it has been 12 days. What can I do?"},
    {"role": "assistant", "content": "I am sorry to hear that. Please check your address, and then order another."},
]
# The mean difference in nats that rounding explains, by whether either side computes in 16 bits.
TOLERANCE = {False: 0.01, True: 0.2}
# Below this, an adapter has learnt nothing that rounding could not hide.
LEAST_SHIFT = {False: 1e-3, True: 0.02}


class LogprobProbe(BaseModel):
    """A model's log-probs on PROBE_CHAT."""

    tokens: list[int]
    adapted: list[float]
    """The log-probs of the last tokens, with the adapter."""
    base: list[float]
    """The same without it."""
    rounded: bool
    """Whether they were computed in 16 bits."""

    @property
    def shift(self) -> float:
        return distance(self.adapted, self.base)

    def fault(self, found: "LogprobProbe") -> str | None:
        """Why the model that gave `found` for the same tokens is not this one."""
        rounded = self.rounded or found.rounded
        gap = distance(self.adapted, found.adapted)
        differ = f"on a fixed test prompt, its log-probs differ from the checkpoint's by {gap:.3g} nats a token"
        if self.shift > LEAST_SHIFT[rounded] and not found.shift:
            return f"it answers as the base model does, though the adapter changes log-probs by {self.shift:.3g} nats"
        if not gap <= TOLERANCE[rounded]:
            return f"{differ}, and rounding explains only {TOLERANCE[rounded]}"
        noise = distance(self.base, found.base)
        if self.shift > max(4 * noise, LEAST_SHIFT[rounded]) and found.shift < gap:
            return f"{differ}, and are nearer to the base model's ({found.shift:.3g})"
        return None


def probe_tokens(chat: Sequence[int], positions: int | None) -> list[int]:
    """As many of PROBE_CHAT's tokens as the probe takes."""
    return list(chat[: min(PROBE_TOKENS, positions - 1) if positions else PROBE_TOKENS])


def scored_count(tokens: Sequence[int]) -> int:
    """How many of the last tokens are scored."""
    return min(SCORED_TOKENS, len(tokens) - 1)


def distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The mean absolute difference of two lists of log-probs."""
    return fmean(abs(one - other) for one, other in zip(ours, theirs, strict=True))
