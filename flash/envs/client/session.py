"""One episode of an `environment.py`, whose state lies in the environment's process."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flash.core.errors import InputError
from flash.core.messages import Reply
from flash.data.formats.images import receive
from flash.data.task import LostError, Opening, Step
from flash.envs.client.process import ServerProcess
from flash.envs.client.supervisor import ServerSupervisor

T = TypeVar("T")


class RemoteSession:
    """It remembers its calls, so that it can be played again in a new process if another episode ends its own."""

    def __init__(self, key: int, number: int, hosts: ServerSupervisor, seconds: float) -> None:
        self.key = key
        self._number = number
        self._hosts = hosts
        self._seconds = seconds
        self._home: ServerProcess | None = None
        self._calls: list[tuple[str, Any, Any]] = []

    def start(self) -> Opening:
        return Opening(*self._call("start", self._number))

    def step(self, reply: Reply, tokens: list[int]) -> Step:
        step = Step(*self._call("step", [vars(reply), tokens]))
        if step.tool_errors and self._home:  # A failed request's error often quotes its key, and turns are recorded.
            return step._replace(messages=[m | {"content": self._home.masked(m["content"])} for m in step.messages])
        return step

    def close(self) -> None:
        self._leave()
        self._hosts.sweep()

    def run(self, action: Callable[[ServerProcess], T], episodes: Sequence["RemoteSession"]) -> T:
        def attempt(process: ServerProcess) -> T:
            try:
                return action(process)
            except InputError:
                for episode in episodes:
                    episode._leave()  # A call that failed half-way may have changed their state.
                raise

        return self._hosts.run(attempt, self._home)

    def move_to(self, process: ServerProcess) -> None:
        if process is not self._home:
            self._leave()
            self._home = process
            process.episodes.add(self.key)
            for name, argument, result in self._calls:
                if self._ask(process, name, argument) != result:
                    raise LostError("the episode was lost when the environment's process hung or died")

    def _call(self, name: str, argument: Any) -> Any:
        def call_in(process: ServerProcess) -> Any:
            self.move_to(process)
            return self._ask(process, name, argument)

        self._calls.append((name, argument, result := self.run(call_in, [self])))
        return result

    def _ask(self, process: ServerProcess, name: str, argument: Any) -> Any:
        result = process.call(self._seconds, name, self.key, argument)
        receive(result[0])  # A start and a step both give messages first.
        return result

    def _leave(self) -> None:
        if self._home:
            self._home.tell("drop", self.key)
            self._home.episodes.discard(self.key)
        self._home = None
