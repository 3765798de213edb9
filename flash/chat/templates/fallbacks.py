"""Writes tools, reasoning and the system prompt into a message's text, for templates that would leave them out.

exported_template.jinja does the same for an export.
"""

import json
from collections.abc import Sequence

from flash.core.messages import Message, Tool

TOOLS_HEADING = "You have these tools:"
HOW_TO_CALL = 'Call one with <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same conversation in nothing but system, user and assistant text."""
    plain: list[Message] = []
    after_result = False
    for message in messages:
        role = message["role"]
        content = message["content"]
        if role == "tool":
            role = "user"
            content = f"<tool_response>{content}</tool_response>"
        calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
        content = "\n".join(filter(None, [content, *calls]))
        # Some templates insist that user and assistant take turns.
        if plain and plain[-1]["role"] == role == "user" and (after_result or message["role"] == "tool"):
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append({key: value for key, value in message.items() if key != "tool_calls"})
            plain[-1] |= {"role": role, "content": content}
        after_result = message["role"] == "tool"
    if tools:
        offer = "\n".join([TOOLS_HEADING, *(_json(tool["function"]) for tool in tools), HOW_TO_CALL])
        own = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, offer])})
    return plain


def spell_out_system(messages: list[Message]) -> list[Message]:
    """The system prompt as the start of the first user turn."""
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def spell_out_reasoning(message: Message) -> Message:
    """With its reasoning in `<think>` tags before its text."""
    if not message.get("reasoning_content"):
        return message
    thought = f"<think>\n{message['reasoning_content']}\n</think>\n\n"
    return {**without_reasoning(message), "content": thought + message["content"]}


def without_reasoning(message: Message) -> Message:
    """A copy that has no `reasoning_content`."""
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def split_reasoning(text: str, opened: bool = False) -> tuple[str, str]:
    """A turn's reasoning and its answer. `opened` says that the prompt has already written `<think>`."""
    if not (opened or text.lstrip().startswith("<think>")):
        return "", text
    reasoning, _, answer = text.partition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), answer.lstrip()


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
