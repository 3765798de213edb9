"""A few log-probs that are saved with a checkpoint, by which whatever loads it can show that it has the same model."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

PROBE_FILE = "probe.json"
PROBE_TOKENS, SCORED_TOKENS = 128, 32
PROBE_CHAT = [
    {"role": "user", "content": "My GPU has not arrived, and it has been 12 days. What can I do?"},
    {"role": "assistant", "content": "I am sorry to hear that. Please check your address, and then order another."},
]
# The mean difference in nats that rounding explains, by whether either side computes in 16 bits.
TOLERANCE = {False: 0.01, True: 0.2}
# Below this, an adapter has learnt nothing that rounding could not hide.
LEAST_SHIFT = {False: 1e-3, True: 0.02}


class LogprobProbe(BaseModel):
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
        rounded, gap = self.rounded or found.rounded, distance(self.adapted, found.adapted)
        if self.shift > LEAST_SHIFT[rounded] and not found.shift:
            return f"it answers as the base model does, although the adapter moves log-probs by {self.shift:.3g}"
        if not gap <= TOLERANCE[rounded]:
            return f"its log-probs are {gap:.3g} from the checkpoint's, and rounding explains {TOLERANCE[rounded]}"
        noise = distance(self.base, found.base)
        if self.shift > max(4 * noise, LEAST_SHIFT[rounded]) and found.shift < gap:
            return f"its log-probs are nearer to the base model's ({found.shift:.3g}) than the checkpoint's ({gap:.3g})"
        return None


def probe_tokens(chat: Sequence[int], positions: int | None) -> list[int]:
    """Of PROBE_CHAT's."""
    return list(chat[: min(PROBE_TOKENS, positions - 1) if positions else PROBE_TOKENS])


def scored_count(tokens: Sequence[int]) -> int:
    return min(SCORED_TOKENS, len(tokens) - 1)


def distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(ours, theirs, strict=True))
