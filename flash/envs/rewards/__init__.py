"""The stock rewards, which a spec can name and an `environment.py` can call. See docs/reference/rewards.md.

Each gives 1.0 for a right answer and 0.0 for a wrong one. A reference is text, or any value that a row can hold.
"""

from typing import Any

from flash.data.formats.messages import as_text
from flash.envs.rewards.final_number import final_number
from flash.envs.rewards.formulas import final_formula, same_formula
from flash.envs.rewards.json_values import NOT_JSON, final_json, holds_json, parse_json
from flash.envs.rewards.phrases import holds_phrase, normalized

__all__ = ["REWARDS", "contains", "exact", "json", "math", "number", "reference_flaw"]


def exact(answer: str, reference: Any) -> float:
    """The answer is the reference, apart from space at either end and how Unicode composes its letters."""
    if reference is None:
        return 0.0
    expected = as_text(reference)
    if isinstance(reference, list | dict | float):  # It has no spelling of its own, so any of its JSON will do.
        value = parse_json(expected)
        return float(value is not NOT_JSON and parse_json(answer) == value)
    return float(normalized("NFC", answer.strip()) == normalized("NFC", expected))


def contains(answer: str, reference: Any) -> float:
    """The answer holds the reference as whole words, in any letter case, and neither denies it nor hedges."""
    expected = as_text(reference)
    return float(holds_phrase(answer, expected) or holds_json(answer, expected))


def number(answer: str, reference: Any) -> float:
    """The answer's final number equals the reference's."""
    expected = final_number(as_text(reference))
    given = final_number(answer)
    return float(expected is not None and given is not None and given.matches(expected))


def math(answer: str, reference: Any) -> float:
    """The answer's final expression is mathematically equal to the reference's."""
    return float(same_formula(final_formula(answer), final_formula(as_text(reference))))


def json(answer: str, reference: Any) -> float:
    """The answer's JSON value equals the reference's. A reference that is a string is read as JSON text."""
    expected = final_json(as_text(reference))
    return float(expected is not NOT_JSON and final_json(answer, like=expected) == expected)


REWARDS = {reward.__name__: reward for reward in (exact, contains, number, math, json)}


def reference_flaw(reward: str, expected: str | None) -> str | None:
    """Why no answer could be scored against this reference. Any other scores 1 against itself."""
    if expected is None or not expected.strip():
        return "empty output"
    if reward == "contains" and not holds_phrase(expected, expected):
        return "empty output"
    if reward == "number" and final_number(expected) is None:
        return "no number in the output"
    if reward == "math" and not final_formula(expected):
        return "no formula in the output"
    if reward == "json" and not json(expected, expected):
        return "output is not JSON"
    return None
