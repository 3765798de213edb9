"""Serves the control plane over HTTP, with its reconciler, until a signal or idleness ends it."""

import gc
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Final

import anyio
import uvicorn
from filelock import FileLock, Timeout
from starlette.types import Receive, Scope, Send

from flash.common.embedded_server import ServerFiles
from flash.common.settings import Settings, load_settings
from flash.common.tunnel import MESSAGE_BYTES
from flash.core.errors import FlashError
from flash.server.api.app import create_app
from flash.server.api.errors import error_response
from flash.server.control_plane import ControlPlane
from flash.server.logs import set_up_logs
from flash.server.reconciler.leader_election import lead
from flash.server.reconciler.loop import TICK_SECONDS, Reconciler

# Each upload takes one for as long as it lasts.
THREADS = 200
# How long requests that are under way get at a shutdown.
DRAIN_SECONDS = 5
SHARED_DRAIN_SECONDS = 20
_WORKER_ROUTES = "/v1/worker/"
_WS: Final = "websockets-sansio"

logger = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    """Uvicorn, with the reconciler's thread and a graceful shutdown of the tunnels."""

    def __init__(self, plane: ControlPlane, hosts: list[str] | None = None, idle_seconds: float | None = None) -> None:
        """It answers only under the names in `hosts`, if given, and exits when it has been idle that long."""
        self._plane = plane
        self._app = create_app(plane, hosts)
        self._idle_seconds = idle_seconds
        self._busy_at = time.monotonic()
        self._drain_seconds = SHARED_DRAIN_SECONDS if plane.shared else DRAIN_SECONDS
        config = uvicorn.Config(self._answer, interface="asgi3", log_config=None, access_log=False, ws=_WS)
        config.ws_per_message_deflate = False
        config.ws_max_size = MESSAGE_BYTES
        config.timeout_graceful_shutdown = self._drain_seconds
        config.timeout_keep_alive = 75  # Longer than a worker's pace, and than a proxy's minute.
        config.proxy_headers = False  # Nothing goes by the caller's address.
        super().__init__(config)

    def serve_on(self, listener: socket.socket) -> None:
        forwarded = socket.create_server(("127.0.0.1", 0))
        self._plane.forwards.port = forwarded.getsockname()[1]
        for one in (listener, forwarded):
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small answer waits 40 ms.
        for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises the signal again when it has stopped.
            signal.signal(number, self.handle_exit)
        gc.freeze()  # Or every full collection would walk the libraries, and hold up all requests meanwhile.
        gc.set_threshold(10_000, 10, 100)
        sys.setswitchinterval(0.001)  # A request waits this long for a busy thread after each call to the database.
        leader = threading.Thread(target=lead, args=[self._plane, self._plane.stopping], daemon=True)
        leader.start()
        if self._idle_seconds:
            threading.Thread(target=self._exit_when_idle, args=[self._idle_seconds], daemon=True).start()
        try:
            self.run([listener, forwarded])
        finally:
            self._plane.stopping.set()
            leader.join()
            logger.info("stopped")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn would close the workers' tunnels first, and with them every answer that is under way."""
        began = time.monotonic()
        for server in self.servers:
            server.close()
        await self._app.state.tunnels.drain(self._drain_seconds)
        self.config.timeout_graceful_shutdown = max(1, round(self._drain_seconds - (time.monotonic() - began)))
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._plane.stopping.set()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._busy_at = time.monotonic()
        is_forwarded = scope.get("server") == ("127.0.0.1", self._plane.forwards.port)
        if is_forwarded and not scope["path"].startswith(_WORKER_ROUTES):
            return await error_response("not_found", "a forward reaches only the worker's routes")(scope, receive, send)
        given = set(scope)
        if scope["type"] == "lifespan":
            anyio.to_thread.current_default_thread_limiter().total_tokens = THREADS
        await self._app(scope, receive, send)
        # An idle connection keeps its last scope. What the routes hung on it would be walked by each collection.
        for key in scope.keys() - given:
            del scope[key]

    def _exit_when_idle(self, seconds: float) -> None:
        reconciler = Reconciler(self._plane)
        while not self._plane.stopping.wait(TICK_SECONDS):
            if time.monotonic() - self._busy_at <= seconds / 2:
                continue
            if self.server_state.tasks or reconciler.has_work():
                self._busy_at = time.monotonic()
            self.should_exit |= time.monotonic() - self._busy_at > seconds


def run_plane(run: Callable[[Settings, ServerFiles], None], shared: bool, alone: bool = True) -> None:
    """Calls `run` with the settings. With `alone`, no other control plane may have the same SQLite file."""
    try:
        settings = load_settings()
        set_up_logs(settings, shared)
        files = ServerFiles(settings.data_dir)
        files.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(files.lock, timeout=5) if alone and not (shared and settings.database_url) else nullcontext():
            run(settings, files)
    except Timeout:
        sys.exit("a control plane is already running on this data folder")
    except (FlashError, OSError) as error:
        sys.exit(str(error))
