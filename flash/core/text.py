"""Reads a user's text file."""

import codecs
import io
from pathlib import Path
from typing import IO

from flash.core.errors import InputError

DAMAGE = "\0"
"""Stands for bytes that do not decode, so that a reader can name their line. No text holds it otherwise."""
NOT_TEXT = "this is not UTF-8 text (it holds a damaged byte or a NUL); mend it, or save the file as UTF-8"

codecs.register_error("flash.damage", lambda error: (DAMAGE, error.end))


def read_text(path: Path, name: str) -> str:
    """The file's text with `\\n` line ends."""
    try:
        text = as_text(io.BytesIO(path.read_bytes())).read()
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror})") from None
    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        raise InputError(f"{name} line {line}: {NOT_TEXT}")
    return text


def as_text(stream: IO[bytes]) -> io.TextIOWrapper:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252, with `\\n` line ends."""
    encoding = _encoding(stream)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors="flash.damage")


def _encoding(stream: IO[bytes]) -> str:
    if stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    stream.seek(0)
    decode, is_ascii = codecs.getincrementaldecoder("utf-8")("ignore").decode, True
    while chunk := stream.read(2**16):
        # One whole character settles it: Windows-1252 would turn a damaged UTF-8 file into mojibake.
        if not decode(chunk).isascii():
            return "utf-8-sig"
        is_ascii = is_ascii and chunk.isascii()
    return "utf-8" if is_ascii else "cp1252"
