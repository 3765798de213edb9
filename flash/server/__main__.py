"""`python -m flash.server`: the embedded plane. Loopback only, SQLite and files, and it exits when idle."""

import logging
import os
import secrets
import socket
import sys
import threading
import time

import uvicorn
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from filelock import FileLock, Timeout
from sqlalchemy.orm import sessionmaker
from starlette.types import Receive, Scope, Send

from flash.core.embedded import Address, PlaneFiles, fingerprint
from flash.core.errors import FlashError
from flash.core.settings import Settings, load_settings
from flash.providers.local import BridgedProvider as LocalProvider
from flash.server.app import create_app
from flash.server.artifacts import ArtifactStore
from flash.server.database import migrate, open_sqlite
from flash.server.plane import Plane
from flash.server.reconciler import Reconciler

TICK_SECONDS = 0.25

logger = logging.getLogger("flash.server")


class EmbeddedServer:
    def __init__(self, plane: Plane, idle_seconds: float) -> None:
        # The Host check keeps a web page from reaching the plane through a name that resolves to loopback.
        self._app = TrustedHostMiddleware(create_app(plane), allowed_hosts=["127.0.0.1", "localhost"])
        self._reconciler, self._idle_seconds = Reconciler(plane), idle_seconds
        self._busy_at = time.monotonic()
        config = uvicorn.Config(self, log_level="warning", timeout_graceful_shutdown=5)
        self._server = uvicorn.Server(config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._busy_at = time.monotonic()
        await self._app(scope, receive, send)

    def serve(self, listener: socket.socket) -> None:
        threading.Thread(target=self._reconcile, daemon=True).start()
        self._server.run([listener])

    def _reconcile(self) -> None:
        while not self._server.should_exit:
            try:
                self._reconciler.tick()
                if self._reconciler.has_work():
                    self._busy_at = time.monotonic()
            except Exception:
                logger.exception("reconciling failed; trying again")
                time.sleep(5)
            if time.monotonic() - self._busy_at > self._idle_seconds:
                self._server.should_exit = True
            time.sleep(TICK_SECONDS)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small answer waits 40 ms.
    return listener


def _run(settings: Settings, files: PlaneFiles) -> None:
    engine = open_sqlite(settings.data_dir / "flash.db")
    migrate(engine)
    last = files.read()
    listener = _listen(last.port if last else 0)
    key = last.api_key if last else f"flash_{secrets.token_urlsafe(32)}"
    address = Address(port=listener.getsockname()[1], api_key=key, pid=os.getpid(), fingerprint=fingerprint())
    artifacts = ArtifactStore(str(settings.data_dir / "artifacts"))
    plane = Plane(address.url, key, sessionmaker(engine), artifacts, LocalProvider(settings))
    server = EmbeddedServer(plane, settings.idle_seconds)
    files.write(address)
    server.serve(listener)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        settings = load_settings()
        files = PlaneFiles(settings.data_dir)
        with FileLock(files.lock, timeout=5):
            _run(settings, files)
    except Timeout:
        sys.exit("a control plane is already running on this data folder")
    except FlashError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
