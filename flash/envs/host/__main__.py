"""`python -m flash.envs.host FD`: answers the calls of `flash.envs.process`."""

import inspect
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from flash.core.errors import InputError
from flash.envs.host import calling
from flash.envs.host.calls import Calls

MOST_THREADS = 4096  # The caller limits how many calls are under way, but a hung one keeps its thread.
_AT_ONCE = ("ping", "drop")


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._calls, self._pool = Calls(), ThreadPoolExecutor(MOST_THREADS)
        self._for_main_thread: SimpleQueue[list[Any]] = SimpleQueue()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._answer(*self._for_main_thread.get())

    def _listen(self) -> None:
        try:
            while True:
                number, name, arguments, threaded = request = json.loads(self._connection.recv_bytes())
                if name in _AT_ONCE:
                    self._answer(number, name, arguments, False)
                elif threaded:
                    self._pool.submit(self._answer, *request)
                else:
                    self._for_main_thread.put(request)
        finally:
            os._exit(0)  # The caller is gone; a call that hangs must not keep this process alive.

    def _answer(self, number: int | None, name: str, arguments: list[Any], threaded: bool) -> None:
        try:
            result = getattr(self._calls, name)(*arguments)
            if inspect.isgenerator(result):
                for item in result:  # None only shows that the work goes on.
                    self._send(_encode({"id": number} if item is None else {"id": number, "result": item}))
                reply = _encode({"id": number, "last": True})
            else:
                reply = _encode({"id": number, "last": True, "result": result})
        except BaseException as error:  # sys.exit() in a user's code is an error like any other.
            reply = _encode({"id": number, "error": calling.describe(error)})
        if threaded and calling.needs_main_thread.is_set():
            reply = _encode({"id": number, "needs_main_thread": True})
        if number is not None:
            self._send(reply)

    def _send(self, data: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(data)


def _encode(reply: dict[str, Any]) -> bytes:
    try:
        return _ENCODER.encode(reply).encode()
    except UnicodeEncodeError:
        raise InputError("a text holds half of a surrogate pair, as a cut-off emoji does") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"the environment gave something that JSON cannot hold: {error}") from None


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)

if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the caller, which then ends this process.
    calling.watch_for_signals()
    Server(Connection(descriptor)).serve()
