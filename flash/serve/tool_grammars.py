"""Constrained decoding for a request that has tools."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from flash.chat import tool_calls
from flash.chat.grammar import Grammar
from flash.core.messages import Tool
from flash.core.structured_outputs import StructuredOutputs


class AnswerOrCallsGrammar(Grammar):
    """A JSON format holds for the final answer. Until then the model may call tools, in the way that `parser` reads."""

    def __init__(
        self,
        structured: StructuredOutputs,
        tokenizer: Any,
        end_tokens: Collection[int],
        thinking: bool,
        parser: tool_calls.Parser | None,
    ) -> None:
        if parser is tool_calls.bare_json:
            own = {"type": "object"} if structured.json_schema is None else structured.json_schema
            call = _object(name={"type": "string"}, parameters={"type": "object"})
            structured = structured.model_copy(update={"json_schema": {"anyOf": [own | {"$id": "urn:answer"}, call]}})
        super().__init__(structured, tokenizer, end_tokens, thinking)
        self._has_tags = parser in (tool_calls.tagged_json, tool_calls.tagged_xml)

    def text(self, prompt: Sequence[int]) -> str:
        text = super().text(prompt)
        if not self._has_tags:
            return text
        begin = self._mark("<tool_call>")
        end = self._mark("</tool_call>")
        lazy = "[lazy]" if end == json.dumps("</tool_call>") else ""
        rules = [
            r"answer: formed | call (/\n/ call)*",
            f"call: {begin} call_body",
            f"call_body{lazy}: /(?s:.*)/ {end}",
            "formed:",
        ]
        return text.replace("\nanswer:", "\n" + "\n".join(rules), 1)


def forced_call_schema(tools: list[Tool]) -> StructuredOutputs:
    """A call to one of these, which a `tool_choice` forces."""

    def one(index: int, function: dict[str, Any]) -> dict[str, Any]:
        # With an id of its own, a schema's references still lead to its own definitions.
        arguments = {"type": "object", **(function.get("parameters") or {}), "$id": f"urn:tool:{index}"}
        return _object(name={"const": function["name"]}, arguments=arguments)

    return StructuredOutputs.model_validate({"json": {"anyOf": [one(n, x["function"]) for n, x in enumerate(tools)]}})


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
