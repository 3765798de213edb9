"""The classes of an `environment.py`. Flash calls an environment by its methods, so subclassing is optional."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from flash.core.messages import Message
from flash.data.formats.messages import as_text, is_conversation

DEFAULT_TURNS = 8
MAX_TURNS = 64


@dataclass(frozen=True)
class TaskExample:
    """One row, as an environment's methods get it."""

    record: dict[str, Any]
    """The whole row."""
    input: str
    id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    output: Any = None


@dataclass(frozen=True)
class RewardMetric:
    """A part of a reward. It is shown and gets a curve, but only the RewardResult's `score` is trained on."""

    name: str
    score: float | None = None
    value: Any = None
    success: bool | None = None
    threshold: float | None = None
    weight: float | None = None
    reason: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardResult:
    """A score, with the parts that it is made of and the reason for it."""

    score: float
    metadata: dict[str, Any] = field(default_factory=dict)
    """`per_turn_rewards`, one number for each of the assistant's turns, is what per-turn credit reads."""
    name: str = "environment_reward"
    success: bool | None = None
    threshold: float | None = None
    value: Any = None
    reason: str | None = None
    error: str | None = None
    """Set it when the answer could not be scored: the score is then left out, not counted as zero."""
    return_type: str = "numeric"
    metrics: Sequence[RewardMetric] | Mapping[str, float | None] = ()
    latency_ms: float | None = None
    total_tokens: int | None = None

    def resolved_success(self) -> bool:
        if self.success is not None:
            return self.success
        return not self.error and (self.score > 0 if self.threshold is None else self.score >= self.threshold)

    def resolved_value(self) -> Any:
        if self.value is not None:
            return self.value
        return self.resolved_success() if self.return_type == "binary" else self.score


@dataclass(frozen=True)
class EnvironmentStepResult:
    """The environment's reply to one of the model's turns."""

    done: bool = True
    messages: Sequence[Message] = ()
    """What the environment says to the model."""
    final_response_text: str | None = None
    """Scored in place of the model's last turn."""
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnvironmentTurn:
    """One message of an episode."""

    role: str
    content: str
    name: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def to_message(self) -> Message:
        return {"role": self.role, "content": self.content} | ({"name": self.name} if self.name else {})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class EnvironmentEpisode:
    """A whole rollout, as `score_episode` gets it."""

    messages: Sequence[Message]
    """With the prompt."""
    response_text: str
    turns: Sequence[EnvironmentTurn] = ()
    """Without the prompt."""
    metadata: dict[str, Any] = field(default_factory=dict)
    latency_ms: float | None = None
    total_tokens: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"messages": list(self.messages), "turns": [turn.to_dict() for turn in self.turns]}


Reward = RewardResult | float | None


class Environment:
    """Builds prompts and scores answers. Each method has a default."""

    max_score_concurrency = 32
    reward_thread_safe = True
    image_observations = False

    def build_prompt_messages(self, example: TaskExample, prompt_text: str) -> list[Message]:
        return [{"role": "user", "content": example.input}]

    def start_episode(self, example: TaskExample, prompt_text: str) -> list[Message]:
        return self.build_prompt_messages(example, prompt_text)

    def max_episode_turns(self, example: TaskExample) -> int:
        return 1

    def step_episode(self, example: TaskExample, messages: list[Message], assistant_response: str) -> Any:
        return EnvironmentStepResult()

    def sft_completion(self, example: TaskExample) -> list[Message]:
        return target_messages(example.output)

    def normalize_response_text(self, example: TaskExample, response_text: str) -> str:
        return response_text

    def score_response(self, example: TaskExample, response_text: str) -> Reward:
        raise NotImplementedError(f"{type(self).__name__} does not define score_response")

    def score_responses(self, example: TaskExample, response_texts: list[str]) -> list[Reward]:
        return [self.score_response(example, text) for text in response_texts]

    def score_episode(self, example: TaskExample, episode: EnvironmentEpisode) -> Reward:
        return self.score_response(example, episode.response_text)

    def score_episodes(self, example: TaskExample, episodes: list[EnvironmentEpisode]) -> list[Reward]:
        return [self.score_episode(example, episode) for episode in episodes]


class EnvironmentSingleTurn(Environment):
    """One prompt, one answer, one score. With `tools`, the model may call them on the way to its answer."""


class EnvironmentMultiTurn(Environment):
    """A conversation: `step_episode` answers each of the model's turns, and `score_episode` scores the whole."""

    def max_episode_turns(self, example: TaskExample) -> int:
        return DEFAULT_TURNS


def target_messages(output: Any) -> list[Message]:
    """A row's output as messages: those that it holds, or else one assistant message."""
    if isinstance(output, dict) and output.keys() == {"messages"}:
        output = output["messages"]
    return output if is_conversation(output) else [{"role": "assistant", "content": as_text(output)}]
