"""Opens the envelopes in a log of API calls: OpenAI's or Anthropic's whole request, and its whole response."""

import json
from contextlib import suppress
from typing import Any

MESSAGES = ".messages"
"""After the name of a request's column, it names the column of its messages."""


def request_columns(name: str, cell: Any) -> dict[str, Any]:
    """What training reads of a request, under dotted names. Empty if the cell holds something else."""
    request = _parsed(cell)
    if not (isinstance(request, dict) and isinstance(request.get("messages"), list)):
        return {}
    if name != "request" and "model" not in request:  # It may be a thread that the model is to read as JSON.
        return {}
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    tools = {f"{name}.{key}": request[key] for key in ("tools", "functions") if request.get(key)}
    return {name + MESSAGES: system + request["messages"], **tools}


def without_envelope(output: Any, is_response: bool) -> Any:
    """A response's message, without its id and its usage. One that `is_response` may also be a failed call's."""
    match _parsed(output) if is_response else output:
        case {"choices": [{"message": {"role": "assistant"} as message}, *_]}:
            return [message]
        case {"type": "message", "role": "assistant", "content": content}:
            return [{"role": "assistant", "content": content}]
        case {"error": {"message": _}} | {"choices": []} if is_response:
            return ""
    return output


def _parsed(cell: Any) -> Any:
    """A table's cell holds an object as JSON."""
    if isinstance(cell, str) and cell.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
