"""Lines up two tokenizations of one text, on the stretches between the places where both have a boundary."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from flash.core.errors import InputError
from flash.core.sample import common_length

# Byte-level vocabularies spell a byte as itself where that is visible, and the others as letters from U+0100 on.
_VISIBLE = [byte for byte in range(256) if 32 < byte < 127 or (byte > 160 and byte != 173)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
_NO_TEXT = b"\xff"  # Never part of UTF-8, so it matches nothing.


class TokenBytes:
    """The bytes that each token stands for. Decoding cannot tell, since a token may hold a part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {number: token.content.encode() for number, token in tokenizer.added_tokens_decoder.items()}
        decoder = repr(getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None))
        self._is_byte_level = "ByteLevel" in decoder
        if not self._is_byte_level and "▁" not in decoder:
            raise InputError(
                f"the tokenizer of `{tokenizer.name_or_path}` is neither byte-level nor SentencePiece, so its tokens "
                "cannot be aligned with another's; choose a teacher with the student's tokenizer"
            )

    def __call__(self, tokens: Sequence[int]) -> list[bytes]:
        spellings = self._tokenizer.convert_ids_to_tokens(list(tokens))
        return [self._added.get(token) or self._of(spelt) for token, spelt in zip(tokens, spellings, strict=True)]

    def _of(self, spelt: str | None) -> bytes:
        if not spelt:  # A model may have more rows than its tokenizer has tokens.
            return _NO_TEXT
        if self._is_byte_level:
            return bytes(_BYTES.get(letter, _NO_TEXT[0]) for letter in spelt)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelt):
            return bytes.fromhex(byte[1])
        return spelt.replace("▁", " ").encode()


def align(ours: Sequence[bytes], theirs: Sequence[bytes], skipped: int = 0) -> list[tuple[slice, slice]]:
    """The shortest runs of our tokens and of theirs that hold the same bytes. Their first `skipped` bytes come before.

    A tokenizer may have normalised the text. Then only what lies before the first change and after the last is aligned.
    """
    our_text = b"".join(ours)
    their_text = b"".join(theirs)[skipped:]
    head = common_length(our_text, their_text)
    tail = common_length(our_text[head:][::-1], their_text[head:][::-1])
    our_bounds = {offset: index for index, offset in enumerate(accumulate(map(len, ours), initial=0))}
    their_bounds = {offset: index for index, offset in enumerate(accumulate(map(len, theirs), initial=-skipped))}
    stretches = []
    for start, stop, shift in ((0, head, 0), (len(our_text) - tail, len(our_text), len(their_text) - len(our_text))):
        met = [offset for offset in our_bounds if start <= offset <= stop and offset + shift in their_bounds]
        stretches += [
            (slice(our_bounds[a], our_bounds[b]), slice(their_bounds[a + shift], their_bounds[b + shift]))
            for a, b in pairwise(met)
        ]
    return stretches
