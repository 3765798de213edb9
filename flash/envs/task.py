"""An environment as the trainer sees it, whichever form the user wrote it in."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flash.core.errors import InputError

Message = dict[str, str]
_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Example:
    number: int
    """Its place among all the task's examples."""
    where: str
    """File and line, for messages."""
    input: str
    prompt: list[Message]
    answer: list[Message]
    """The reference answer; empty where the row has none."""
    trains_prompt: bool = False
    """Whether SFT also learns the assistant's turns inside `prompt`, as it does for a logged conversation."""
    flaw: str | None = None
    """Why the row cannot be used."""

    @property
    def expected(self) -> str | None:
        return self.answer[-1]["content"] if self.answer else None

    @property
    def key(self) -> str:
        """The same for rows that ask the same thing, whatever their letter case, spacing or system prompt."""
        return hashlib.blake2b(" ".join(self.input.casefold().split()).encode(), digest_size=8).hexdigest()


class Score(NamedTuple):
    value: float | None
    error: str | None = None


class Task(Protocol):
    train: list[Example]
    eval: list[Example] | None
    """None where the user named no held-out file."""

    def score(self, example: Example, response: str) -> Score: ...

    def close(self) -> None: ...


def clean_messages(messages: Any, where: str) -> list[Message]:
    """Messages as role and text. One that holds more is refused, since training would lose its meaning."""
    if not isinstance(messages, list | tuple) or not all(isinstance(message, dict) for message in messages):
        raise InputError(f"{where}: messages must be a list of objects with `role` and `content`")
    cleaned = []
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if role == "tool" or message.get("tool_calls") or message.get("function_call"):
            raise InputError(f"{where}: this version of Flash does not train on tool calls")
        if role not in _ROLES:
            raise InputError(f"{where}: a message's role is `{role}`; it must be system, user or assistant")
        if content is not None and not isinstance(content, str):
            raise InputError(f"{where}: a message's content must be text, not {type(content).__name__}")
        cleaned.append({"role": role, "content": content or ""})
    return cleaned


def clean_answer(messages: Any, where: str) -> list[Message]:
    """A reference answer; empty unless it ends with an assistant's turn that says something."""
    answer = clean_messages(messages, where)
    return answer if answer and answer[-1]["role"] == "assistant" and answer[-1]["content"].strip() else []


def with_system(prompt: list[Message], system: str | None) -> list[Message]:
    """`system` leads the prompt, unless the prompt brings a system message of its own."""
    if not system or any(message["role"] == "system" and message["content"].strip() for message in prompt):
        return prompt
    return [{"role": "system", "content": system}, *(message for message in prompt if message["role"] != "system")]
