"""Makes a conversation of a row: input and output, prompt and completion, messages, ShareGPT or Alpaca."""

from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.messages import Message, Tool, answer_of
from flash.envs.api import TaskExample, as_text, is_conversation, target_messages
from flash.envs.columns import Columns
from flash.envs.messages import clean_messages, clean_tools, from_json, says_something, with_system


class Conversation(NamedTuple):
    prompt: list[Message]
    answer: list[Message]
    """All that SFT learns from. A log's answer begins at the assistant's first turn."""
    tools: list[Tool]

    @property
    def input(self) -> str:
        asked = [message["content"] for message in self.prompt + self.answer if message["role"] == "user"]
        return "\n".join(asked).strip()


def conversation(fields: dict[str, Any], columns: Columns) -> Conversation:
    extras = {usual: fields[name] for usual, name in columns.extras.items()}
    if extras.get("image") or extras.get("images"):
        raise InputError("the row has an image; this version of Flash trains on text alone")
    if columns.input.casefold() == "prompt" and str(extras.get("label")).casefold() == "false":
        raise InputError("`label` marks this completion as a bad one, but training would imitate it; remove such rows")
    given, output = _parsed(fields[columns.input], columns.is_conversation), fields.get(columns.output or "")
    answer = clean_messages(target_messages(_parsed(output))) if output is not None else []
    if isinstance(given, list) and (columns.is_conversation or is_conversation(given)):
        prompt = clean_messages(given)
        roles = [message["role"] for message in prompt]
        if columns.output is None and "assistant" in roles:
            first = roles.index("assistant", roles.index("user")) if _answers_user(roles) else len(roles)
            prompt, answer = prompt[:first], prompt[first:]
    else:
        prompt = [*_history(extras.get("history")), {"role": "user", "content": _question(fields, columns)}]
    system = as_text(extras.get("system") or extras.get("system_prompt"))
    if system and any(message["role"] == "system" and message["content"].strip() != system for message in prompt):
        raise InputError("the row has two different system prompts, in its `system` column and among its messages")
    return Conversation(with_system(prompt, system), answer, row_tools(fields, columns))


def row_tools(fields: dict[str, Any], columns: Columns) -> list[Tool]:
    return clean_tools(fields.get(columns.extras.get("tools") or columns.extras.get("functions") or ""))


def task_example(fields: dict[str, Any], columns: Columns) -> TaskExample:
    """The row as an `environment.py` gets it."""
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    output = fields.get(columns.output or "")
    if not columns.is_conversation:
        return TaskExample(fields, _question(fields, columns), None, metadata, output)
    talk = conversation(fields, columns)
    if columns.output is None:
        output = next((answer_of(message) for message in reversed(talk.answer) if says_something(message)), None)
    return TaskExample(fields, talk.input, None, metadata, output)


def _question(fields: dict[str, Any], columns: Columns) -> str:
    if not columns.context:
        return as_text(fields[columns.input])
    return "\n\n".join(filter(None, (as_text(fields[name]) for name in (columns.input, *columns.context))))


def _answers_user(roles: list[str]) -> bool:
    return "user" in roles and "assistant" in roles[roles.index("user") :]


def _parsed(value: Any, must_be_messages: bool = False) -> Any:
    """A table's cell holds messages as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        if must_be_messages:
            return from_json(value, "the list of messages")
        if '"role"' in value:
            try:
                return parsed if is_conversation(parsed := from_json(value, "")) else value
            except InputError:
                return value
    if must_be_messages and isinstance(value, dict):
        raise InputError("messages must be a list of objects with `role` and `content`, not one object")
    return value


def _history(pairs: Any) -> list[Message]:
    """Alpaca's earlier turns: a list of [question, answer]."""
    if isinstance(pairs, str):
        pairs = from_json(pairs, "`history`") if pairs.lstrip().startswith("[") else pairs.strip()
    if not pairs:
        return []
    if is_conversation(pairs):
        return clean_messages(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("`history` must be a list of [question, answer] pairs; rename the column if it is not that")
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]
