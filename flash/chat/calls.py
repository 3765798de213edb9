"""Reads tool calls out of a sampled turn, in the ways that model families write them."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from flash.core.messages import Tool, tool_call

Parser = Callable[[str, Sequence[Tool]], tuple[str, list[dict[str, Any]]]]
"""Splits a turn into its text and its calls. Raises ValueError where a call is begun but cannot be read."""

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def tagged_json(text: str, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
    """Qwen2.5, Qwen3, and models whose template knows no tools."""
    content, bodies = _split(text)
    return content, [_from_json(body) for body in bodies]


def tagged_xml(text: str, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
    """Qwen3.5."""
    content, bodies = _split(text)
    return content, [_from_xml(body, tools) for body in bodies]


def bare_json(text: str, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
    """Llama 3.1: the whole turn is one call. Other JSON is an ordinary answer."""
    text = text.removeprefix("<|python_tag|>")
    if re.match(r'\s*\{.*"name"\s*:.*"parameters"\s*:', text, re.DOTALL):
        return "", [_from_json(text)]
    return text, []


def declared_by(tokenizer: Any) -> Parser:
    """For a model that ships a `response_template`."""

    def parse(text: str, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
        try:
            message = tokenizer.parse_response(text, prefix="", tools=list(tools))
            calls = [_checked(call["function"]) for call in message.get("tool_calls") or []]
        except (KeyError, TypeError) as error:
            raise ValueError(f"it lacks {error}") from None
        return message.get("content") or "", calls

    return parse


def _split(text: str) -> tuple[str, list[str]]:
    content = _TAGGED.sub("", text)
    if "<tool_call>" in content:
        raise ValueError("<tool_call> is not closed")
    bodies = _TAGGED.findall(text)
    return content.strip() if bodies else text, bodies


def _from_json(body: str) -> dict[str, Any]:
    try:
        call = _loads(body)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    return _checked(call)


def _checked(call: Any) -> dict[str, Any]:
    if isinstance(call, dict):
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and isinstance(arguments, dict):
            return tool_call(name, arguments)
    raise ValueError("it needs a name, and its arguments as an object")


def _from_xml(body: str, tools: Sequence[Tool]) -> dict[str, Any]:
    match = _FUNCTION.fullmatch(body)
    if not match:
        raise ValueError("it holds no <function=...></function>")
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == match[1]), {})
    schemas = (function.get("parameters") or {}).get("properties") or {}
    arguments = {name: _typed(value, schemas.get(name) or {}) for name, value in _PARAMETER.findall(match[2])}
    return tool_call(match[1], arguments)


def _typed(value: str, schema: dict[str, Any]) -> Any:
    """This form writes "7" and 7 alike, so only the tool's schema can tell them apart."""
    if "string" in schema.get("type", ()):
        return value
    try:
        return _PYTHON_WORDS[value] if value in _PYTHON_WORDS else _loads(value)
    except (ValueError, RecursionError):
        return value


def _loads(text: str) -> Any:
    value = json.loads(text)
    json.dumps(value, ensure_ascii=False).encode()  # An escape can spell half of a surrogate pair.
    return value
