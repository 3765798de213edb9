"""The bodies of the routes for deployments and exports."""

from datetime import date, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from flash.core.events import Step
from flash.core.ids import Digest
from flash.core.machines import Device, ProviderName
from flash.core.probe import PROBE_FILE
from flash.core.prompting import PROMPTING_FILE
from flash.core.structured_outputs import StructuredOutputs
from flash.core.wire import ADAPTER_FILES, Checkpoint, HubToken, Name

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
IDLE_SECONDS = 600
MAX_COST_USD = 100
# How long the requests under way get when a machine is given back.
DRAIN_SECONDS = 600
# All that a machine which serves may read of a checkpoint.
SERVED_FILES = (*ADAPTER_FILES, PROBE_FILE, PROMPTING_FILE)

Tally = Annotated[int, Field(ge=0, le=10**12)]
Status = Literal["starting", "awake", "asleep", "waking", "failed", "undeployed"]


class DeploymentState(StrEnum):
    """How far a deployment has come. One that is `smoke_testing` is being loaded and probed."""

    QUEUED = "queued"
    SMOKE_TESTING = "smoke_testing"
    READY = "ready"
    FAILED = "failed"
    UNDEPLOYED = "undeployed"
    DRY_RUN = "dry_run"

    @property
    def is_pending(self) -> bool:
        return self in (DeploymentState.QUEUED, DeploymentState.SMOKE_TESTING)


class DeployRequest(BaseModel):
    """Which checkpoint to deploy, under which name and where."""

    model_config = ConfigDict(allow_inf_nan=False)

    step: Step | None = None
    """By default, the run's latest checkpoint."""
    name: str | None = Field(default=None, pattern=f"^{NAME_PATTERN}$")
    """What clients send as `model`. By default, the run's id. A name that is in use moves once this one is ready."""
    idle_seconds: float = Field(default=IDLE_SECONDS, ge=0, le=10**9)
    """After this long without a request, it scales to zero. 0 is never."""
    max_cost_usd: float | None = Field(default=None, ge=0, le=10**9)
    """It is taken down before it has cost this much in all. 0 is no cap. By default the name's own, or else 100."""
    provider: ProviderName | None = None
    """By default, those that the run could use."""
    gpu: Name | None = None
    """By default, the cheapest that fits."""
    device: Device | None = None
    """For the `local` provider. By default, the run's."""
    hf_token: HubToken = None
    """For a private or gated base, on machines other than the server's own."""
    dry_run: bool = False


class Served(BaseModel):
    """Counts of requests and tokens."""

    requests: Tally = 0
    prompt_tokens: Tally = 0
    completion_tokens: Tally = 0


class Deployment(BaseModel):
    """One checkpoint under one name. While a name moves, it has two."""

    id: str
    model: str
    """Its name, which clients send as `model`."""
    url: str
    """The base URL for an OpenAI or Anthropic client."""
    state: DeploymentState
    awake: bool
    """Whether it is loaded on a machine. One that is ready and not awake has a cold start on the next request."""
    status: Status | None = None
    """`state` and `awake` in one plain word."""
    message: str | None
    """What it waits for, what its probe found if it is awake, or why it failed."""
    checkpoint: str
    base: str
    package: Digest
    """The artifact that holds its run's environment and data."""
    idle_seconds: float
    host: str | None
    """The serving job that has, or last had, its machine, with the log and the bill."""
    hourly_usd: float
    """Of that machine while it is open, which other adapters of the same base share."""
    hourly_share_usd: float = 0
    """Its part of that. The deployments on a machine have equal parts, which add up to the whole."""
    sharing: int = 0
    """How many deployments are on that machine, itself included."""
    cost_usd: float = 0
    """Its share of all the machines that it has been on."""
    max_cost_usd: float = 0
    """0 is no cap."""
    requests: int
    prompt_tokens: int
    completion_tokens: int
    created_at: datetime
    used_at: datetime


class RunChat(BaseModel):
    """Other fields of a chat completion are passed on."""

    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]]
    temperature: float = 0
    max_tokens: int = 512
    stream: bool = False
    step: Step | None = None
    adapter_revision: str | None = Field(default=None, max_length=100)
    """The id of a deployment of this run."""


class ModelRequest(BaseModel):
    """The rest is as its protocol has it. docs/reference/inference.md lists the fields."""

    model_config = ConfigDict(extra="allow")

    model: str = Field(max_length=200)


class ServedModel(BaseModel):
    """A deployment, as OpenAI's API shows a model."""

    id: str
    object: str = "model"
    created: int
    owned_by: str
    root: str
    """Its checkpoint."""
    parent: str
    """Its base."""


class ServedModels(BaseModel):
    """The deployments, as OpenAI's API lists models."""

    object: str = "list"
    data: list[ServedModel]


class ExportRequest(BaseModel):
    """Which checkpoint to upload to the Hugging Face Hub, and to where."""

    repository: str = Field(max_length=200)
    hf_token: HubToken = None
    """It must be able to write there. It is not stored."""
    step: Step | None = None
    public: bool = False
    publish_system_prompt: bool = False
    """Needed with `public`, where the chat template holds the system prompt."""
    force: bool = False
    """Also replace files in the repository that were changed since an export wrote them."""


class Exported(BaseModel):
    """What an export has uploaded."""

    checkpoint: str
    url: str
    card: str
    """The model card's file: `README.md`, unless the repository has one of the user's."""
    chat_template: bool
    """False for a checkpoint that was saved without one. The command can make one from the base."""


class Adapter(BaseModel):
    """A deployment, as the machine that serves it sees it."""

    id: str
    checkpoint: Checkpoint
    thinking: bool
    today: date
    """The date that the template saw in training."""
    system: str | None = None
    """The spec's, for a checkpoint that does not hold its own."""
    stop_sequences: list[str] = []
    structured_outputs: StructuredOutputs | None = None


class ServingHeartbeat(BaseModel):
    """What a machine serves. They are numbered, so that one which is repeated counts once."""

    number: Step
    loaded: dict[str, str] = Field(default_factory=dict, max_length=1000)
    """By id, what the probe found."""
    faults: dict[str, str] = Field(default_factory=dict, max_length=1000)
    served: dict[str, Served] = Field(default_factory=dict, max_length=1000)
    """Since the last one, for each adapter that has had a request open."""


class DesiredAdapters(BaseModel):
    """The answer to a heartbeat: the adapters that the machine should have loaded."""

    adapters: list[Adapter]
    pace: float
    """The seconds until the next heartbeat."""
