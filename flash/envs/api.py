"""The classes of an `environment.py`. Flash calls an environment by its methods, so subclassing is optional."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskExample:
    record: dict[str, Any]
    """The whole row."""
    input: str
    id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    output: Any = None


@dataclass(frozen=True)
class RewardResult:
    score: float
    metadata: dict[str, Any] = field(default_factory=dict)
    name: str = "environment_reward"
    success: bool | None = None
    threshold: float | None = None
    value: float | None = None
    reason: str | None = None
    error: str | None = None
    """Set it when the answer could not be scored: the score is then left out, not counted as zero."""


class EnvironmentSingleTurn:
    """One prompt, one answer, one score."""

    def build_prompt_messages(self, example: TaskExample, prompt_text: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": example.input}]

    def score_response(self, example: TaskExample, response_text: str) -> RewardResult | float | None:
        raise NotImplementedError(f"{type(self).__name__} does not define score_response")

    def sft_completion(self, example: TaskExample) -> list[dict[str, Any]]:
        return target_messages(example.output)


def as_text(value: Any) -> str:
    """A cell as the model reads it: text is trimmed, and anything else is written as JSON."""
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, indent=2, sort_keys=True)


def target_messages(output: Any) -> list[dict[str, Any]]:
    """A row's output as messages: those that it holds, or else one assistant message."""
    if isinstance(output, dict) and output.keys() == {"messages"}:
        output = output["messages"]
    return output if is_conversation(output) else [{"role": "assistant", "content": as_text(output)}]


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)
