"""A World on a loopback port, for a real worker to dial, with a gate at which the test can hold up its requests."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from starlette.responses import JSONResponse

from flash.client.worker import WorkerClient
from flash.common.workspace import Workspace
from flash.worker.attempt import AttemptRunner


class FaultyServer:
    def __init__(self, world):
        self.world = world
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.requests = []
        self.gate = lambda method: None
        """It may give a status to answer with, or "lose" to have the server's own answer replaced by a 502."""
        config = uvicorn.Config(self._app, interface="asgi3", lifespan="off", log_config=None)
        self._server = uvicorn.Server(config)
        self._threads = ThreadPoolExecutor()
        self._thread = threading.Thread(target=self._server.run, args=[[self._listener]], daemon=True)
        self._thread.start()

    def close(self):
        self._server.should_exit = True
        self._thread.join()
        self._threads.shutdown(wait=False)

    def client(self, patience=60):
        """For the attempt that is next."""
        self.world.worker()
        (order,) = self.world.machines.up.values()
        return WorkerClient(self.url, order.variables["FLASH_WORKER_TOKEN"], patience)

    def work(self, folder, stall_seconds=600, patience=60):
        """The next attempt, under way in a thread."""
        folder.mkdir(exist_ok=True)
        return self._threads.submit(AttemptRunner(self.client(patience), Workspace(folder), stall_seconds).run)

    async def _app(self, scope, receive, send):
        async def lose(_):
            pass

        self.requests.append((scope["method"], fate := self.gate(scope["method"])))
        if fate in (None, "lose"):
            await self.world.app(scope, receive, lose if fate else send)
        if fate:
            status, code = {"lose": (502, "internal"), 503: (503, "unavailable"), 507: (507, "storage")}[fate]
            await JSONResponse({"detail": f"the gate says {code}", "code": code}, status)(scope, receive, send)
