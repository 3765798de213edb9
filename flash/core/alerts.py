"""A run's alerts, and its best checkpoint."""

from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat

from flash.core.verdict import LOWER_IS_BETTER

# The most validation cases, which choose the best checkpoint. They come from the training rows, and are scored often.
MOST_VALIDATION_CASES = 200
MOST_WARNINGS = 20

Word = Annotated[str, Field(pattern=r"^[a-z_.]{1,60}$")]


class Alert(BaseModel):
    """A warning that training is going wrong."""

    code: Word
    """Such as no_signal, cut_off or no_verdict. docs/guides/monitoring.md lists them."""
    step: int = Field(ge=0, lt=2**31)
    text: str = Field(max_length=1000)
    """What is going wrong, and what to change."""
    keys: list[Word] = Field(max_length=10)


class Best(BaseModel):
    """The checkpoint with the best validation score."""

    step: int = Field(ge=0, lt=2**31)
    metric: Word
    score: FiniteFloat
    start: FiniteFloat | None
    """The score of the same cases before training."""
    cases: int = Field(ge=0, lt=2**31)

    @property
    def name(self) -> str:
        """Of the curve `held_out`, with its direction."""
        return f"held-out {self.metric} ({'lower' if self.metric in LOWER_IS_BETTER else 'higher'} is better)"

    @property
    def beats_the_start(self) -> bool:
        return self.start is None or is_better(self.metric, self.score, self.start)


def is_better(metric: str, score: float, other: float) -> bool:
    """Whether `score` beats `other`, in the metric's direction."""
    return score < other if metric in LOWER_IS_BETTER else score > other
