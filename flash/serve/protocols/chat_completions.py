"""OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from flash.core.errors import InputError
from flash.serve.chat import Answer, Call, Chat, Delta
from flash.serve.conversation import MessageBuilder, Piece, named
from flash.serve.protocols import common
from flash.serve.protocols.common import Body, Exchange, Json, MaxTokens, RequestModel, arguments_text, form_of


class _Url(RequestModel):
    url: str


class _Content(RequestModel):
    type: Literal["text", "input_text", "output_text", "refusal", "image_url"]
    text: str = ""
    refusal: str = ""
    image_url: _Url | str = ""


def _as_part(given: Any) -> Any:
    return {"type": "text", "text": given} if isinstance(given, str) else given


# LangChain leaves bare strings among the parts, and a history from another API has blocks that repeat other fields.
_Parts = Annotated[
    list[Annotated[_Content, BeforeValidator(_as_part)]],
    common.passing_over(lambda kind: kind in ("thinking", "redacted_thinking", "reasoning", "tool_use")),
]


class _Function(RequestModel):
    name: common.ToolName
    description: str | None = None
    parameters: Json | None = None
    arguments: str | Json = ""
    written: Json
    """With all of its keys and in their order, as a training row's tool is shown."""

    @model_validator(mode="before")
    @classmethod
    def _keep_as_written(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return given | {"written": {key: value for key, value in given.items() if value is not None}}


class _Tool(RequestModel):
    """Also a call to one, and the choice of one."""

    type: Literal["function"] = "function"
    function: _Function
    id: str | None = None


class _Allowed(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_Tool], common.ONLY_FUNCTIONS]


class _AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _Parts = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Tool] = Field(default_factory=list)
    tool_call_id: str | None = None


class _Schema(RequestModel):
    value: Json | None = Field(default=None, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class _Request(Body):
    messages: list[_Message] = Field(min_length=1, max_length=common.MOST_MESSAGES)
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    n: common.Choices = 1
    stop: common.Stops = Field(default_factory=list)
    logprobs: bool = False
    top_logprobs: common.TopLogprobs = 0
    tools: Annotated[list[_Tool], common.ONLY_FUNCTIONS] = Field(default_factory=list, max_length=common.MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    stream_options: common.StreamOptions = common.StreamOptions()
    continue_final_message: bool = False
    add_system_prompt: bool = True
    return_token_ids: bool = False
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None


class ChatCompletion(Exchange):
    def read(self, body: bytes) -> Chat:
        self._asked = asked = _Request.parse(body)
        asked.refuse(functions="use `tools`", audio="answers are text", web_search_options="offer a tool of your own")
        if asked.top_logprobs and not asked.logprobs:
            raise InputError("top_logprobs: it needs `logprobs` to be true")
        chat = Chat(_messages(asked.messages), asked, asked.max_completion_tokens or asked.max_tokens, asked.stream)
        chat.tools = [{"type": "function", "function": one.function.written} for one in asked.tools]
        match asked.tool_choice:
            case _Tool(function=function):
                chat.must_call = named(chat.tools, function.name)
            case _AllowedChoice(allowed_tools=allowed):
                common.choose_tools(chat, allowed.mode, {one.function.name for one in allowed.tools})
            case str(mode):
                common.choose_tools(chat, mode)
        chat.several_calls = asked.parallel_tool_calls
        chat.form = asked.structured_outputs
        if form := asked.response_format:
            chat.form = form_of(form.type, form.json_schema.value, "response_format") or chat.form
            chat.is_free_text = not chat.form
        chat.thinking = asked.thinking_by(common.thinking_at(asked.reasoning_effort))
        chat.stop = asked.stop
        chat.choices = asked.n
        chat.continues = asked.continue_final_message
        chat.adds_system_prompt = asked.add_system_prompt
        chat.top_logprobs = asked.top_logprobs if asked.logprobs else None
        return chat

    def whole(self, answer: Answer) -> Json:
        choices = []
        for index, one in enumerate(answer.choices):
            said = Delta(one.tokens, one.reasoning, one.text, one.calls, one.finish)
            message = {"role": "assistant", "content": None if one.calls else "", **_fields(said)}
            unread = {"raw_text": one.raw, "bad_call": one.bad_call} if self._asked.return_token_ids else {}
            choices.append(self._choice(index, said) | {"message": message, **unread})
        ids = {"prompt_token_ids": answer.prompts[0]} if self._asked.return_token_ids else {}
        return self._envelope("chat.completion", choices) | {"usage": common.usage_of(answer), **ids}

    def begin(self, answer: Answer) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk([{"index": index, **opening}]) for index in range(len(answer.choices)))

    def tell(self, answer: Answer, index: int, delta: Delta) -> bytes:
        fields = _fields(delta)
        for number, call in enumerate(fields.get("tool_calls", ())):
            call["index"] = number
        if not (fields or delta.finish or self._asked.logprobs or self._asked.return_token_ids):
            return b""
        return self._chunk([self._choice(index, delta) | {"delta": fields}])

    def end(self, answer: Answer) -> bytes:
        usage = self._chunk([], usage=common.usage_of(answer)) if self._asked.stream_options.include_usage else b""
        return usage + common.DONE

    def _choice(self, index: int, delta: Delta) -> Json:
        logprobs = {"content": self.logprobs(delta.tokens)} if self._asked.logprobs else None
        ids = {"token_ids": [token.id for token in delta.tokens]} if self._asked.return_token_ids else {}
        return {"index": index, "logprobs": logprobs, "finish_reason": common.FINISH_REASONS[delta.finish], **ids}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self.id}",
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _chunk(self, choices: list[Json], **more: Any) -> bytes:
        return common.data_event(self._envelope("chat.completion.chunk", choices) | more)


def _messages(given: list[_Message]) -> list[Json]:
    conversation = MessageBuilder()

    def piece(part: _Content) -> Piece:
        if part.type != "image_url":
            return part.text or part.refusal
        return conversation.image(part.image_url if isinstance(part.image_url, str) else part.image_url.url)

    for one in given:
        pieces = [one.content] if isinstance(one.content, str) else [piece(part) for part in one.content]
        if one.role == "tool":
            conversation.add_result(one.tool_call_id, pieces, one.name)
        elif one.role != "assistant":
            conversation.add(one.role, pieces, name=one.name)
        else:
            conversation.add(one.role, pieces, name=one.name, reasoning_content=one.reasoning_content or one.reasoning)
            for call in one.tool_calls:
                conversation.add_call(call.id, call.function.name, call.function.arguments)
    return conversation.messages


def _fields(delta: Delta) -> Json:
    fields: Json = {"content": delta.text} if delta.text else {}
    if delta.reasoning:  # Clients know it by one name or the other.
        fields["reasoning_content"] = fields["reasoning"] = delta.reasoning
    if delta.calls:
        fields["tool_calls"] = [_call(call) for call in delta.calls]
    return fields


def _call(call: Call) -> Json:
    function = {"name": call["name"], "arguments": arguments_text(call["arguments"])}
    return {"id": call["id"], "type": "function", "function": function}
