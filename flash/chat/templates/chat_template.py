"""Messages to text through a model's own chat template. What the template cannot show is spelt out first."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import repeat, takewhile
from typing import Any

from jinja2 import TemplateError

from flash.chat.forms.reasoning import ReasoningForm, implied_form, shown_form
from flash.chat.templates.compiled import CompiledTemplate
from flash.chat.templates.control_tokens import ControlTokens
from flash.chat.templates.fallbacks import (
    HOW_TO_CALL,
    spell_out_offer,
    spell_out_reasoning,
    spell_out_system,
    spell_out_tools,
    with_reasoning_apart,
    without_reasoning,
)
from flash.chat.templates.fitting import fit_calls, one_call_a_turn
from flash.chat.templates.traits import PROBE_ANSWER, PROBE_CALL, PROBE_TOOL, QUESTION, probe_traits
from flash.chat.templates.turn_ends import probe_turn_ends
from flash.chat.vision import NO_VISION, MultimodalPrompt, Vision
from flash.core.errors import InputError
from flash.core.images import MAX_IMAGES
from flash.core.messages import IMAGE, Message, Tool, answer_of, as_parts, images_of, tool_call

_ANSWER = "\ufdd2"  # A noncharacter, which marks where a turn's own text begins.


class TemplateRefusedError(InputError):
    """The template does not take these messages."""


class ChatTemplate:
    """A model's chat template, with what probing it shows: where its turns end, and what it has no place for."""

    def __init__(
        self, tokenizer: Any, end_tokens: Sequence[int], thinking: bool, today: date, vision: Vision | None
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"the model `{tokenizer.name_or_path}` has no chat template")
        self.controls = ControlTokens(tokenizer)
        self.today = today
        self.vision = vision
        self.image_spelling = vision.spelling(tokenizer) if vision else None
        """What the template writes for an image, and what that becomes."""
        self._eos_token = tokenizer.eos_token_id
        self._thinking = thinking
        self._compiled = CompiledTemplate(tokenizer, {"enable_thinking": thinking, "strftime_now": today.strftime})
        self._switch: dict[str, Any] = {}
        self.needs_parts = False  # For the probe that decides it.
        # LLaVA's templates show no text that is not in a list of parts.
        self.needs_parts = "probe_text" not in self._probe([{"role": "user", "content": "probe_text"}])
        self.traits = probe_traits(self._probe)
        self._switch = self.traits.thinking_switch if thinking else {}
        self.reasoning = self._reasoning_form(tokenizer)
        known = {*end_tokens, self._eos_token}
        self.end_of_turn, self._end_of_calls = probe_turn_ends(
            self._tried, self.controls, known, tokenizer.bos_token_id
        )
        ends = {*known, self.end_of_turn, self._end_of_calls}
        self.end_tokens = frozenset(token for token in ends if token is not None)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), open_turn: bool = False) -> str:
        """The text still holds masked control tokens, which `ControlTokens.encode` makes into plain text again."""
        return self.write(self.shown(messages), self.shown_tools(tools), open_turn)

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        """Each message as `write` takes it. That is the same in every part of a conversation."""
        shown = [self.controls.hide_message(self._with_reasoning_apart(message)) for message in messages]
        if self.traits.knows_tools and uses_tools(shown, ()):
            shown = fit_calls(shown, self.traits)
        key = self.traits.reasoning_key
        if not self._thinking or key == "reasoning_content":
            return shown
        if not key:
            return [spell_out_reasoning(message, self.reasoning) for message in shown]
        return [one | {key: one["reasoning_content"]} if one.get("reasoning_content") else one for one in shown]

    def shown_tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """As `write` takes them."""
        if not tools:
            return ()
        defaults = {"description": ""} if self.traits.needs_descriptions else {}
        return self.controls.hide([_without_nulls(tool, defaults) for tool in tools])

    def as_turns(self, messages: Sequence[Message], first: int = 0) -> Sequence[Message]:
        """With each turn as the model would sample it. Those that come of messages before `first` have no weight."""
        if not self.traits.loses_later_calls:
            return messages
        return one_call_a_turn([*(message | {"weight": 0} for message in messages[:first]), *messages[first:]])

    def with_sampled_turns(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A model may end its turn at once, and Mistral's templates refuse a turn with nothing in it."""
        if self._takes_empty_turns:
            return messages
        return [
            message | {"content": " "} if message["role"] == "assistant" and not answer_of(message) else message
            for message in messages
        ]

    def write(self, shown: list[Message], tools: Sequence[Tool], open_turn: bool) -> str:
        """`render`, for messages and tools that are `shown` already."""
        images = len(images_of(shown))
        if images and not self.image_spelling:
            raise TemplateRefusedError(NO_VISION)
        if images > MAX_IMAGES:
            raise TemplateRefusedError(f"a conversation may have at most {MAX_IMAGES} images")
        traits = self.traits
        if not traits.knows_tools and uses_tools(shown, tools):
            shown = spell_out_tools(shown, tools)
            tools = []
        elif tools and not traits.lists_tools:
            shown = spell_out_offer(shown, tools, self.how_to_call)
            tools = []
        if traits.loses_later_calls:
            shown = one_call_a_turn(shown)
            if any(len(message.get("tool_calls", ())) > 1 for message in shown):
                raise TemplateRefusedError("the model makes one call a turn, so several calls need all their results")
        if shown and shown[0]["role"] == "system" and not traits.knows_system:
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

    def answer(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        texts: tuple[str, str],
        tokens: tuple[list[int], list[int]],
        encode: Callable[[str], list[int]],
    ) -> list[int]:
        """The last turn as it would be sampled. `texts` and `tokens` are of its prompt, and of the conversation."""
        opening, whole = texts
        prompt, conversation = tokens
        answer = conversation[len(prompt) :]
        turn = messages[-1]
        if self._thinking and (self._loses_reasoning(turn) or self._leaves_open(opening, whole)):
            answer = encode(self._composed(messages, tools, opening))
        elif conversation[: len(prompt)] != prompt:
            # Either one token spans the boundary, or the template opens a turn otherwise than it writes a finished one.
            is_prefix = whole.startswith(opening)
            answer = encode(whole[len(opening) :] if is_prefix else self._composed(messages, tools, opening))
        # What follows the end token, often a line break, is never sampled.
        if ends := [answer.index(token) for token in self.end_tokens.intersection(answer)]:
            return answer[: min(ends) + 1]
        own_ends = [self._end_of_calls if "tool_calls" in turn else None, self.end_of_turn, self._eos_token]
        return [*answer, next((token for token in own_ends if token is not None), self._eos_token)]

    @cached_property
    def how_to_call(self) -> str:
        """For a template that lists no tools: a line with a call as it is written."""
        if not self.traits.knows_tools or self.traits.lists_tools:
            return HOW_TO_CALL
        turn = PROBE_CALL | {"tool_calls": [tool_call("NAME", {"KEY": "VALUE"})]}
        pieces = self.controls.pattern.split("".join(self._around_text([QUESTION], (), turn)))
        call = takewhile(lambda piece: self.controls.ids.get(piece) not in self.end_tokens, pieces)
        return "Call one with " + "".join(call).strip()

    @cached_property
    def _takes_empty_turns(self) -> bool:
        return bool(self._tried([QUESTION, {"role": "assistant", "content": ""}, QUESTION]))

    def _composed(self, messages: Sequence[Message], tools: Sequence[Tool], opening: str) -> str:
        """The last turn's text, put together from its parts to follow `opening`."""
        turn = self._with_reasoning_apart(messages[-1])
        own = self.controls.hide(turn)
        form = self.reasoning
        before, after = self._around_text(messages[:-1], tools, without_reasoning(turn))
        is_dropped = "tool_calls" in turn and self.traits.drops_text_beside_calls
        text = before if is_dropped else form.answer_header + before + own["content"]
        thought = form.spelt(own.get("reasoning_content", ""))
        if form.is_open(opening):
            thought = thought or (form.after if self._thinking else "")
            text = (thought + text).removeprefix(form.opening).lstrip("\n")
        else:
            text = thought + text
        return text + after if text else after.lstrip("\n")

    def _around_text(self, context: Sequence[Message], tools: Sequence[Tool], turn: Message) -> tuple[str, str]:
        """The calls that the template writes before a turn's text, and what it writes after: calls, and its end."""
        marked = {"role": "assistant", "content": _ANSWER}
        head, mark, rest = self.render([*context, turn | marked], tools).rpartition(_ANSWER)
        if "tool_calls" not in turn:
            return "", rest if mark else ""
        start = self.render([*context, marked], tools).rpartition(_ANSWER)[0]
        if mark:
            return head[len(start) :] if head.startswith(start) else "", rest
        if not (start and rest.startswith(start.rstrip())):
            raise TemplateRefusedError("the model's chat template does not show where a turn with tool calls begins")
        return "", rest[len(start.rstrip()) :].lstrip()

    def _loses_reasoning(self, turn: Message) -> bool:
        """Some templates cut it even out of the last turn, since they were written for prompts alone."""
        return not self._writes_reasoning["tool_calls" in turn] and bool(
            self._with_reasoning_apart(turn).get("reasoning_content")
        )

    def _leaves_open(self, opening: str, whole: str) -> bool:
        """Whether the answer would stand inside the reasoning that the prompt begins."""
        return (
            self.reasoning.is_open(opening)
            and whole.startswith(opening)
            and self.reasoning.closing not in whole[len(opening) :]
        )

    @cached_property
    def _writes_reasoning(self) -> tuple[bool, bool]:
        """Before an answer, and before a call."""
        thought = {"reasoning_content": "probe_thought"}
        before_answer = "probe_thought" in self._tried([QUESTION, PROBE_ANSWER | thought])
        return before_answer, "probe_thought" in self._tried([QUESTION, PROBE_CALL | thought], [PROBE_TOOL])

    def _reasoning_form(self, tokenizer: Any) -> ReasoningForm:
        turn = PROBE_ANSWER | {self.traits.reasoning_key: "probe_thought"}
        head, thought, rest = self._probe([QUESTION, turn], enable_thinking=True).partition("probe_thought")
        if not thought:
            return implied_form(str(tokenizer.chat_template), tokenizer.get_added_vocab())
        opening = self._probe([QUESTION], (), True, enable_thinking=True)
        return shown_form(head[len(opening) :] if head.startswith(opening) else "", rest.partition("probe_answer")[0])

    def _tried(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        with suppress(TemplateRefusedError):
            return self.render(messages, tools)
        return ""

    def _probe(
        self, messages: list[Message], tools: Sequence[Tool] = (), open_turn: bool = False, **variables: Any
    ) -> str:
        with suppress(Exception):  # A template may fail in any way at what it was not written for.
            return self._apply(messages, tools, open_turn, **variables)
        return ""

    def _with_reasoning_apart(self, message: Message) -> Message:
        return with_reasoning_apart(message, self.reasoning) if self._thinking else without_reasoning(message)

    def _apply(self, messages: list[Message], tools: Sequence[Tool], open_turn: bool, **variables: Any) -> str:
        if self.image_spelling or self.needs_parts:
            messages = [
                {**message, "content": as_parts(message["content"], repeat({"type": "image"}))}
                if self.needs_parts or IMAGE in message["content"]
                else message
                for message in messages
            ]
        return self._compiled.render(messages, tools, open_turn, **self._switch, **variables)


def _without_nulls(tool: Tool, defaults: dict[str, Any]) -> Tool:
    """To an inference server, a null description and a missing one are the same."""
    unset = [key for key in ("description", "parameters") if tool["function"].get(key) is None]
    function = {key: value for key, value in tool["function"].items() if key not in unset}
    return {**tool, "function": function | {key: value for key, value in defaults.items() if key in unset}}


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    """Whether a conversation offers a tool, calls one or holds a result."""
    for message in messages:  # Three times as quick as `any`, and each rendering asks.
        if message["role"] == "tool" or "tool_calls" in message:
            return True
    return bool(tools)
