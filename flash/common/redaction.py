"""Events and records as they may be stored: without secrets, and an event with no text of unbounded length."""

from collections.abc import Collection
from typing import Any, TypeVar

from pydantic import BaseModel

from flash.common.secrets import mask, without_placeholders
from flash.core.evaluation import Evaluation
from flash.core.events import LONGEST_TEXT, Ended, Evaluated, Event, Judged, Log, OfTrial, Progress, Warned
from flash.core.verdict import Verdict

E = TypeVar("E", bound=Event)
M = TypeVar("M", bound=BaseModel)


def without_secrets(value: Any, secrets: Collection[str], longest: int | None = None) -> Any:
    """Masks every text in a value of JSON's kinds."""
    if isinstance(value, dict):
        return {key: without_secrets(one, secrets, longest) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(one, secrets, longest) for one in value]
    if not isinstance(value, str):
        return value
    text = mask(value, secrets)  # Before it is cut, or half of a secret would be left.
    return text if longest is None or len(text) <= longest else f"{text[: longest - 6]} [cut]"


def masked_record(record: M, secrets: Collection[str], longest: int | None = None) -> M:
    """A copy with every text in it masked. Records hold prompts and answers, which no placeholder may change."""
    return type(record).model_validate(without_secrets(record.model_dump(), without_placeholders(secrets), longest))


def masked(event: E, secrets: Collection[str]) -> E:
    """The event with its texts masked, and cut to LONGEST_TEXT."""

    def clean(text: str) -> Any:
        return without_secrets(text, secrets, LONGEST_TEXT)

    match event:
        case Log() | Warned():
            changes = {"text": clean(event.text)}
        case Progress():
            changes = {"phase": clean(event.phase)[:200], "detail": clean(event.detail)}
        case Ended():
            changes = {"message": clean(event.message)}
        case Judged():
            changes = {"verdict": _masked_verdict(event.verdict, secrets)}
        case Evaluated():
            # It has no prompt or answer, and its caveats quote errors, in which even a short value is masked.
            figures = without_secrets(event.evaluation.model_dump(), secrets, LONGEST_TEXT)
            changes = {"evaluation": Evaluation.model_validate(figures)}
        case OfTrial():
            changes = {"event": masked(event.event, secrets)}
        case _:
            return event
    return event.model_copy(update=changes)  # type: ignore[return-value]


def _masked_verdict(verdict: Verdict, secrets: Collection[str]) -> Verdict:
    changes = {
        "metric": without_secrets(verdict.metric, secrets, LONGEST_TEXT),
        "examples": [masked_record(case, secrets, LONGEST_TEXT) for case in verdict.examples],
        "suites": [_masked_verdict(suite, secrets) for suite in verdict.suites],
        "unjudged_suites": without_secrets(verdict.unjudged_suites, secrets, LONGEST_TEXT),
        "best": verdict.best and _masked_verdict(verdict.best, secrets),
    }
    return verdict.model_copy(update=changes)
