"""Tool call parsers, for the ways in which model families write calls.

transformers' `parse_response` serves only models that ship a response template. With TRL's templates it takes a call
that was cut off for a whole one, drops the text before a call, and strips the white space of string arguments.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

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
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and isinstance(arguments, dict):
            return tool_call(name, arguments)
    raise ValueError("it needs a name, and its arguments as an object")


def _from_xml(body: str, tools: Sequence[Tool]) -> dict[str, Any]:
    match = _FUNCTION.fullmatch(body)
    if not match:
        raise ValueError("it holds no <function=...></function>")
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == match[1]), {})
    root = function.get("parameters")
    arguments = {name: _typed(value, _schemas_of(name, root)) for name, value in _PARAMETER.findall(match[2])}
    return tool_call(match[1], arguments)


def _typed(value: str, schemas: list[dict[str, Any]]) -> Any:
    """This form writes "7" and 7 alike, so only the tool's schema can tell them apart."""
    try:
        parsed = _PYTHON_WORDS[value] if value in _PYTHON_WORDS else _loads(value)
    except (ValueError, RecursionError):
        return value
    if not any(_admits(schema, value, "string") for schema in schemas):
        return parsed
    # Where both would do, a number stays text, as a postcode must. `None`, a list or an object does not.
    kind = {type(None): "null", list: "array", dict: "object"}.get(type(parsed))
    return parsed if kind and any(_admits(schema, parsed, kind) for schema in schemas) else value


def _admits(schema: dict[str, Any], value: Any, kind: str) -> bool:
    if "const" in schema:
        return schema["const"] == value
    if isinstance(schema.get("enum"), list):
        return value in schema["enum"]
    kinds = schema.get("type")
    is_nullable = kind == "null" and schema.get("nullable") is True
    return is_nullable or kind in (kinds if isinstance(kinds, list) else [kinds])


def _schemas_of(name: str, root: Any) -> list[dict[str, Any]]:
    """Each that an argument may follow."""
    own = []
    for parameters in _alternatives([root], root):
        properties = parameters.get("properties")
        is_named = isinstance(properties, dict) and name in properties
        own.append(parameters["properties"][name] if is_named else parameters.get("additionalProperties"))
    return _alternatives(own, root)


def _alternatives(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These, and all that they combine or refer to. Each is visited once, since references may form a circle."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(_referred_to(schema.get("$ref"), root))
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += schema[key] if isinstance(schema.get(key), list) else []
    return list(found.values())


def _referred_to(reference: Any, root: Any) -> Any:
    """Only within the tool's own schema: nothing is fetched."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        holder = {str(index): one for index, one in enumerate(target)} if isinstance(target, list) else target
        target = holder.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(holder, dict) else None
    return target


def _loads(text: str) -> Any:
    value = json.loads(text)
    json.dumps(value, ensure_ascii=False).encode()  # An escape can spell half of a surrogate pair.
    return value
