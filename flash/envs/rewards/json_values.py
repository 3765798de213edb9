"""Finds the JSON value that an answer gives, in a form that `==` compares as JSON does."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from flash.envs.rewards.phrases import normalized
from flash.envs.rewards.statements import stated_answer

NOT_JSON = object()
_MAX_DEPTH = 100
_FENCE = re.compile(r"``` (?: json[c5l]?+ | [a-z]++(?=\n) )? (?P<body>.*?) ```", re.VERBOSE | re.DOTALL | re.IGNORECASE)
_OPENING = re.compile(
    r"""
      \{ \s*+ (?: ["'}] | \w++\s*+: )  # Also a malformed object, so that no part of one passes for the answer.
    | \[ \s*+ (?: ["'\[\]{\d-] | true | false | null )
    """,
    re.VERBOSE,
)
_STRING_OR_BRACKET = re.compile(r'" (?: [^"\\] | \\. )*+ "? | (?P<open>[\[{]) | (?P<close>[\]}])', re.VERBOSE)
_OR = re.compile(r"[\s`,.]*+ or (?: \s maybe | \s perhaps )? [\s`:]*+ (?:json\s*+)?", re.VERBOSE | re.IGNORECASE)

Span = tuple[int, int]


def parse_json(text: str) -> Any:
    """The value of a text that is JSON and nothing else, or `NOT_JSON`."""
    try:
        value = json.loads(
            text.strip().removeprefix("\ufeff"),
            parse_int=Decimal,  # Exact, and read in linear time.
            parse_float=Decimal,
            parse_constant=_refuse_constant,
            object_pairs_hook=tuple,
        )
        return _comparable(value, depth=0)
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON


def final_json(text: str, like: Any = NOT_JSON) -> Any:
    """The whole text, or its last fenced JSON, or the last object or array in its prose.

    `like` is the value that is looked for. In prose only its kind counts, so a citation such as [1] hides no object.
    """
    whole = parse_json(text)
    if whole is not NOT_JSON:
        return whole
    fenced = [fence.span("body") for fence in _FENCE.finditer(text) if parse_json(fence["body"]) is not NOT_JSON]
    if fenced:
        return _last_value(text, fenced)
    if like is NOT_JSON:
        return _last_value(text, list(_bracketed(text)))
    if isinstance(like, dict | list):
        bracket = "{" if isinstance(like, dict) else "["
        return _last_value(text, [span for span in _bracketed(text) if text[span[0]] == bracket])
    stated = stated_answer(text, is_value=lambda statement: _scalar(statement) is not NOT_JSON)
    return _scalar(stated or text)


def holds_json(answer: str, reference: str) -> bool:
    """Whether the reference is an object or array, and the answer gives it in some spacing."""
    expected = parse_json(reference)
    return isinstance(expected, dict | list) and final_json(answer, like=expected) == expected


def _scalar(text: str) -> Any:
    return parse_json(text.strip("*`. \n"))


def _last_value(text: str, spans: list[Span]) -> Any:
    if not spans:
        return NOT_JSON
    start, end = spans[-1]
    value = parse_json(text[start:end])
    if len(spans) > 1:
        other_start, other_end = spans[-2]
        if _OR.fullmatch(text, other_end, start) and parse_json(text[other_start:other_end]) != value:
            return NOT_JSON
    return value


def _bracketed(text: str) -> Iterator[Span]:
    """The outermost objects and arrays. One that is never closed runs to the end."""
    end = 0
    while opening := _OPENING.search(text, end):
        depth = 0
        end = len(text)
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            if token["open"]:
                depth += 1
            elif token["close"]:
                depth -= 1
            if depth == 0:
                end = token.end()
                break
        yield opening.start(), end


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _comparable(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    if isinstance(value, bool):
        return ("bool", value)  # Python holds True equal to 1; JSON does not.
    if isinstance(value, str):
        return normalized("NFC", value)
    if isinstance(value, list):
        return [_comparable(item, depth + 1) for item in value]
    if isinstance(value, tuple):
        members: dict[str, Any] = {}
        for key, item in value:
            member = _comparable(item, depth + 1)
            if members.setdefault(normalized("NFC", key), member) != member:
                raise ValueError("one key has two values")
        return members
    return value
