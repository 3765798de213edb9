"""The column names and the values with which people rate an answer."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

# Kinds of column, by how surely they rate the answer.
VERDICTS = ("kto_tag", "kto_label", "thumbs", "thumbs_up", "thumbs_down", "desirable", "undesirable")
FEEDBACK = (
    *("rating", "feedback", "vote", "correct", "correctness", "helpful", "good", "bad"),
    *("liked", "disliked", "upvoted", "downvoted", "chosen", "preferred", "reaction"),
)
LABELS = ("label", "score", "reward", "quality", "accepted", "approved", "rejected", "status")
_INVERTED = ("thumbs_down", "undesirable", "bad", "disliked", "downvoted", "rejected")
_CONTAINERS = ("metadata", "meta", "annotation", "feedback")
_KINDS = {kind.replace("_", ""): kind for kind in (*VERDICTS, *FEEDBACK, *LABELS, *_CONTAINERS)}

_THUMBS_DOWN = ("thumbs_down", "thumb_down", "thumbsdown", "downvote", "downvoted", "dislike", "disliked", "👎")
_POLARITY = {
    **dict.fromkeys((*_THUMBS_DOWN, "0", "-1", "false", "no", "bad", "down", "negative", "rejected"), False),
    **dict.fromkeys(("reject", "incorrect", "wrong", "unhelpful", "not_helpful", "undesirable"), False),
    **dict.fromkeys(("thumbs_up", "thumb_up", "thumbsup", "upvote", "upvoted", "like", "liked", "👍"), True),
    **dict.fromkeys(("1", "true", "yes", "good", "up", "positive", "accepted", "approved", "chosen"), True),
    **dict.fromkeys(("accept", "correct", "right", "helpful", "desirable"), True),
}
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?")
_ACCOUNTANTS_MINUS = re.compile(r"^\(([\d.]+)\)$|^([\d.]+)-$")


class Mark(NamedTuple):
    """A cell that may be a rating."""

    column: str
    kind: str
    value: str
    """As `spelling` gives it."""

    @property
    def is_bad(self) -> bool:
        if self.kind in _INVERTED:
            return self.value in ("true", "yes", "1")
        if self.kind == "status":  # More often an order's or a ticket's.
            return self.value == "rejected"
        if self.kind == "rating" and is_number(self.value):
            return float(self.value) <= 0
        return polarity(self.value) is False

    @property
    def is_verdict(self) -> bool:
        """Whether it cannot be anything but a rating."""
        return self.kind in VERDICTS or self.value in _THUMBS_DOWN


def marks(fields: dict[str, Any], names: tuple[str, ...]) -> Iterator[Mark]:
    """Among the columns `names`, and inside those that hold metadata."""
    for name, kind in _kinds(names):
        cell = fields.get(name)
        if isinstance(cell, list) and kind in _CONTAINERS:  # As tracing tools export their feedback.
            cell = next((one for one in cell if isinstance(one, dict)), None)
        if isinstance(cell, dict) and kind in _CONTAINERS:
            for mark in marks(cell, tuple(cell)):
                yield mark._replace(column=f"{name}.{mark.column}")
            cell = cell.get("value", cell.get("type"))
        if kind in (*VERDICTS, *FEEDBACK, *LABELS) and not isinstance(cell, dict | list) and cell not in (None, ""):
            yield Mark(name, kind, spelling(cell))


def is_rated_down(message: dict[str, Any]) -> bool:
    """A log may rate each of the assistant's messages. A 0 there often means no vote."""
    return any(
        mark.is_bad and (mark.value != "0" or mark.is_verdict or mark.kind == "label")
        for mark in marks(message, tuple(message))
    )


def spelling(cell: Any) -> str:
    """One for JSON's and a spreadsheet's: `false` and `FALSE`, `0` and `0.0`, `thumbs_down` and `Thumbs Down`."""
    return _spelling(str(cell)[:40])


@lru_cache(maxsize=256)
def _spelling(written: str) -> str:
    text = written.strip().casefold().replace("\u2212", "-")
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", text)
    if is_number(text):
        return f"{float(text):zg}"
    return text.replace(" ", "_").replace("-", "_")


def polarity(value: str) -> bool | None:
    """Whether it says "good" or "bad", if it says either."""
    return _POLARITY.get(value)


def is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value))


@lru_cache(maxsize=256)
def _kinds(names: tuple[str, ...]) -> list[tuple[str, str]]:
    kinds = []
    for name in names:
        bare = spelling(name).replace("_", "").removeprefix("user").removeprefix("human").removeprefix("is")
        if bare in _KINDS:
            kinds.append((name, _KINDS[bare]))
        elif bare.removesuffix("score").removesuffix("value").removesuffix("type") in ("feedback", "thumbs", "rating"):
            kinds.append((name, "feedback"))
    return kinds
