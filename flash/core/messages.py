"""Chat messages and tools, in the one form that environments, templates and the trainer share."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flash.core.images import ImageData, data_uri

Message = dict[str, Any]
"""`role` and text `content`. An assistant's may add `tool_calls` (arguments as objects) and `reasoning_content`.

A user's or a tool's may add `images`: an ImageData for each IMAGE in its text.
"""
IMAGE = "\ufdd3"  # A noncharacter.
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
    """As OpenAI writes one, but with its arguments as an object."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call


def images_of(messages: Iterable[Message]) -> list[ImageData]:
    """In the order in which they stand."""
    return [image for message in messages if "images" in message for image in message["images"]]


def with_image_labels(message: Message, label: Callable[[ImageData], str] = repr) -> Message:
    """With a few words for each image, to be shown or stored."""
    if not message.get("images"):
        return message
    labels = map(label, message["images"])
    return _without_images(message, re.sub(IMAGE, lambda _: next(labels), message["content"]))


def with_parts(message: Message) -> Message:
    """As OpenAI writes a message that has images."""
    if not message.get("images"):
        return message
    images = [{"type": "image_url", "image_url": {"url": data_uri(image.data)}} for image in message["images"]]
    return _without_images(message, as_parts(message["content"], images))


def as_parts(text: str, images: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The text as content parts, with one of `images` for each IMAGE in it."""
    images = iter(images)
    pieces = filter(None, re.split(f"({IMAGE})", text))
    parts = [next(images) if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return parts or [{"type": "text", "text": ""}]


def _without_images(message: Message, content: Any) -> Message:
    return {key: value for key, value in message.items() if key != "images"} | {"content": content}


def answer_of(message: Message) -> str:
    """What a reward compares: a turn's text, or its tool calls as JSON in a fixed spelling."""
    if not message.get("tool_calls"):
        return message["content"]
    calls = [call["function"] for call in message["tool_calls"]]
    return json.dumps(calls[0] if len(calls) == 1 else calls, sort_keys=True, ensure_ascii=False)
