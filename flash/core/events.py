"""What a trainer tells its worker, and the worker tells the server."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, TypeAdapter

from flash.core.alerts import Alert, Best
from flash.core.evaluation import Evaluation
from flash.core.ids import Digest, Manifest
from flash.core.prediction import PredictedPart
from flash.core.states import Reason
from flash.core.sweep import Sweep
from flash.core.verdict import Verdict

# The longest that a worker goes on without the control plane, where no cap comes first.
LONGEST_OFFLINE_SECONDS = 7 * 24 * 3600
# A worker that has no limits gives up after this long without the server. So does one whose work nobody awaits.
PATIENCE_SECONDS = 600
# How long a worker may take, after its offline limits, to put its work where a stopped machine keeps it.
PARKING_SECONDS = 120
# A trainer is told to stop this many steps' time before it must save for a cap.
STEPS_AHEAD = 1.5
# The server cuts a longer line or message, and refuses a larger body.
LONGEST_TEXT = 2**16
MOST_JSON_BYTES = 4 * 2**20

Step = Annotated[int, Field(ge=0, lt=2**31)]
DerivedKey = Literal["learning_rate", "batch_size", "prompts_per_step", "max_context_tokens", "max_completion_tokens"]
Metrics = dict[str, int | float | None]
# A followed run shows the first two. `output` is whatever the trainer's libraries and the user's code printed.
Level = Literal["warning", "info", "detail", "output"]


def _sensible(metrics: Metrics) -> Metrics:
    """The server reckons with them, and PostgreSQL stores no infinity."""
    return {name[:200]: value if value is None or abs(value) < 1e300 else None for name, value in metrics.items()}


class Log(BaseModel):
    """A line of the run's log."""

    kind: Literal["log"] = "log"
    level: Level = "info"
    text: str


class Progress(BaseModel):
    """How far the current phase has got."""

    kind: Literal["progress"] = "progress"
    phase: str
    done: int = Field(default=0, ge=0, lt=2**63)
    total: int = Field(default=0, ge=0, lt=2**63)
    detail: str = ""
    """How far the episodes under way have got."""


class Derived(BaseModel):
    """The values that the trainer has chosen for the keys that a run was submitted without."""

    kind: Literal["derived"] = "derived"
    train: dict[DerivedKey, int | FiniteFloat]


class Stepped(BaseModel):
    """An optimizer step is done."""

    kind: Literal["stepped"] = "stepped"
    step: Step
    steps: Step
    metrics: Annotated[Metrics, Field(max_length=200), AfterValidator(_sensible)]


class Spent(BaseModel):
    """A teacher's API or a judge was paid."""

    kind: Literal["spent"] = "spent"
    teacher_usd: float = Field(default=0, ge=0, le=10**9)
    """All that this attempt has paid to a teacher's API so far."""
    judge_usd: float = Field(default=0, ge=0, le=10**9)
    """The same for a judge."""


class Warned(Alert):
    """An alert was raised."""

    kind: Literal["warned"] = "warned"


class Tracked(BaseModel):
    """W&B has the run."""

    kind: Literal["tracked"] = "tracked"
    url: str = Field(pattern=r"^https?://[!-~]{1,1000}$")
    """Of the run at W&B."""


class Saved(BaseModel):
    """A checkpoint is stored."""

    kind: Literal["saved"] = "saved"
    step: Step
    final: bool
    files: Manifest
    best: Best | None = None
    """Its score, if that is the best so far."""


class Judged(BaseModel):
    """The verdict is in."""

    kind: Literal["judged"] = "judged"
    verdict: Verdict
    files: Manifest


class Evaluated(BaseModel):
    """An evaluation's results are in."""

    kind: Literal["evaluated"] = "evaluated"
    evaluation: Evaluation
    files: Manifest


class Predicted(BaseModel):
    """A prediction's next rows are stored."""

    kind: Literal["predicted"] = "predicted"
    part: PredictedPart
    rows: int = Field(ge=1, lt=2**63)
    """Of the whole file."""

    @property
    def files(self) -> Manifest:
        return {self.part.name: self.part.digest}


TrialEvent = Log | Derived | Stepped | Warned | Saved | Judged


class OfTrial(BaseModel):
    """An event that belongs to one of a sweep's trials."""

    kind: Literal["trial"] = "trial"
    run: str = Field(max_length=100)
    event: TrialEvent = Field(discriminator="kind")


class Ranked(BaseModel):
    """A sweep's standing has changed. The checkpoints that it rests on are stored."""

    kind: Literal["ranked"] = "ranked"
    sweep: Sweep


class Ended(BaseModel):
    """The attempt is over."""

    kind: Literal["ended"] = "ended"
    reason: Reason
    message: str = ""
    used_cache: bool = False
    """The trainer was given a stored compile cache, which may be to blame for a crash."""
    next_token_hash: Digest | None = None
    """The worker can stay for another attempt, whose token it has chosen. This is that token's SHA-256."""


Event = Annotated[
    TrialEvent | Progress | Spent | Tracked | Evaluated | Predicted | OfTrial | Ranked | Ended,
    Field(discriminator="kind"),
]
EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def unwrapped(event: Event) -> tuple[str | None, Event]:
    """The trial that an event belongs to, if any, and the event itself."""
    return (event.run, event.event) if isinstance(event, OfTrial) else (None, event)


class Report(BaseModel):
    """A worker's events, numbered from `first` so that a repeated report counts once. Empty, it is a heartbeat."""

    first: int = Field(ge=0)
    events: list[Event] = Field(max_length=1000)
    wants_limits: bool = False
    """The worker can keep its run's caps while the control plane is away."""
    parked_after: float | None = Field(default=None, ge=0, le=10**9)
    """Its machine stopped itself that many seconds after the control plane's last answer, and has kept this report."""


class OfflineLimits(BaseModel):
    """How far a worker may go without the control plane, counted from this answer."""

    seconds: float
    """Until its machine must be ended."""
    cap: Reason
    """The one that says so."""
    to_save: float
    """The last of those seconds, which are for saving."""
    usd: float | None = None
    """What the machine may cost from now on, together with all that the attempt pays to APIs."""
    hourly_usd: float = 0
    may_park: bool = False
    """Its machine then stops with what it has not handed over, and is not deleted."""


class ReportReply(BaseModel):
    """The control plane's answer to a report."""

    stop: bool
    finish_step: bool = False
    """The stop is for a cap, and early enough for the step under way, however long that takes."""
    pace: float = 0.3
    """The seconds until the next report, unless there is more to tell than progress."""
    limits: OfflineLimits | None = None
    """For a report that wants them."""
