"""Finds access tokens that were written into a file."""

import codecs
import re
from collections.abc import Iterable, Iterator

from flash.core.errors import InputError

# One pattern each: a search is only fast when it begins with fixed text.
_PATTERNS = {
    "Freesolo key": re.compile(rb"fslo_([\w-]{16,200})"),
    "Hugging Face token": re.compile(rb"hf_([A-Za-z0-9]{30,200})"),
    "`pit_` token": re.compile(rb"pit_([A-Za-z0-9]{20,200})"),
    "Flash key": re.compile(rb"flash_([\w-]{43})(?![\w-])"),
}
_IN_A_WORD = re.compile(rb"(?<=[A-Za-z0-9])(?<!\\[nrt])")
# A token may straddle two blocks, so one that begins this near the end is judged with the next.
_MARGIN = 256


def without_tokens(name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Passes a file's blocks on, and raises if they hold a token. The error does not repeat it."""
    text, start, line, wide = b"", 0, 1, None
    for block in blocks:
        if wide is None:
            wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text += block.replace(b"\0", b"") if wide else block
        if (end := len(text) - _MARGIN) > _MARGIN:
            _search(name, line, text, start, end)
            start = 2  # What stands before a token matters too.
            line, text = line + text.count(b"\n", 0, end - start), text[end - start :]
        yield block
    _search(name, line, text, start, len(text))


def _search(name: str, first_line: int, text: bytes, start: int, end: int) -> None:
    for kind, pattern in _PATTERNS.items():
        for match in pattern.finditer(text, start):
            if match.start() < end and not _IN_A_WORD.match(text, match.start()) and _looks_random(match[1]):
                line = first_line + text.count(b"\n", 0, match.start())
                raise InputError(
                    f"{name} line {line}: this looks like a {kind}; take it out, "
                    "put it in a variable, and name that variable in [environment] secrets"
                )


def _looks_random(body: bytes) -> bool:
    """Not a placeholder of x's, nor a long name such as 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."""
    has_words = len(re.findall(rb"[a-z][A-Z]|[_-]", body)) >= 2 and len(re.findall(rb"[A-Z0-9]", body)) < len(body) / 5
    return not has_words and bool(body.strip(b"xX_-"))
