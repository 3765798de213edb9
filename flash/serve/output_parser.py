"""Parses a turn as it is sampled, as `Renderer.reply` parses a whole one, and holds back only what may be markup."""

import json
import secrets
from collections.abc import Callable, Sequence
from typing import Literal

from flash.chat import tool_calls
from flash.core.messages import Tool, tool_call
from flash.serve.chat import AnswerChoice, Chat, Delta, FinishReason
from flash.serve.engines.base import Generation, Token
from flash.serve.prompt_builder import PromptBuilder

_OPEN = "<think>"
_CLOSE = "</think>"
_CALL = "<tool_call>"
_BARE_OPENINGS = ("{", "<|python_tag|>")
# No character takes more tokens, so what still ends in U+FFFD after these is garbled.
_MAX_PENDING_TOKENS = 64
# Where in a turn the parser is. The gap is the white space after the reasoning.
_State = Literal["opening", "reasoning", "gap", "text", "calls"]


# Not tokenizers' DecodeStream: that cannot flush, and with byte fallback it raises for good after one invalid byte.
class Detokenizer:
    """Tokens to text, a token at a time. Each is decoded after the one before, on which its spacing may depend."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._previous = list(before)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._previous + self._pending)
        if text.endswith("\ufffd") and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        known = len(self._decode(self._previous))
        self._previous = self._pending
        self._pending = []
        return text[known:]

    def flush(self) -> str:
        return self._decode(self._previous + self._pending)[len(self._decode(self._previous)) :]


# Not transformers' ResponseParser: that has no stop sequences, and raises on a malformed call, which here is text.
class OutputParser:
    """The streaming reasoning and tool-call parser of one choice."""

    def __init__(self, builder: PromptBuilder, chat: Chat, generation: Generation) -> None:
        self.choice = AnswerChoice()
        self._builder = builder
        self._chat = chat
        self._generation = generation
        prompt = generation.prompt.tokens
        self._detokenizer = Detokenizer(builder.decode, prompt[-4:] if chat.continues or chat.prompts else ())
        self._starts_in_reasoning = builder.opens_reasoning(prompt)
        self._state: _State = "opening" if builder.may_reason(chat) else "text"
        self._call_parser = _parse_forced_call if chat.must_call else builder.call_parser(chat)
        self._has_tags = self._call_parser in (tool_calls.tagged_json, tool_calls.tagged_xml)
        self._delimiters = [*chat.stop, _CALL] if self._has_tags else chat.stop
        self._buffer = ""
        self._ids = list[int]()

    def add(self, tokens: list[Token]) -> Delta:
        """What these tokens add to the choice. Those beyond the turn's end are left out."""
        delta = Delta()
        choice = self.choice
        for token in tokens:
            delta.tokens.append(token)
            self._ids.append(token.id)
            is_end = token.id in self._generation.end_tokens and not self._generation.sampling.ignore_eos
            text = "" if is_end else self._detokenizer.add(token.id)
            finish: FinishReason | None = "length" if len(self._ids) >= self._generation.max_tokens else None
            if is_end or self._builder.stops.reached(self._ids):
                finish = "end"
            self._buffer += text + self._detokenizer.flush() if finish else text
            was_reasoning = self._state == "reasoning"
            self._parse(delta, len(text), finish)
            if was_reasoning or self._state == "reasoning":
                choice.reasoning_tokens = len(self._ids)
            if delta.finish:
                break
        choice.tokens += delta.tokens
        if delta.finish:
            choice.calls = delta.calls
            choice.finish = delta.finish
            choice.raw = self._builder.without_controls(self._builder.decode(self._ids))
        return delta

    def _parse(self, delta: Delta, added: int, finish: FinishReason | None) -> None:
        if self._state == "opening":
            text = self._buffer.lstrip()
            if text.startswith(_OPEN):
                self._state = "reasoning"
                self._buffer = text.removeprefix(_OPEN)
            elif finish or not _OPEN.startswith(text):
                self._state = "reasoning" if self._starts_in_reasoning else "text"
        if self._state == "reasoning":
            self._parse_reasoning(delta, bool(finish))
        if self._state == "gap":
            self._buffer = self._buffer.lstrip()
            self._state = "text" if self._buffer else "gap"
        only_last = None if finish or self._state == "text" else added
        if self._state in ("text", "calls") and self._cut_at_stop(only_last):
            finish = "stop"
        if self._state == "text":
            self._parse_text(delta, bool(finish))
        if self._state == "calls" and finish:
            self._parse_calls(delta)
        delta.finish = "calls" if delta.calls and finish != "length" else finish

    def _parse_reasoning(self, delta: Delta, is_last: bool) -> None:
        buffer = self._buffer if self.choice.reasoning else self._buffer.lstrip()
        reasoning, closed, rest = buffer.partition(_CLOSE)
        reasoning = (reasoning if closed or is_last else _without_partial(reasoning, [_CLOSE])).rstrip()
        self._buffer = rest if closed else buffer[len(reasoning) :]
        if closed:
            self._state = "gap"
        delta.reasoning += reasoning
        self.choice.reasoning += reasoning

    def _cut_at_stop(self, added: int | None) -> bool:
        """Only a stop that ends in the last `added` characters is looked for, if that is given."""
        found = []
        for stop in self._chat.stop:
            start = 0 if added is None else max(0, len(self._buffer) - added - len(stop))
            at = self._buffer.find(stop, start)
            if at >= 0:
                found.append((at + len(stop), at, stop))
        if found:
            _, at, self.choice.stop = min(found)
            self._buffer = self._buffer[:at]
        return bool(found)

    def _parse_text(self, delta: Delta, is_last: bool) -> None:
        text = self._buffer if is_last else _without_partial(self._buffer, self._delimiters)
        if self._has_tags:
            if _CALL in text:
                self._state = "calls"
                text = text.partition(_CALL)[0]
            text = text if is_last and self._state == "text" else text.rstrip()
        elif self._call_parser and not self.choice.text:
            opening = self._buffer.lstrip()
            if self._call_parser is not tool_calls.bare_json or opening.startswith(_BARE_OPENINGS):
                self._state = "calls"
                text = ""
            elif not is_last and _BARE_OPENINGS[1].startswith(opening):
                text = ""
        self._buffer = self._buffer[len(text) :]
        self._emit_text(delta, text)

    def _parse_calls(self, delta: Delta) -> None:
        assert self._call_parser
        last = self.choice.text[-1:].strip()  # So that the parser keeps the space after what has been sent.
        try:
            text, found = self._call_parser(last + self._buffer, self._chat.tools)
        except ValueError as error:  # What cannot be parsed as a call is text.
            text = last + self._buffer
            found = []
            self.choice.bad_call = str(error)
        self._emit_text(delta, text[len(last) :])
        # Ids of nine letters and digits, which is all that Mistral's templates take.
        found = found if self._chat.parallel_calls else found[:1]
        delta.calls = [{"id": f"c{secrets.token_hex(4)}", **call["function"]} for call in found]

    def _emit_text(self, delta: Delta, text: str) -> None:
        if text:
            text = self._builder.without_controls(text)
            delta.text += text
            self.choice.text += text


def _without_partial(text: str, delimiters: Sequence[str]) -> str:
    """Without an ending that may be the start of a delimiter."""
    cut = len(text)
    for delimiter in delimiters:
        at = text.find(delimiter[0], max(0, len(text) - len(delimiter) + 1))
        while 0 <= at < cut and not delimiter.startswith(text[at:]):
            at = text.find(delimiter[0], at + 1)
        cut = at if 0 <= at < cut else cut
    return text[:cut]


def _parse_forced_call(text: str, _: Sequence[Tool]) -> tuple[str, list[dict]]:
    """One that a grammar has forced."""
    try:
        call = json.loads(text)
        return "", [tool_call(call["name"], call["arguments"])]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
