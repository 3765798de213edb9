"""Anthropic's messages."""

from typing import Annotated, Any, Literal

from pydantic import Field

from flash.core.errors import InputError
from flash.serve.chat import Answer, AnswerChoice, Call, Chat, Delta
from flash.serve.conversation import MessageBuilder, Piece, named, tool
from flash.serve.protocols import common
from flash.serve.protocols.common import Body, Exchange, Json, RequestModel, arguments_text, form_of, typed_event

_REASONS = {"end": "end_turn", "stop": "stop_sequence", "length": "max_tokens", "calls": "tool_use", None: None}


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
    content: str | Annotated[list[_Block], common.passing_over(_is_built_in)]


class _Tool(RequestModel):
    type: Literal["custom"] = "custom"
    name: common.ToolName
    description: str | None = None
    input_schema: Json


_Tools = Annotated[list[_Tool], common.passing_over(lambda kind: kind != "custom")]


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


class _Request(Body):
    messages: list[_Message] = Field(min_length=1, max_length=common.MOST_MESSAGES)
    max_tokens: common.MaxTokens | None = None
    system: str | list[_Block] = ""
    stop_sequences: common.Stops = Field(default_factory=list)
    tools: _Tools = Field(default_factory=list, max_length=common.MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()
    output_format: _Format | None = None
    mcp_servers: Any = None


class Message(Exchange):
    def read(self, body: bytes) -> Chat:
        asked = _Request.parse(body)
        asked.refuse(mcp_servers="offer their tools as your own")
        chat = Chat(_messages(asked), asked, asked.max_tokens, asked.stream, stop=asked.stop_sequences)
        chat.tools = [tool(one.name, one.description, one.input_schema) for one in asked.tools]
        if (choice := asked.tool_choice).type in ("any", "tool"):
            chat.must_call = named(chat.tools, choice.name if choice.type == "tool" else None)
        chat.may_call = choice.type != "none"
        chat.several_calls = not choice.disable_parallel_tool_use
        form = asked.output_config.format or asked.output_format
        chat.form = form_of(form.type, form.value, "output_config.format") if form else asked.structured_outputs
        chat.thinking = asked.thinking_by({"enabled": True, "disabled": False}.get(asked.thinking.type))
        chat.continues = chat.messages[-1]["role"] == "assistant"
        self._blocks = 0
        self._open: str | None = None
        return chat

    def whole(self, answer: Answer) -> Json:
        (choice,) = answer.choices
        content = [_block("thinking", choice.reasoning)] if choice.reasoning else []
        content += [_block("text", choice.text)] if choice.shows_text else []
        return self._envelope(answer, choice) | {"content": [*content, *map(_call, choice.calls)]}

    def begin(self, answer: Answer) -> bytes:
        return typed_event("message_start", message=self._envelope(answer, AnswerChoice()) | {"content": []})

    def tell(self, answer: Answer, index: int, delta: Delta) -> bytes:
        events = b""
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                events += self._start(_block(kind, "")) if self._open != kind else b""
                events += self._delta({"type": f"{kind}_delta", kind: text})
        return events

    def end(self, answer: Answer) -> bytes:
        (choice,) = answer.choices
        events = self._start(_block("text", "")) if choice.shows_text and not choice.text else b""
        for call in choice.calls:
            events += self._start(_call(call) | {"input": {}})
            events += self._delta({"type": "input_json_delta", "partial_json": arguments_text(call["arguments"])})
        whole = self._envelope(answer, choice)
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        events += self._stop() + typed_event("message_delta", delta=ending, usage=whole["usage"])
        return events + typed_event("message_stop")

    def _start(self, block: Json) -> bytes:
        closing = self._stop()
        self._open = block["type"]
        return closing + typed_event("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return typed_event("content_block_delta", index=self._blocks, delta=delta)

    def _stop(self) -> bytes:
        if not self._open:
            return b""
        self._open = None
        self._blocks = self._blocks + 1
        return typed_event("content_block_stop", index=self._blocks - 1)

    def _envelope(self, answer: Answer, choice: AnswerChoice) -> Json:
        own = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        usage = {"input_tokens": answer.prompt_tokens, "output_tokens": len(choice.tokens)}
        stop = choice.stop if choice.finish == "stop" else None
        return own | {"stop_reason": _REASONS[choice.finish], "stop_sequence": stop, "usage": usage}


def _messages(asked: _Request) -> list[Json]:
    conversation = MessageBuilder()

    def blocks(content: str | list[_Block]) -> list[_Block]:
        return [_Block(type="text", text=content)] if isinstance(content, str) else content

    def piece(block: _Block) -> Piece:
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

    if asked.system:
        conversation.add("system", map(piece, blocks(asked.system)))
    for message in asked.messages:
        given = blocks(message.content)
        if message.role == "assistant":
            for block in given:
                if block.type == "tool_use":
                    conversation.add_call(block.id, block.name, block.input)
                else:
                    conversation.add_to_reply(block.text, block.thinking)
            continue
        for result in (block for block in given if block.type == "tool_result"):
            conversation.add_result(result.tool_use_id, map(piece, blocks(result.content)))
        if rest := [block for block in given if block.type != "tool_result"]:
            conversation.add(message.role, map(piece, rest))
    return conversation.messages


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _call(call: Call) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]}
