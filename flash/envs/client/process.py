"""An environment server's process, seen from outside. Calls may come from many threads at once."""

import contextlib
import json
import mmap
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from flash.common.processes import KILL_SECONDS
from flash.common.secrets import mask
from flash.common.supervisor import supervised
from flash.core.errors import InputError
from flash.envs.server import OUT_OF_MEMORY_STATUS, PACKAGES_VARIABLE

PING_SECONDS = 2
BUSY_PERCENT = 30
_PASSED_VARIABLES = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TZ", "PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
)


class HungError(InputError):
    """A call passed its time limit."""


class DiedError(InputError):
    """The process ended with a call under way."""


class NeedsMainThreadError(InputError):
    """The code that was called uses signals, or something else that is tied to the main thread."""


class ServerProcess:
    """Starts an environment server and calls it. The libraries in `packages` come before those beside Flash."""

    def __init__(self, name: str, folder: Path, packages: Path | None, secrets: Mapping[str, str]) -> None:
        self._name = name
        self._secrets = secrets
        self.threaded = False
        """Whether calls run side by side, or in turn on its main thread."""
        self.episodes: set[int] = set()
        """The keys of the episodes whose state it holds."""
        self.ended = False
        self._waiting: dict[int, SimpleQueue[dict[str, Any] | None]] = {}
        self._numbers = count()
        self._outbox = SimpleQueue[list[Any] | None]()
        self._connection, theirs = socket.socketpair()
        variables = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
        if packages:
            variables[PACKAGES_VARIABLE] = str(packages)
        paths = {}
        for variable, first in (("PYTHONPATH", packages), ("PATH", packages and packages / "bin")):
            if first:
                paths[variable] = os.pathsep.join(filter(None, [str(first), variables.get(variable)]))
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(8)
            self._counter = mmap.mmap(shared.fileno(), 8)
            descriptors = [theirs.fileno(), shared.fileno()]
            command = [sys.executable, "-P", "-u", "-m", "flash.envs.server", *map(str, descriptors)]
            self._process = subprocess.Popen(
                supervised(command, descriptors, paths),
                pass_fds=descriptors,
                # A fixed hash seed keeps rows that were built from sets in the same order after a restart.
                env={**variables, **secrets, "PYTHONHASHSEED": "0"},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=2,  # What the environment prints must not get into --json output.
            )
        for job in (self._listen, self._send):
            threading.Thread(target=job, daemon=True).start()

    def call(self, seconds: float, name: str, *arguments: Any) -> Any:
        (result,) = self.stream(seconds, name, *arguments)
        return result

    def stream(self, seconds: float, name: str, *arguments: Any) -> Iterator[Any]:
        """The results of a call that has several. The limit holds for each."""
        number = next(self._numbers)
        replies = self._waiting[number] = SimpleQueue()
        try:
            self._outbox.put([number, name, arguments, self.threaded])
            while True:
                reply = None if self.ended and replies.empty() else replies.get(timeout=seconds)
                if reply is None:
                    status = self._process.wait()
                    how = "ran out of memory" if status == OUT_OF_MEMORY_STATUS else f"died (exit status {status})"
                    raise DiedError(f"the process running {self._name} {how}")
                if "needs_main_thread" in reply:
                    raise NeedsMainThreadError(f"{self._name} works only on the main thread")
                if "error" in reply:
                    raise InputError(self.masked(reply["error"]))
                yield from reply["results"]
                if "last" in reply:
                    return
        except Empty:
            raise HungError(f"{self._name} did not answer within {seconds:g} s") from None
        finally:
            del self._waiting[number]

    @property
    def streamed(self) -> int:
        """How many results the last stream had made. They are sent in batches, so a hang or a crash loses some."""
        return int.from_bytes(self._counter[:])

    def tell(self, name: str, *arguments: Any) -> None:
        """A call whose result is not waited for."""
        self._outbox.put([None, name, arguments, False])

    def masked(self, text: str) -> str:
        return mask(text, self._secrets.values())

    def is_frozen(self) -> bool:
        """Whether nothing in it can run, as when one call keeps the GIL."""
        try:
            self.call(PING_SECONDS, "ping")
        except (HungError, DiedError):
            return True
        return False

    def clocks(self) -> tuple[float, float]:
        """The time, and the seconds for which it has computed."""
        try:
            return time.monotonic(), sum(self._server.cpu_times()[:2])
        except (psutil.Error, ValueError):
            return time.monotonic(), 0

    @cached_property
    def _server(self) -> psutil.Process:
        """The supervisor's oldest child. Any others are orphans that it has adopted."""
        return min(psutil.Process(self._process.pid).children(), key=psutil.Process.create_time)

    def was_busy(self, since: tuple[float, float]) -> bool:
        """Whether it has been computing, rather than waiting. It may have just finished, so a look now cannot tell."""
        now, computed = self.clocks()
        return 100 * (computed - since[1]) > BUSY_PERCENT * (now - since[0])

    def kill(self) -> None:
        """End it, with all that it has started."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_SECONDS)
        self._process.kill()
        self._process.wait()
        self.ended = True

    def _send(self) -> None:
        """In a thread of its own, because a frozen process stops reading, and callers must keep their time limits."""
        while request := self._outbox.get():
            with contextlib.suppress(OSError):  # If it has died, the listener says so.
                self._connection.sendall(json.dumps(request).encode() + b"\n")
        self._connection.close()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for reply in self._received():
                if waiting := self._waiting.get(reply["id"]):
                    waiting.put(reply)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)  # So that its own exit status is reported.
        self.kill()
        self._outbox.put(None)
        for waiting in list(self._waiting.values()):
            waiting.put(None)

    def _received(self) -> Iterator[dict[str, Any]]:
        """The replies, a line of JSON each, as they come."""
        incoming = select.poll()
        unread = bytearray()
        incoming.register(self._connection, select.POLLIN)
        # A child that it forked may hold the connection open after its death.
        while True:
            if incoming.poll(500):
                block = self._connection.recv(2**20)
                if not block:
                    return
                unread += block
                if b"\n" in block:
                    lines, _, unread = unread.rpartition(b"\n")
                    yield from json.loads(b"[" + lines.replace(b"\n", b",") + b"]")
            elif self._process.poll() is not None:
                return
