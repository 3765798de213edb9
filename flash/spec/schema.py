"""The run spec: its keys, their ranges and their defaults. `flash.spec.validation` builds one from a user's tables.

`make reference` writes docs/reference/spec.md from this file, so the text under each key is Markdown for that page.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from flash.core.adapter_config import MOST_RANK
from flash.core.events import DerivedKey
from flash.core.ids import is_checkpoint_ref
from flash.core.machines import MOST_NODES, ProviderName
from flash.core.structured_outputs import StructuredOutputs
from flash.core.wire import Name
from flash.spec.algorithms import ALGORITHMS, AlgorithmInfo, AlgorithmName, readers_of

LoopWeighting = Literal["final", "uniform", "progressive"]
RewardName = Literal["exact", "contains", "number", "math", "json", "judge"]
StopSequence = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Price = Annotated[float, Field(ge=0, le=10**6)]

# Unless the spec has them, these follow the model and the rows. Until then, the values below stand in for them.
DERIVED_KEYS: tuple[DerivedKey, ...] = get_args(DerivedKey)
# AdamW moves each weight by about the rate in each step, and weights are smaller than this.
MOST_LEARNING_RATE = 0.1
LONGEST_KEEP_SECONDS = 3600
# A sweep's `eval_every`, unless its spec has one. It sets validation cases aside, and scores only the last step.
AT_THE_END = 10**9
ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_targets")
MOST_TEMPLATE_CHARACTERS = 100_000
MOST_RUBRIC_CHARACTERS = 100_000


def is_file_name(text: str) -> bool:
    """Whether it is one word that begins as a path does, or ends in a suffix."""
    return bool(re.fullmatch(r"(\.{0,2}|~)/\S+|\S+\.[A-Za-z]{1,8}", text))


def is_template_text(value: str) -> bool:
    """Whether a `chat_template` is Jinja itself, and not the name of a file or a model."""
    return "{{" in value or "{%" in value


class Table(BaseModel):
    """One of a spec's tables."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class JudgeSpec(Table):
    """`[environment.judge]`: the model that grades answers, and its rubric."""

    url: Name
    """The base URL of the [judge](../guides/judge.md)'s OpenAI-style API."""
    model: Name
    """That API's name for the model."""
    rubric: str = Field(max_length=MOST_RUBRIC_CHARACTERS)
    """What a good answer is, or a text file that says so; the run stores its text."""
    api_key_env: Name | None = None
    """The variable that holds the API's key."""
    mode: Literal["score", "rank"] = "score"
    """Grade each answer alone, or [rank a GRPO group](../guides/judge.md#scoring-or-ranking) in one call."""
    input_usd_per_million: Price | None = None
    """The API's price for input tokens. Unset, the judge counts as free."""
    output_usd_per_million: Price | None = None
    """Its price for output tokens. Unset, that for input."""
    max_completion_tokens: int | None = Field(default=None, ge=1, le=10**6)
    """The longest reply, with its reasoning. Unset, 1,024 and 256 more for each answer in the call."""
    concurrency: int = Field(default=16, ge=1, le=256)
    """Requests at once."""
    timeout_seconds: float = Field(default=120.0, gt=0, le=3600)
    """The limit for one request."""
    retries: int = Field(default=8, ge=0, le=100)
    """How often a request is tried again."""


class EnvironmentSpec(Table):
    """`[environment]`: the rows and the reward."""

    id: Name | None = None
    """An [environment](environments.md): a `.py` file, a folder, or a [pushed](packaging.md) `name` or `name@digest`.
    This or `dataset` is required."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for `load_environment`."""
    pip: list[Name] = Field(default_factory=list, max_length=1000)
    """Requirements to install for the environment alone; no options or URL credentials."""
    secrets: list[Name] = Field(default_factory=list, max_length=100)
    """Names of [variables](packaging.md#secrets) to pass to it, from the shell or `.env`."""
    dataset: Name | None = None
    """The training [rows](datasets.md#formats): a [file, glob, folder or `hf://` address](datasets.md)."""
    eval_dataset: Name | None = None
    """The held-out rows. Unset, a split of `dataset`."""
    encoding: Name | None = None
    """The [encoding](datasets.md#encodings) of the data's text files, as in `"cp1251"`. Unset, it is detected."""
    input: Name | None = None
    """The input's column, if it has none of the usual names. A dotted name reaches a nested one."""
    output: Name | None = None
    """The answer's column, likewise."""
    text: Name | None = None
    """A column of [raw text](../guides/raw-text.md), all of which is trained. Flash sets it where `dataset` has only
    `.txt` and `.md` documents."""
    system: str | None = None
    """The system prompt of rows that bring none."""
    reward: RewardName | None = None
    """A [stock reward](rewards.md) or a [judge](../guides/judge.md): GRPO's signal, and the verdict's metric."""
    judge: JudgeSpec | None = None
    timeout_seconds: float = Field(default=60, gt=0, le=86_400)
    """The limit for one call into the environment."""

    @property
    def judge_key_names(self) -> list[str]:
        """The variable that holds the judge's key, if there is one."""
        return [self.judge.api_key_env] if self.judge and self.judge.api_key_env else []

    @property
    def secret_names(self) -> list[str]:
        """The variables that its task is given. A judge never stands beside a user's code."""
        return [*self.secrets, *self.judge_key_names]


def _listed(value: object) -> object:
    """One name stands for a list of it. `--set gpu.type=4090` gives a number."""
    return [str(value)] if type(value) in (str, int) else value


class TrainSpec(Table):
    """`[train]`: the hyperparameters."""

    epochs: Count = 1
    """Passes over the rows."""
    max_steps: int = Field(default=0, le=10**9)
    """Take exactly this many steps, whatever `epochs` says; 0 or less is unset."""
    max_examples: int = Field(default=0, ge=0)
    """Train on a seeded sample of this many rows; 0 is all."""
    eval_examples: int | None = Field(default=None, ge=0)
    """Held-out cases, or documents of raw text. Unset, up to 500; 0 turns the verdict off."""
    eval_every: Count | None = None
    """Steps between scorings, on cases set aside from the training rows. `RUN/best` names the winner."""
    batch_size: Count = 32
    """Rows a step. Unset, 32, or [fewer](defaults.md#rows-a-step) for a small set."""
    prompts_per_step: Count = 1
    """Rows a step. Unset, 64 for GRPO, or fewer for a small set; 8 for OPD."""
    group_size: Count = 1
    """Answers sampled for each row; at least 2 for GRPO."""
    max_context_tokens: int = Field(default=1024, ge=2, le=10**9)
    """Longer rows are counted and dropped, never cut; episodes end there. Unset, it
    [follows the rows](defaults.md#lengths), up to the model's own limit. Raw text is split into pieces of this length,
    or of 1,024."""
    max_completion_tokens: int = Field(default=1, ge=1, le=10**8)
    """The longest sampled turn; for SFT, DPO and KTO, that of the verdict. Unset, it follows the references, and
    [does not bind the verdict](verdict.md#answers-that-are-cut-off)."""
    temperature: float = Field(default=1.0, ge=0.01)  # vLLM would raise a lower one to this.
    """For sampling while training."""
    max_off_policy_steps: int | None = Field(default=None, ge=0, le=16)
    """How many updates an episode may span: later steps' episodes
    [keep the sampler full](../guides/reinforcement-learning.md#asynchronous-rollouts). Unset, 0: strictly on-policy."""
    dynamic_sampling: bool | None = None
    """Visit rows that always or never pass less often, and
    [sample more](../guides/reinforcement-learning.md#dynamic-sampling) in their place. Unset, off."""
    kl_penalty_coef: float = Field(default=0.0, ge=0)
    """Scales OPD's signal. In GRPO, the weight of KL(policy, reference) on each token. The reference model is the base
    or `init_from_adapter`; it costs a forward pass."""
    beta: float = Field(default=0.1, gt=0, le=100)
    """How closely [DPO and KTO](../guides/preferences.md) keep to the reference model, which is the base or
    `init_from_adapter`. Higher is closer."""
    entropy_quantile: float | None = Field(default=None, gt=0, le=1)
    """Of a step's tokens with credit, only this share keeps it: those with the highest entropy. It costs a forward
    pass."""
    thinking_length_penalty_coef: float | None = Field(default=None, ge=0, le=1)
    """Needs `thinking`. This times a turn's reasoning tokens over `max_completion_tokens` is taken off its reward
    before answers are compared. `reward` and the verdict do not include it."""
    stop_sequences: Annotated[list[StopSequence], BeforeValidator(_listed), Field(max_length=32)] | None = None
    """A turn ends with the token that completes one, also in its reasoning and in the verdict. That token stays in the
    answer, and the turn is not cut off."""
    structured_outputs: StructuredOutputs | None = None
    """The [form](../guides/reinforcement-learning.md#structured-outputs) of every sampled answer: a JSON schema, or a
    table with one of `json`, `regex`, `choice` and `json_object`."""
    credit_assignment: Literal["per_episode", "per_turn"] = "per_episode"
    """Whether [each turn](environments.md#several-turns) has a reward of its own."""
    loop_weighting: LoopWeighting | None = None
    """How credit is spread over the loops of a [looped model](models.md#looped-models). Unset, `final`."""
    teacher_model: Name | None = None
    """Required. A [teacher](../guides/distillation.md): a hub id, a folder, `RUN` or `RUN/step-N`."""
    teacher_revision: Name | None = None
    """As `revision`, for a teacher on the hub."""
    teacher_url: Name | None = None
    """The base URL of an [OpenAI-style API](../guides/distillation.md#behind-an-api) that serves `teacher_model`."""
    teacher_api_key_env: Name | None = None
    """The variable that holds that API's key."""
    teacher_served_name: Name | None = None
    """That API's name for the model, if it has another."""
    teacher_input_usd_per_million: Price | None = None
    """That API's price for input tokens."""
    teacher_output_usd_per_million: Price | None = None
    """That API's price for output tokens."""
    teacher_concurrency: int | None = Field(default=None, ge=1, le=256)
    """Requests to that API at once."""
    teacher_timeout_seconds: float | None = Field(default=None, gt=0, le=3600)
    """The limit for one request to that API."""
    teacher_retries: int | None = Field(default=None, ge=0, le=100)
    """How often a request to that API is tried again."""
    learning_rate: float = Field(default=1e-5, gt=0)
    """For AdamW, at most 0.1. Unset, it [follows the model and the run's length](defaults.md#the-learning-rate)."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall towards 0."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate rises."""
    weight_decay: float = Field(default=0.0, ge=0)
    """For AdamW."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""
    lora_rank: int = Field(default=32, ge=1, le=MOST_RANK)
    """The adapter's rank. A routed expert's is this over the number of experts that a token passes through."""
    lora_alpha: Count = 64
    """The adapter is scaled by alpha / rank. The default is twice `lora_rank`."""
    lora_targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """Names of linear layers, as in `["q_proj", "v_proj"]`, and `"experts"` for a mixture's routed experts. Unset, all,
    but `"lm_head"` only [where needed](models.md#base-models). They are checked before a machine is rented."""
    init_from_adapter: Name | None = None
    """`RUN`, `RUN/best` or `RUN/step-N`, or a [PEFT adapter](models.md#peft-adapters)'s folder or hub id, of the same
    `model`; it decides the three `lora_` keys."""
    precision: Literal["bf16", "fp8"] = "bf16"
    """Of the frozen base's products in training. `fp8` needs an Ada or later GPU that holds the whole model. Sampling,
    scoring and the verdict stay in bf16."""
    quantization: Literal["none", "4bit"] | None = None
    """Of the frozen base's storage. `4bit` is [QLoRA](models.md#quantized-bases), in the verdict and in deployments
    too. Unset, that of the run in `init_from_adapter`, or `none`. A model that is published quantized needs no key."""
    save_every: Count = 20
    """Steps between checkpoints; the last step is always saved."""
    save_at_steps: Annotated[list[Count], Field(min_length=1)] | None = None
    """A rising list that replaces `save_every`; needs `max_steps`."""
    derived: list[DerivedKey] | None = Field(default=None, max_length=len(DERIVED_KEYS))
    """Written by Flash into a run's spec: the keys whose values it chose."""

    @property
    def validation_cause(self) -> str:
        """What has asked for validation cases, as a message names it."""
        return "a sweep" if self.eval_every == AT_THE_END else "train.eval_every"

    @property
    def peft_adapter(self) -> str | None:
        """`init_from_adapter`, where that names a folder or a repository and not a run."""
        return None if is_checkpoint_ref(self.init_from_adapter or "") else self.init_from_adapter


HostName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}$")]


class GpuSpec(Table):
    """`[gpu]`: the machine and its caps."""

    provider: ProviderName | None = None
    """Unset, [the server's](settings.md#default-providers), which is `local` on your own machine."""
    providers: Annotated[list[ProviderName], Field(min_length=1)] | None = None
    """In place of `provider`; the best offer of any is taken."""
    hosts: Annotated[list[HostName], Field(min_length=1, max_length=100), BeforeValidator(_listed)] | None = None
    """For [`ssh`](../operations/own-machines.md#ssh): machines of your own, by their names in OpenSSH's config.
    With no provider named, they select it."""
    type: Annotated[list[Name], Field(min_length=1, max_length=100), BeforeValidator(_listed)] | None = None
    """GPU classes from `flash gpus`. Unset, any."""
    count: int = Field(default=1, ge=1, le=8)
    """A [ceiling](../guides/cost.md#choosing-the-machine) on each machine's GPUs; `--gpus` sets it."""
    nodes: int = Field(default=1, ge=1, le=MOST_NODES)
    """A ceiling on [machines](../guides/multi-gpu.md#several-machines) for one run."""
    prefer: Literal["cost", "time"] = "cost"
    """What machines are ranked by."""
    spot: bool = False
    """Also take interruptible offers."""
    max_cost_usd: float | None = Field(default=None, gt=0)
    """[Stop](../guides/cost.md#caps) with a checkpoint before this is spent on machines, a teacher's API and a judge.
    Unset, it [follows the quote](../guides/cost.md#default-caps)."""
    max_wall_seconds: float | None = Field(default=None, ge=60, le=10**9)
    """The same for machine time."""
    keep_seconds: float | None = Field(default=None, ge=0, le=LONGEST_KEEP_SECONDS)
    """Once the run is done, its rented machine [waits](../guides/cost.md#the-warm-pool) this long for your next, at
    this run's cost."""

    @property
    def named_providers(self) -> list[ProviderName]:
        """Empty where the choice is left to the server."""
        implied: list[ProviderName] = ["ssh"] if self.hosts else []
        return [self.provider] if self.provider else list(dict.fromkeys(self.providers or implied))

    @property
    def types(self) -> list[str]:
        return self.type or []


class WandbSpec(Table):
    """`[wandb]`: where the curves go."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    """The Weights & Biases project that gets the run's curves."""
    run_name: Name | None = None
    """The run's name there."""
    entity: Name | None = None
    """The team or user that owns the project."""
    base_url: Name | None = None
    """The address of a W&B server of your own."""
    offline_dir: Name | None = None
    """Upload nothing, and write to this folder on the machine that trains."""
    samples: bool | None = None
    """If true, W&B also gets tables of your rows and the model's answers. Otherwise it gets only figures."""


class RunSpec(Table):
    """What the user asked for, with the defaults filled in."""

    model: Name
    """A Hugging Face Hub id or a folder."""
    revision: Name | None = None
    """Unset, the main branch. It is pinned to a commit at submission. A folder is read in place, so leave it
    unchanged."""
    chat_template: Annotated[str, Field(min_length=1, max_length=MOST_TEMPLATE_CHARACTERS)] | None = None
    """A Jinja file, or a model to take the template from; the run stores its text. Unset, that of `init_from_adapter`,
    the model's own, or [a default](models.md#base-models)."""
    trust_remote_code: bool = False
    """Run the code that comes with the model and the teacher."""
    algorithm: AlgorithmName = "sft"
    """[Which to choose](../../TRAINING.md)."""
    thinking: bool = False
    """Let the model reason before it answers. Reasoning is trained, and rewards see the answer without it."""
    project: Name | None = None
    """A label kept with the run."""
    seed: int = Field(default=42, ge=0, le=2**63 - 1)
    """Decides row order, the adapter's start and sampling; never the held-out split."""
    environment: EnvironmentSpec = EnvironmentSpec()
    train: TrainSpec = TrainSpec()
    gpu: GpuSpec = GpuSpec()
    wandb: WandbSpec | None = None

    @property
    def info(self) -> AlgorithmInfo:
        return ALGORITHMS[self.algorithm]

    @property
    def run_spec(self) -> "RunSpec":
        """Without the keys that another kind of job adds. It decides the rows."""
        return RunSpec.model_construct(**{key: getattr(self, key) for key in RunSpec.model_fields})

    @property
    def has_rollouts(self) -> bool:
        return self.info.has_rollouts

    @property
    def has_reward(self) -> bool:
        return self.environment.reward is not None or self.environment.id is not None

    @property
    def rows_per_step(self) -> int:
        return self.train.prompts_per_step if self.has_rollouts else self.train.batch_size

    @property
    def secret_names(self) -> list[str]:
        """The variables whose values travel with the run."""
        return [*self.environment.secret_names, *filter(None, [self.train.teacher_api_key_env])]

    @property
    def api_urls(self) -> dict[str, str]:
        """The APIs that the run's machine calls and pays, by their keys."""
        judge = self.environment.judge
        urls = {"train.teacher_url": self.train.teacher_url, "environment.judge.url": judge.url if judge else None}
        return {key: url for key, url in urls.items() if url}

    @property
    def undecided(self) -> list[DerivedKey]:
        """The keys that still wait for a value from the model and the rows."""
        unread = ("batch_size",) if self.has_rollouts else ("prompts_per_step", "max_completion_tokens")
        return [key for key in DERIVED_KEYS if key not in self.train.model_fields_set and key not in unread]

    def with_run(self, spec: "RunSpec") -> Self:
        """With `spec` as its `run_spec`, as that is once it has been pinned or given its derived values."""
        return self.model_copy(update=dict(spec))

    def user_set(self, key: DerivedKey) -> bool:
        return key in self.train.model_fields_set and key not in (self.train.derived or ())

    def with_derived(self, values: Mapping[str, float]) -> "RunSpec":
        """Takes those of `values` whose keys are undecided."""
        taken: dict[str, Any] = {key: values[key] for key in self.undecided if key in values}
        if not taken:
            return self
        derived = [key for key in DERIVED_KEYS if key in taken or key in (self.train.derived or ())]
        return self.model_copy(update={"train": self.train.model_copy(update=taken | {"derived": derived})})

    def to_tables(self) -> dict[str, Any]:
        """The spec as a user could have written it: only the keys that this run reads."""
        unread = {key for key in TrainSpec.model_fields if self.algorithm not in readers_of(key)}
        unread.update(set(DERIVED_KEYS) - self.train.model_fields_set)
        if self.train.init_from_adapter:
            unread.update(ADAPTER_KEYS)
        if self.train.save_at_steps:
            unread.add("save_every")
        return self.model_dump(exclude={"train": unread}, exclude_none=True)
