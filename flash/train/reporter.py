"""The trainer's line to its worker."""

import threading
import time
from collections.abc import Callable

from flash.core.events import Event, Log, Progress

TICK_SECONDS = 2.0


class Reporter:
    def __init__(self, send: Callable[[Event], None]) -> None:
        self._send, self._sending = send, threading.Lock()
        self._progress, self._sent_at, self._detail = Progress(phase="starting"), 0.0, ""
        self._warned: set[str] = set()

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
        if text not in self._warned:
            self._warned.add(text)
            self.warn(text)

    def progress(self, phase: str, done: int = 0, total: int = 0) -> None:
        self._progress, self._sent_at = Progress(phase=phase, done=done, total=total), time.monotonic()
        self.send(self._progress)

    def tick(self, detail: str | None = None) -> None:
        """Show that work is going on, so that a long step is not taken for a hang."""
        self._detail = self._detail if detail is None else detail
        if time.monotonic() - self._sent_at > TICK_SECONDS:
            self._sent_at = time.monotonic()
            self.send(self._progress.model_copy(update={"detail": self._detail}))
