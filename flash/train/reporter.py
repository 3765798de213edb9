"""The trainer's line to its worker."""

import threading
import time
from collections.abc import Callable

from flash.core.events import Event, Log, Progress

TICK_SECONDS = 2.0


class Reporter:
    """Sends logs, progress and other events."""

    def __init__(self, send: Callable[[Event], None]) -> None:
        self._send = send
        self._sending = threading.Lock()
        self._progress = Progress(phase="starting")
        self._sent_at = 0.0
        self._detail = ""
        self._said: set[str] = set()

    def send(self, event: Event) -> None:
        with self._sending:  # Checkpoints are told from another thread.
            self._send(event)

    def info(self, text: str) -> None:
        self.send(Log(text=text))

    def detail(self, text: str) -> None:
        self.send(Log(level="detail", text=text))

    def warn(self, text: str) -> None:
        self.send(Log(level="warning", text=text))

    def warn_once(self, text: str) -> None:
        self._once(Log(level="warning", text=text))

    def inform_once(self, text: str) -> None:
        self._once(Log(text=text))

    def _once(self, line: Log) -> None:
        if line.text not in self._said:
            self._said.add(line.text)
            self.send(line)

    def progress(self, phase: str, done: int = 0, total: int = 0, detail: str = "") -> None:
        self._progress = Progress(phase=phase, done=done, total=total, detail=detail)
        self._sent_at = time.monotonic()
        self.send(self._progress)

    def tick(self, detail: str | None = None) -> None:
        """Show that work is going on, so that a long step is not taken for a hang."""
        self._detail = self._detail if detail is None else detail
        if time.monotonic() - self._sent_at > TICK_SECONDS:
            self._sent_at = time.monotonic()
            self.send(self._progress.model_copy(update={"detail": self._detail}))
