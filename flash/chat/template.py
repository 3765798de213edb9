"""Messages to text through a model's own chat template. What the template cannot show is spelt out first."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from flash.chat.controls import Controls
from flash.chat.spelt_out import (
    spell_out_reasoning,
    spell_out_system,
    spell_out_tools,
    split_reasoning,
    without_reasoning,
)
from flash.core.errors import InputError
from flash.core.messages import Message, Tool, tool_call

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


class RefusedError(InputError):
    """The template does not take these messages."""


class Template:
    def __init__(self, tokenizer: Any, controls: Controls, thinking: bool, today: date) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"the model `{tokenizer.name_or_path}` has no chat template; use its instruct version")
        self._tokenizer, self._controls, self._thinking = tokenizer, controls, thinking
        self._settings = {"enable_thinking": thinking, "strftime_now": today.strftime}

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), open_turn: bool = False) -> str:
        """The text still holds masked control tokens, which `Controls.encode` makes into plain text again."""
        shown, tools = (
            self._controls.hide([self._with_reasoning_apart(m) for m in messages]),
            self._controls.hide(tools),
        )
        if self._thinking and not self._knows_reasoning:
            shown = [spell_out_reasoning(message) for message in shown]
        if uses_tools(shown, tools) and not self.knows_tools:
            shown, tools = spell_out_tools(shown, tools), []
        if shown and shown[0]["role"] == "system" and not self._knows_system:
            shown = spell_out_system(shown)
        try:
            return self._apply(shown, tools, open_turn)
        except (TemplateError, TypeError) as error:
            raise RefusedError(f"the model's chat template refuses these messages: {error}") from None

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
        return self._tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, tokenize=False, add_generation_prompt=open_turn, **self._settings
        )


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
