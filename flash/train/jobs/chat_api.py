"""One of an evaluation's models behind an API: its turns, and the count of their tokens and their latency."""

import json
import threading
from dataclasses import replace
from typing import Any

from flash.common.model_api.chat import GreedyChat
from flash.common.model_api.client import ApiClient, ApiDownError, ApiRejectedError, CallingRun
from flash.common.model_api.endpoint import Endpoint
from flash.common.model_api.responses import usage_of
from flash.core.errors import InputError, ScoringError
from flash.core.messages import Message, Tool
from flash.plan.inference_jobs import prices_of
from flash.spec.jobs import ModelSpec

CONCURRENCY = 8
TIMEOUT_SECONDS = 300
RETRIES = 6
# After so many turns in a row without an answer, the API is down or refuses them all.
MOST_FAILURES = 8
BYTES_PER_TOKEN = 4


class ChatApi:
    """A `Chat` for several threads."""

    def __init__(self, model: ModelSpec, key: str | None, max_tokens: int, caller: CallingRun) -> None:
        self.latencies: list[float] = []
        self.input_tokens = 0
        self.output_tokens = 0
        self.client = ApiClient(_endpoint_of(model), key, replace(caller, on_answer=self.latencies.append))
        self._chat = GreedyChat(self.client, needs="choices")
        self._name = model.name
        self._max_tokens = max_tokens
        self._lock = threading.Lock()
        self._failures = 0
        self._is_estimated = False

    def __call__(self, messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
        request = {"messages": [*map(_as_openai, messages)]} | ({"tools": tools} if tools else {})
        read = _estimated_tokens(request)
        try:
            answer = self._chat.ask(request, read, self._max_tokens)
        except (ApiDownError, ApiRejectedError) as error:
            if isinstance(error, ApiRejectedError) and not error.is_bad_request:
                raise
            raise self._failure(str(error)) from None
        if answer is None:
            raise self._failure("the request is too long for the model's context")
        usage = usage_of(answer)
        read, written = usage or (read, _estimated_tokens(answer["choices"]))
        with self._lock:
            self._failures = 0
            self._is_estimated |= not usage
            self.input_tokens += read
            self.output_tokens += written
        return answer

    def caveats(self) -> list[str]:
        found = []
        if self._is_estimated:
            found.append("it does not count its tokens, so they are estimates, and each answer is priced at its limit")
        if "temperature" in self._chat.refused:
            found.append("it takes no temperature of 0, so its answers were sampled at its own")
        return found

    def close(self) -> None:
        self.client.close()

    def _failure(self, cause: str) -> InputError | ScoringError:
        """The first costs one case its score, and the second ends the job."""
        with self._lock:
            self._failures += 1
            if self._failures < MOST_FAILURES:
                return InputError(cause)
        return ScoringError(f"{self._name}: {MOST_FAILURES} requests in a row failed: {cause}")


def _endpoint_of(model: ModelSpec) -> Endpoint:
    assert model.api
    served_name, url = model.api
    return Endpoint(
        role="model",
        keys={
            "url": "the URL of --model",
            "model": "before the `@`",
            "api_key_env": "--api-key-env",
            "timeout_seconds": "an evaluation's limit",
        },
        url=url,
        model=served_name,
        prices=prices_of(model),
        concurrency=model.concurrency or CONCURRENCY,
        timeout_seconds=TIMEOUT_SECONDS,
        retries=RETRIES,
    )


def _estimated_tokens(value: object) -> int:
    return len(json.dumps(value)) // BYTES_PER_TOKEN


def _as_openai(message: Message) -> Message:
    """Strict APIs refuse keys that they do not know, and take a call's arguments only as text."""
    sent = {key: message[key] for key in ("role", "content", "tool_call_id") if message.get(key) is not None}
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        sent.setdefault("tool_calls", []).append(call | {"function": function})
    return sent
