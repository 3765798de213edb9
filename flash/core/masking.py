"""An event as it may be stored: without secrets, and with no text of unbounded length."""

from collections.abc import Collection
from typing import Any, TypeVar

from flash.core.events import LONGEST_TEXT, Ended, Event, Judged, Log, Progress
from flash.core.secrets import mask
from flash.core.verdict import Verdict

E = TypeVar("E", bound=Event)


def masked(event: E, secrets: Collection[str]) -> E:
    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(one) for key, one in value.items()}
        if isinstance(value, list):
            return [clean(one) for one in value]
        if not isinstance(value, str):
            return value
        # Cut after masking, or half of a secret would be left.
        return text if len(text := mask(value, secrets)) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 6]} [cut]"

    def clean_verdict(verdict: Verdict) -> Verdict:
        examples = [type(case).model_validate(clean(case.model_dump())) for case in verdict.examples]
        return verdict.model_copy(update={"examples": examples, "suites": [*map(clean_verdict, verdict.suites)]})

    match event:
        case Log():
            changes = {"text": clean(event.text)}
        case Progress():
            changes = {"phase": event.phase[:200], "detail": clean(event.detail)}
        case Ended():
            changes = {"message": clean(event.message)}
        case Judged():
            changes = {"verdict": clean_verdict(event.verdict)}
        case _:
            return event
    return event.model_copy(update=changes)  # type: ignore[return-value]
