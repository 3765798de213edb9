"""A request and its answer, in the one form that all protocols are parsed into and written from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from flash.core.messages import Message, Tool
from flash.core.structured_outputs import StructuredOutputs
from flash.serve.engines.base import SamplingParams, Token

FinishReason = Literal["end", "stop", "length", "calls"]
Call = dict[str, Any]
"""A tool call: `id`, `name`, and `arguments` as an object."""


@dataclass
class Chat:
    """What a request asks for, whatever its protocol."""

    messages: list[Message]
    sampling: SamplingParams
    max_tokens: int | None = None
    stream: bool = False
    tools: list[Tool] = field(default_factory=list)
    may_call: bool = True
    must_call: list[Tool] = field(default_factory=list)
    """The answer is a call to one of these."""
    parallel_calls: bool = True
    stop: list[str] = field(default_factory=list)
    structured_outputs: StructuredOutputs | None = None
    is_free_text: bool = False
    """It has asked for text, although the run may have had structured outputs."""
    thinking: bool | None = None
    """None is as in training."""
    continues: bool = False
    """The last message is the assistant's, and goes on (a prefill)."""
    adds_system_prompt: bool = True
    """The trained one, where the messages have none."""
    choices: int = 1
    top_logprobs: int | None = None
    prompts: Sequence[str | list[int]] = ()
    """In place of messages: texts or tokens, each of which is continued as it is, `choices` times."""
    adds_special_tokens: bool = True
    """To a prompt that is a text."""
    scores_prompts: bool = False


@dataclass(slots=True)
class Delta:
    """What some tokens add to a choice. Reasoning always comes before text, and text before calls."""

    tokens: list[Token] = field(default_factory=list)
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: FinishReason | None = None


@dataclass
class AnswerChoice(Delta):
    """One choice so far: the sum of its deltas."""

    stop: str | None = None
    """The stop sequence that ended it."""
    reasoning_tokens: int = 0
    raw: str = ""
    """All of its text, with reasoning and calls."""
    bad_call: str | None = None
    """Why what looks like a call is not one."""

    @property
    def shows_text(self) -> bool:
        """An answer that has nothing else is an empty text."""
        return bool(self.text) or not (self.calls or self.reasoning)


@dataclass
class Answer:
    """All of a request's choices, and the token counts for its usage."""

    prompts: list[list[int]] = field(default_factory=list)
    """One, except in a completion. Each has as many of the choices, in this order."""
    choices: list[AnswerChoice] = field(default_factory=list)
    prompt_logprobs: list[list[Token]] = field(default_factory=list)
    """If they are asked for: each prompt's tokens but its first."""

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)
