"""`structured_outputs`: the form that every sampled answer must have, in the spellings that vLLM takes."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

_KINDS = ("json", "regex", "choice", "json_object")
_ALIASES = {"schema": "json", "json_schema": "json", "choices": "choice"}
_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
# A schema has at least one of these, which tells it from a table with a misspelt key.
_SCHEMA_KEYS = ("type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "$schema", "$defs")


class StructuredOutputs(BaseModel):
    """Exactly one of a JSON schema, a regex, a list of choices and any JSON object."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, serialize_by_alias=True)

    json_schema: dict[str, JsonValue] | None = Field(default=None, alias="json")
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, given: Any) -> Any:
        given = _decoded(given)
        if not isinstance(given, dict):
            raise ValueError("should be a JSON schema, a table with one of " + ", ".join(_KINDS) + ", or false")
        if given.get("type") in ("json_object", "json_schema"):  # OpenAI's `response_format`
            given = {given["type"]: True} | {key: value for key, value in given.items() if key != "type"}
        named = [(_ALIASES.get(key, key), value) for key, value in given.items() if value not in (None, False)]
        kinds = [key for key, _ in named if key in _KINDS]
        if not kinds and any(key in _SCHEMA_KEYS for key in given):
            return {"json": given}
        if unknown := [key for key, _ in named if key not in _KINDS + _JSON_OPTIONS]:
            raise ValueError(f"has the unknown key `{unknown[0]}`; its keys are {', '.join(_KINDS + _JSON_OPTIONS)}")
        if len(kinds) != 1:
            raise ValueError(f"needs exactly one of {', '.join(_KINDS)}")
        if kinds[0] in ("regex", "choice") and len(named) > 1:
            raise ValueError(f"{', '.join(_JSON_OPTIONS)} are for JSON, and would be ignored with `{kinds[0]}`")
        return {key: _schema(value) if key == "json" else value for key, value in named}


def _schema(given: Any) -> Any:
    """Unknown keywords constrain nothing, so a schema with no other would let any JSON pass."""
    schema = _decoded(given)
    if isinstance(schema, dict) and schema and not any(key in schema for key in (*_SCHEMA_KEYS, "required")):
        if "schema" in schema:  # OpenAI's wrapper, with a name
            return _schema(schema["schema"])
        raise ValueError(f"has a JSON schema with none of {', '.join(_SCHEMA_KEYS)}")
    return schema


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is a string, but not JSON ({error})") from None
