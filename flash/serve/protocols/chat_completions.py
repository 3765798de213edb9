"""OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from flash.core.errors import InputError
from flash.serve.chat import Answer, Chat, Delta
from flash.serve.protocols import common
from flash.serve.protocols.common import CompletionBody, CompletionHandler, Json, MaxTokens, RequestModel
from flash.serve.protocols.message_builder import ContentPart, MessageBuilder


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
    common.skip_types(lambda kind: kind in ("thinking", "redacted_thinking", "reasoning", "tool_use")),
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


class _Request(CompletionBody):
    messages: list[_Message] = Field(min_length=1, max_length=common.MAX_MESSAGES)
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: common.TopLogprobs = 0
    tools: Annotated[list[_Tool], common.ONLY_FUNCTIONS] = Field(default_factory=list, max_length=common.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_system_prompt: bool = True


class ChatCompletion(CompletionHandler):
    """`POST /chat/completions`."""

    _request: _Request
    _id_prefix = "chatcmpl"
    _object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def parse(self, body: bytes) -> Chat:
        self._request = request = _Request.parse(
            body, functions="use `tools`", audio="answers are text", web_search_options="offer a tool of your own"
        )
        if request.top_logprobs and not request.logprobs:
            raise InputError("top_logprobs: it needs `logprobs` to be true")
        chat = request.to_chat(
            _messages(request.messages),
            thinking=common.thinking_at(request.reasoning_effort),
            max_tokens=request.max_completion_tokens or request.max_tokens,
            tools=[{"type": "function", "function": one.function.written} for one in request.tools],
            parallel_calls=request.parallel_tool_calls,
            continues=request.continue_final_message,
            adds_system_prompt=request.add_system_prompt,
            top_logprobs=request.top_logprobs if request.logprobs else None,
        )
        match request.tool_choice:
            case _Tool(function=function):
                common.force_call(chat, function.name)
            case _AllowedChoice(allowed_tools=allowed):
                common.apply_tool_choice(chat, allowed.mode, {one.function.name for one in allowed.tools})
            case str(mode):
                common.apply_tool_choice(chat, mode)
        return chat

    def response(self, answer: Answer) -> Json:
        choices = []
        for index, one in enumerate(answer.choices):
            message = {"role": "assistant", "content": None if one.calls else "", **_fields(one)}
            unparsed = {"raw_text": one.raw, "bad_call": one.bad_call} if self._request.return_token_ids else {}
            choices.append(self._choice(index, one) | {"message": message, **unparsed})
        ids = {"prompt_token_ids": answer.prompts[0]} if self._request.return_token_ids else {}
        return self._body(answer, choices) | ids

    def stream_start(self, answer: Answer) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk([{"index": index, **opening}]) for index in range(len(answer.choices)))

    def stream_delta(self, answer: Answer, index: int, delta: Delta) -> bytes:
        fields = _fields(delta)
        for number, call in enumerate(fields.get("tool_calls", ())):
            call["index"] = number
        if not (fields or delta.finish or self._request.logprobs or self._request.return_token_ids):
            return b""
        return self._chunk([self._choice(index, delta) | {"delta": fields}])

    def _choice(self, index: int, delta: Delta) -> Json:
        logprobs = {"content": self.logprobs(delta.tokens)} if self._request.logprobs else None
        return super()._choice(index, delta) | {"logprobs": logprobs}


def _messages(given: list[_Message]) -> list[Json]:
    conversation = MessageBuilder()

    def content_part(part: _Content) -> ContentPart:
        if part.type != "image_url":
            return part.text or part.refusal
        return conversation.image(part.image_url if isinstance(part.image_url, str) else part.image_url.url)

    for one in given:
        parts = [one.content] if isinstance(one.content, str) else [content_part(part) for part in one.content]
        if one.role == "tool":
            conversation.add_result(one.tool_call_id, parts, one.name)
        elif one.role != "assistant":
            conversation.add(one.role, parts, name=one.name)
        else:
            conversation.add(one.role, parts, name=one.name, reasoning_content=one.reasoning_content or one.reasoning)
            for call in one.tool_calls:
                conversation.add_call(call.id, call.function.name, call.function.arguments)
    return conversation.messages


def _fields(delta: Delta) -> Json:
    fields: Json = {"content": delta.text} if delta.text else {}
    if delta.reasoning:  # Clients know it by one name or the other.
        fields["reasoning_content"] = fields["reasoning"] = delta.reasoning
    for call in delta.calls:
        function = {"name": call["name"], "arguments": common.arguments_text(call)}
        fields.setdefault("tool_calls", []).append({"id": call["id"], "type": "function", "function": function})
    return fields
