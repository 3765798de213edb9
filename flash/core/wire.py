"""The bodies of the REST API."""

import re
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from flash.core.accounts import OPERATORS
from flash.core.alerts import Alert, Best
from flash.core.evaluation import MOST_MODELS, Evaluation
from flash.core.events import Level, Metrics, Progress
from flash.core.ids import LONGEST_PROJECT, Digest, Manifest
from flash.core.machines import Device
from flash.core.prediction import Prediction
from flash.core.profile import Profile, Quantization
from flash.core.quote import Caps
from flash.core.states import AttemptState, MachineState, Reason, RunState, is_settled
from flash.core.sweep import Sweep
from flash.core.verdict import Verdict

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
OPTIMIZER_FILE = "optimizer.safetensors"
TRAINED_FILE = "trained.txt"
CASES_FILE = "cases.jsonl"
EPISODES_FILE = "episodes.jsonl.gz"
# How long a finished machine is held for a run that is queued already.
HANDOVER_SECONDS = 45
# A run with a lease is cancelled when that has not been renewed for this long.
LEASE_SECONDS = 120

HubToken = Annotated[str | None, Field(repr=False, pattern=r"^[!-~]{1,1000}$")]
EventKind = Literal["log", "state", "step", "checkpoint", "verdict", "end"]
# For each folder that a spec names as its model or teacher, its uploaded files.
Folders = dict[str, Annotated[Manifest, Field(min_length=1, max_length=1000)]]

# What programs write for a terminal: colours and cursor moves, links and titles, and the choice of a character set.
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|\(B)")
Printed = Annotated[str, AfterValidator(lambda text: _TERMINAL_CODES.sub("", text))]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]


class JobKind(StrEnum):
    """What a run's machine is for. Each kind has a spec of its own, and all are placed, watched and billed alike."""

    TRAINING = "training"
    SERVING = "serving"
    EVALUATION = "evaluation"
    PREDICTION = "prediction"
    SWEEP = "sweep"


class Error(BaseModel):
    """The body of every answer that is not a success."""

    detail: str
    """For a person."""
    code: str
    """For a program."""
    folders: list[str] = []
    """With `folder_needed` alone: those to upload."""
    disk_full: bool = False
    """With `storage` alone: the store is full, and not merely away."""
    error: dict[str, str] | None = None
    """Under `/serve` alone: the same, as the OpenAI and Anthropic clients read it."""


class Health(BaseModel):
    """The server's version, id and features."""

    version: str
    plane: str
    capabilities: list[str]


class Parts(BaseModel):
    """Uploaded artifacts, in the order in which they make up a larger one."""

    parts: list[Digest] = Field(min_length=1, max_length=10_000)


class Stored(BaseModel):
    """A stored artifact."""

    digest: Digest
    size: int


class Submission(BaseModel):
    """A request for a training run."""

    spec: dict[str, Any]
    package: Digest | None = None
    """Not needed where a pushed environment is all that the spec names."""
    rows: Digest | None = None
    """The tokenized rows of `flash train`, which save the run's trainer time. The server never opens them."""
    runtime_secrets: dict[str, str] | None = Field(default=None, repr=False)
    device: Device | None = None
    """For the `local` provider, kept for all the run's attempts. Without it, that goes by what the machine has."""
    profile: Profile | None = None
    hf_token: HubToken = None
    """For a private or gated model, on machines other than the server's own."""
    folders: Folders = Field(default_factory=dict, max_length=1 + MOST_MODELS)
    dry_run: bool = False
    """Check everything, and store nothing."""
    repeat_only: bool = False
    """Start nothing: answer with the job that has this idempotency key, or with a 404."""
    lease: bool = False
    """Cancel the job unless `POST /runs/{id}/lease` is called at least every two minutes."""


class EvaluationSubmission(Submission):
    """A request for an evaluation."""


class PredictionSubmission(Submission):
    """A request for a prediction."""


class SweepSubmission(Submission):
    """A request for a sweep."""


class Allowance(BaseModel):
    """What a resumed run may use from now on. What is left out is as in its spec, or else the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_cost_usd: float | None = Field(default=None, gt=0)
    max_wall_seconds: float | None = Field(default=None, ge=60, le=10**9)


class Resumption(Allowance):
    """A request to resume a run."""

    hf_token: HubToken = None
    """In place of the one that the run was submitted with."""
    lease: bool = False
    """As in a submission. An earlier lease has ended with the run."""


class Push(BaseModel):
    """A request to store a version of an environment."""

    name: str
    package_b64: str
    project_id: str | None = Field(default=None, max_length=LONGEST_PROJECT)


class EnvironmentVersion(BaseModel):
    """One version of a pushed environment."""

    id: str
    """Its name, which stands for the newest version."""
    pinned: str
    """`name@digest`, which stands for this one."""
    digest: Digest
    archive: Digest
    """The SHA-256 of the stored tar.gz."""
    entry: str
    file_count: int
    size: int
    project: str | None
    pushed_at: datetime


class Bill(BaseModel):
    """An attempt's machine, and what it has cost so far."""

    provider: str = "local"
    gpu: str | None = None
    count: int = 1
    nodes: int = 1
    """The machines of a gang. `count` and the prices are for all of them together."""
    hourly_usd: float = 0.0
    seconds: float = 0.0
    cost_usd: float = 0.0
    is_reconciled: bool = False
    """Whether the cost is from the cloud's billing API. Otherwise it is from the listed rate."""


class Attempt(Bill):
    """One try at a run, on one machine."""

    number: int
    state: AttemptState
    reason: Reason | None
    message: Printed | None
    from_step: int
    started_at: datetime
    ended_at: datetime | None
    teacher_usd: float = 0.0
    """Paid to a teacher's API, beside the machine's `cost_usd`."""
    judge_usd: float = 0.0
    """The same for a judge."""
    quoted_usd: float | None = None
    """What its machine was expected to cost, for the rest of the run. None for a CPU or an unlisted GPU."""
    quoted_seconds: float | None = None


class Recovery(BaseModel):
    """What can be done about a run that failed or was cancelled."""

    cause: Printed | None
    """Where the run's message holds a traceback: the exception and its place, in one line."""
    advice: str
    resume: str | None
    """The command that resumes it. None where that would fail in the same way."""
    saved_step: int
    """That of its latest checkpoint, or 0."""


class Run(BaseModel):
    """A job, with its state, its attempts and its results."""

    id: str
    kind: JobKind = JobKind.TRAINING
    state: RunState
    reason: Reason | None
    message: Printed | None
    recovery: Recovery | None = None
    waiting: str | None = None
    """Why a queued run has no machine yet."""
    machine_problem: str | None = None
    """Why the server cannot see or end its machine, which may still be billed."""
    project: str | None = None
    model: str
    algorithm: str
    objective: str | None = None
    """The metric that the algorithm improves: `loss`, `reward` or `kl`."""
    step: int
    steps: int | None
    progress: Progress | None
    latest_metrics: Metrics | None
    cost_usd: float
    """Of its machines, its teacher's API and its judge."""
    teacher_usd: float = 0.0
    judge_usd: float = 0.0
    caps: Caps = Caps()
    """Those in force since it was submitted or last resumed. A default is None until the run has a machine."""
    attempts: list[Attempt]
    verdict: Verdict | None
    verdict_files: Manifest
    evaluation: Evaluation | None = None
    """Of an evaluation that is done. Its cases are among `verdict_files`."""
    prediction: Prediction | None = None
    """Of a prediction that has stored some rows."""
    sweep: Sweep | None = None
    """Of a sweep. Its `verdict` is its winner's, and its steps are those of all its trials."""
    trial_of: str | None = None
    """The sweep that trains this run, and pays for it."""
    warnings: list[Alert] = []
    """The first of each kind."""
    best: Best | None = None
    """With `train.eval_every`, the checkpoint that `RUN/best` names."""
    wandb_url: str | None = None
    spec: dict[str, Any]
    package: str | None = None
    """The SHA-256 of the archive with its data and code."""
    created_at: datetime
    ended_at: datetime | None

    @property
    def is_settled(self) -> bool:
        return is_settled(self.state, (attempt.state for attempt in self.attempts))


class Total(BaseModel):
    """The time and the cost of some machines."""

    machines: int
    seconds: float
    cost_usd: float


class GpuTotal(Total):
    """The total for one kind of machine."""

    provider: str
    gpu: str | None
    count: int


class RunTotal(Total):
    """The total for one run."""

    run: str


class OpenMachine(Bill):
    """A machine that may still be costing money."""

    name: str
    run: str
    state: MachineState
    created_at: datetime
    problem: str | None
    """Why the server cannot see or end it."""
    kept_until: datetime | None = None
    """Its run is done, and pays for it to wait for the next until then."""
    serves: bool = False
    """Its run is the host of deployments."""


class Month(BaseModel):
    """What machines have cost in this calendar month, by UTC. That is what the budget limits."""

    since: datetime
    cost_usd: float
    serving_usd: float
    """The part of it that went on deployments. The rest went on training."""
    budget_usd: float | None


class CurrentUsage(BaseModel):
    """What is being spent: this month so far, and on which machines now."""

    month: Month
    open_machines: list[OpenMachine]


class Usage(Total):
    """What an organisation's machines have cost."""

    since: datetime | None
    by_gpu: list[GpuTotal]
    by_run: list[RunTotal]
    open_machines: list[OpenMachine]
    hosts: list[str] = []
    """The runs in `by_run` that served deployments."""
    reconciled_usd: float = 0.0
    """The part of `cost_usd` that is from the clouds' billing APIs."""
    month: Month | None = None
    """Whatever `since` is."""


class Checkpoint(BaseModel):
    """What a run saved at one step."""

    id: str
    step: int
    final: bool
    model: str
    revision: str | None
    chat_template: str | None = None
    """Its run's, where that is neither the model's own nor the default."""
    quantization: Quantization = "none"
    """How its base was loaded: into 4 bits by `train.quantization`, or dequantized from FP8 or MXFP4."""
    files: Manifest
    created_at: datetime
    pruned: bool = False
    """Its weights are gone, and only its episodes and its record are left."""
    best: bool = False


class LogLine(BaseModel):
    """A line of a run's log."""

    time: datetime
    level: Level
    text: Printed


class LogPage(BaseModel):
    """A page of a run's log, as lines and as one text."""

    lines: list[LogLine]
    logs: str
    offset: int
    state: RunState


class RunEvent(BaseModel):
    """An entry in a run's stream of events."""

    cursor: int
    """Pass it to read on after this event."""
    time: datetime
    kind: EventKind
    data: dict[str, Any]


class NextAttempt(BaseModel):
    """For a worker whose machine is in the warm pool."""

    is_ready: bool
    """Its token now opens an attempt."""
    kept_seconds: float = 0
    """How much longer it may have to wait."""


class RemainingBudget(BaseModel):
    """What the cost cap leaves to an attempt, after what is kept back for saving."""

    usd: float
    hourly_usd: float
    """What its machine takes from that."""


class TrialAssignment(BaseModel):
    """What is a trial's own, in its sweep's Assignment."""

    run: str
    spec: dict[str, Any]
    resume: Checkpoint | None = None
    best: Checkpoint | None = None


class Assignment(BaseModel):
    """All that a worker needs for one attempt."""

    run: str
    kind: JobKind = JobKind.TRAINING
    org: str = OPERATORS
    submitted_at: datetime
    spec: dict[str, Any]
    package: Digest | None = None
    rows: Digest | None = None
    resume: Checkpoint | None = None
    best: Checkpoint | None = None
    """`RUN/best` so far, which gets a verdict of its own."""
    init: Checkpoint | None = None
    teacher: Checkpoint | None = None
    adapters: list[Checkpoint] = []
    """Those that answer in a job that trains nothing."""
    rows_done: int = 0
    """Those of a prediction that earlier attempts have stored."""
    sweep: Sweep | None = None
    trials: list[TrialAssignment] = []
    secrets: dict[str, str] = Field(default_factory=dict, repr=False)
    hf_token: str | None = Field(default=None, repr=False)
    folders: Folders = Field(default_factory=dict)
    cards: int = 1
    """On all its machines together."""
    nodes: int = 1
    sharded: bool = False
    shrink: int = 0
    adapts_experts: bool = True
    purse: RemainingBudget | None = None

    @property
    def serves(self) -> bool:
        return self.kind is JobKind.SERVING
