"""Messages to text through a model's own chat template. What the template cannot show is spelt out first."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from itertools import repeat
from typing import Any

from jinja2 import TemplateError

from flash.chat.compiled_template import CompiledTemplate
from flash.chat.control_tokens import ControlTokens
from flash.chat.template_fallbacks import (
    spell_out_reasoning,
    spell_out_system,
    spell_out_tools,
    split_reasoning,
    without_reasoning,
)
from flash.chat.vision import NO_VISION
from flash.core.errors import InputError
from flash.core.images import MAX_IMAGES
from flash.core.messages import IMAGE, Message, Tool, as_parts, images_of, tool_call

QUESTION = {"role": "user", "content": "?"}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_purpose",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
    },
}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [tool_call("probe_tool", {"word": "probe_word"}, "call00001")],
}


class TemplateRefusedError(InputError):
    """The template does not take these messages."""


class Template:
    def __init__(
        self, tokenizer: Any, controls: ControlTokens, thinking: bool, today: date, image: tuple[str, str] | None = None
    ) -> None:
        """`image` is what the template writes for an image and what that becomes, for a model that takes them."""
        if not tokenizer.chat_template:
            raise InputError(f"the model `{tokenizer.name_or_path}` has no chat template; use its instruct version")
        self._tokenizer = tokenizer
        self._controls = controls
        self._thinking = thinking
        self.today = today
        self._settings = {"enable_thinking": thinking, "strftime_now": today.strftime}
        self._image = image
        self._needs_parts = False
        if image:  # LLaVA's templates show no text that is not in a list of parts.
            self._needs_parts = not self._shows(["probe_text"], [{"role": "user", "content": "probe_text"}])

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), open_turn: bool = False) -> str:
        """The text still holds masked control tokens, which `ControlTokens.encode` makes into plain text again."""
        return self.write(self.shown(messages), self.shown_tools(tools), open_turn)

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        """Each message as `write` takes it. That is the same in every part of a conversation."""
        shown = [self._controls.hide_message(self._with_reasoning_apart(message)) for message in messages]
        if self._thinking and not self._knows_reasoning:
            return [spell_out_reasoning(message) for message in shown]
        return shown

    def shown_tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """As `write` takes them."""
        return self._controls.hide([_without_nulls(tool) for tool in tools]) if tools else ()

    def write(self, shown: list[Message], tools: Sequence[Tool], open_turn: bool) -> str:
        """`render`, for messages and tools that are `shown` already."""
        images = len(images_of(shown))
        if images and not self._image:
            raise TemplateRefusedError(NO_VISION)
        if images > MAX_IMAGES:
            raise TemplateRefusedError(f"a conversation may have at most {MAX_IMAGES} images")
        if uses_tools(shown, tools) and not self.knows_tools:
            shown = spell_out_tools(shown, tools)
            tools = []
        if shown and shown[0]["role"] == "system" and not self._knows_system:
            shown = spell_out_system(shown)
        try:
            text = self._apply(shown, tools, open_turn)
        except (TemplateError, TypeError) as error:
            raise TemplateRefusedError(f"the model's chat template refuses these messages: {error}") from None
        if not (images and self._image):
            return text
        if (marks := text.count(self._image[0])) != images:
            raise TemplateRefusedError(f"the model's chat template shows {marks} of these messages' {images} images")
        return text.replace(*self._image)

    @property
    def traits(self) -> dict[str, bool]:
        """All that decides what `render` does to messages before the model's own template gets them."""
        return {
            "knows_tools": self.knows_tools,
            "knows_reasoning": self._knows_reasoning,
            "knows_system": self._knows_system,
            "needs_parts": self._needs_parts,
        }

    @cached_property
    def knows_tools(self) -> bool:
        result = {"role": "tool", "content": "probe_result", "name": "probe_tool", "tool_call_id": "call00001"}
        return self._shows(
            ["probe_purpose", "probe_word", "probe_result"], [QUESTION, PROBE_CALL, result], [PROBE_TOOL]
        )

    @cached_property
    def drops_text_beside_calls(self) -> bool:
        spoken = [QUESTION, {**PROBE_CALL, "content": "probe_remark"}]
        return self.knows_tools and not self._shows(["probe_remark"], spoken, [PROBE_TOOL])

    @cached_property
    def _knows_reasoning(self) -> bool:
        turn = {"role": "assistant", "content": "a", "reasoning_content": "probe_thought"}
        return self._shows(["probe_thought"], [QUESTION, turn])

    @cached_property
    def _knows_system(self) -> bool:
        return self._shows(["probe_rule"], [{"role": "system", "content": "probe_rule"}, QUESTION])

    def _shows(self, words: list[str], messages: list[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            text = self._apply(messages, tools, open_turn=False)
        except (TemplateError, TypeError):
            return False
        return all(word in text for word in words)

    def _with_reasoning_apart(self, message: Message) -> Message:
        if not self._thinking:
            return without_reasoning(message)
        if message["role"] != "assistant" or message.get("reasoning_content") or "</think>" not in message["content"]:
            return message
        reasoning, answer = split_reasoning(message["content"], opened=True)
        return {**message, "content": answer, "reasoning_content": reasoning}

    def _apply(self, messages: list[Message], tools: Sequence[Tool], open_turn: bool) -> str:
        if self._image:
            messages = [
                {**message, "content": as_parts(message["content"], repeat({"type": "image"}))}
                if self._needs_parts or IMAGE in message["content"]
                else message
                for message in messages
            ]
        return self._compiled.render(messages, tools, open_turn)

    @cached_property
    def _compiled(self) -> CompiledTemplate:
        return CompiledTemplate(self._tokenizer, self._settings)


def _without_nulls(tool: Tool) -> Tool:
    """To a server, a null description and a missing one are the same."""
    unset = [key for key in ("description", "parameters") if tool["function"].get(key) is None]
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key not in unset}}


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
