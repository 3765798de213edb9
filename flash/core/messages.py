"""Chat messages and tools, in the one form that environments, templates and the trainer share."""

import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
"""`role` and text `content`. An assistant's may add `tool_calls` (arguments as objects) and `reasoning_content`."""
Tool = dict[str, Any]
"""As OpenAI writes it: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""


@dataclass(frozen=True)
class Reply:
    """A sampled turn, read."""

    message: Message
    raw: str
    """All of its text, with reasoning and tool calls."""
    bad_call: str | None = None
    """Why what looks like a tool call is not one."""


def tool_call(name: str, arguments: dict[str, Any], call_id: str | None = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call


def answer_of(message: Message) -> str:
    """What a reward compares: a turn's text, or its tool calls as JSON in a fixed spelling."""
    if not message.get("tool_calls"):
        return message["content"]
    calls = [call["function"] for call in message["tool_calls"]]
    return json.dumps(calls[0] if len(calls) == 1 else calls, sort_keys=True, ensure_ascii=False)
