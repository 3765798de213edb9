"""Token counts with no tokenizer, for a quote that must not touch the network."""

import json
import re
from collections.abc import Sequence

from flash.chat.vision import Family, Prompt
from flash.core.messages import IMAGE, Message, Tool
from flash.core.sample import Image, Sample, joined

# As the common tokenizers cut text: most words are whole, digits stand alone, and other scripts cost more.
_PIECE = re.compile(r" ?[A-Za-z]{1,9}| ?[!-/:-@\[-`{-~]{1,2}|\s+|.", re.S)


class RoughRenderer:
    positions: int | None = None

    def __init__(self, family: Family | None = None) -> None:
        self._family, self.takes_images = family, family is not None

    def prompt_with_images(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Prompt:
        tokens, images = _pieces(json.dumps(list(tools), ensure_ascii=False)) if tools else [], []
        for message in messages:
            tokens += _opening(message["role"])
            if self._family and "images" in message:
                *texts, rest = message["content"].split(IMAGE)
                for text, picture in zip(texts, message["images"], strict=True):
                    tokens += _pieces(text)
                    images.append(Image(picture.data, len(tokens) + 1, self._family.guess(*picture.size)))
                    tokens += [1] * (images[-1].length + 2)  # With a token that opens it, and one that closes it.
                message = {"content": rest}
            tokens += _turn(message)
        return Prompt(tokens + _opening("assistant"), tuple(images))

    def samples(self, messages: Sequence[Message], first: int = 0, tools: Sequence[Tool] = ()) -> list[Sample]:
        turns = []
        for index in range(max(first, 1), len(messages)):
            if messages[index]["role"] == "assistant" and messages[index].get("weight", 1):
                (prompt, images), answer = self.prompt_with_images(messages[:index], tools), _turn(messages[index])
                trained = list(range(len(prompt), len(prompt + answer)))
                turns.append(Sample(prompt + answer, trained, [1.0] * len(answer), images=images))
        return joined(turns)


def _opening(role: str) -> list[int]:
    return _pieces(f"\n<{role}\n")


def _turn(message: Message) -> list[int]:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if "tool_calls" in message else ""
    return [*_pieces(message.get("reasoning_content", "") + message["content"] + calls), 0]


def _pieces(text: str) -> list[int]:
    """Like pieces get like numbers, so that shared beginnings show."""
    return [int.from_bytes(piece.encode(errors="replace")) for piece in _PIECE.findall(text)]
