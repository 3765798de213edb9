"""Answers one request, from its body to its last event."""

import asyncio
import time
import traceback
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TypeVar

from pydantic_core import to_json

from flash.common.tunnel import MOST_ANSWER_BYTES, Kind, Protocol
from flash.core.errors import InputError, first_line
from flash.serve.adapter_registry import AdapterRegistry
from flash.serve.chat import Answer, Chat, Delta
from flash.serve.engines.base import Generation, InferenceEngine, Token
from flash.serve.output_parser import OutputParser
from flash.serve.prompt_builder import ContextError, PromptBuilder
from flash.serve.protocols.chat_completions import ChatCompletion
from flash.serve.protocols.common import Exchange
from flash.serve.protocols.completions import TextCompletion
from flash.serve.protocols.messages import Message
from flash.serve.protocols.responses import Response

# After its first, a choice's tokens are read and sent at most this often. A small model makes several in that time.
GATHER_SECONDS = 0.02

T = TypeVar("T")
Put = Callable[[Kind, bytes], None]
_EXCHANGES: dict[Protocol, type[Exchange]] = {
    Protocol.CHAT: ChatCompletion,
    Protocol.COMPLETIONS: TextCompletion,
    Protocol.RESPONSES: Response,
    Protocol.MESSAGES: Message,
    Protocol.COUNT: Message,
}


class Service:
    def __init__(self, backend: InferenceEngine, shelf: AdapterRegistry) -> None:
        self._backend = backend
        self._shelf = shelf
        # Off the loop, so that a long prompt holds up no stream. One thread, since tokenizers change their settings.
        self._rendering = ThreadPoolExecutor(1)
        self.is_closing = False
        self.open = 0
        self.moved_at = time.monotonic()
        """When a token last came, or the first of the open requests."""

    async def answer(self, payload: bytes, put: Put) -> None:
        """To an ASK. Cancelling it stops the decoding, and what was decoded is still counted."""
        head, _, body = payload.partition(b"\n")
        protocol, adapter, model = head.decode().split(" ", 2)
        if self.is_closing or not (loaded := self._shelf.loaded.get(adapter)) or not loaded.is_wanted:
            return put(Kind.ELSEWHERE, b"")
        exchange = _EXCHANGES[Protocol(protocol)](model, loaded.voice)
        answer = Answer()
        self.moved_at = self.moved_at if self.open else time.monotonic()
        loaded.open = loaded.open + 1
        self.open = self.open + 1
        try:
            if protocol == Protocol.COUNT:
                prompt = await self._render(lambda: loaded.voice.prompt(exchange.read(body), self._backend))
                put(Kind.WHOLE, to_json({"input_tokens": len(prompt.tokens)}))
            else:
                await self._complete(exchange, loaded.voice, body, answer, put)
        except Exception as error:
            put(*self._failure(error.exceptions[0] if isinstance(error, ExceptionGroup) else error))
        finally:
            loaded.open = loaded.open - 1
            self.open = self.open - 1
            served = self._shelf.served[adapter]
            served.requests += bool(answer.choices)
            served.prompt_tokens += answer.prompt_tokens
            served.completion_tokens += answer.completion_tokens

    async def _complete(self, exchange: Exchange, voice: PromptBuilder, body: bytes, answer: Answer, put: Put) -> None:
        def prepare() -> tuple[Chat, list[Generation]]:
            return (chat := exchange.read(body)), voice.generations(chat, self._backend)

        chat, generations = await self._render(prepare)
        readers = [OutputParser(voice, chat, one) for one in generations]
        has_begun = False
        answer.prompts = [one.prompt.tokens for one in generations[:: chat.choices]]
        answer.choices = [reader.choice for reader in readers]
        if chat.scores_prompts:
            answer.scores = await self._score(generations[:: chat.choices])

        def tell(index: int, delta: Delta) -> None:
            nonlocal has_begun
            if chat.stream:  # It begins only now, so that a refusal can still have its status.
                opening = b"" if has_begun else exchange.begin(answer)
                has_begun = True
                if events := opening + exchange.tell(answer, index, delta):
                    put(Kind.EVENTS, _sendable(events))

        async def choose(index: int) -> None:
            if not generations[index].max_tokens:  # Only the prompt is wanted back.
                answer.choices[index].finish = "length"
                return tell(index, Delta([], finish="length"))
            async with aclosing(_gathered(self._backend.generate(generations[index]))) as steps:
                async for tokens in steps:
                    delta = readers[index].add(tokens)
                    self.moved_at = time.monotonic()
                    tell(index, delta)
                    if delta.finish:
                        return
            raise RuntimeError("the engine gave up before the answer's end")

        async with asyncio.TaskGroup() as choices:  # One that fails cancels the others.
            for index in range(len(generations)):
                choices.create_task(choose(index))
        if chat.stream:
            put(Kind.END, _sendable(exchange.end(answer)))
        else:
            put(Kind.WHOLE, _sendable(to_json(exchange.whole(answer))))

    async def _score(self, generations: list[Generation]) -> list[list[Token]]:
        """One after another, since the transformers backend holds a cache for each that is under way."""
        scores = []
        for one in generations:
            scores.append(await self._backend.score_prompt(one.adapter, one.prompt.tokens, one.top_logprobs or 0))
            self.moved_at = time.monotonic()
        return scores

    def _failure(self, error: BaseException) -> tuple[Kind, bytes]:
        if isinstance(error, InputError):
            code = error.code if isinstance(error, ContextError) else "bad_request"
            return Kind.FAILED, f"{code}\n{error}".encode(errors="replace")
        traceback.print_exception(error)
        text = f"the model could not answer: {type(error).__name__}: {first_line(error)}"
        return Kind.FAILED, f"{'internal' if self._backend.is_alive() else 'unavailable'}\n{text}".encode(
            errors="replace"
        )

    async def _render(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._rendering, work)


def _sendable(data: bytes) -> bytes:
    """The server closes a link on which a larger frame comes, and that would cost the other requests too."""
    if len(data) > MOST_ANSWER_BYTES:
        raise InputError(f"the answer is over {MOST_ANSWER_BYTES // 2**20} MiB; ask for fewer log-probs or choices")
    return data


async def _gathered(steps: AsyncGenerator[list[Token], None]) -> AsyncGenerator[list[Token], None]:
    held = list[Token]()
    due = 0.0
    async with aclosing(steps):
        async for tokens in steps:
            held += tokens
            if (now := time.monotonic()) >= due:
                yield held
                held = []
                due = now + GATHER_SECONDS
    if held:
        yield held
