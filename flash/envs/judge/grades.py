"""Reads the grades in a judge's reply."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from flash.envs.judge.prompt import TOP_SCORE


class Grade(NamedTuple):
    """What the judge made of one answer."""

    score: float
    """From 0 to 1."""
    reason: str


class NoGradeError(Exception):
    """Says why one call gave no grades, though the judge is up."""


class JudgeRefusedError(NoGradeError):
    """The judge would not take the call, or replied with no grade. What the call holds may be the cause."""


def response_format(ids: Sequence[str] = ()) -> dict[str, Any]:
    """With `ids`, it holds a weak judge to them and to the scale. An API must compile each such schema anew."""
    score: dict[str, Any] = {"type": "integer", "enum": list(range(TOP_SCORE + 1))} if ids else {"type": "number"}
    its_id = {"type": "string"} | ({"enum": sorted(ids)} if ids else {})
    count = {"minItems": len(ids), "maxItems": len(ids)} if ids else {}
    # The id is last, so that an answer which the judge quotes cannot end the grade with a score of its own.
    grade = _object_schema(reason={"type": "string"}, score=score, id=its_id)
    schema = _object_schema(grades={"type": "array", "items": grade} | count)
    return {"type": "json_schema", "json_schema": {"name": "grades", "strict": True, "schema": schema}}


def read_grades(text: str, ids: Sequence[str]) -> list[Grade]:
    """One for each id, wherever it stands in the text. The last counts, since a judge may reason with drafts."""
    found = {one["id"].strip(): one for one in _objects(text) if isinstance(one.get("id"), str)}
    if missing := sum(its_id not in found for its_id in ids):
        which = f"{missing} of the {len(ids)} answers" if len(ids) > 1 else "the answer"
        raise NoGradeError(f"its reply has no grade for {which}")
    return [_grade(found[its_id]) for its_id in ids]


def _object_schema(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _objects(text: str) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder(strict=False)  # Models put line breaks in strings.
    for opening in re.finditer(r'\{\s*"', text):
        with suppress(ValueError, RecursionError):
            yield decoder.raw_decode(text, opening.start())[0]


def _grade(written: dict[str, Any]) -> Grade:
    score = written.get("score")
    if isinstance(score, str):
        with suppress(ValueError):
            score = float(score)
    if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= TOP_SCORE:
        raise NoGradeError(f"its score is not a number from 0 to {TOP_SCORE}")
    return Grade(score / TOP_SCORE, str(written.get("reason") or ""))
