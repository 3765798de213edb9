"""Anthropic's messages."""

from typing import Annotated, Literal

from pydantic import Field

from flash.core.errors import InputError
from flash.serve.chat import Answer, AnswerChoice, Call, Chat, Delta
from flash.serve.protocols import common
from flash.serve.protocols.common import Json, ProtocolHandler, RequestBody, RequestModel, typed_event
from flash.serve.protocols.message_builder import ContentPart, MessageBuilder

_STOP_REASONS = {"end": "end_turn", "stop": "stop_sequence", "length": "max_tokens", "calls": "tool_use", None: None}


class _Source(RequestModel):
    type: str
    data: str = ""


def _is_built_in(kind: str) -> bool:
    """Whether a block is of a tool that runs on Anthropic's servers, which a history from another model may hold."""
    return kind.endswith(("_tool_use", "_tool_result"))


class _Block(RequestModel):
    type: Literal[
        "text", "image", "document", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference"
    ]
    text: str = ""
    thinking: str = ""
    source: _Source = _Source(type="none")
    id: str | None = None
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str | None = None
    tool_name: str = ""
    content: "str | list[_Block]" = ""


class _Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], common.skip_types(_is_built_in)]


class _Tool(RequestModel):
    type: Literal["custom"] = "custom"
    name: common.ToolName
    description: str | None = None
    input_schema: Json


_Tools = Annotated[list[_Tool], common.skip_types(lambda kind: kind != "custom")]


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(RequestModel):
    type: str = "adaptive"


class _Format(RequestModel):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class _Output(RequestModel):
    format: _Format | None = None


class _Request(RequestBody):
    messages: list[_Message] = Field(min_length=1, max_length=common.MAX_MESSAGES)
    max_tokens: common.MaxTokens | None = None
    system: str | list[_Block] = ""
    stop_sequences: common.Stops = Field(default_factory=list)
    tools: _Tools = Field(default_factory=list, max_length=common.MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()
    output_format: _Format | None = None


class AnthropicMessage(ProtocolHandler):
    """`POST /v1/messages`, and its `count_tokens`."""

    _index = 0
    _open: str | None = None
    """The type of the content block that is being streamed, whose number is `_index`."""

    def parse(self, body: bytes) -> Chat:
        request = _Request.parse(body, mcp_servers="offer their tools as your own")
        choice = request.tool_choice
        chat = request.to_chat(
            _messages(request),
            thinking={"enabled": True, "disabled": False}.get(request.thinking.type),
            max_tokens=request.max_tokens,
            stop=request.stop_sequences,
            tools=[common.function_tool(one.name, one.description, one.input_schema) for one in request.tools],
            may_call=choice.type != "none",
            parallel_calls=not choice.disable_parallel_tool_use,
        )
        if choice.type in ("any", "tool"):
            common.force_call(chat, choice.name if choice.type == "tool" else None)
        if output := request.output_config.format or request.output_format:
            common.apply_format(chat, output.type, output.value, "output_config.format")
        chat.continues = chat.messages[-1]["role"] == "assistant"
        return chat

    def response(self, answer: Answer) -> Json:
        (choice,) = answer.choices
        content = [_block("thinking", choice.reasoning)] if choice.reasoning else []
        content += [_block("text", choice.text)] if choice.shows_text else []
        return self._envelope(answer, choice) | {"content": [*content, *map(_call, choice.calls)]}

    def stream_start(self, answer: Answer) -> bytes:
        return typed_event("message_start", message=self._envelope(answer, AnswerChoice()) | {"content": []})

    def stream_delta(self, answer: Answer, index: int, delta: Delta) -> bytes:
        events = b""
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                events += self._start_block(_block(kind, "")) if self._open != kind else b""
                events += self._delta({"type": f"{kind}_delta", kind: text})
        return events

    def stream_end(self, answer: Answer) -> bytes:
        (choice,) = answer.choices
        events = self._start_block(_block("text", "")) if choice.shows_text and not choice.text else b""
        for call in choice.calls:
            events += self._start_block(_call(call) | {"input": {}})
            events += self._delta({"type": "input_json_delta", "partial_json": common.arguments_text(call)})
        response = self._envelope(answer, choice)
        ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        events += self._stop_block() + typed_event("message_delta", delta=ending, usage=response["usage"])
        return events + typed_event("message_stop")

    def _start_block(self, block: Json) -> bytes:
        closing = self._stop_block()
        self._open = block["type"]
        return closing + typed_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return typed_event("content_block_delta", index=self._index, delta=delta)

    def _stop_block(self) -> bytes:
        if not self._open:
            return b""
        self._open = None
        self._index += 1
        return typed_event("content_block_stop", index=self._index - 1)

    def _envelope(self, answer: Answer, choice: AnswerChoice) -> Json:
        own = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        usage = {"input_tokens": answer.prompt_tokens, "output_tokens": len(choice.tokens)}
        stop = choice.stop if choice.finish == "stop" else None
        return own | {"stop_reason": _STOP_REASONS[choice.finish], "stop_sequence": stop, "usage": usage}


def _messages(request: _Request) -> list[Json]:
    conversation = MessageBuilder()

    def blocks(content: str | list[_Block]) -> list[_Block]:
        return [_Block(type="text", text=content)] if isinstance(content, str) else content

    def content_part(block: _Block) -> ContentPart:
        if block.type == "image":
            return conversation.image(f"data:;{block.source.type},{block.source.data}")
        if block.type == "document":
            if block.source.type != "text":
                raise InputError("a `document` block must have a source of plain text; no PDF is read")
            return block.source.data
        if block.type == "tool_reference":  # Every tool is shown from the start, also one with `defer_loading`.
            return block.tool_name
        if block.type != "text":
            raise InputError(f"a `{block.type}` block cannot stand in that message")
        return block.text

    if request.system:
        conversation.add("system", map(content_part, blocks(request.system)))
    for message in request.messages:
        given = blocks(message.content)
        if message.role == "assistant":
            for block in given:
                if block.type == "tool_use":
                    conversation.add_call(block.id, block.name, block.input)
                else:
                    conversation.add_to_reply(block.text, block.thinking)
            continue
        for result in (block for block in given if block.type == "tool_result"):
            conversation.add_result(result.tool_use_id, map(content_part, blocks(result.content)))
        if rest := [block for block in given if block.type != "tool_result"]:
            conversation.add(message.role, map(content_part, rest))
    return conversation.messages


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _call(call: Call) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]}
