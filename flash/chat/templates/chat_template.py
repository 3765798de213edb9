"""Messages to text through a model's own chat template. What the template cannot show is spelt out first."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from itertools import repeat
from typing import Any

from jinja2 import Template, TemplateError

from flash.chat.templates.control_tokens import ControlTokens
from flash.chat.templates.fallbacks import (
    spell_out_reasoning,
    spell_out_system,
    spell_out_tools,
    split_reasoning,
    without_reasoning,
)
from flash.chat.vision import NO_VISION, MultimodalPrompt, Vision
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
_ANSWER = "\ufdd2"  # A noncharacter, which marks where a turn's own text begins.


class TemplateRefusedError(InputError):
    """The template does not take these messages."""


class CompiledTemplate:
    """Gives the text of `apply_chat_template`, which spends most of a short conversation's time on setting up."""

    def __init__(self, tokenizer: Any, settings: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map | settings | {"documents": None}
        self._templates: dict[bool, Template] = {}

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], open_turn: bool) -> str:
        """Raises what the template raises."""
        if not messages:
            raise ValueError("a chat template needs at least one message")
        offered = list(tools) or None
        if bool(tools) not in self._templates:  # A tokenizer may have another template for tools.
            self._templates[bool(tools)] = self._compile(self._tokenizer.get_chat_template(None, offered))
        return self._templates[bool(tools)].render(messages=messages, tools=offered, add_generation_prompt=open_turn)

    def _compile(self, source: str) -> Template:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        sandbox = _compile_jinja_template(source).environment.overlay()
        is_safe = sandbox.is_safe_attribute
        rulings: dict[tuple[type, str], bool] = {}

        def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
            """The sandbox rules by the owner's type and the name alone, and slowly."""
            key = type(owner), name
            if key not in rulings:
                rulings[key] = is_safe(owner, name, value)
            return rulings[key]

        sandbox.is_safe_attribute = is_safe_attribute
        template = sandbox.from_string(source)
        template.globals = {**template.globals, **self._variables}  # Jinja's ChainMap is slow to copy.
        return template


class ChatTemplate:
    """A model's chat template, with what probing it shows: where its turns end, and what it has no place for."""

    def __init__(
        self, tokenizer: Any, end_tokens: Sequence[int], thinking: bool, today: date, vision: Vision | None
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"the model `{tokenizer.name_or_path}` has no chat template; use its instruct version")
        self.controls = ControlTokens(tokenizer)
        self.today = today
        self.vision = vision
        self.image_spelling = vision.spelling(tokenizer) if vision else None
        """What the template writes for an image, and what that becomes."""
        self._eos_token = tokenizer.eos_token_id
        self._thinking = thinking
        self._compiled = CompiledTemplate(tokenizer, {"enable_thinking": thinking, "strftime_now": today.strftime})
        self._needs_parts = False
        if vision:  # LLaVA's templates show no text that is not in a list of parts.
            self._needs_parts = not self._shows(["probe_text"], [{"role": "user", "content": "probe_text"}])
        end = self.controls.pattern.search(self._after_answer([QUESTION], (), {"role": "assistant"}))
        self.end_of_turn = self.controls.ids[end[0]] if end else None
        ends = {*end_tokens, self._eos_token, self.end_of_turn}
        self.end_tokens = frozenset(token for token in ends if token is not None)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), open_turn: bool = False) -> str:
        """The text still holds masked control tokens, which `ControlTokens.encode` makes into plain text again."""
        return self.write(self.shown(messages), self.shown_tools(tools), open_turn)

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        """Each message as `write` takes it. That is the same in every part of a conversation."""
        shown = [self.controls.hide_message(self._with_reasoning_apart(message)) for message in messages]
        if self._thinking and not self._knows_reasoning:
            return [spell_out_reasoning(message) for message in shown]
        return shown

    def shown_tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """As `write` takes them."""
        return self.controls.hide([_without_nulls(tool) for tool in tools]) if tools else ()

    def write(self, shown: list[Message], tools: Sequence[Tool], open_turn: bool) -> str:
        """`render`, for messages and tools that are `shown` already."""
        images = len(images_of(shown))
        if images and not self.image_spelling:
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
        if not (images and self.image_spelling):
            return text
        mark, spelling = self.image_spelling
        marks = text.count(mark)
        if marks != images:
            raise TemplateRefusedError(f"the model's chat template shows {marks} of these messages' {images} images")
        return text.replace(mark, spelling)

    def expanded(self, tokens: list[int], messages: Sequence[Message]) -> MultimodalPrompt:
        """With all the tokens of the messages' images, where `tokens` has a placeholder for each."""
        return self.vision.expand(tokens, images_of(messages)) if self.vision else MultimodalPrompt(tokens)

    def answer_apart(self, messages: Sequence[Message], tools: Sequence[Tool], opening: str, whole: str) -> str:
        """The text of the last turn, where the `whole` conversation does not begin with its `opening`'s tokens."""
        if whole.startswith(opening):  # One token spans the boundary.
            return whole[len(opening) :]
        # The template opens a turn for sampling otherwise than it writes a finished one.
        own = self.controls.hide(messages[-1])
        text = (spell_out_reasoning(own) if self._thinking else own)["content"]
        if opening.rstrip().endswith("<think>"):
            text = text.removeprefix("<think>").lstrip("\n")
        rest = self._after_answer(messages[:-1], tools, without_reasoning(messages[-1]))
        return text + rest if text else rest.lstrip("\n")

    def until_end(self, answer: list[int]) -> list[int]:
        """What follows the end token, often a line break, is never sampled."""
        ends = [answer.index(token) for token in self.end_tokens.intersection(answer)]
        return answer[: min(ends) + 1] if ends else [*answer, self._eos_token]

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

    def _after_answer(self, context: Sequence[Message], tools: Sequence[Tool], turn: Message) -> str:
        """What the template writes after a turn's text: its calls and its end."""
        _, mark, rest = self.render([*context, {**turn, "content": _ANSWER}], tools).rpartition(_ANSWER)
        return rest if mark else ""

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
        if self.image_spelling:
            messages = [
                {**message, "content": as_parts(message["content"], repeat({"type": "image"}))}
                if self._needs_parts or IMAGE in message["content"]
                else message
                for message in messages
            ]
        return self._compiled.render(messages, tools, open_turn)


def _without_nulls(tool: Tool) -> Tool:
    """To an inference server, a null description and a missing one are the same."""
    unset = [key for key in ("description", "parameters") if tool["function"].get(key) is None]
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key not in unset}}


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    """Whether a conversation offers a tool, calls one or holds a result."""
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
