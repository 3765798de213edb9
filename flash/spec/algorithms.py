"""The table of algorithms: what each needs of a spec, and its defaults. Nothing else tests an algorithm's name."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

Preferences = Literal["pairs", "marks"]

ROLLOUT_KEYS = (
    "prompts_per_step",
    "group_size",
    "temperature",
    "stop_sequences",
    "structured_outputs",
    "max_off_policy_steps",
)
# These need `teacher_url`.
TEACHER_API_KEYS = (
    "teacher_api_key_env",
    "teacher_served_name",
    "teacher_input_usd_per_million",
    "teacher_output_usd_per_million",
    "teacher_concurrency",
    "teacher_timeout_seconds",
    "teacher_retries",
)


@dataclass(frozen=True, kw_only=True)
class AlgorithmInfo:
    """All that the CLI, the planner and the server know of an algorithm, none of which imports torch."""

    implementation: str
    """Its subclass of `flash.train.algorithms.base.Algorithm`, as `module:Class`."""
    objective: Literal["loss", "reward", "kl"]
    """The metric that it improves: the loss on the rows' own answers, or its rollouts' reward or KL from a teacher."""
    keys: tuple[str, ...]
    """The `[train]` keys that it reads, among those that not every algorithm does."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """With rollouts, it must have `prompts_per_step`, `group_size` and `max_completion_tokens`."""
    thinking_defaults: dict[str, Any] = field(default_factory=dict)
    """These replace them with `thinking`, since reasoning takes room."""
    prompt_tokens: int = 1024
    """Stands in for the longest prompt until the rows have been read."""
    learning_rate_factor: float
    """Of SFT's default rate."""
    fewest_rows_per_step: int = 8
    preferences: Preferences | None = None
    """What its rows hold, if it learns from good and bad answers: a pair of them, or one with a mark."""

    def __post_init__(self) -> None:
        if self.has_rollouts and not self.defaults.keys() >= {
            "prompts_per_step",
            "group_size",
            "max_completion_tokens",
        }:
            raise TypeError(f"{self.implementation} needs the three `defaults` of rollouts")

    @property
    def has_rollouts(self) -> bool:
        return self.objective in ("reward", "kl")

    @property
    def trains_raw_text(self) -> bool:
        return self.objective == "loss" and not self.preferences


ALGORITHMS = {
    "sft": AlgorithmInfo(
        implementation="flash.train.algorithms.sft:Sft",
        objective="loss",
        keys=("batch_size",),
        defaults={"epochs": 2, "learning_rate": 1e-4, "lr_schedule": "linear", "save_every": 50},
        thinking_defaults={"max_context_tokens": 2048},
        learning_rate_factor=1.0,
        fewest_rows_per_step=4,
    ),
    "grpo": AlgorithmInfo(
        implementation="flash.train.algorithms.grpo:Grpo",
        objective="reward",
        keys=(
            *ROLLOUT_KEYS,
            "dynamic_sampling",
            "kl_penalty_coef",
            "credit_assignment",
            "loop_weighting",
            "entropy_quantile",
            "thinking_length_penalty_coef",
        ),
        defaults={"prompts_per_step": 64, "group_size": 8, "max_completion_tokens": 320, "kl_penalty_coef": 0.0},
        thinking_defaults={"max_completion_tokens": 1536},
        prompt_tokens=2048,
        learning_rate_factor=0.055,
    ),
    "opd": AlgorithmInfo(
        implementation="flash.train.algorithms.opd:Opd",
        objective="kl",
        keys=(*ROLLOUT_KEYS, "kl_penalty_coef", "teacher_model", "teacher_revision", "teacher_url", *TEACHER_API_KEYS),
        defaults={
            "prompts_per_step": 8,
            "group_size": 4,
            "max_completion_tokens": 512,
            "kl_penalty_coef": 1.0,
            "lr_schedule": "linear",
        },
        thinking_defaults={"max_completion_tokens": 1536},
        learning_rate_factor=0.17,
    ),
    "dpo": AlgorithmInfo(
        implementation="flash.train.algorithms.dpo:Dpo",
        objective="loss",
        keys=("batch_size", "beta"),
        defaults={"lr_schedule": "linear", "save_every": 50},
        thinking_defaults={"max_context_tokens": 2048},
        learning_rate_factor=0.03,
        preferences="pairs",
    ),
    "kto": AlgorithmInfo(
        implementation="flash.train.algorithms.kto:Kto",
        objective="loss",
        keys=("batch_size", "beta"),
        # At TRL's 0.1, bad answers are pushed so far down that the good ones fall with them.
        defaults={"beta": 1.0, "lr_schedule": "linear", "save_every": 50},
        thinking_defaults={"max_context_tokens": 2048},
        learning_rate_factor=0.03,
        preferences="marks",
    ),
}

if TYPE_CHECKING:
    AlgorithmName = str
else:
    AlgorithmName = Literal[*ALGORITHMS]


def readers_of(key: str) -> list[str]:
    """The algorithms that read a `[train]` key."""
    return [name for name, info in ALGORITHMS.items() if key in info.keys] or list(ALGORITHMS)


def preferences_of(algorithm: str | None) -> Preferences | None:
    """None for an algorithm that learns from no preferences, and for what is no algorithm."""
    return ALGORITHMS[algorithm].preferences if algorithm in ALGORITHMS else None


def objective_of(algorithm: str | None) -> str | None:
    """None for what is no algorithm, as a serving job's is not."""
    return ALGORITHMS[algorithm].objective if algorithm in ALGORITHMS else None
