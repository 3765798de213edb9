"""Serves a plane over HTTP, with its reconciler, and sees that it is the only one on its data folder."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from filelock import FileLock, Timeout
from starlette.types import Receive, Scope, Send

from flash.core.embedded import PlaneFiles
from flash.core.errors import FlashError
from flash.core.settings import Settings, load_settings
from flash.server.app import create_app
from flash.server.plane import Plane
from flash.server.reconciler import TICK_SECONDS, Reconciler


class Server:
    def __init__(self, plane: Plane, hosts: list[str] | None = None, idle_seconds: float | None = None) -> None:
        """It answers only under the names in `hosts`, if given, and exits when it has been idle that long."""
        self._app = TrustedHostMiddleware(create_app(plane), allowed_hosts=hosts)
        self._reconciler, self._idle_seconds = Reconciler(plane), idle_seconds
        self._busy_at, self._stop = time.monotonic(), threading.Event()
        config = uvicorn.Config(self, log_level="warning", timeout_graceful_shutdown=5)
        self._server = uvicorn.Server(config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._busy_at = time.monotonic()
        await self._app(scope, receive, send)

    def serve(self, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small answer waits 40 ms.
        self._reconciler.start(self._stop)
        if self._idle_seconds:
            threading.Thread(target=self._exit_when_idle, args=[self._idle_seconds], daemon=True).start()
        try:
            self._server.run([listener])
        finally:
            self._stop.set()

    def _exit_when_idle(self, seconds: float) -> None:
        while not self._stop.wait(TICK_SECONDS):
            if time.monotonic() - self._busy_at <= seconds / 2:
                continue
            if self._reconciler.has_work():
                self._busy_at = time.monotonic()
            self._server.should_exit |= time.monotonic() - self._busy_at > seconds


def run_alone(run: Callable[[Settings, PlaneFiles], None]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        settings = load_settings()
        files = PlaneFiles(settings.data_dir)
        files.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(files.lock, timeout=5):
            run(settings, files)
    except Timeout:
        sys.exit("a control plane is already running on this data folder")
    except (FlashError, OSError) as error:
        sys.exit(str(error))
