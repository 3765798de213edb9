"""A sweep's trials, and how they stand."""

from pydantic import BaseModel, Field, FiniteFloat

from flash.core.alerts import Word
from flash.core.errors import NotFoundError

MOST_TRIALS = 32

Value = bool | int | FiniteFloat | str


class RungScore(BaseModel):
    """A trial's validation score at one of the steps where trials are compared."""

    step: int = Field(ge=0, lt=2**31)
    score: FiniteFloat
    objective: FiniteFloat | None = None
    """The mean of its latest steps' own loss, reward or KL. It decides between equal scores."""


class Trial(BaseModel):
    """One point of a sweep's grid."""

    run: str
    """The run that holds its spec, its metrics and its checkpoints."""
    values: dict[str, Value]
    """By the spec's dotted keys."""
    score: FiniteFloat | None = None
    """The latest of `scores`. None before the first, and for a trial that has diverged."""
    scores: list[RungScore] = Field(default=[], max_length=MOST_TRIALS)
    stopped_at: int | None = Field(default=None, ge=0, lt=2**31)
    """The step after which it lost. None for the winner, and for those that may yet win."""
    diverged: bool = False
    """Its gradients were not finite, or most of its validation cases had no score."""

    @property
    def label(self) -> str:
        return describe_values(self.values)


class Sweep(BaseModel):
    """All that decides which trial trains next, so a resumed sweep goes on from this."""

    trials: list[Trial] = Field(max_length=MOST_TRIALS)
    best: str | None = None
    """The winner's run, once it has taken its last step."""
    metric: Word | None = None
    cases: int = Field(default=0, ge=0, lt=2**31)
    """The validation cases, which are neither trained on nor the verdict's."""
    steps: int | None = Field(default=None, ge=0, lt=2**31)
    """Of all trials together: those taken, and the most that are still planned."""

    def refusal(self, job: str) -> NotFoundError:
        """For whoever names the sweep where a run with checkpoints is wanted."""
        instead = f"its winner, {self.best}" if self.best else f"a trial, as `flash runs status {job}` lists them"
        return NotFoundError(f"{job} is a sweep, and has no checkpoints or cases of its own; name {instead}")


def describe_values(values: dict[str, Value]) -> str:
    """As in `learning_rate=0.0003 lora_rank=8`."""
    return " ".join(f"{key.removeprefix('train.')}={str(value).lower()}" for key, value in values.items())
