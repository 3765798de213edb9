"""An environment's tools: their schemas for the model, and the running of its calls."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, Union

from flash.core.errors import InputError
from flash.core.messages import Message, Reply, Tool
from flash.data.formats.images import is_image_part, is_pixels
from flash.data.formats.messages import clean_tools
from flash.envs.server.user_code import call, note_thread_trouble

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_JSON_TYPES |= {tuple: "array", set: "array", type(None): "null"}
_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^( +)(\w+)(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", re.MULTILINE)


class Toolbox:
    """An environment's tools: functions, which Flash runs, or JSON schemas, whose calls `step_episode` answers."""

    def __init__(self, tools: Any, image_observations: bool) -> None:
        self._image_observations = image_observations
        self.schemas = [schema_of(tool) if callable(tool) else clean_tools([tool])[0] for tool in tools]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"two tools are named `{twice}`")
        self.functions = {name: tool for name, tool in zip(names, tools, strict=True) if callable(tool)}
        if self.functions and len(self.functions) < len(names):
            raise InputError("`tools` must hold only functions, or only JSON schemas")

    def answer(self, reply: Reply, example: Any) -> tuple[list[Message], int]:
        """The results of a turn's calls, and how many of them failed. A failure is the model's to read and mend."""
        if reply.bad_call:
            return [{"role": "tool", "content": f"Error: the tool call cannot be read: {reply.bad_call}"}], 1
        results = []
        failures = 0
        for made in reply.message["tool_calls"]:
            name = made["function"]["name"]
            try:
                content = self._content(self._run(name, made["function"]["arguments"], example))
            except Exception as error:
                note_thread_trouble(error)
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                content = f"Error: {kind}{error}"
                failures += 1
            results.append({"role": "tool", "content": content, "name": name, "tool_call_id": made.get("id")})
        return results, failures

    def _content(self, result: Any) -> Any:
        """Text, or parts where there is an image. A text is never taken for a path, since the model may choose it."""
        parts = list(result) if isinstance(result, list | tuple) else [result]
        if any(map(is_image_part if self._image_observations else is_pixels, parts)):
            return parts
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _run(self, name: str, arguments: dict[str, Any], example: Any) -> Any:
        if name not in self.functions:
            raise InputError(f"there is no tool `{name}`; the tools are {', '.join(self.functions)}")
        function = self.functions[name]
        signature = inspect.signature(function)
        arguments = arguments | ({"example": example} if "example" in signature.parameters else {})
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"{name}: {error}") from None
        return call(function, **arguments)


def schema_of(function: Callable[..., Any]) -> Tool:
    """A function's JSON schema, from its signature and Google-style docstring. Flash fills a parameter `example`."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"a tool must be a function with a name, not {function!r}")
    summary, *sections = _SECTION.split(inspect.getdoc(function) or "")
    listed = next((text for title, text in zip(sections[::2], sections[1::2], strict=True) if "Arg" in title), "")
    described = {match[2]: " ".join(match[3].split()) for match in _ARGUMENT.finditer(listed)}
    try:
        hints = typing.get_type_hints(function)
    except NameError:  # A name that is imported only for the type checker.
        hints = {}
    properties = {}
    required = []
    for key, parameter in inspect.signature(function).parameters.items():
        if key != "example" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            properties[key] = _schema(hints.get(key)) | ({"description": described[key]} if key in described else {})
            required += [key] if parameter.default is parameter.empty else []
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": summary.strip(), "parameters": parameters}}


def _schema(hint: Any) -> dict[str, Any]:
    origin = typing.get_origin(hint) or hint
    parts = typing.get_args(hint)
    if origin is Literal or (isinstance(hint, type) and issubclass(hint, enum.Enum)):
        choices = list(parts) or [member.value for member in hint]
        return _schema(type(choices[0])) | {"enum": choices}
    if origin in (Union, types.UnionType):
        options = [_schema(part) for part in parts if part is not type(None)]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if origin not in _JSON_TYPES:
        return {}
    return {"type": _JSON_TYPES[origin]} | ({"items": _schema(parts[0])} if origin in (list, set) and parts else {})
