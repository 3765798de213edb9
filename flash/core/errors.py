"""Errors whose message is written for the user, and shown without a traceback."""

import difflib
from collections.abc import Iterable


class FlashError(Exception):
    """Something the user can act on."""


class InputError(FlashError):
    """A fault in the spec, data, environment or model. Trying again would not help."""


class ScoringError(FlashError):
    """The reward fails for most answers. It may be a bug, or a judge that is down for now."""


class NotFoundError(FlashError):
    """The named run, checkpoint or file does not exist."""


class ConflictError(FlashError):
    """The request does not suit the state that the run is in."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A clause naming the nearest choice, or nothing when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f"; did you mean `{by_folded[near[0]]}`?" if near else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
