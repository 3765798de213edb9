"""OpenAI's completions: a prompt is continued as it is, with no chat template."""

import codecs
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from flash.core.errors import InputError
from flash.serve.chat import Answer, Chat, Delta
from flash.serve.engines.base import Token
from flash.serve.protocols import common
from flash.serve.protocols.common import MIN_LOGPROB, CompletionBody, CompletionHandler, Json

# Over all of a request's prompts.
MAX_COMPLETIONS = 256
# OpenAI's.
DEFAULT_MAX_TOKENS = 16

_Utf8 = codecs.getincrementaldecoder("utf-8")
_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


def _listed(given: Any) -> Any:
    """One text or one list of tokens may stand alone."""
    is_several = isinstance(given, list) and given and not isinstance(given[0], int)
    if is_several and len(given) > MAX_COMPLETIONS:
        raise ValueError(f"a request may have {MAX_COMPLETIONS} prompts")
    return given if is_several else [given]


class _Request(CompletionBody):
    prompt: Annotated[list[str | _Tokens], BeforeValidator(_listed)]
    max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=0, le=10**9)
    best_of: int = 1
    logprobs: common.TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
    prompt_logprobs: Any = None


@dataclass
class _TextOffset:
    """How many characters a choice has so far, with its prompt's, and the bytes of one that is not yet whole."""

    length: int
    utf8: codecs.IncrementalDecoder


class TextCompletion(CompletionHandler):
    """`POST /completions`. The choices of the first prompt come first."""

    _request: _Request
    _id_prefix = "cmpl"
    _object = _chunk_object = "text_completion"

    def parse(self, body: bytes) -> Chat:
        self._request = request = _Request.parse(
            body,
            suffix="write the model's own fill-in-the-middle tokens into `prompt`",
            prompt_embeds="send text or tokens",
            truncate_prompt_tokens="shorten the prompt",
            use_beam_search="ask for `n` choices with `logprobs`",
        )
        if request.prompt_logprobs is not None:
            raise InputError("prompt_logprobs: this is not served; use `echo` with `logprobs`")
        if request.best_of > request.n:
            raise InputError("best_of: this is not served; ask for `n` choices with `logprobs`")
        if len(request.prompt) * request.n > MAX_COMPLETIONS:
            raise InputError(f"n: a request may have {MAX_COMPLETIONS} choices over all of its prompts")
        self._offsets: dict[int, _TextOffset] = {}
        return request.to_chat(
            messages=[],
            max_tokens=request.max_tokens,
            top_logprobs=request.logprobs,
            prompts=request.prompt,
            adds_special_tokens=request.add_special_tokens,
            scores_prompts=request.echo and request.logprobs is not None,
        )

    def response(self, answer: Answer) -> Json:
        return self._body(answer, [self._text_choice(answer, index, one) for index, one in enumerate(answer.choices)])

    def stream_delta(self, answer: Answer, index: int, delta: Delta) -> bytes:
        choice = self._text_choice(answer, index, delta)
        if not (choice["text"] or choice["logprobs"] or delta.finish or self._request.return_token_ids):
            return b""
        return self._chunk([choice])

    def _text_choice(self, answer: Answer, index: int, delta: Delta) -> Json:
        """What is first sent of a choice begins with the echo."""
        request = self._request
        number = index // request.n
        is_first = index not in self._offsets
        choice: Json = self._choice(index, delta) | {"text": delta.text}
        if is_first:
            given = request.prompt[number]
            prompt = given if isinstance(given, str) else self.prompt_builder.decode(given)
            self._offsets[index] = _TextOffset(len(prompt), _Utf8(errors="replace"))
            if request.echo:
                choice["text"] = prompt + delta.text
            if request.return_token_ids:
                choice["prompt_token_ids"] = answer.prompts[number]
        if request.logprobs is not None:
            choice["logprobs"] = self._logprobs_after(self._offsets[index], delta.tokens)
            if is_first and request.echo:
                echo = self._logprobs_of_prompt(answer.prompts[number], answer.prompt_logprobs[number], len(prompt))
                choice["logprobs"] = {key: echo[key] + own for key, own in choice["logprobs"].items()}
        return choice

    def _logprobs_after(self, offset: _TextOffset, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(offset.length)
            text = offset.utf8.decode(self.prompt_builder.token_bytes(token.id))
            offset.length += len(self.prompt_builder.without_controls(text))
        return self._columns(tokens) | {"text_offset": offsets}

    def _logprobs_of_prompt(self, prompt: list[int], scores: list[Token], length: int) -> Json:
        """Nothing comes before its first token, which so has no log-prob."""
        columns = self._columns([Token(prompt[0]), *scores])
        columns["token_logprobs"][0] = None
        columns["top_logprobs"][0] = None
        utf8 = _Utf8(errors="replace")
        lengths = [len(utf8.decode(self.prompt_builder.token_bytes(token))) for token in prompt]
        *starts, end = accumulate(lengths, initial=0)
        # Counted from the end, since the tokenizer may have put a start token or a space before the text.
        return columns | {"text_offset": [max(0, start - end + length) for start in starts]}

    def _columns(self, tokens: list[Token]) -> Json:
        def likeliest(token: Token) -> dict[str, float]:
            pairs = (*token.top, (token.id, token.logprob))
            return {self._name(other): max(MIN_LOGPROB, logprob) for other, logprob in pairs}

        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [max(MIN_LOGPROB, token.logprob) for token in tokens],
            "top_logprobs": [likeliest(token) for token in tokens],
        }

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI does, so that two such tokens are two keys."""
        data = self.prompt_builder.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
