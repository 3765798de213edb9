"""Unicode normalisation in linear time."""

import re
import unicodedata
from typing import Literal

_PIECE = re.compile(
    r"""
    .{1,200}
    (?: [^\w\s] | [\u1160-\u11ff\uff9e\uff9f] ){0,30}  # What may combine with the last letter stays with it.
    """,
    re.VERBOSE | re.DOTALL,
)


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Piece by piece, since `unicodedata` takes quadratic time over a long run of combining marks."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, piece) for piece in _PIECE.findall(text))
