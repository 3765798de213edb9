"""OpenAI's Responses, without state: the caller sends the whole conversation each time."""

from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from flash.core.errors import InputError
from flash.serve.chat import Answer, AnswerChoice, Call, Chat, Delta
from flash.serve.engines.base import Token
from flash.serve.protocols import common
from flash.serve.protocols.common import Json, ProtocolHandler, RequestBody, RequestModel, typed_event
from flash.serve.protocols.message_builder import ContentPart, MessageBuilder

_STATELESS = "nothing is stored, so send the whole conversation as `input`"
_ID_PREFIXES = {"reasoning": "rs", "message": "msg"}


class _Content(RequestModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""


class _Tool(RequestModel):
    type: Literal["function"]
    name: common.ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


_Tools = Annotated[list[_Tool], Field(max_length=common.MAX_TOOLS), common.ONLY_FUNCTIONS]


class _AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: _Tools


class _Item(RequestModel):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
        "item_reference",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Content] = ""
    call_id: str | None = None
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: str | list[_Content] = ""
    tools: _Tools = Field(default_factory=list)


def _is_built_in(kind: str) -> bool:
    """Whether an item is of a tool such as web search, which a history from another model may hold."""
    is_of_a_tool = kind.endswith(("_call", "_output")) or kind.startswith("mcp_")
    return is_of_a_tool and not kind.startswith(("function_", "custom_"))


class _Format(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    value: Json | None = Field(default=None, alias="schema")


class _Text(RequestModel):
    format: _Format | None = None


class _Reasoning(RequestModel):
    effort: str | None = None


class _Request(RequestBody):
    input: str | Annotated[list[_Item], common.skip_types(_is_built_in)]
    instructions: str | None = None
    max_output_tokens: common.MaxTokens | None = None
    tools: _Tools = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field(default_factory=list)
    top_logprobs: common.TopLogprobs = 0
    stop: common.Stops = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict, max_length=16)


class OpenAIResponse(ProtocolHandler):
    """`POST /responses`."""

    _sent_tokens = 0
    _index = 0
    _open = ""
    """The type of the output item that is being streamed, whose number is `_index`."""

    def parse(self, body: bytes) -> Chat:
        self._request = request = _Request.parse(
            body, previous_response_id=_STATELESS, conversation=_STATELESS, prompt=_STATELESS, background="stream it"
        )
        self._sequence_numbers = count()
        self._has_logprobs = bool(request.top_logprobs) or "message.output_text.logprobs" in request.include
        added = [] if isinstance(request.input, str) else [one for item in request.input for one in item.tools]
        chat = request.to_chat(
            _messages(request),
            thinking=common.thinking_at(request.reasoning.effort),
            max_tokens=request.max_output_tokens,
            stop=request.stop,
            tools=[common.function_tool(one.name, one.description, one.parameters) for one in request.tools + added],
            parallel_calls=request.parallel_tool_calls,
            top_logprobs=request.top_logprobs if self._has_logprobs else None,
        )
        if len(chat.tools) > common.MAX_TOOLS:
            raise InputError(f"tools: a request may have {common.MAX_TOOLS}")
        match request.tool_choice:
            case _Tool(name=name):
                common.force_call(chat, name)
            case _AllowedChoice(mode=mode, tools=allowed):
                common.apply_tool_choice(chat, mode, {one.name for one in allowed})
            case str(word):
                common.apply_tool_choice(chat, word)
        if output := request.text.format:
            common.apply_format(chat, output.type, output.value, "text.format")
        return chat

    def response(self, answer: Answer) -> Json:
        (choice,) = answer.choices
        output = [self._item("reasoning", choice)] if choice.reasoning else []
        output += [self._item("message", choice)] if choice.shows_text else []
        output += map(_call, choice.calls)
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + len(choice.tokens),
        }
        details = {"reason": "max_output_tokens"} if choice.finish == "length" else None
        return self._envelope(_status(choice)) | {"output": output, "usage": usage, "incomplete_details": details}

    def stream_start(self, answer: Answer) -> bytes:
        opening = self._envelope("in_progress")
        return self._event("created", response=opening) + self._event("in_progress", response=opening)

    def stream_delta(self, answer: Answer, index: int, delta: Delta) -> bytes:
        choice = answer.choices[0]
        events = b""
        if delta.reasoning:
            events += self._switch_item("reasoning", choice)
            events += self._event("reasoning_text.delta", **self._position(), delta=delta.reasoning)
        if delta.text:
            events += self._switch_item("message", choice)
            logprobs = self._logprobs(choice.tokens[max(self._sent_tokens, choice.reasoning_tokens) :])
            events += self._event("output_text.delta", **self._position(), delta=delta.text, logprobs=logprobs)
            self._sent_tokens = len(choice.tokens)
        return events

    def stream_end(self, answer: Answer) -> bytes:
        choice = answer.choices[0]
        events = (self._switch_item("message", choice) if choice.shows_text else b"") + self._switch_item("", choice)
        for index, item in enumerate(map(_call, choice.calls), self._index):
            position = {"item_id": item["id"], "output_index": index}
            opening = {"arguments": "", "status": "in_progress"}
            arguments = item["arguments"]
            events += self._event("output_item.added", output_index=index, item=item | opening)
            events += self._event("function_call_arguments.delta", **position, delta=arguments)
            events += self._event("function_call_arguments.done", **position, name=item["name"], arguments=arguments)
            events += self._event("output_item.done", output_index=index, item=item)
        return events + self._event(_status(choice), response=self.response(answer))

    def _switch_item(self, kind: str, choice: AnswerChoice) -> bytes:
        """Closes the open item and opens one of this kind, if any, unless that is the one."""
        events = b""
        if self._open and self._open != kind:
            item = self._item(self._open, choice)
            (part,) = item["content"]
            texts = {key: part[key] for key in ("text", "logprobs") if key in part}
            events += self._event(f"{part['type']}.done", **self._position(), **texts)
            events += self._event("content_part.done", **self._position(), part=part)
            events += self._event("output_item.done", output_index=self._index, item=item)
            self._open = ""
            self._index += 1
        if kind and not self._open:
            self._open = kind
            item = self._item(kind, AnswerChoice())
            opening = item | {"content": [], "status": "in_progress"}
            events += self._event("output_item.added", output_index=self._index, item=opening)
            events += self._event("content_part.added", **self._position(), part=item["content"][0])
        return events

    def _item(self, kind: str, choice: AnswerChoice) -> Json:
        head = {"type": kind, "id": f"{_ID_PREFIXES[kind]}_{self.id}"}
        if kind == "reasoning":
            return head | {"summary": [], "content": [{"type": "reasoning_text", "text": choice.reasoning}]}
        logprobs = self._logprobs(choice.tokens[choice.reasoning_tokens :])
        part = {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": logprobs}
        return head | {"role": "assistant", "status": _status(choice), "content": [part]}

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        return self.logprobs(tokens) if self._has_logprobs else []

    def _position(self) -> Json:
        return {"item_id": f"{_ID_PREFIXES[self._open]}_{self.id}", "output_index": self._index, "content_index": 0}

    def _envelope(self, status: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text"}
        echoed |= {"temperature", "top_p", "metadata"}
        own = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "model": self.model}
        settings = self._request.model_dump(include=echoed, by_alias=True, exclude_none=True)
        return own | settings | {"status": status, "output": [], "error": None, "store": False}

    def _event(self, kind: str, **fields: Any) -> bytes:
        return typed_event(f"response.{kind}", sequence_number=next(self._sequence_numbers), **fields)


def _messages(request: _Request) -> list[Json]:
    conversation = MessageBuilder()

    def parts(content: str | list[_Content]) -> list[ContentPart]:
        if isinstance(content, str):
            return [content]
        return [conversation.image(x.image_url) if x.type == "input_image" else x.text or x.refusal for x in content]

    def text(content: str | list[_Content]) -> str:
        return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)

    if request.instructions:
        conversation.add("system", [request.instructions])
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    if len(items) > common.MAX_MESSAGES:
        raise InputError(f"input: it may have {common.MAX_MESSAGES:,} items")
    for index, item in enumerate(items):
        if item.type == "function_call":
            conversation.add_call(item.call_id, item.name, item.arguments)
        elif item.type == "custom_tool_call":
            conversation.add_call(item.call_id, item.name, {"input": item.input})
        elif item.type == "item_reference":
            raise InputError(f"input.{index}: an `item_reference` is not served; {_STATELESS}")
        elif item.type == "additional_tools":
            continue
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            conversation.add_result(item.call_id, parts(item.output))
        elif item.type == "reasoning":
            conversation.add_to_reply(reasoning=text(item.content))
        elif item.role == "assistant":
            conversation.add_to_reply(text(item.content))
        elif item.role:
            conversation.add(item.role, parts(item.content))
        else:
            raise InputError(f"input.{index}: a message needs a `role`")
    return conversation.messages


def _status(choice: AnswerChoice) -> str:
    return "incomplete" if choice.finish == "length" else "completed"


def _call(call: Call) -> Json:
    own = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
    return own | {"name": call["name"], "arguments": common.arguments_text(call)}
