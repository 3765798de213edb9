"""Tokenizes many rendered texts at once, and each segment that they share only once."""

import copy
import re
from collections import defaultdict
from itertools import count
from typing import Any

from flash.chat.templates.control_tokens import ControlTokens, has_hidden

# A tokenizer takes over 300 bytes for each character, so a longer segment is read a chunk at a time.
CHUNK_CHARACTERS = 2**17
BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")

Ticket = list[int] | str
"""A text in a batch: the numbers of its segments, or the text itself where it is tokenized on its own."""


class Segmenter:
    """A tokenizer cuts a text at its control tokens first, so a cut just before one changes no token."""

    def __init__(self, tokenizer: Any, controls: ControlTokens, specimen: str, positions: int | None = None) -> None:
        """`specimen` is a rendered conversation, which shows what stands between messages."""
        self._positions = positions
        self._controls = controls
        self.backend = _own_backend(tokenizer)
        self.cut = ""
        """The control token before which texts are cut, if one will do."""
        if self.backend and not tokenizer.split_special_tokens:
            added = list(tokenizer.added_tokens_decoder.values())
            used = [token for token in added if token.special and token.content in specimen]
            clean = [token.content for token in used if _cuts_cleanly(token, added)]
            self.cut = max(clean, key=specimen.count, default="")

    def encode(self, text: str) -> list[int]:
        """As `ControlTokens.encode`. A text far beyond the model's context may be off by a token for each chunk."""
        if self._positions and len(text) > CHUNK_CHARACTERS:
            tokens = []
            start = 0
            while start < len(text):
                end = start + CHUNK_CHARACTERS
                if space := BETWEEN_WORDS.search(text, end, end + CHUNK_CHARACTERS):
                    end = space.start()
                tokens += self._controls.encode(text[start:end])
                start = end
            if len(tokens) > 2 * self._positions:
                return tokens
        return self._controls.encode(text)


class TextBatch:
    """Texts are added, then encoded together, and then their tokens are collected."""

    def __init__(self, segmenter: Segmenter) -> None:
        self.segmenter = segmenter
        numbers = count()
        self._first: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._later: defaultdict[str, int] = defaultdict(numbers.__next__)
        """By a segment's text after the cut. Both give a new segment the next number."""
        self._tokens: dict[int, list[int]] = {}
        self.characters = 0
        """Of all texts, with what they share."""

    def add(self, text: str) -> Ticket:
        """The ticket is for `tokens`."""
        self.characters += len(text)
        if not self.segmenter.backend or has_hidden(text):
            return text
        cut = self.segmenter.cut
        first, *later = text.split(cut) if cut else [text]
        if len(text) > CHUNK_CHARACTERS and max(map(len, [first, *later])) > CHUNK_CHARACTERS:
            return text
        return [self._first[first], *map(self._later.__getitem__, later)]

    def encode(self) -> None:
        """Other threads run meanwhile."""
        if self._first:
            texts = [*self._first, *map(self.segmenter.cut.__add__, self._later)]
            encodings = self.segmenter.backend.encode_batch_fast(texts, add_special_tokens=False)
            numbers = [*self._first.values(), *self._later.values()]
            self._tokens = {number: encoding.ids for number, encoding in zip(numbers, encodings, strict=True)}

    def tokens(self, ticket: Ticket) -> list[int]:
        """Once the batch is encoded."""
        if isinstance(ticket, str):
            return self.segmenter.encode(ticket)
        tokens = []
        for number in ticket:
            tokens += self._tokens[number]
        return tokens


def _own_backend(tokenizer: Any) -> Any:
    """A copy, since transformers changes its settings from call to call. None where Python code has a part in it."""
    from transformers import TokenizersBackend

    for method in ("encode", "_encode_plus"):
        if getattr(type(tokenizer), method, None) is not getattr(TokenizersBackend, method):
            return None
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def _cuts_cleanly(token: Any, added: list[Any]) -> bool:
    """Whether it is found wherever it is spelt, and takes nothing from the text before it."""
    text = token.content
    if token.lstrip or token.single_word or token.normalized or text[0].isspace():
        return False
    beginnings = tuple(text[:length] for length in range(1, len(text)))
    for other in added:
        if other.single_word or text in other.content[1:] or other.content[1:].endswith(beginnings):
            return False
        if other.content != text and other.content.startswith(text):
            return False
    return True
