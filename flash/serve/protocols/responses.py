"""OpenAI's Responses, without state: the caller sends the whole conversation each time."""

from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from flash.core.errors import InputError
from flash.serve.chat import Answer, AnswerChoice, Call, Chat, Delta
from flash.serve.conversation import MessageBuilder, Piece, named, tool
from flash.serve.engines.base import Token
from flash.serve.protocols import common
from flash.serve.protocols.common import Body, Exchange, Json, RequestModel, arguments_text, form_of, typed_event

_STATELESS = "nothing is stored, so send the whole conversation as `input`"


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


_Tools = Annotated[list[_Tool], Field(max_length=common.MOST_TOOLS), common.ONLY_FUNCTIONS]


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


class _Request(Body):
    input: str | Annotated[list[_Item], common.passing_over(_is_built_in)]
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
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None


class Response(Exchange):
    def read(self, body: bytes) -> Chat:
        self._asked = asked = _Request.parse(body)
        asked.refuse(
            previous_response_id=_STATELESS, conversation=_STATELESS, prompt=_STATELESS, background="stream it"
        )
        chat = Chat(_messages(asked), asked, asked.max_output_tokens, asked.stream, stop=asked.stop)
        added = [] if isinstance(asked.input, str) else [one for item in asked.input for one in item.tools]
        chat.tools = [tool(one.name, one.description, one.parameters) for one in (*asked.tools, *added)]
        if len(chat.tools) > common.MOST_TOOLS:
            raise InputError(f"tools: a request may have {common.MOST_TOOLS}")
        match asked.tool_choice:
            case _Tool(name=name):
                chat.must_call = named(chat.tools, name)
            case _AllowedChoice(mode=mode, tools=allowed):
                common.choose_tools(chat, mode, {one.name for one in allowed})
            case str(word):
                common.choose_tools(chat, word)
        chat.several_calls = asked.parallel_tool_calls
        chat.form = asked.structured_outputs
        if form := asked.text.format:
            chat.form = form_of(form.type, form.value, "text.format") or chat.form
            chat.is_free_text = not chat.form
        chat.thinking = asked.thinking_by(common.thinking_at(asked.reasoning.effort))
        self._has_logprobs = bool(asked.top_logprobs) or "message.output_text.logprobs" in asked.include
        chat.top_logprobs = asked.top_logprobs if self._has_logprobs else None
        self._numbers = count()
        self._done = 0
        self._told = 0
        self._open: str | None = None
        return chat

    def whole(self, answer: Answer) -> Json:
        (choice,) = answer.choices
        prompt = answer.prompt_tokens
        kinds = ["reasoning"] * bool(choice.reasoning) + ["message"] * choice.shows_text
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": prompt + len(choice.tokens),
        }
        details = {"reason": "max_output_tokens"} if choice.finish == "length" else None
        output = [*(self._item(kind, choice) for kind in kinds), *map(_call, choice.calls)]
        return self._envelope(_status(choice)) | {"output": output, "usage": usage, "incomplete_details": details}

    def begin(self, answer: Answer) -> bytes:
        opening = self._envelope("in_progress")
        return self._event("created", response=opening) + self._event("in_progress", response=opening)

    def tell(self, answer: Answer, index: int, delta: Delta) -> bytes:
        choice = answer.choices[0]
        events = b""
        if delta.reasoning:
            events += self._turn_to("reasoning", choice)
            events += self._event("reasoning_text.delta", **self._place(), delta=delta.reasoning)
        if delta.text:
            events += self._turn_to("message", choice)
            logprobs = self._logprobs(choice.tokens[max(self._told, choice.reasoning_tokens) :])
            events += self._event("output_text.delta", **self._place(), delta=delta.text, logprobs=logprobs)
            self._told = len(choice.tokens)
        return events

    def end(self, answer: Answer) -> bytes:
        choice = answer.choices[0]
        events = (self._turn_to("message", choice) if choice.shows_text else b"") + self._turn_to(None, choice)
        for index, item in enumerate(map(_call, choice.calls), self._done):
            place = {"item_id": item["id"], "output_index": index}
            opening = {"arguments": "", "status": "in_progress"}
            events += self._event("output_item.added", output_index=index, item=item | opening)
            events += self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            events += self._event(
                "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
            events += self._event("output_item.done", output_index=index, item=item)
        return events + self._event(_status(choice), response=self.whole(answer))

    def _turn_to(self, kind: str | None, choice: AnswerChoice) -> bytes:
        """Closes the open item and opens one of this kind, unless that is the one."""
        events = b""
        if self._open and self._open != kind:
            item = self._item(self._open, choice)
            (part,) = item["content"]
            texts = {key: part[key] for key in ("text", "logprobs") if key in part}
            events += self._event(f"{part['type']}.done", **self._place(), **texts)
            events += self._event("content_part.done", **self._place(), part=part)
            events += self._event("output_item.done", output_index=self._done, item=item)
            self._open = None
            self._done = self._done + 1
        if kind and not self._open:
            self._open, item = kind, self._item(kind, AnswerChoice())
            opening = item | {"content": [], "status": "in_progress"}
            events += self._event("output_item.added", output_index=self._done, item=opening)
            events += self._event("content_part.added", **self._place(), part=item["content"][0])
        return events

    def _item(self, kind: str, choice: AnswerChoice) -> Json:
        head = {"type": kind, "id": self._id_of(kind)}
        if kind == "reasoning":
            return head | {"summary": [], "content": [{"type": "reasoning_text", "text": choice.reasoning}]}
        logprobs = self._logprobs(choice.tokens[choice.reasoning_tokens :])
        part = {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": logprobs}
        return head | {"role": "assistant", "status": _status(choice), "content": [part]}

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        return self.logprobs(tokens) if self._has_logprobs else []

    def _id_of(self, kind: str | None) -> str:
        return f"{'rs' if kind == 'reasoning' else 'msg'}_{self.id}"

    def _place(self) -> Json:
        return {"item_id": self._id_of(self._open), "output_index": self._done, "content_index": 0}

    def _envelope(self, status: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text"}
        echoed |= {"temperature", "top_p", "metadata"}
        own = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "model": self.model}
        asked = self._asked.model_dump(include=echoed, by_alias=True, exclude_none=True)
        return own | asked | {"status": status, "output": [], "error": None, "store": False}

    def _event(self, kind: str, **fields: Any) -> bytes:
        return typed_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _messages(asked: _Request) -> list[Json]:
    conversation = MessageBuilder()

    def pieces(content: str | list[_Content]) -> list[Piece]:
        parts = [_Content(type="text", text=content)] if isinstance(content, str) else content
        return [conversation.image(x.image_url) if x.type == "input_image" else x.text or x.refusal for x in parts]

    def text(content: str | list[_Content]) -> str:
        return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)

    if asked.instructions:
        conversation.add("system", [asked.instructions])
    items = [_Item(role="user", content=asked.input)] if isinstance(asked.input, str) else asked.input
    if len(items) > common.MOST_MESSAGES:
        raise InputError(f"input: it may have {common.MOST_MESSAGES:,} items")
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
            conversation.add_result(item.call_id, pieces(item.output))
        elif item.type == "reasoning":
            conversation.add_to_reply(reasoning=text(item.content))
        elif item.role == "assistant":
            conversation.add_to_reply(text(item.content))
        elif item.role:
            conversation.add(item.role, pieces(item.content))
        else:
            raise InputError(f"input.{index}: a message needs a `role`")
    return conversation.messages


def _status(choice: AnswerChoice) -> str:
    return "incomplete" if choice.finish == "length" else "completed"


def _call(call: Call) -> Json:
    own = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
    return own | {"name": call["name"], "arguments": arguments_text(call["arguments"])}
