"""A World behind a real port, whose network the test can spoil, and the command run in this process."""

import io
import json
import socket
import threading
from types import SimpleNamespace

import uvicorn

from flash.cli.main import app
from flash.core.errors import FlashError
from tests.support.harness.command import wait_until


class ServedWorld:
    def __init__(self, world, **tls):
        self.world = world
        self.requests = []
        self._faults = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        config = uvicorn.Config(self._answer, interface="asgi3", lifespan="off", log_config=None, **tls)
        config.ws = "websockets-sansio"
        config.timeout_graceful_shutdown = 1
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    def spoil(self, request, *faults):
        """For the next requests that hold these words, one each.

        A status is answered in the server's stead, with its headers if in a pair. `("cut", n)` breaks the connection
        after n bytes of the server's own answer, and None lets a request pass.
        """
        self._faults += [(request.split(), fault) for fault in faults]

    def seen(self, request):
        return [one for one in self.requests if all(word in one.line for word in request.split())]

    async def _answer(self, scope, receive, send):
        line = f"{scope.get('method', 'LINK')} {scope['path']}?{scope['query_string'].decode()}"
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        self.requests.append(SimpleNamespace(line=line, headers=headers))
        due = next((n for n, (words, _) in enumerate(self._faults) if all(word in line for word in words)), None)
        fault = None if due is None else self._faults.pop(due)[1]
        kind, detail = fault if isinstance(fault, tuple) else (fault, {})
        if kind is None:
            return await self.world.app(scope, receive, send)
        if kind != "cut":
            own = [(name.encode(), value.encode()) for name, value in detail.items()]
            await send({"type": "http.response.start", "status": kind, "headers": own})
            return await send({"type": "http.response.body", "body": b"from a proxy"})

        async def send_some(message):
            nonlocal detail
            body = message.get("body", b"")
            if len(body) > detail:
                await send(message | {"body": body[:detail], "more_body": True})
                raise ConnectionAbortedError
            detail -= len(body)
            await send(message)

        await self.world.app(scope, receive, send_some)


class Command:
    """As `tests.support.harness.command.Flash`, without the seconds that a process takes to start."""

    def __init__(self, capsys, monkeypatch):
        self._capsys = capsys
        self._monkeypatch = monkeypatch

    def __call__(self, *arguments, code=0, stdin=""):
        self._monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        self._capsys.readouterr()
        try:
            app(list(map(str, arguments)), prog_name="flash")
        except SystemExit as ending:
            status = ending.code
            error = ""
        except FlashError as failure:
            status = 1
            error = str(failure)
        out, err = self._capsys.readouterr()
        assert status == code, out + err + error
        return SimpleNamespace(stdout=out, stderr=err + error)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)
