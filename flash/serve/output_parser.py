"""Reads a turn as it is sampled, as `Renderer.reply` reads a whole one. It holds back only what may yet be markup."""

import json
import secrets
from collections.abc import Callable, Sequence
from enum import Enum, auto

from flash.chat import tool_calls
from flash.core.messages import Tool, tool_call
from flash.serve.chat import AnswerChoice, Chat, Delta, Finish
from flash.serve.engines.base import Generation, Token
from flash.serve.prompt_builder import PromptBuilder

_OPEN = "<think>"
_CLOSE = "</think>"
_CALL = "<tool_call>"
_BARE_OPENINGS = ("{", "<|python_tag|>")
# No character takes more tokens, so what still ends in U+FFFD after these is garbled.
_MOST_PENDING = 64


class _Part(Enum):
    OPENING = auto()
    REASONING = auto()
    GAP = auto()
    TEXT = auto()
    CALLS = auto()


class Decoder:
    """Tokens to text, a token at a time. Each is decoded after the one before, on which its spacing may depend."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = list(before)
        self._told = len(before)
        self._known = len(decode(self._tokens))

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        if text.endswith("\ufffd") and len(self._tokens) - self._told < _MOST_PENDING:
            return ""
        new = text[self._known :]
        self._tokens = self._tokens[self._told :]
        self._told, self._known = len(self._tokens), len(self._decode(self._tokens))
        return new

    def sleep(self) -> str:
        return self._decode(self._tokens)[self._known :]


class OutputParser:
    def __init__(self, voice: PromptBuilder, chat: Chat, generation: Generation) -> None:
        self.choice = AnswerChoice()
        self._voice = voice
        self._chat = chat
        self._generation = generation
        prompt = generation.prompt.tokens
        self._decoder = Decoder(voice.decode, prompt[-4:] if chat.continues or chat.prompts else ())
        self._is_opened = voice.opens_thought(prompt)
        self._part = _Part.OPENING if voice.may_reason(chat) else _Part.TEXT
        self._parser = _whole_call if chat.must_call else voice.call_parser(chat)
        self._marks = [
            *chat.stop,
            *([_CALL] if self._parser in (tool_calls.tagged_json, tool_calls.tagged_xml) else []),
        ]
        self._held = ""
        self._ids = list[int]()

    def add(self, tokens: list[Token]) -> Delta:
        """Tokens beyond the turn's end are left out."""
        delta = Delta([])
        choice = self.choice
        for token in tokens:
            delta.tokens.append(token)
            self._ids.append(token.id)
            is_end = token.id in self._generation.end_tokens and not self._generation.sampling.ignore_eos
            text = "" if is_end else self._decoder.add(token.id)
            finish: Finish | None = "length" if len(self._ids) >= self._generation.max_tokens else None
            if is_end or self._voice.stops.reached(self._ids):
                finish = "end"
            self._held += text + self._decoder.sleep() if finish else text
            was_reasoning = self._part is _Part.REASONING
            self._read(delta, len(text), finish)
            if was_reasoning or self._part is _Part.REASONING:
                choice.reasoning_tokens = len(self._ids)
            if delta.finish:
                break
        choice.tokens += delta.tokens
        if delta.finish:
            choice.calls = delta.calls
            choice.finish = delta.finish
            choice.raw = self._voice.without_controls(self._voice.decode(self._ids))
        return delta

    def _read(self, delta: Delta, added: int, finish: Finish | None) -> None:
        if self._part is _Part.OPENING:
            if (text := self._held.lstrip()).startswith(_OPEN):
                self._part = _Part.REASONING
                self._held = text.removeprefix(_OPEN)
            elif finish or not _OPEN.startswith(text):
                self._part = _Part.REASONING if self._is_opened else _Part.TEXT
        if self._part is _Part.REASONING:
            self._read_reasoning(delta, bool(finish))
        if self._part is _Part.GAP:
            self._held = self._held.lstrip()
            self._part = _Part.TEXT if self._held else _Part.GAP
        if self._part in (_Part.TEXT, _Part.CALLS):
            finish = "stop" if self._cut_at_stop(None if finish or self._part is _Part.TEXT else added) else finish
        if self._part is _Part.TEXT:
            self._read_text(delta, bool(finish))
        if self._part is _Part.CALLS and finish:
            self._read_calls(delta)
        delta.finish = "calls" if delta.calls and finish != "length" else finish

    def _read_reasoning(self, delta: Delta, is_last: bool) -> None:
        held = self._held if self.choice.reasoning else self._held.lstrip()
        thought, closed, rest = held.partition(_CLOSE)
        thought = (thought if closed or is_last else _sure(thought, [_CLOSE])).rstrip()
        self._part, self._held = (_Part.GAP, rest) if closed else (self._part, held[len(thought) :])
        delta.reasoning += thought
        self.choice.reasoning += thought

    def _cut_at_stop(self, added: int | None) -> bool:
        """Only a stop that ends in the last `added` characters is looked for, if that is given."""
        starts = (
            (stop, 0 if added is None else max(0, len(self._held) - added - len(stop))) for stop in self._chat.stop
        )
        found = [(at + len(stop), at, stop) for stop, start in starts if (at := self._held.find(stop, start)) >= 0]
        if found:
            _, at, self.choice.stop = min(found)
            self._held = self._held[:at]
        return bool(found)

    def _read_text(self, delta: Delta, is_last: bool) -> None:
        held = self._held
        text = self._held if is_last else _sure(self._held, self._marks)
        if self._parser in (tool_calls.tagged_json, tool_calls.tagged_xml):
            if _CALL in text:
                self._part = _Part.CALLS
                text = text.partition(_CALL)[0]
            text = text if is_last and self._part is _Part.TEXT else text.rstrip()
        elif self._parser and not self.choice.text:
            opening = held.lstrip()
            if self._parser is not tool_calls.bare_json or opening.startswith(_BARE_OPENINGS):
                self._part = _Part.CALLS
                text = ""
            elif not is_last and _BARE_OPENINGS[1].startswith(opening):
                text = ""
        self._held = held[len(text) :]
        self._say(delta, text)

    def _read_calls(self, delta: Delta) -> None:
        assert self._parser
        said = self.choice.text[-1:].strip()  # So that the parser keeps the space after what has been told.
        try:
            text, found = self._parser(said + self._held, self._chat.tools)
        except ValueError as error:  # What cannot be read as a call is text.
            text = said + self._held
            found = []
            self.choice.bad_call = str(error)
        self._say(delta, text[len(said) :])
        # Ids of nine letters and digits, which is all that Mistral's templates take.
        found = found if self._chat.several_calls else found[:1]
        delta.calls = [{"id": f"c{secrets.token_hex(4)}", **call["function"]} for call in found]

    def _say(self, delta: Delta, text: str) -> None:
        if text := text and self._voice.without_controls(text):
            delta.text += text
            self.choice.text += text


def _sure(text: str, marks: Sequence[str]) -> str:
    """Without an ending that may be the start of a mark."""
    cut = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1))
        while 0 <= at < cut and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1)
        cut = at if 0 <= at < cut else cut
    return text[:cut]


def _whole_call(text: str, _: Sequence[Tool]) -> tuple[str, list[dict]]:
    """One that a grammar has forced."""
    try:
        call = json.loads(text)
        return "", [tool_call(call["name"], call["arguments"])]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
