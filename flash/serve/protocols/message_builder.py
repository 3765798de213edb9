"""Builds the messages that the Renderer takes from those of any protocol."""

import base64
import json
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from flash.core.errors import InputError
from flash.core.images import MAX_IMAGES, ImageData
from flash.core.messages import IMAGE, Message, tool_call

ContentPart = str | ImageData
# Claude Code opens its system prompt with this line. It differs in each request, so no prefix could be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class MessageBuilder:
    """Collects a request's turns, tool calls, tool results and images."""

    def __init__(self) -> None:
        self._system: list[str] = []
        self._turns: list[Message] = []
        self._names: dict[str, str] = {}
        self._images = 0

    @property
    def messages(self) -> list[Message]:
        """With one system message, at the start: most templates take no other."""
        if not (self._turns or self._system):
            raise InputError("the request has no message from the user")
        system = [{"role": "system", "content": "\n\n".join(filter(None, self._system))}] if self._system else []
        return system + (self._turns or [{"role": "user", "content": ""}])  # Alone, some would leave it out.

    def add(self, role: str, parts: Iterable[ContentPart], **more: Any) -> None:
        parts = list(parts)
        images = [one for one in parts if isinstance(one, ImageData)]
        if images and role not in ("user", "tool"):
            raise InputError(f"only a user's or a tool's message can have an image, and this is the {role}'s")
        if role in ("system", "developer"):
            text, headers = _BILLING_HEADER.subn("", _joined(parts))
            if text or not headers:
                self._system.append(text)
        else:
            extra = {key: value for key, value in (more | {"images": images}).items() if value}
            self._turns.append({"role": role, "content": _joined(parts), **extra})

    def add_to_reply(self, text: str = "", reasoning: str = "") -> Message:
        """For protocols in which the assistant's turn comes in several items."""
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self.add("assistant", [])
        turn = self._turns[-1]
        turn["content"] = _joined(filter(None, [turn["content"], text]))
        if reasoning:
            turn["reasoning_content"] = _joined(filter(None, [turn.get("reasoning_content"), reasoning]))
        return turn

    def add_call(self, call_id: str | None, name: str, arguments: str | dict[str, Any]) -> None:
        try:
            parsed: Any = arguments
            while isinstance(parsed, str):  # A client may encode what was JSON text already.
                parsed = json.loads(parsed or "null")
            parsed = {} if parsed is None else parsed
            json.dumps(parsed, ensure_ascii=False).encode()  # An escape can spell half of a surrogate pair.
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise InputError(f"the arguments of the call to `{name[:100]}` are not a JSON object")
        self.add_to_reply().setdefault("tool_calls", []).append(tool_call(name, parsed, call_id))
        self._names[call_id or ""] = name

    def add_result(self, call_id: str | None, parts: Iterable[ContentPart], name: str | None = None) -> None:
        self.add("tool", parts, name=name or self._names.get(call_id or ""), tool_call_id=call_id)

    def image(self, url: str) -> ImageData:
        """Nothing is fetched: the machine would reach whatever address a caller names."""
        head, _, data = url.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise InputError("an image must be in the request itself, as base64; no URL is fetched")
        self._images += 1
        if self._images > MAX_IMAGES:
            raise InputError(f"a request may have {MAX_IMAGES} images")
        try:
            return ImageData.of(base64.b64decode(data))
        except ValueError:
            raise InputError("an image is not valid base64") from None


def _joined(parts: Iterable[ContentPart]) -> str:
    """As in a training row: a line break between two texts, and none beside an image."""
    runs = groupby(parts, lambda one: isinstance(one, str))
    return "".join(
        "\n".join(map(str, run)).replace(IMAGE, "") if is_text else IMAGE * len(list(run)) for is_text, run in runs
    )
