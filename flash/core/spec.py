"""The run spec: its keys, their ranges and their defaults. `flash.core.validate` builds one from a user's tables."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, StringConstraints

from flash.core.machines import ProviderName
from flash.core.structured import StructuredOutputs

Algorithm = Literal["sft", "grpo", "opd"]
LoopWeighting = Literal["final", "uniform", "progressive"]
RewardName = Literal["exact", "contains", "number", "math", "json"]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
StopSequence = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Price = Annotated[float, Field(ge=0, le=10**6)]

ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"epochs": 2, "learning_rate": 1e-4, "lr_schedule": "linear", "save_every": 50},
    "grpo": {"prompts_per_step": 64, "group_size": 8, "max_completion_tokens": 320, "kl_penalty_coef": 0.0},
    "opd": {"prompts_per_step": 8, "group_size": 1, "max_completion_tokens": 512, "kl_penalty_coef": 1.0},
}
DEFAULT_PROMPT_TOKENS = {"sft": 1024, "grpo": 2048, "opd": 1024}
PAID_WALL_SECONDS = 24 * 3600
LONGEST_KEEP_SECONDS = 3600
# Reasoning takes room.
THINKING_DEFAULTS = {
    "sft": {"max_context_tokens": 2048},
    "grpo": {"max_completion_tokens": 1536},
    "opd": {"max_completion_tokens": 1536},
}

# `[train]` keys that need `teacher_url`.
TEACHER_API_KEYS = (
    *("teacher_api_key_env", "teacher_served_name", "teacher_input_usd_per_million", "teacher_output_usd_per_million"),
    *("teacher_concurrency", "teacher_timeout_seconds", "teacher_retries"),
)
# `[train]` keys that only some algorithms read.
READ_BY = {
    "batch_size": ("sft",),
    "prompts_per_step": ("grpo", "opd"),
    "group_size": ("grpo", "opd"),
    "max_completion_tokens": ("grpo", "opd"),
    "temperature": ("grpo", "opd"),
    "kl_penalty_coef": ("grpo", "opd"),
    "stop_sequences": ("grpo", "opd"),
    "structured_outputs": ("grpo", "opd"),
    "credit_assignment": ("grpo",),
    "loop_weighting": ("grpo",),
    "entropy_quantile": ("grpo",),
    "thinking_length_penalty_coef": ("grpo",),
    "teacher_model": ("opd",),
    "teacher_revision": ("opd",),
    **dict.fromkeys(("teacher_url", *TEACHER_API_KEYS), ("opd",)),
}
# Its value may travel with any run, and goes only to the worker.
WANDB_KEY = "WANDB_API_KEY"
ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_targets")


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class EnvironmentSpec(Table):
    id: Name | None = None
    params: dict[str, JsonValue] = Field(default_factory=dict)
    pip: list[Name] = Field(default_factory=list, max_length=1000)
    secrets: list[Name] = Field(default_factory=list, max_length=100)
    dataset: Name | None = None
    eval_dataset: Name | None = None
    input: Name | None = None
    output: Name | None = None
    system: str | None = None
    reward: RewardName | None = None
    timeout_seconds: float = Field(default=60, gt=0, le=86_400)


def _listed(value: object) -> object:
    """One name stands for a list of it. `--set gpu.type=4090` gives a number."""
    return [str(value)] if type(value) in (str, int) else value


class TrainSpec(Table):
    epochs: Count = 1
    max_steps: int = Field(default=0, le=10**9)
    max_examples: int = Field(default=0, ge=0)
    eval_examples: int | None = Field(default=None, ge=0)
    eval_every: Count | None = None
    batch_size: Count = 32
    prompts_per_step: Count = 1
    group_size: Count = 1
    max_context_tokens: int = Field(default=1024, ge=2, le=32_768)
    max_completion_tokens: int = Field(default=1, ge=1, lt=32_768)
    temperature: float = Field(default=1.0, ge=0.01)  # vLLM would raise a lower one to this.
    kl_penalty_coef: float = Field(default=0.0, ge=0)
    entropy_quantile: float | None = Field(default=None, gt=0, le=1)
    thinking_length_penalty_coef: float | None = Field(default=None, ge=0, le=1)
    stop_sequences: Annotated[list[StopSequence], BeforeValidator(_listed), Field(max_length=32)] | None = None
    structured_outputs: StructuredOutputs | None = None
    credit_assignment: Literal["per_episode", "per_turn"] = "per_episode"
    loop_weighting: LoopWeighting | None = None
    teacher_model: Name | None = None
    teacher_revision: Name | None = None
    teacher_url: Name | None = None
    teacher_api_key_env: Name | None = None
    teacher_served_name: Name | None = None
    teacher_input_usd_per_million: Price | None = None
    teacher_output_usd_per_million: Price | None = None
    teacher_concurrency: int | None = Field(default=None, ge=1, le=256)
    teacher_timeout_seconds: float | None = Field(default=None, gt=0, le=3600)
    teacher_retries: int | None = Field(default=None, ge=0, le=100)
    learning_rate: float = Field(default=1e-5, gt=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = Field(default=0, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    lora_rank: int = Field(default=32, ge=1, le=128)
    lora_alpha: Count = 64
    lora_targets: Annotated[list[Name], Field(min_length=1)] | None = None
    init_from_adapter: Name | None = None
    save_every: Count = 20
    save_at_steps: Annotated[list[Count], Field(min_length=1)] | None = None


class GpuSpec(Table):
    provider: ProviderName | None = None
    providers: Annotated[list[ProviderName], Field(min_length=1)] | None = None
    type: Annotated[list[Name], Field(min_length=1, max_length=100), BeforeValidator(_listed)] | None = None
    count: int = Field(default=1, ge=1, le=8)
    prefer: Literal["cost", "time"] = "cost"
    spot: bool = False
    max_cost_usd: float | None = Field(default=None, gt=0)
    max_wall_seconds: float | None = Field(default=None, ge=60, le=10**9)
    keep_seconds: float | None = Field(default=None, ge=0, le=LONGEST_KEEP_SECONDS)

    @property
    def named_providers(self) -> list[ProviderName]:
        """Empty where the choice is left to the plane."""
        return [self.provider] if self.provider else list(dict.fromkeys(self.providers or []))

    @property
    def types(self) -> list[str]:
        return self.type or []

    def time_cap(self, hourly_usd: float) -> float | None:
        return self.max_wall_seconds or (PAID_WALL_SECONDS if hourly_usd else None)


class WandbSpec(Table):
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    run_name: Name | None = None
    entity: Name | None = None
    base_url: Name | None = None
    offline_dir: Name | None = None


class RunSpec(Table):
    """What the user asked for, with every default filled in."""

    model: Name
    revision: Name | None = None
    trust_remote_code: bool = False
    algorithm: Algorithm = "sft"
    thinking: bool = False
    project: Name | None = None
    seed: int = Field(default=42, ge=0, le=2**63 - 1)
    environment: EnvironmentSpec = EnvironmentSpec()
    train: TrainSpec = TrainSpec()
    gpu: GpuSpec = GpuSpec()
    wandb: WandbSpec | None = None

    @property
    def has_rollouts(self) -> bool:
        return self.algorithm != "sft"

    @property
    def has_reward(self) -> bool:
        return self.environment.reward is not None or self.environment.id is not None

    @property
    def rows_per_step(self) -> int:
        return self.train.prompts_per_step if self.has_rollouts else self.train.batch_size

    @property
    def secret_names(self) -> list[str]:
        """The variables whose values travel with the run."""
        return [*self.environment.secrets, *filter(None, [self.train.teacher_api_key_env])]

    def to_tables(self) -> dict[str, Any]:
        """The spec as a user could have written it: only the keys that this run reads."""
        unread = {key for key, algorithms in READ_BY.items() if self.algorithm not in algorithms}
        if self.train.init_from_adapter:
            unread.update(ADAPTER_KEYS)
        if self.train.save_at_steps:
            unread.add("save_every")
        return self.model_dump(exclude={"train": unread}, exclude_none=True)
