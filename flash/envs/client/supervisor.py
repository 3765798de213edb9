"""Keeps an environment server alive, so that one call's hang or crash costs no other episode its result."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from flash.core.errors import InputError
from flash.core.messages import Reply
from flash.data.formats.images import restore_images
from flash.data.task import LostError, Opening, Step
from flash.envs.client.process import DiedError, HungError, NeedsMainThreadError, ServerProcess

T = TypeVar("T")


class _ConcurrencyLimit:
    """Lets in a number of calls at once, or one alone."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._slots = threading.Semaphore(width)
        self._queue = threading.Lock()

    @contextmanager
    def entered(self, alone: bool) -> Iterator[None]:
        slots = self._width if alone else 1
        with self._queue:
            for _ in range(slots):
                self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release(slots)


class ServerSupervisor:
    """Runs up to `width` calls at once in an environment server, and replaces one that hangs or dies."""

    def __init__(self, launch: Callable[[], ServerProcess], width: int, first: ServerProcess) -> None:
        self._launch = launch
        self._limit = _ConcurrencyLimit(width)
        self._threaded = width > 1
        self._current: ServerProcess | None = first
        self._retired = list[ServerProcess]()
        self._changing = threading.RLock()
        self._closed = False

    def run(self, action: Callable[[ServerProcess], T], home: ServerProcess | None = None) -> T:
        """Do `action`, in `home` if that still lives. It may be done again, in another process."""
        cpu_bound = False
        if self._threaded:
            with self._limit.entered(alone=False):
                process = self._choose(home)
                process.threaded = True
                started = process.clocks()
                try:
                    return action(process)
                except NeedsMainThreadError:
                    self._threaded = False
                except HungError:
                    if process.is_frozen():
                        process.kill()
                    else:
                        self._retire(process)
                        cpu_bound = process.was_busy(started)
                        home = None
                        if not cpu_bound:
                            raise
                except DiedError:
                    pass
        # Any of the calls that were under way may have been the cause. Alone, only that one fails again.
        with self.alone(home) as process:
            result = action(process)
        if cpu_bound:  # It only ran out of time because calls that compute share one core, so threads gain nothing.
            self._threaded = False
        return result

    @contextmanager
    def alone(self, home: ServerProcess | None = None) -> Iterator[ServerProcess]:
        """A process for calls on its main thread, with no others under way."""
        with self._limit.entered(alone=True):
            process = self._choose(home)
            process.threaded = False
            try:
                yield process
            except HungError:
                process.kill()
                raise

    def sweep(self) -> None:
        """End the retired processes that hold no more episodes."""
        with self._changing:
            for process in [process for process in self._retired if not process.episodes]:
                self._retired.remove(process)
                process.kill()

    def close(self) -> None:
        self._closed = True
        for process in filter(None, [self._current, *self._retired]):
            process.kill()

    def _choose(self, home: ServerProcess | None) -> ServerProcess:
        if home and not home.ended:
            return home
        with self._changing:
            if self._closed:
                raise DiedError("the environment has been closed")
            if self._current is None or self._current.ended:
                self._current = self._launch()
            return self._current

    def _retire(self, process: ServerProcess) -> None:
        """A thread cannot be stopped, so its process takes no new episodes, and ends after those that it holds."""
        with self._changing:
            if process is self._current:
                self._current = None
                self._retired.append(process)


class RemoteSession:
    """An episode whose state lies in an environment server. If that is lost, its calls are replayed in a new one."""

    def __init__(self, key: int, number: int, supervisor: ServerSupervisor, seconds: float) -> None:
        self.key = key
        self._number = number
        self._supervisor = supervisor
        self._seconds = seconds
        self._home: ServerProcess | None = None
        self._calls: list[tuple[str, Any, Any]] = []

    def start(self) -> Opening:
        return Opening._make(self._call("start", self._number))

    def step(self, reply: Reply, tokens: list[int]) -> Step:
        step = Step._make(self._call("step", [vars(reply), tokens]))
        if step.tool_errors and self._home:  # A failed request's error often quotes its key, and turns are recorded.
            return step._replace(messages=[m | {"content": self._home.masked(m["content"])} for m in step.messages])
        return step

    def close(self) -> None:
        self._leave()
        self._supervisor.sweep()

    def run(self, action: Callable[[ServerProcess], T], episodes: Sequence["RemoteSession"]) -> T:
        def attempt(process: ServerProcess) -> T:
            try:
                return action(process)
            except InputError:
                for episode in episodes:
                    episode._leave()  # A call that failed half-way may have changed their state.
                raise

        return self._supervisor.run(attempt, self._home)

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

        result = self.run(call_in, [self])
        self._calls.append((name, argument, result))
        return result

    def _ask(self, process: ServerProcess, name: str, argument: Any) -> Any:
        result = process.call(self._seconds, name, self.key, argument)
        restore_images(result[0])  # A start and a step both give messages first.
        return result

    def _leave(self) -> None:
        if self._home:
            self._home.tell("drop", self.key)
            self._home.episodes.discard(self.key)
        self._home = None
