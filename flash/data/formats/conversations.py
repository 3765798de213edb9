"""Makes a conversation of a row in any dataset format: input-output, prompt-completion, messages, ShareGPT, Alpaca."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.messages import Message, Tool, answer_of, with_image_labels
from flash.data.formats import images
from flash.data.formats.columns import IMAGE_COLUMNS, Columns, rejected_column
from flash.data.formats.images import ImageLoader
from flash.data.formats.messages import (
    as_text,
    clean_tools,
    from_json,
    is_conversation,
    marked_messages,
    says_something,
    with_system,
)
from flash.data.formats.request_logs import MESSAGES, without_envelope

_MESSAGE_KEY = re.compile("[\"'](role|from)[\"']")
_ONE_MESSAGE = re.compile(r"""\s*\{\s*["'](from|role)["']:\s*["'](gpt|assistant|function_call)["']""")


class Conversation(NamedTuple):
    """A row as chat messages."""

    prompt: list[Message]
    answer: list[Message]
    """All that SFT learns from. A log's answer begins at the assistant's first turn."""
    tools: list[Tool]
    reference: str | None = None
    """What a reward compares, where a log has a column for that beside its last turn."""

    @property
    def input(self) -> str:
        """What the user says, with a few words for each image."""
        return user_text([with_image_labels(one) if "images" in one else one for one in self.prompt + self.answer])

    @property
    def last_turn(self) -> int | None:
        """Where in `answer` the assistant last says something. A turn that is not to be trained is a last resort."""
        last_resort = None
        for at in reversed(range(len(self.answer))):
            if says_something(self.answer[at]):
                if self.answer[at].get("weight") != 0:
                    return at
                if last_resort is None:
                    last_resort = at
        return last_resort

    @property
    def is_unwanted(self) -> bool:
        """Whether the assistant speaks, but only in turns that are not to be trained."""
        return self.last_turn is not None and self.answer[self.last_turn].get("weight") == 0


def to_conversation(fields: dict[str, Any], columns: Columns, load: ImageLoader) -> Conversation:
    """The row's prompt, answer and tools. Raises InputError where something of it would be lost."""
    extras = {usual: fields[name] for usual, name in columns.extras.items()}
    given = _parsed(fields[columns.input], columns.is_conversation)
    output = fields.get(columns.output or "")
    output = without_envelope(output, is_response=columns.input.endswith(MESSAGES))
    answer = [] if output is None else _answer(output, load)
    reference = None
    question_index = 0  # Among the user's messages: the one that gets the row's images.
    if isinstance(given, list) and (columns.is_conversation or _are_messages(given)):
        prompt = marked_messages(given, load)
        roles = [message["role"] for message in prompt]
        answer = _without_prompt(answer, prompt)
        # The conversation of a preference pair is only what led up to its two answers.
        is_log = roles[-1:] == ["assistant"] or (output is None and not _is_pair(fields, columns))
        if is_log and _answers_user(roles):
            if answer and not columns.is_conversation:
                raise InputError(f"`{columns.input}` ends with the assistant's turn, and `{columns.output}` is another")
            first = roles.index("assistant", roles.index("user"))
            reference = answer_of(answer[-1]) if answer else None
            answer = prompt[first:]
            prompt = prompt[:first]
    else:
        question = {"role": "user", "content": given if has_image_part(given) else question_of(fields, columns)}
        prompt = _history(extras.get("history"), load)
        question_index = sum(message["role"] == "user" for message in prompt)
        prompt += [question] if isinstance(question["content"], str) else marked_messages([question], load)
        answer = _without_prompt(answer, prompt)
    loaded = [load(one) for one in column_images(fields, columns)]
    if loaded or any("images" in message for message in prompt + answer):
        messages = images.with_images(prompt + answer, loaded, question_index)
        answer = messages[len(prompt) :]
        prompt = messages[: len(prompt)]
    system = as_text(extras.get("system") or extras.get("system_prompt"))
    if system and any(message["role"] == "system" and message["content"].strip() != system for message in prompt):
        raise InputError("the row has two different system prompts, in its `system` column and among its messages")
    return Conversation(with_system(prompt, system), answer, row_tools(fields, columns), reference or None)


def column_images(fields: dict[str, Any], columns: Columns) -> list[Any]:
    """The images in the row's own columns, not yet loaded."""
    names = [columns.extras[usual] for usual in IMAGE_COLUMNS if usual in columns.extras]
    if _input_is_image(fields, columns):
        names.insert(0, columns.input)
    return [one for name in names for one in images.cell_images(fields[name])]


def has_image_part(cell: Any) -> bool:
    """Whether it is a list of parts, or of messages, with an image among them."""
    if not isinstance(cell, list):
        return False
    return any(
        images.is_image_part(one) or (isinstance(one, dict) and has_image_part(one.get("content"))) for one in cell
    )


def row_tools(fields: dict[str, Any], columns: Columns) -> list[Tool]:
    """The tool schemas in the row's `tools` or `functions` column."""
    return clean_tools(fields.get(columns.extras.get("tools") or columns.extras.get("functions") or ""))


def parsed_messages(cell: Any) -> list[dict[str, Any]]:
    """The messages that a cell holds, as they were written. Empty if it holds something else."""
    parsed = _parsed(cell)
    return parsed if _are_messages(parsed) else []


def user_text(messages: Iterable[Message]) -> str:
    """All that the user says, as one text."""
    return "\n".join([message["content"] for message in messages if message["role"] == "user"]).strip()


def _input_is_image(fields: dict[str, Any], columns: Columns) -> bool:
    cell = fields[columns.input]
    if columns.input.casefold() in IMAGE_COLUMNS:
        return all(map(images.looks_like_image, images.cell_images(cell)))
    return images.is_inline(cell) or images.is_pixels(cell)


def question_of(fields: dict[str, Any], columns: Columns) -> str:
    """The input column as text, followed by Alpaca's context."""
    if _input_is_image(fields, columns):
        return ""
    if not columns.context:
        return as_text(fields[columns.input])
    return "\n\n".join(filter(None, (as_text(fields[name]) for name in (columns.input, *columns.context))))


def _is_pair(fields: dict[str, Any], columns: Columns) -> bool:
    rejected = rejected_column(columns.unused)
    return rejected is not None and bool(fields[rejected])


def _without_prompt(answer: list[Message], prompt: list[Message]) -> list[Message]:
    """An output, such as a pair's `chosen`, may be the whole conversation."""
    if not prompt or len(answer) <= len(prompt):
        return answer
    for asked, repeated in zip(prompt, answer, strict=False):
        if asked["role"] != repeated["role"] or asked["content"].strip() != repeated["content"].strip():
            return answer
    return answer[len(prompt) :]


def _answers_user(roles: list[str]) -> bool:
    return "user" in roles and "assistant" in roles[roles.index("user") :]


def _answer(output: Any, load: ImageLoader) -> list[Message]:
    if images.is_inline(output) or images.is_pixels(output):
        raise InputError("the output is an image, but a model answers in text")
    parsed = _parsed(output)
    if _are_messages(parsed):
        return marked_messages(parsed, load)
    return [{"role": "assistant", "content": as_text(output)}]


def _are_messages(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return is_conversation(value) or all(isinstance(one, dict) and one.keys() >= {"from", "value"} for one in value)


def _parsed(value: Any, must_be_messages: bool = False) -> Any:
    """A list of messages, if that is what the value holds: as text in a table's cell, wrapped, or one alone."""
    parsed = value
    if isinstance(value, str):
        is_list = value.lstrip().startswith("[") and (must_be_messages or _MESSAGE_KEY.search(value))
        if not (is_list or _ONE_MESSAGE.match(value)):
            return value
        try:
            parsed = images.json_or_python(value, "the list of messages")
        except InputError:
            if must_be_messages:
                raise
    if isinstance(parsed, dict):
        if _is_one_message(parsed):
            parsed = [parsed]
        elif parsed.keys() == {"messages"}:
            parsed = parsed["messages"]
    if must_be_messages and isinstance(parsed, dict):
        raise InputError("messages must be a list of objects with `role` and `content`, not one object")
    return parsed if must_be_messages or _are_messages(parsed) else value


def _is_one_message(value: dict[str, Any]) -> bool:
    """As against a JSON output that happens to have such keys."""
    if value.keys() == {"from", "value"}:
        return value["from"] in ("human", "gpt", "function_call", "user", "assistant")
    is_message = value.keys() <= {"role", "content", "tool_calls", "reasoning_content"} and len(value) > 1
    return is_message and value.get("role") in ("user", "assistant")


def _history(pairs: Any, load: ImageLoader) -> list[Message]:
    """Alpaca's earlier turns: a list of [question, answer]."""
    if isinstance(pairs, str):
        pairs = from_json(pairs, "`history`") if pairs.lstrip().startswith("[") else pairs.strip()
    if not pairs:
        return []
    if is_conversation(pairs):
        return marked_messages(pairs, load)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("`history` must be a list of [question, answer] pairs; rename the column if it is not that")
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]
