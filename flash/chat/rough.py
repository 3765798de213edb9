"""Token counts with no tokenizer, for a quote that must not touch the network."""

import json
import re
from collections.abc import Sequence

from flash.core.messages import Message, Tool
from flash.core.sample import Sample, joined

# As the common tokenizers cut text: most words are whole, digits stand alone, and other scripts cost more.
_PIECE = re.compile(r" ?[A-Za-z]{1,9}| ?[!-/:-@\[-`{-~]{1,2}|\s+|.", re.S)


class RoughRenderer:
    positions: int | None = None

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        offered = _pieces(json.dumps(list(tools))) if tools else []
        turns = (piece for message in messages for piece in _opening(message["role"]) + _turn(message))
        return [*offered, *turns, *_opening("assistant")]

    def samples(self, messages: Sequence[Message], first: int = 0, tools: Sequence[Tool] = ()) -> list[Sample]:
        turns = []
        for index in range(max(first, 1), len(messages)):
            if messages[index]["role"] == "assistant" and messages[index].get("weight", 1):
                prompt, answer = self.prompt(messages[:index], tools), _turn(messages[index])
                turns.append(
                    Sample(prompt + answer, list(range(len(prompt), len(prompt + answer))), [1.0] * len(answer))
                )
        return joined(turns)


def _opening(role: str) -> list[int]:
    return _pieces(f"\n<{role}\n")


def _turn(message: Message) -> list[int]:
    calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
    return [*_pieces(message.get("reasoning_content", "") + message["content"] + calls), 0]


def _pieces(text: str) -> list[int]:
    """Like pieces get like numbers, so that shared beginnings show."""
    return [int.from_bytes(piece.encode(errors="replace")) for piece in _PIECE.findall(text)]
