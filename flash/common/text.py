"""Reads a user's text file."""

import codecs
import io
from pathlib import Path
from typing import IO

from flash.core.errors import InputError

DAMAGE = "\0"
"""Stands for bytes that do not decode, so that a reader can name their line. No text holds it otherwise."""
NOT_TEXT = "this is not text (it holds a damaged byte or a NUL); mend it, or save the file as UTF-8"
CODE_FENCE = "this is a Markdown code fence; remove it, and the one that closes it"
UNKNOWN_ENCODING = (
    "its encoding cannot be told (it may have too few accents, be damaged, or not be text); save it as UTF-8"
)

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp874", "cp932", "gb18030", "cp949", "big5hkscs", *(f"cp{page}" for page in range(1250, 1259))),
)
_LEAST_CONFIDENCE = 0.01
# A few accents fit several Latin code pages. The commonest, 1252, takes a tie; where it is close behind, Flash asks.
_A_TIE = 0.8
_TOO_CLOSE = 0.4
_SAMPLE = 2**14  # chardet's statistics read no more.
_BLOCK = 128

codecs.register_error("flash.damage", lambda error: (DAMAGE, error.end))


def read_text(path: Path, name: str) -> str:
    """The file's text with `\\n` line ends."""
    try:
        stream = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror})") from None
    encoding = detect_encoding(stream)
    if encoding is None:
        raise InputError(f"{name}: {UNKNOWN_ENCODING}")
    text = as_text(stream, encoding).read()
    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        raise InputError(f"{name} line {line}: {NOT_TEXT}")
    return text


def as_text(stream: IO[bytes], encoding: str) -> io.TextIOWrapper:
    """From its start, with `\\n` line ends, and without UTF-8's byte-order mark."""
    stream.seek(0)
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    return io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding, errors="flash.damage")


def detect_encoding(stream: IO[bytes]) -> str | None:
    """A Unicode encoding or a Windows code page; None where chardet is unsure."""
    import chardet  # An environment's process imports this module, and must do without it.

    sample = _beyond_ascii(stream)
    if _is_damaged_utf8(sample):
        return "utf-8"
    found = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=_SAMPLE,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )
    encoding = found[0]["encoding"]
    confidence = found[0]["confidence"]
    if encoding is None or confidence < _LEAST_CONFIDENCE:
        return None
    western = next((one["confidence"] / confidence for one in found if one["encoding"] == "cp1252"), 0)
    if western >= _A_TIE:
        return "cp1252"
    is_ambiguous = western >= _TOO_CLOSE and sample.decode(encoding, "replace") != sample.decode("cp1252", "replace")
    return None if is_ambiguous else encoding


def _is_damaged_utf8(sample: bytes) -> bool:
    """A code page accepts any byte, so chardet would turn such a file into mojibake in place of an error."""
    text = sample.decode(errors="replace")
    damaged = text.count("\ufffd")
    whole = len(text) - len(text.encode("ascii", errors="ignore")) - damaged
    return 0 < damaged <= whole


def _beyond_ascii(stream: IO[bytes]) -> bytes:
    """The file less its stretches of ASCII, which would fill chardet's sample and tell it nothing."""
    sample = bytearray()
    is_mid_character = False
    while len(sample) <= _SAMPLE and (block := stream.read(_BLOCK)):
        if is_mid_character or not block.isascii() or 0 in block:
            sample += block
        is_mid_character = block[-1] > 127
    return bytes(sample)
