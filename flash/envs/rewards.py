"""The rewards that a spec can name. Each gives 1 for a right answer and 0 for a wrong one."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(
    r"((?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+))(?:/([1-9]\d*)(?![\d/]))?"
)
_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)
_NOT_JSON = object()


def exact(response: str, expected: str) -> bool:
    return response.strip() == expected.strip()


def contains(response: str, expected: str) -> bool:
    return expected.strip().casefold() in response.casefold()


def number(response: str, expected: str) -> bool:
    return _final_number(response) == _final_number(expected)


def math(response: str, expected: str) -> bool:
    from math_verify import parse, verify

    reference = expected.rpartition("####")[2].strip()
    # A bare formula is read as LaTeX only between dollar signs.
    return verify(parse(reference if "$" in reference or "\\boxed" in reference else f"${reference}$"), parse(response))


def same_json(response: str, expected: str) -> bool:
    return _json_value(response) == _json_value(expected)


REWARDS: dict[str, Callable[[str, str], bool]] = {
    "exact": exact,
    "contains": contains,
    "number": number,
    "math": math,
    "json": same_json,
}


def reference_flaw(reward: str, expected: str | None) -> str | None:
    """Why no answer could be scored against this reference."""
    if expected is None:
        return "empty output"
    if reward == "number" and _final_number(expected) is None:
        return "no number in the output"
    if reward == "json" and _json_value(expected) is _NOT_JSON:
        return "output is not JSON"
    return None


def _final_number(text: str) -> Decimal | None:
    """The number after `####`, where GSM8K puts its answers, or else the last number."""
    _, marker, tail = text.replace("\u2212", "-").rpartition("####")
    found = _NUMBER.findall(tail)
    if not found:
        return None
    number, divisor = found[0 if marker else -1]
    value = Decimal(number.replace(",", "").replace("$", ""))
    return value / Decimal(divisor) if divisor else value


def _json_value(text: str) -> Any:
    for candidate in (text, *_FENCE.findall(text)):
        try:
            return _typed(json.loads(candidate))
        except (ValueError, RecursionError):
            continue
    return _NOT_JSON


def _typed(value: Any) -> Any:
    """Python holds True equal to 1; JSON does not."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return ("bool", value) if isinstance(value, bool) else value
