"""Messages and tools as people write them, brought into one form. What that form would lose is refused."""

import json
from typing import Any

from flash.core.errors import InputError
from flash.core.images import ImageData
from flash.core.messages import IMAGE, Message, Tool, tool_call
from flash.core.wording import HALF_A_PAIR
from flash.data.formats.images import ImageLoader, cell_images, is_image_part, load_image, source_of, with_images
from flash.data.formats.rating_cells import is_rated_down

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "environment"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def clean_messages(messages: Any, load: ImageLoader = load_image) -> list[Message]:
    """Normalize messages in OpenAI's form or ShareGPT's."""
    return with_images(marked_messages(messages, load))


def marked_messages(messages: Any, load: ImageLoader) -> list[Message]:
    """`clean_messages`, but a placeholder for an image is None until `with_images` fills it."""
    if not isinstance(messages, list | tuple):
        raise InputError(f"messages must be a list of objects with `role` and `content`, not {_kind(messages)}")
    cleaned: list[Message] = []
    for given in messages:
        fields = given.to_message() if hasattr(given, "to_message") else given
        if isinstance(fields, dict) and len(fields) == 2:  # By far the commonest, and files are long.
            role = fields.get("role")
            content = fields.get("content")
            if role in ("user", "assistant") and isinstance(content, str):
                cleaned.append({"role": role, "content": content})
                continue
        message = _clean_message(fields, load)
        last: Message = cleaned[-1] if cleaned else {"role": None}
        if message["role"] == last["role"] == "system":
            last["content"] = "\n\n".join(filter(None, [last["content"], message["content"]]))
        elif last["role"] == "assistant" and "tool_calls" in message and not message["content"]:
            # ShareGPT writes what is said and each call as messages of their own; a model says them in one turn.
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
            if "weight" in message:
                last["weight"] = 0
        else:
            cleaned.append(message)
        if message["role"] == "assistant" and is_rated_down(fields):
            reject_response(cleaned, len(cleaned) - 1)
    return cleaned


def reject_response(messages: list[Message], last: int) -> None:
    """A user rates all that the assistant did for their message, its tool calls included. That ends at `last`."""
    for at in range(last, -1, -1):
        if messages[at]["role"] == "user":
            return
        if messages[at]["role"] == "assistant":
            messages[at]["weight"] = 0


def clean_tools(tools: Any) -> list[Tool]:
    """Normalize a list of JSON schemas, with or without OpenAI's wrapper, or that list as JSON text."""
    if isinstance(tools, str):
        tools = from_json(tools, "the list of tools") if tools.strip() else None
    cleaned = []
    for tool in tools if isinstance(tools, list | tuple) else [tools] if tools else []:
        tool = from_json(tool, "a tool") if isinstance(tool, str) else tool
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("a tool must be a function's JSON schema, with a `name`")
        cleaned.append({"type": "function", "function": {key: function[key] for key in function if key != "type"}})
    return cleaned


def says_something(message: Message) -> bool:
    """Whether it is an assistant's turn with text or a tool call."""
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def with_system(prompt: list[Message], system: str | None) -> list[Message]:
    """`system` leads the prompt, unless the prompt brings a system message of its own."""
    if not system or any(message["role"] == "system" and message["content"].strip() for message in prompt):
        return prompt
    return [{"role": "system", "content": system}, *(message for message in prompt if message["role"] != "system")]


def from_json(text: str, what: str) -> Any:
    """Parse JSON text. An error calls it `what`."""
    try:
        value = json.loads(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(f"{what} is not valid JSON: {error.msg} at character {error.pos + 1}") from None
    except UnicodeEncodeError:
        raise InputError(f"in {what}, {HALF_A_PAIR}") from None
    return value


def _clean_message(given: Any, load: ImageLoader) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"a message must be an object with `role` and `content`, not {_kind(given)}")
    given = {str(key).casefold(): value for key, value in given.items() if value is not None}
    written = str(given.get("role", given.get("from", ""))).strip().casefold()
    if written not in _ROLES:
        raise InputError(f"a message's role is `{written}`; it must be system, user, assistant or tool")
    role = _ROLES[written]
    content = given.get("content", given.get("value", given.get("refusal", "")))
    calls = content if written == "function_call" else given.get("tool_calls") or given.get("function_call")
    message: Message = {"role": role, "content": ""}
    if written != "function_call":
        message |= _content(content, role, cell_images(given.get("images")) + cell_images(given.get("image")), load)
    other = {"text", "parts", "message", "audio"} & given.keys()
    if other and not (message["content"] or calls):
        raise InputError(f"a message's text must stand under `content` or `value`, not `{min(other)}`")
    message |= {key: str(given[key]) for key in ("name", "tool_call_id") if given.get(key)}
    if calls and role != "assistant":
        raise InputError(f"a message of the {role} holds tool calls; only the assistant makes them")
    if calls:
        calls = from_json(calls, "a tool call") if isinstance(calls, str) else calls
        message["tool_calls"] = [_clean_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    if role == "assistant":
        if reasoning := next((given[key] for key in _REASONING_KEYS if given.get(key)), None):
            message["reasoning_content"] = _text(reasoning, role)
        weight = next((given[key] for key in ("weight", "loss", "train", "training") if key in given), 1)
        if weight not in (0, 1):
            raise InputError(f"a message's weight is {weight!r}; it must be 0 (not trained) or 1")
        if not weight:
            message["weight"] = 0
    return message


def _content(content: Any, role: str, attached: list[Any], load: ImageLoader) -> Message:
    """`attached` are images that stand beside the content, as Ollama has them."""
    parts = list(content) if isinstance(content, list | tuple) else [content]
    if not (attached or any(map(is_image_part, parts))):
        return {"content": _text(content, role)}
    if role not in ("user", "tool"):
        raise InputError(f"a message of the {role} holds an image; only the user's and a tool's can")
    images: list[ImageData | None] = [load(one) for one in attached]
    text = IMAGE * len(images)
    separator = ""
    for part in parts:
        if is_image_part(part):
            images.append(None if source_of(part) is None else load(part))
            text += IMAGE
            separator = ""
        else:
            text += separator + _text(part, role).replace(IMAGE, "")
            separator = "\n"
    return {"content": text, "images": images}


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if all(map(_is_text_part, parts)) and (parts or role != "tool"):  # A tool's empty list is a result.
        return "\n".join(text for text in map(_part_text, parts) if text is not None)
    kinds = [str(part["type"]) for part in parts if isinstance(part, dict) and "type" in part]
    if role == "tool" or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    if len(kinds) == len(parts) and set(kinds) <= set(_TEXT_PARTS):
        raise InputError("a text part must hold its text under `text` or `value`")
    odd = next(part for part in parts if not _is_text_part(part))
    other = f"a part of type `{odd['type']}`" if isinstance(odd, dict) and "type" in odd else _kind(odd)
    if isinstance(content, list) and not isinstance(odd, dict):
        other = f"a list that holds a bare {other}"
    raise InputError(f"a message's content must be text or images, not {other}")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and not part.keys().isdisjoint(_TEXT_KEYS)


def _part_text(part: dict[str, Any]) -> str | None:
    text = next((part[key] for key in _TEXT_KEYS if part.get(key) is not None), None)
    if isinstance(text, dict) and isinstance(text.get("value"), str):  # As OpenAI's Assistants API has it.
        return text["value"]
    return text if isinstance(text, str | None) else json.dumps(text, ensure_ascii=False, default=str)


def _clean_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError("a tool call must be an object with `name` and `arguments`")
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters")) or {}
    while isinstance(arguments, str):  # A log may encode what was JSON text already.
        arguments = from_json(arguments, f"the arguments text of the call to `{name}`")
        arguments = {} if arguments in ("", None) else arguments
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of the call to `{name}` must be an object, not {_kind(arguments)}")
    return tool_call(name, arguments, call.get("id"))


def _kind(value: Any) -> str:
    return "null" if value is None else type(value).__name__


def as_text(value: Any) -> str:
    """A cell as the model reads it: text is trimmed, and anything else is written as JSON."""
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)


def is_conversation(value: Any) -> bool:
    """Whether it is a list of messages in OpenAI's form."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)
