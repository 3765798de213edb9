"""One episode as the environment lives it."""

import json
from functools import cached_property
from typing import Any

from flash.core.errors import InputError
from flash.core.messages import Message, Reply, answer_of, briefly, images_of, with_parts
from flash.data.formats.messages import clean_messages
from flash.envs.server.adapter import AdaptedRow, EnvironmentAdapter
from flash.envs.server.rows import copied
from flash.envs.server.user_calls import call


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
    def __init__(self, hosted: EnvironmentAdapter, row: AdaptedRow) -> None:
        self.hosted = hosted
        self.row = row
        self.prompt = hosted.opening(row)
        self.tools = hosted.tools(row)
        self._messages = list(self.prompt)
        self._most_turns = hosted.most_turns(row)
        self._steps: list[Any] = []
        self.response: str = ""
        self.turns = 0
        self.done = False
        self.tokens: list[int] = []

    @property
    def messages(self) -> list[Message]:
        """As the user's code gets them."""
        return [with_parts(message) for message in self._messages]

    @cached_property
    def reference(self) -> tuple[list[Message], bool]:
        return self.hosted.reference(self.row)

    def step(self, reply: Reply, tokens: list[int]) -> tuple[list[Message], bool, int]:
        """The environment's messages, whether the episode is over, and how many tool calls failed."""
        hosted = self.hosted
        message = reply.message
        thinking = message.get("reasoning_content", "")
        self.response = ModelResponse.of(
            message["content"] if hosted.multi_turn else answer_of(message), thinking, reply.raw
        )
        self._messages.append(message)
        self.turns += 1
        self.tokens += tokens
        said: list[Message] = []
        done = True
        failures = 0
        if hosted.toolbox.functions and (reply.bad_call or "tool_calls" in message):
            (said, failures) = hosted.toolbox.answer(reply, self.row.example)
            done = False
        elif hosted.step_episode:
            said, done = self._ask(hosted.step_episode)
        cleaned = said and clean_messages(said, self.row.load)
        if (has_images := bool(images_of(cleaned))) and not hosted.image_observations:
            raise InputError("the environment replied with an image; set image_observations = True on it")
        self._messages += cleaned if has_images else said
        self.done = done or self.turns >= self._most_turns
        return cleaned, self.done, failures

    def whole(self) -> Any:
        """The EnvironmentEpisode that is scored."""
        shapes = self.hosted.shapes
        turns = tuple(
            shapes.EnvironmentTurn(
                message["role"],
                message["content"] if isinstance(message.get("content"), str) else json.dumps(message.get("content")),
                message.get("name"),
                {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {},
            )
            for message in map(briefly, self._messages[len(self.prompt) :])
        )
        return shapes.EnvironmentEpisode(tuple(self.messages), self.response, turns, {"steps": self._steps})

    def _ask(self, step_episode: Any) -> tuple[list[Message], bool]:
        result = call(step_episode, self.row.example, copied(self.messages), self.response)
        if not hasattr(result, "done") or not isinstance(said := result.messages or (), list | tuple):
            raise InputError(
                f"step_episode must return an EnvironmentStepResult whose messages are a list, not {result!r:.200}"
            )
        if metadata := getattr(result, "metadata", None):
            self._steps.append(metadata)
        if (final := getattr(result, "final_response_text", None)) is not None:
            self.response = ModelResponse.of(str(final), getattr(self.response, "thinking", ""))
        return [message.to_message() if hasattr(message, "to_message") else message for message in said], bool(
            result.done
        )
