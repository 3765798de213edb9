"""What the protocols share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import to_json

from flash.core.errors import InputError
from flash.core.structured_outputs import StructuredOutputs
from flash.serve.chat import Answer, Chat, Delta
from flash.serve.conversation import named
from flash.serve.engines.base import MOST_TOP_LOGPROBS, SamplingParams, Token
from flash.serve.prompt_builder import PromptBuilder

MOST_MESSAGES = 10_000
MOST_TOOLS = 512
MOST_STOPS = 32
MOST_CHOICES = 64
# JSON has no infinity.
LEAST_LOGPROB = -9999.0
DONE = b"data: [DONE]\n\n"
FINISH_REASONS = {"end": "stop", "stop": "stop", "length": "length", "calls": "tool_calls", None: None}


def _listed_stops(given: Any) -> Any:
    """One may stand alone, and an empty one is how forms and settings files say that there is none."""
    stops = [given] if isinstance(given, str) else given
    return [one for one in stops if one not in ("", None)] if isinstance(stops, list) else stops


Json = dict[str, Any]
MaxTokens = Annotated[int, Field(ge=1, le=10**9)]
TopLogprobs = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1000)]], Field(max_length=MOST_STOPS), BeforeValidator(_listed_stops)
]
ToolName = Annotated[str, Field(min_length=1, max_length=200)]


class RequestModel(BaseModel):
    """Clients send null for what they leave out, and many fields that do not bear on the answer."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def passing_over(is_foreign: Callable[[str], bool]) -> BeforeValidator:
    """Leaves out of a list those objects whose `type` is one that only the API's maker can serve."""

    def is_kept(one: Any) -> bool:
        kind = one.get("type") if isinstance(one, dict) else None
        return not (isinstance(kind, str) and is_foreign(kind))

    return BeforeValidator(lambda given: list(filter(is_kept, given)) if isinstance(given, list) else given)


ONLY_FUNCTIONS = passing_over(lambda kind: kind != "function")


class StreamOptions(RequestModel):
    include_usage: bool = False


class TemplateOptions(RequestModel):
    enable_thinking: bool | None = None


class Body(RequestModel, SamplingParams):
    stream: bool = False
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    structured_outputs: StructuredOutputs | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = max(error.errors(include_input=False)[:20], key=lambda one: len(one["loc"]))
            raise InputError(f"{'.'.join(map(str, problem['loc']))[:200] or 'body'}: {problem['msg']}") from None

    def refuse(self, **advice: str) -> None:
        """Fields that would change the answer, and are not served."""
        if field := next((name for name in advice if getattr(self, name)), None):
            raise InputError(f"{field}: this is not served; {advice[field]}")

    def thinking_by(self, asked: bool | None) -> bool | None:
        return asked if (own := self.chat_template_kwargs.enable_thinking) is None else own


class Exchange(ABC):
    """One request. The methods that return bytes make its server-sent events, in the order in which they stand here."""

    def __init__(self, model: str, voice: PromptBuilder) -> None:
        self.model = model
        self._voice = voice
        self.id = secrets.token_hex(12)
        self.created = int(time.time())

    @abstractmethod
    def read(self, body: bytes) -> Chat: ...

    @abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abstractmethod
    def begin(self, answer: Answer) -> bytes: ...

    @abstractmethod
    def tell(self, answer: Answer, index: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def end(self, answer: Answer) -> bytes: ...

    def logprobs(self, tokens: list[Token]) -> list[Json]:
        """As both of OpenAI's protocols write them."""
        return [
            self._logprob(token.id, token.logprob) | {"top_logprobs": [self._logprob(*one) for one in token.top]}
            for token in tokens
        ]

    def _logprob(self, token: int, logprob: float) -> Json:
        spelt = self._voice.spell(token)
        return {"token": spelt.decode(errors="replace"), "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(spelt)}


def typed_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


def data_event(fields: Json) -> bytes:
    """As chat completions and completions are streamed."""
    return b"data: %b\n\n" % to_json(fields)


def usage_of(answer: Answer) -> Json:
    """As chat completions and completions report it."""
    prompt = answer.prompt_tokens
    completion = answer.completion_tokens
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return counts | {"completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens}}


def thinking_at(effort: str | None) -> bool | None:
    """A template's thinking is on or off, so each of OpenAI's efforts but `none` turns it on."""
    return effort != "none" if effort else None


def choose_tools(chat: Chat, mode: str, names: Collection[str] | None = None) -> None:
    """Applies OpenAI's `tool_choice`. `names` are those that it allows, if it is an `allowed_tools`."""
    if names is not None:
        chat.tools = [one for one in chat.tools if one["function"]["name"] in names]
    chat.may_call = mode != "none"
    if mode == "required":
        chat.must_call = named(chat.tools, None)


def form_of(kind: str, schema: Json | None, field: str) -> StructuredOutputs | None:
    if kind == "json_schema" and schema is None:
        raise InputError(f"{field}: `json_schema` needs a `schema`")
    if kind == "text":
        return None
    return StructuredOutputs.model_validate({"json": schema} if kind == "json_schema" else {"json_object": True})


def arguments_text(arguments: Json) -> str:
    return to_json(arguments).decode()
