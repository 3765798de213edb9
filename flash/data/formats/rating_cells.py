"""Reads the cells that may rate an answer: which columns they stand in, and which values say good or bad."""

import re
import unicodedata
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
OTHER = "other"  # Its name says nothing, but it holds a thumb.
_INVERTED = ("thumbs_down", "undesirable", "bad", "disliked", "downvoted", "rejected")
_CONTAINERS = ("metadata", "meta", "annotation", "feedback")
# What stands around the kind in a header, as in `user_rating` or `Was this answer helpful? (Y/N)`.
_HEADER_TRIMMINGS = re.compile(
    r"^(user)?(human)?((is|was)(this|it|the)?(answer|reply|response)?)?|[?:]?(\(.*\))?[?:]?$"
)
_KINDS = {kind.replace("_", ""): kind for kind in (*VERDICTS, *FEEDBACK, *LABELS, *_CONTAINERS)}

_THUMBS_DOWN = ("thumbs_down", "thumb_down", "thumbsdown", "downvote", "downvoted", "dislike", "disliked", "👎")
# Whether a value says "good" or "bad".
POLARITY = {
    **dict.fromkeys((*_THUMBS_DOWN, "0", "-1", "false", "no", "bad", "down", "negative", "rejected"), False),
    **dict.fromkeys(("n", "reject", "incorrect", "wrong", "unhelpful", "not_helpful", "undesirable"), False),
    **dict.fromkeys(("thumbs_up", "thumb_up", "thumbsup", "upvote", "upvoted", "like", "liked", "👍"), True),
    **dict.fromkeys(("1", "true", "yes", "good", "up", "positive", "accepted", "approved", "chosen"), True),
    **dict.fromkeys(("y", "accept", "correct", "right", "helpful", "desirable"), True),
}
NO_VOTE = ("", "_", "none", "null", "nan", "na", "n/a", "neutral", "unrated", "unknown", "skipped", "no_vote")
# Excel saves a boolean in the language of its menus.
_TRANSLATIONS = {
    **dict.fromkeys(("wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "sand", "sann"), "true"),
    **dict.fromkeys(("tosi", "prawda", "pravda", "igaz", "doğru", "истина"), "true"),
    **dict.fromkeys(("falsch", "faux", "falso", "onwaar", "falskt", "falsk", "usann"), "false"),
    **dict.fromkeys(("epätosi", "fałsz", "nepravda", "hamis", "yanliş", "ложь"), "false"),
    **dict.fromkeys(("ja", "oui", "sí", "sim"), "yes"),
    **dict.fromkeys(("nein", "non", "nee", "não"), "no"),
}
_THUMB_DOWN = re.compile(r"👎|\bthumbs?[-_ ]?down\b", re.IGNORECASE)
_THUMB_UP = re.compile(r"👍|\bthumbs?[-_ ]?up\b", re.IGNORECASE)
_ONLY_A_THUMB = re.compile(r"\s*(?:[👍👎][\U0001f3fb-\U0001f3ff\ufe0f]*|thumbs?[-_ ]?(?:up|down))\s*", re.IGNORECASE)
_BEFORE_A_COMMENT = re.compile(r"\s*([^\W\d][\w ]{0,15}?)(?: ?[:,;(.!\n\u2013\u2014]| - )")
# A message's own words, and the column that users are told to keep a class in.
_NEVER_RATINGS = ("class", "content", "value")
_EMOJI_MODIFIERS = re.compile(
    "[\U0001f3fb-\U0001f3ff\ufe0f]"
)  # Skin tones, and the selector of an emoji's colour form.
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?")
_ACCOUNTANTS_MINUS = re.compile(r"^\(([\d.]+)\)$|^([\d.]+)-$")


class RatingCell(NamedTuple):
    """A cell that may be a rating."""

    column: str
    kind: str
    value: str
    """As `spelling` gives it."""

    @property
    def is_bad(self) -> bool:
        if self.value in _THUMBS_DOWN:
            return True
        if self.kind in _INVERTED:
            return self.value in ("true", "yes", "y", "1")
        if self.kind == "status":  # More often an order's or a ticket's.
            return self.value == "rejected"
        if self.kind == "rating" and is_number(self.value):
            return float(self.value) <= 0
        return POLARITY.get(self.value) is False

    @property
    def is_good(self) -> bool:
        if self.kind in _INVERTED:
            return self.value in ("false", "no", "n", "0")
        return POLARITY.get(self.value) is True

    @property
    def is_verdict(self) -> bool:
        """Whether it cannot be anything but a rating."""
        return self.kind in VERDICTS or self.value in _THUMBS_DOWN

    @property
    def is_unreadable(self) -> bool:
        """Whether its column is surely a verdict, and it says neither good, nor bad, nor that nobody voted."""
        return self.kind in VERDICTS and not (self.is_good or self.is_bad or self.value in NO_VOTE)


def rating_cells(fields: dict[str, Any], names: tuple[str, ...]) -> Iterator[RatingCell]:
    """The cells that may be ratings, among the columns `names` and inside those that hold metadata."""
    for column, kind, cell in filled_cells(fields, names):
        if kind in VERDICTS or kind in FEEDBACK:
            yield RatingCell(column, kind, _without_comment(cell))
        elif kind in LABELS:
            yield RatingCell(column, kind, spelling(cell))
        elif is_thumb(cell):
            yield RatingCell(column, OTHER, spelling(cell))


def may_rate(fields: dict[str, Any], names: tuple[str, ...]) -> bool:
    """A quick look, which spares the rows of a file without marks from `rating_cells`."""
    for name, kind in _kinds(names):  # noqa: SIM110  A generator takes twice as long.
        if kind != OTHER or is_thumb(fields.get(name)):
            return True
    return False


def filled_cells(fields: dict[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, str, Any]]:
    """Each single value with its column and that column's kind, also from inside the columns that hold metadata."""
    for name, kind in _kinds(names):
        cell = fields.get(name)
        if isinstance(cell, list) and kind in _CONTAINERS:  # As tracing tools export their feedback.
            cell = next((one for one in cell if isinstance(one, dict)), None)
        if isinstance(cell, dict) and kind in _CONTAINERS:
            for inner_name, inner_kind, inner_cell in filled_cells(cell, tuple(cell)):
                yield f"{name}.{inner_name}", inner_kind, inner_cell
            cell = cell.get("value", cell.get("type"))
        is_blank = cell is None or (isinstance(cell, str) and not cell)
        if not (is_blank or isinstance(cell, dict | list)):
            yield name, kind, cell


def is_thumb(cell: Any) -> bool:
    """Whether it is a thumb up or down, and nothing else."""
    return isinstance(cell, str) and bool(_ONLY_A_THUMB.fullmatch(cell))


def _without_comment(cell: Any) -> str:
    """The spelling of a mark that may come with its reason, as in "thumbs down - wrong price"."""
    value = spelling(cell)
    if value in POLARITY or not isinstance(cell, str):
        return value
    if _THUMB_DOWN.search(cell):
        return "thumbs_down"
    if _THUMB_UP.search(cell):
        return "thumbs_up"
    head = _BEFORE_A_COMMENT.match(cell)
    return spelling(head[1]) if head and spelling(head[1]) in POLARITY else value


def is_rated_down(message: dict[str, Any]) -> bool:
    """Whether a logged message carries a bad rating of its own. A 0 there often means no vote."""
    if len(message) <= 2:  # Its role and its content.
        return False
    return any(
        rating.is_bad and (rating.value != "0" or rating.is_verdict or rating.kind == "label")
        for rating in rating_cells(message, tuple(message))
    )


def is_unvoted(fields: dict[str, Any], names: tuple[str, ...]) -> bool:
    """Whether the row has a column for feedback, and no mark in it."""
    return _has_feedback(names) and all(rating.value in NO_VOTE for rating in rating_cells(fields, names))


@lru_cache(maxsize=256)
def _has_feedback(names: tuple[str, ...]) -> bool:
    return any(kind in VERDICTS or kind in FEEDBACK for _, kind in _kinds(names))


def spelling(cell: Any) -> str:
    """One spelling for JSON and spreadsheets: `false` and `FALSE`, `0` and `0.0`, `thumbs_down` and `Thumbs Down`."""
    return _spelling(str(cell)[:40])


@lru_cache(maxsize=256)
def _spelling(written: str) -> str:
    text = unicodedata.normalize("NFKC", written).casefold().replace("\u2212", "-")
    text = _EMOJI_MODIFIERS.sub("", text).strip().rstrip(".!")
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", text)
    if is_number(text):
        return f"{float(text):zg}"
    return _TRANSLATIONS.get(text) or text.replace(" ", "_").replace("-", "_")


def is_number(value: str) -> bool:
    """Whether the text is a decimal number."""
    return bool(_NUMBER.fullmatch(value))


@lru_cache(maxsize=256)
def _kinds(names: tuple[str, ...]) -> list[tuple[str, str]]:
    kinds = []
    for name in names:
        bare = _HEADER_TRIMMINGS.sub("", spelling(name).replace("_", ""))
        if bare in _KINDS:
            kinds.append((name, _KINDS[bare]))
        elif bare.removesuffix("score").removesuffix("value").removesuffix("type") in ("feedback", "thumbs", "rating"):
            kinds.append((name, "feedback"))
        elif bare not in _NEVER_RATINGS:
            kinds.append((name, OTHER))
    return kinds
