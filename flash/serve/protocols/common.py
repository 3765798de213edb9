"""What the protocols share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import to_json

from flash.core.errors import InputError
from flash.core.messages import Tool
from flash.core.structured_outputs import StructuredOutputs
from flash.serve.chat import Answer, Call, Chat, Delta
from flash.serve.engines.base import MAX_TOP_LOGPROBS, SamplingParams, Token
from flash.serve.prompt_builder import PromptBuilder

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_STOPS = 32
MAX_CHOICES = 64
# JSON has no infinity.
MIN_LOGPROB = -9999.0
_FINISH_REASONS = {"end": "stop", "stop": "stop", "length": "length", "calls": "tool_calls", None: None}


def _listed_stops(given: Any) -> Any:
    """One may stand alone, and an empty one is how forms and settings files say that there is none."""
    stops = [given] if isinstance(given, str) else given
    return [one for one in stops if one not in ("", None)] if isinstance(stops, list) else stops


def skip_types(is_skipped: Callable[[str], bool]) -> BeforeValidator:
    """Leaves out of a list those objects whose `type` is one that only the API's maker can serve."""

    def is_kept(one: Any) -> bool:
        kind = one.get("type") if isinstance(one, dict) else None
        return not (isinstance(kind, str) and is_skipped(kind))

    return BeforeValidator(lambda given: list(filter(is_kept, given)) if isinstance(given, list) else given)


ONLY_FUNCTIONS = skip_types(lambda kind: kind != "function")
Json = dict[str, Any]
MaxTokens = Annotated[int, Field(ge=1, le=10**9)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed_stops)]
ToolName = Annotated[str, Field(min_length=1, max_length=200)]


class RequestModel(BaseModel):
    """A part of a request. Clients send null for what they leave out, and fields that do not bear on the answer."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class _TemplateOptions(RequestModel):
    enable_thinking: bool | None = None


class RequestBody(RequestModel, SamplingParams):
    """The fields that every protocol takes."""

    model_config = ConfigDict(extra="allow")

    stream: bool = False
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    structured_outputs: StructuredOutputs | None = None

    @classmethod
    def parse(cls, body: bytes, **unserved: str) -> Self:
        """`unserved` names fields that would change the answer and are refused, each with its advice."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            problem = max(error.errors(include_input=False)[:20], key=lambda one: len(one["loc"]))
            raise InputError(f"{'.'.join(map(str, problem['loc']))[:200] or 'body'}: {problem['msg']}") from None
        for field, advice in unserved.items():
            if getattr(request, field, None):
                raise InputError(f"{field}: this is not served; {advice}")
        return request

    def to_chat(self, messages: list[Json], thinking: bool | None = None, **fields: Any) -> Chat:
        """`thinking` is what the protocol's own field asks for. `chat_template_kwargs` overrides it."""
        chat = Chat(messages, sampling=self, stream=self.stream, structured_outputs=self.structured_outputs, **fields)
        override = self.chat_template_kwargs.enable_thinking
        chat.thinking = thinking if override is None else override
        return chat


class ProtocolHandler(ABC):
    """One request in one protocol. The `stream_` methods make its server-sent events."""

    def __init__(self, model: str, prompt_builder: PromptBuilder) -> None:
        self.model = model
        self.prompt_builder = prompt_builder
        self.id = secrets.token_hex(12)
        self.created = int(time.time())

    @abstractmethod
    def parse(self, body: bytes) -> Chat: ...

    @abstractmethod
    def response(self, answer: Answer) -> Json: ...

    def stream_start(self, answer: Answer) -> bytes:
        return b""

    @abstractmethod
    def stream_delta(self, answer: Answer, index: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def stream_end(self, answer: Answer) -> bytes: ...

    def logprobs(self, tokens: list[Token]) -> list[Json]:
        """As chat completions and Responses write them."""
        return [
            self._logprob(token.id, token.logprob) | {"top_logprobs": [self._logprob(*one) for one in token.top]}
            for token in tokens
        ]

    def _logprob(self, token: int, logprob: float) -> Json:
        data = self.prompt_builder.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(MIN_LOGPROB, logprob), "bytes": list(data)}


class _StreamOptions(RequestModel):
    include_usage: bool = False


class _Schema(RequestModel):
    value: Json | None = Field(default=None, alias="schema")


class _ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class CompletionBody(RequestBody):
    """The fields that chat completions and completions share."""

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Stops = Field(default_factory=list)
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False

    def to_chat(self, messages: list[Json], thinking: bool | None = None, **fields: Any) -> Chat:
        chat = super().to_chat(messages, thinking, choices=self.n, stop=self.stop, **fields)
        if self.response_format:
            apply_format(chat, self.response_format.type, self.response_format.json_schema.value, "response_format")
        return chat


class CompletionHandler(ProtocolHandler):
    """The shapes that chat completions and completions share."""

    _request: CompletionBody
    _id_prefix: str
    _object: str
    _chunk_object: str

    def stream_end(self, answer: Answer) -> bytes:
        usage = self._chunk([], usage=_usage(answer)) if self._request.stream_options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _choice(self, index: int, delta: Delta) -> Json:
        ids = {"token_ids": [token.id for token in delta.tokens]} if self._request.return_token_ids else {}
        return {"index": index, "logprobs": None, "finish_reason": _FINISH_REASONS[delta.finish], **ids}

    def _body(self, answer: Answer, choices: list[Json]) -> Json:
        return self._envelope(self._object) | {"choices": choices, "usage": _usage(answer)}

    def _chunk(self, choices: list[Json], **more: Any) -> bytes:
        return b"data: %b\n\n" % to_json(self._envelope(self._chunk_object) | {"choices": choices, **more})

    def _envelope(self, kind: str) -> Json:
        return {"id": f"{self._id_prefix}-{self.id}", "object": kind, "created": self.created, "model": self.model}


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": sum(one.reasoning_tokens for one in answer.choices)},
    }


def typed_event(kind: str, **fields: Any) -> bytes:
    """A server-sent event, as Responses and Anthropic's messages are streamed."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


def thinking_at(effort: str | None) -> bool | None:
    """A template's thinking is on or off, so each of OpenAI's reasoning efforts but `none` turns it on."""
    return effort != "none" if effort else None


def function_tool(name: str, description: str | None, parameters: Json | None) -> Tool:
    """A tool in the form that chat templates take."""
    given = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def force_call(chat: Chat, name: str | None) -> None:
    """Makes the answer a call to the tool of that name, or with None to any."""
    chat.must_call = [one for one in chat.tools if name in (None, one["function"]["name"])]
    if not chat.must_call:
        raise InputError(f"tool_choice: the request has no function tool{f' `{name[:100]}`' if name else 's'}")


def apply_tool_choice(chat: Chat, mode: str, names: Collection[str] | None = None) -> None:
    """Applies OpenAI's `tool_choice`. `names` are those that it allows, if it is an `allowed_tools`."""
    if names is not None:
        chat.tools = [one for one in chat.tools if one["function"]["name"] in names]
    chat.may_call = mode != "none"
    if mode == "required":
        force_call(chat, None)


def apply_format(chat: Chat, kind: str, schema: Json | None, field: str) -> None:
    """Applies the response format that the request has in `field`."""
    if kind == "json_schema":
        if schema is None:
            raise InputError(f"{field}: `json_schema` needs a `schema`")
        chat.structured_outputs = StructuredOutputs.model_validate({"json": schema})
    elif kind == "json_object":
        chat.structured_outputs = StructuredOutputs.model_validate({"json_object": True})
    chat.is_free_text = not chat.structured_outputs


def arguments_text(call: Call) -> str:
    """A call's arguments as JSON text."""
    return to_json(call["arguments"]).decode()
