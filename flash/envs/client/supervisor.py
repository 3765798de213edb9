"""Keeps a working process for an environment, and sees that one call's hang or crash costs no other its result."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from flash.envs.client.process import DiedError, HungError, NeedsMainThreadError, ServerProcess

T = TypeVar("T")


class _Gate:
    """Lets in a number of calls at once, or one alone."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._places = threading.Semaphore(width)
        self._queue = threading.Lock()

    @contextmanager
    def entered(self, alone: bool) -> Iterator[None]:
        places = self._width if alone else 1
        with self._queue:
            for _ in range(places):
                self._places.acquire()
        try:
            yield
        finally:
            self._places.release(places)


class ServerSupervisor:
    def __init__(self, launch: Callable[[], ServerProcess], width: int, first: ServerProcess | None = None) -> None:
        """`width` is how many calls may be under way at once."""
        self._launch = launch
        self._gate = _Gate(width)
        self._threaded = width > 1
        self._current = first
        self._retired = list[ServerProcess]()
        self._changing = threading.RLock()
        self._closed = False

    def run(self, action: Callable[[ServerProcess], T], home: ServerProcess | None = None) -> T:
        """Do `action`, in `home` if that still lives. It may be done again, in another process."""
        crowded = False
        if self._threaded:
            with self._gate.entered(alone=False):
                process = self._choose(home)
                process.threaded, started = True, process.clocks()
                try:
                    return action(process)
                except NeedsMainThreadError:
                    self._threaded = False
                except HungError:
                    if process.is_frozen():
                        process.kill()
                    else:
                        self._retire(process)
                        crowded = process.was_busy(started)
                        home = None
                        if not crowded:
                            raise
                except DiedError:
                    pass
        # Any of the calls that were under way may have been the cause. Alone, only that one fails again.
        with self.alone(home) as process:
            result = action(process)
        if crowded:  # It only ran out of time because calls that compute share one core, so threads gain nothing.
            self._threaded = False
        return result

    @contextmanager
    def alone(self, home: ServerProcess | None = None) -> Iterator[ServerProcess]:
        """A process for calls on its main thread, with no others under way."""
        with self._gate.entered(alone=True):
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
