"""What `flash eval` finds: several models on the same held-out cases, with a paired 95% interval for each two."""

from typing import Self

from pydantic import BaseModel, FiniteFloat, model_validator

from flash.core.verdict import Outcome, Result

MOST_MODELS = 16


class ModelScore(BaseModel):
    """One model's figures. Those of time, tokens and cost are of all its cases, suites included."""

    model: str
    """As it was named."""
    source: str
    """What that stood for: a checkpoint with its step, a folder's absolute path, a hub id or `NAME@URL`."""
    score: FiniteFloat
    """The mean over the cases that were scored for every model."""
    low: FiniteFloat
    high: FiniteFloat
    """The interval holds however its unscored and unfinished cases would have gone."""
    unscored: int
    crashed: int
    cut_off: int
    cost_usd: FiniteFloat | None
    """An API's fee, which is None without its prices. For any other model, the machine's price for `seconds`."""
    seconds: FiniteFloat
    """Spent on the cases, without loading the model."""
    latency_seconds: FiniteFloat | None
    """The median from a turn's request to its last token, with the other cases under way. None if none is sampled."""
    input_tokens: int
    output_tokens: int
    is_api: bool = False


class ModelPair(BaseModel):
    """The verdict that a run would get if it began as `a` and ended as `b`."""

    a: str
    b: str
    gain: FiniteFloat
    """Above zero, `b` is the better one, also for a loss."""
    low: FiniteFloat
    high: FiniteFloat
    result: Result
    label: str = ""
    """The result with its caveats in a few words."""
    caveats: list[str] = []
    """Whatever weakens the lead of the model that is clearly ahead; if neither is, of `b`."""
    regressions: list[str] = []
    """Those of the caveats that would fail `--require-gain`."""

    @model_validator(mode="after")
    def _with_label(self) -> Self:
        """A stored pair may have none."""
        self.label = self.label or self.result
        return self


class Evaluation(BaseModel):
    """The models in the order in which they were named, and each two of them."""

    metric: str
    cases: int
    models: list[ModelScore]
    pairs: list[ModelPair]
    left_out: int = 0
    """Cases that were not used, since one of the checkpoints was trained on them or on a row that gives them away."""
    caveats: list[str] = []
    suites: list["Evaluation"] = []
    """One for each further suite of an `evaluations.py`."""

    def with_machine_costs(self, hourly_usd: float) -> "Evaluation":
        """Only the server knows the machine's price."""
        models = [
            one if one.is_api else one.model_copy(update={"cost_usd": min(one.seconds, 1e9) * hourly_usd / 3600})
            for one in self.models
        ]
        suites = [suite.with_machine_costs(hourly_usd) for suite in self.suites]
        return self.model_copy(update={"models": models, "suites": suites})


class EvaluatedCase(BaseModel):
    """A line of an evaluation's `cases.jsonl`."""

    id: str
    cluster: str
    input: str
    expected: str | None
    suite: str | None
    outcomes: dict[str, Outcome]
    """By model."""
