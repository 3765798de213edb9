"""Answers one request, from its body to its last event."""

import asyncio
import time
import traceback
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

from pydantic_core import to_json

from flash.common.tunnel import CONTEXT_EXCEEDED, MOST_ANSWER_BYTES, FrameKind, InferenceProtocol
from flash.core.errors import InputError, first_line
from flash.serve.adapter_registry import AdapterRegistry
from flash.serve.chat import Answer, Chat, Delta
from flash.serve.engines.base import Generation, Token
from flash.serve.output_parser import OutputParser
from flash.serve.prompt_builder import ContextLengthError
from flash.serve.protocols.chat_completions import ChatCompletion
from flash.serve.protocols.common import ProtocolHandler
from flash.serve.protocols.completions import TextCompletion
from flash.serve.protocols.messages import AnthropicMessage
from flash.serve.protocols.responses import OpenAIResponse

# After its first, a choice's tokens are parsed and sent at most this often. A small model makes several in that time.
STREAM_INTERVAL_SECONDS = 0.02

SendFrame = Callable[[FrameKind, bytes], None]
_HANDLERS: dict[InferenceProtocol, type[ProtocolHandler]] = {
    InferenceProtocol.CHAT: ChatCompletion,
    InferenceProtocol.COMPLETIONS: TextCompletion,
    InferenceProtocol.RESPONSES: OpenAIResponse,
    InferenceProtocol.MESSAGES: AnthropicMessage,
    InferenceProtocol.COUNT: AnthropicMessage,
}


class InferenceService:
    """Takes each request through its protocol, the prompt builder, the inference engine and the output parser."""

    def __init__(self, registry: AdapterRegistry) -> None:
        self._engine = registry.engine
        self._registry = registry
        # Off the loop, so that a long prompt holds up no stream. One thread, since tokenizers change their settings.
        self._in_thread = partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1))
        self.is_draining = False
        self.in_flight = 0
        self.progress_at = time.monotonic()
        """When a token last came, or the first of the requests in flight."""

    async def answer(self, payload: bytes, send: SendFrame) -> None:
        """Answers an ASK frame. Cancelling it stops the decoding, and what was decoded is still counted."""
        head, _, body = payload.partition(b"\n")
        protocol, adapter_id, model = head.decode().split(" ", 2)
        adapter = self._registry.loaded.get(adapter_id)
        if self.is_draining or not adapter or not adapter.is_wanted:
            return send(FrameKind.ELSEWHERE, b"")
        handler = _HANDLERS[InferenceProtocol(protocol)](model, adapter.prompt_builder)
        answer = Answer()
        if not self.in_flight:
            self.progress_at = time.monotonic()
        adapter.in_flight += 1
        self.in_flight += 1
        try:
            if protocol == InferenceProtocol.COUNT:
                prompt = await self._in_thread(lambda: adapter.prompt_builder.prompt(handler.parse(body)))
                send(FrameKind.WHOLE, to_json({"input_tokens": len(prompt.tokens)}))
            else:
                await self._complete(handler, body, answer, send)
        except Exception as error:
            failure = self._failure(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
            send(FrameKind.FAILED, failure.encode(errors="replace"))
        finally:
            adapter.in_flight -= 1
            self.in_flight -= 1
            usage = self._registry.usage[adapter_id]
            usage.requests += bool(answer.choices)
            usage.prompt_tokens += answer.prompt_tokens
            usage.completion_tokens += answer.completion_tokens

    async def _complete(self, handler: ProtocolHandler, body: bytes, answer: Answer, send: SendFrame) -> None:
        builder = handler.prompt_builder

        def prepare() -> tuple[Chat, list[Generation]]:
            chat = handler.parse(body)
            return chat, builder.generations(chat)

        chat, generations = await self._in_thread(prepare)
        parsers = [OutputParser(builder, chat, one) for one in generations]
        has_started = False
        answer.prompts = [one.prompt.tokens for one in generations[:: chat.choices]]
        answer.choices = [parser.choice for parser in parsers]
        if chat.scores_prompts:
            for prompt in answer.prompts:  # In turn, since the transformers engine holds a KV cache for each.
                scored = await self._engine.score_prompt(generations[0].adapter, prompt, chat.top_logprobs or 0)
                answer.prompt_logprobs.append(scored)
                self.progress_at = time.monotonic()

        def stream(index: int, delta: Delta) -> None:
            nonlocal has_started
            if chat.stream:  # It starts only now, so that a refusal can still have its status.
                opening = b"" if has_started else handler.stream_start(answer)
                has_started = True
                if events := opening + handler.stream_delta(answer, index, delta):
                    send(FrameKind.EVENTS, _within_limit(events))

        async def generate(index: int) -> None:
            if not generations[index].max_tokens:  # Only the prompt is wanted back.
                answer.choices[index].finish = "length"
                return stream(index, Delta(finish="length"))
            async with aclosing(_coalesced(self._engine.generate(generations[index]))) as steps:
                async for tokens in steps:
                    delta = parsers[index].add(tokens)
                    self.progress_at = time.monotonic()
                    stream(index, delta)
                    if delta.finish:
                        return
            raise RuntimeError("the engine gave up before the answer's end")

        async with asyncio.TaskGroup() as choices:  # One that fails cancels the others.
            for index in range(len(generations)):
                choices.create_task(generate(index))
        if chat.stream:
            send(FrameKind.END, _within_limit(handler.stream_end(answer)))
        else:
            send(FrameKind.WHOLE, _within_limit(to_json(handler.response(answer))))

    def _failure(self, error: BaseException) -> str:
        """A line with the error's code, and then its text."""
        if isinstance(error, InputError):
            return f"{CONTEXT_EXCEEDED if isinstance(error, ContextLengthError) else 'bad_request'}\n{error}"
        traceback.print_exception(error)
        code = "internal" if self._engine.is_alive() else "unavailable"
        return f"{code}\nthe model could not answer: {type(error).__name__}: {first_line(error)}"


def _within_limit(data: bytes) -> bytes:
    """The control plane closes a tunnel on which a larger frame comes, and that would cost the other requests too."""
    if len(data) > MOST_ANSWER_BYTES:
        raise InputError(f"the answer is over {MOST_ANSWER_BYTES // 2**20} MiB; ask for fewer log-probs or choices")
    return data


async def _coalesced(steps: AsyncGenerator[list[Token], None]) -> AsyncGenerator[list[Token], None]:
    held = list[Token]()
    due = 0.0
    async with aclosing(steps):
        async for tokens in steps:
            held += tokens
            now = time.monotonic()
            if now >= due:
                yield held
                held = []
                due = now + STREAM_INTERVAL_SECONDS
    if held:
        yield held
