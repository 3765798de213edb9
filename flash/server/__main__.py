"""`python -m flash.server`: the embedded server. Loopback only, SQLite and files, and it exits when idle."""

import os
import secrets
import socket
from urllib.parse import urlsplit

from flash import __version__
from flash.common.caches import share_rows
from flash.common.embedded_server import Address, ServerFiles, fingerprint, key_digests, renting_variables
from flash.common.settings import Settings
from flash.server.http_server import HttpServer, run_plane
from flash.server.startup.open_plane import open_plane


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


def _run(settings: Settings, files: ServerFiles) -> None:
    share_rows(settings.data_dir)
    last = files.read()
    listener = _listen(last.port if last else 0)
    address = Address(
        port=listener.getsockname()[1],
        api_key=last.api_key if last else f"flash_{secrets.token_urlsafe(32)}",
        pid=os.getpid(),
        fingerprint=fingerprint(),
        renting=renting_variables(),
        key_digests=key_digests(),
        version=__version__,
    )
    plane = open_plane(settings, address.url, address.api_key, shared=False)
    # The Host check keeps a web page from reaching the server through a name that resolves to loopback.
    hosts = ["127.0.0.1", "localhost", *filter(None, [urlsplit(settings.public_url or "").hostname])]
    server = HttpServer(plane, hosts, settings.idle_seconds)
    files.write(address)
    server.serve_on(listener)


if __name__ == "__main__":
    run_plane(_run, shared=False)
