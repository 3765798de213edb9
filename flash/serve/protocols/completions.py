"""OpenAI's completions: a prompt is continued as it is, with no chat template."""

import codecs
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from flash.core.errors import InputError
from flash.serve.chat import Answer, Chat, Delta
from flash.serve.engines.base import Token
from flash.serve.protocols import common
from flash.serve.protocols.chat_completions import ResponseFormat
from flash.serve.protocols.common import LEAST_LOGPROB, Body, Exchange, Json, form_of

# Over all of a request's prompts.
MOST_COMPLETIONS = 256
# OpenAI's.
DEFAULT_MAX_TOKENS = 16

_Utf8 = codecs.getincrementaldecoder("utf-8")
_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


def _listed(given: Any) -> Any:
    """One text or one list of tokens may stand alone."""
    is_several = isinstance(given, list) and given and not isinstance(given[0], int)
    if is_several and len(given) > MOST_COMPLETIONS:
        raise ValueError(f"a request may have {MOST_COMPLETIONS} prompts")
    return given if is_several else [given]


class _Request(Body):
    prompt: Annotated[list[str | _Tokens], BeforeValidator(_listed)]
    max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=0, le=10**9)
    n: common.Choices = 1
    best_of: int = 1
    stop: common.Stops = Field(default_factory=list)
    logprobs: common.TopLogprobs | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None
    stream_options: common.StreamOptions = common.StreamOptions()
    add_special_tokens: bool = True
    return_token_ids: bool = False
    suffix: Any = None
    prompt_logprobs: Any = None
    prompt_embeds: Any = None
    truncate_prompt_tokens: Any = None
    use_beam_search: Any = None


class TextCompletion(Exchange):
    """The choices of the first prompt come first."""

    def read(self, body: bytes) -> Chat:
        self._asked = asked = _Request.parse(body)
        asked.refuse(
            suffix="write the model's own fill-in-the-middle tokens into `prompt`",
            prompt_embeds="send text or tokens",
            truncate_prompt_tokens="shorten the prompt",
            use_beam_search="ask for `n` choices with `logprobs`",
        )
        if asked.prompt_logprobs is not None:
            raise InputError("prompt_logprobs: this is not served; use `echo` with `logprobs`")
        if asked.best_of > asked.n:
            raise InputError("best_of: this is not served; ask for `n` choices with `logprobs`")
        if len(asked.prompt) * asked.n > MOST_COMPLETIONS:
            raise InputError(f"n: a request may have {MOST_COMPLETIONS} choices over all of its prompts")
        form = asked.response_format
        self._transcripts: dict[int, _Transcript] = {}
        return Chat(
            messages=[],
            sampling=asked,
            max_tokens=asked.max_tokens,
            stream=asked.stream,
            stop=asked.stop,
            form=(form and form_of(form.type, form.json_schema.value, "response_format")) or asked.structured_outputs,
            choices=asked.n,
            top_logprobs=asked.logprobs,
            prompts=asked.prompt,
            adds_special_tokens=asked.add_special_tokens,
            scores_prompts=asked.echo and asked.logprobs is not None,
        )

    def whole(self, answer: Answer) -> Json:
        said = [Delta(one.tokens, text=one.text, finish=one.finish) for one in answer.choices]
        choices = [self._choice(answer, index, delta) for index, delta in enumerate(said)]
        return self._envelope(choices) | {"usage": common.usage_of(answer)}

    def begin(self, answer: Answer) -> bytes:
        return b""

    def tell(self, answer: Answer, index: int, delta: Delta) -> bytes:
        choice = self._choice(answer, index, delta)
        if not (choice["text"] or choice["logprobs"] or delta.finish or self._asked.return_token_ids):
            return b""
        return common.data_event(self._envelope([choice]))

    def end(self, answer: Answer) -> bytes:
        if not self._asked.stream_options.include_usage:
            return common.DONE
        return common.data_event(self._envelope([]) | {"usage": common.usage_of(answer)}) + common.DONE

    def _choice(self, answer: Answer, index: int, delta: Delta) -> Json:
        """What is first told of a choice begins with the echo."""
        asked = self._asked
        number = index // asked.n
        is_first = index not in self._transcripts
        choice: Json = {"index": index, "text": delta.text, "logprobs": None}
        choice["finish_reason"] = common.FINISH_REASONS[delta.finish]
        if is_first:
            given = asked.prompt[number]
            prompt = given if isinstance(given, str) else self._voice.decode(given)
            self._transcripts[index] = _Transcript(len(prompt))
            if asked.echo:
                choice["text"] = prompt + delta.text
            if asked.return_token_ids:
                choice["prompt_token_ids"] = answer.prompts[number]
        if asked.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        if asked.logprobs is not None:
            choice["logprobs"] = self._logprobs_after(self._transcripts[index], delta.tokens)
            if is_first and asked.echo:
                echo = self._logprobs_of_prompt(answer.prompts[number], answer.scores[number], len(prompt))
                choice["logprobs"] = {key: echo[key] + own for key, own in choice["logprobs"].items()}
        return choice

    def _logprobs_after(self, transcript: "_Transcript", tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(transcript.length)
            transcript.length += len(self._voice.without_controls(transcript.utf8.decode(self._voice.spell(token.id))))
        return self._columns(tokens) | {"text_offset": offsets}

    def _logprobs_of_prompt(self, prompt: list[int], scores: list[Token], length: int) -> Json:
        """Nothing comes before its first token, which so has no log-prob."""
        columns = self._columns([Token(prompt[0]), *scores])
        columns["token_logprobs"][0] = None
        columns["top_logprobs"][0] = None
        utf8 = _Utf8(errors="replace")
        *starts, end = accumulate((len(utf8.decode(self._voice.spell(token))) for token in prompt), initial=0)
        # Counted from the end, since the tokenizer may have put a start token or a space before the text.
        return columns | {"text_offset": [max(0, start - end + length) for start in starts]}

    def _columns(self, tokens: list[Token]) -> Json:
        def likeliest(token: Token) -> dict[str, float]:
            pairs = (*token.top, (token.id, token.logprob))
            return {self._name(other): max(LEAST_LOGPROB, logprob) for other, logprob in pairs}

        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [max(LEAST_LOGPROB, token.logprob) for token in tokens],
            "top_logprobs": [likeliest(token) for token in tokens],
        }

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI does, so that two such tokens are two keys."""
        spelt = self._voice.spell(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _envelope(self, choices: list[Json]) -> Json:
        own = {"id": f"cmpl-{self.id}", "object": "text_completion", "created": self.created}
        return own | {"model": self.model, "choices": choices}


class _Transcript:
    """How many characters a choice has so far, with its prompt's, and the bytes of one that is not yet whole."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.utf8 = _Utf8(errors="replace")
