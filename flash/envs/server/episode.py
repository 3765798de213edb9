"""One episode, on the environment's side."""

import json
from functools import cached_property
from typing import Any

from flash.core.errors import InputError
from flash.core.messages import Message, Reply, answer_of, images_of, with_image_labels, with_parts
from flash.data.formats.messages import clean_messages
from flash.envs.server.adapter import AdaptedRow, EnvironmentAdapter
from flash.envs.server.rows import copied
from flash.envs.server.user_code import call


class ModelResponse(str):
    """The answer without its reasoning."""

    completion: str
    thinking: str
    raw: str

    @classmethod
    def of(cls, answer: str, thinking: str = "", raw: str | None = None) -> "ModelResponse":
        response = cls(answer)
        response.completion = answer
        response.thinking = thinking
        response.raw = answer if raw is None else raw
        return response


class EpisodeState:
    """An episode's messages so far. `step` adds the model's turn and the environment's reply."""

    def __init__(self, adapter: EnvironmentAdapter, row: AdaptedRow) -> None:
        self.adapter = adapter
        self.row = row
        self.prompt = adapter.opening(row)
        self.tools = adapter.tools(row)
        self._messages = list(self.prompt)
        self._max_turns = adapter.max_turns(row)
        self._steps: list[Any] = []
        self.response: str = ""
        self.turns = 0
        self.done = False
        self.tokens: list[int] = []

    @property
    def messages(self) -> list[Message]:
        """The messages as the user's code gets them."""
        return [with_parts(message) for message in self._messages]

    @cached_property
    def reference(self) -> tuple[list[Message], bool]:
        return self.adapter.reference(self.row)

    def step(self, reply: Reply, tokens: list[int]) -> tuple[list[Message], bool, int]:
        """The environment's messages, whether the episode is over, and how many tool calls failed."""
        adapter = self.adapter
        message = reply.message
        thinking = message.get("reasoning_content", "")
        answer = message["content"] if adapter.multi_turn else answer_of(message)
        self.response = ModelResponse.of(answer, thinking, reply.raw)
        self._messages.append(message)
        self.turns += 1
        self.tokens += tokens
        said: list[Message] = []
        done = True
        failures = 0
        if adapter.toolbox.functions and (reply.bad_call or "tool_calls" in message):
            said, failures = adapter.toolbox.answer(reply, self.row.example)
            done = False
        elif adapter.step_episode:
            said, done = self._ask(adapter.step_episode)
        cleaned = said and clean_messages(said, self.row.load)
        has_images = bool(images_of(cleaned))
        if has_images and not adapter.image_observations:
            raise InputError("the environment replied with an image; set image_observations = True on it")
        self._messages += cleaned if has_images else said
        self.done = done or self.turns >= self._max_turns
        return cleaned, self.done, failures

    def whole(self) -> Any:
        """The EnvironmentEpisode that is scored."""
        sdk = self.adapter.sdk
        turns = tuple(
            sdk.EnvironmentTurn(
                message["role"],
                message["content"] if isinstance(message.get("content"), str) else json.dumps(message.get("content")),
                message.get("name"),
                {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {},
            )
            for message in map(with_image_labels, self._messages[len(self.prompt) :])
        )
        return sdk.EnvironmentEpisode(tuple(self.messages), self.response, turns, {"steps": self._steps})

    def _ask(self, step_episode: Any) -> tuple[list[Message], bool]:
        result = call(step_episode, self.row.example, copied(self.messages), self.response)
        if not hasattr(result, "done") or not isinstance(result.messages or (), list | tuple):
            wanted = "an EnvironmentStepResult whose messages are a list"
            raise InputError(f"step_episode must return {wanted}, not {result!r:.200}")
        if metadata := getattr(result, "metadata", None):
            self._steps.append(metadata)
        if getattr(result, "final_response_text", None) is not None:
            self.response = ModelResponse.of(str(result.final_response_text), getattr(self.response, "thinking", ""))
        said = [one.to_message() if hasattr(one, "to_message") else one for one in result.messages or ()]
        return said, bool(result.done)
