"""`python -m flash.envs.server SOCKET_FD COUNTER_FD`: answers the calls of `flash.envs.client.process`."""

import inspect
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from flash.core.errors import InputError
from flash.core.wording import HALF_A_PAIR
from flash.data.formats.images import image_to_json
from flash.envs.server import OUT_OF_MEMORY_STATUS
from flash.envs.server.handlers import Handlers
from flash.envs.server.user_code import after_the_loop, describe, needs_main_thread, watch_for_signals

MAX_THREADS = 4096  # The caller limits how many calls are under way, but a hung one keeps its thread.
BATCH_SECONDS = 0.01
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=image_to_json)


class EnvironmentServer:
    """Reads requests, a line of JSON each, and answers them in a thread pool or on the main thread."""

    def __init__(self, connection: socket.socket, counter: mmap.mmap) -> None:
        self._connection = connection
        self._counter = counter
        self._sending = threading.Lock()
        self._handlers = Handlers()
        self._pool = ThreadPoolExecutor(MAX_THREADS)
        self._for_main_thread: SimpleQueue[list[Any]] = SimpleQueue()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._answer(self._for_main_thread.get())

    def _listen(self) -> None:
        try:
            for line in self._connection.makefile("rb"):
                request = json.loads(line)
                _, name, _, threaded = request
                if name == "ping":
                    after_the_loop(partial(self._answer, request))
                elif name == "drop":
                    self._answer(request)
                elif threaded:
                    self._pool.submit(self._answer, request)
                else:
                    self._for_main_thread.put(request)
        finally:
            os._exit(0)  # The caller is gone; a call that hangs must not keep this process alive.

    def _answer(self, request: list[Any]) -> None:
        number, name, arguments, threaded = request
        try:
            result = getattr(self._handlers, name)(*arguments)
            rest = self._stream(number, result) if inspect.isgenerator(result) else [result]
            reply = _encode({"id": number, "last": True, "results": rest})
        except MemoryError:  # What it has leaked stays, so only a new process can go on.
            os._exit(OUT_OF_MEMORY_STATUS)
        except BaseException as error:  # sys.exit() in a user's code is an error like any other.
            reply = _encode({"id": number, "error": describe(error)})
        if threaded and name != "ping" and needs_main_thread.is_set():
            reply = _encode({"id": number, "needs_main_thread": True})
        if number is not None:
            self._send(reply)

    def _stream(self, number: int | None, results: Iterator[Any]) -> list[Any]:
        """Sends them in batches, and returns those that are left. None only shows that the work goes on."""
        batch = []
        made = 0
        sent_at = time.monotonic()
        self._counter[:] = bytes(8)
        for result in results:
            if result is not None:
                batch.append(result)
                made += 1
                self._counter[:] = made.to_bytes(8)
            if time.monotonic() - sent_at > BATCH_SECONDS:
                self._send(_encode({"id": number, "results": batch}))
                batch = []
                sent_at = time.monotonic()
        return batch

    def _send(self, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(data)


def _encode(reply: dict[str, Any]) -> bytes:
    try:
        return _ENCODER.encode(reply).encode() + b"\n"
    except UnicodeEncodeError:
        raise InputError(HALF_A_PAIR) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"the environment gave something that JSON cannot hold: {error}") from None


if __name__ == "__main__":
    descriptor, shared = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the caller, which then ends this process.
    watch_for_signals()
    EnvironmentServer(socket.socket(fileno=descriptor), mmap.mmap(shared, 8)).serve()
