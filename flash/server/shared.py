"""`flash-server`: a plane that others reach over the network. It stays up until it is stopped."""

import argparse
import os
import socket
import sys
from functools import partial

from flash.core.embedded import PlaneFiles
from flash.core.errors import FlashError
from flash.core.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser("flash-server", description="Serve a shared plane. Its key is FLASH_API_KEY.")
    host, port = os.environ.get("FLASH_SERVER_HOST") or "127.0.0.1", os.environ.get("FLASH_SERVER_PORT") or "8080"
    parser.add_argument("--host", default=host, help="where to listen (FLASH_SERVER_HOST, or 127.0.0.1)")
    parser.add_argument("--port", default=port, type=int, help="the port (FLASH_SERVER_PORT, or 8080)")
    arguments = parser.parse_args()
    try:
        from flash.server.serving import run_alone
    except ModuleNotFoundError as error:
        sys.exit(f"flash-server needs {error.name}; install Flash again with its [server] extra")
    run_alone(partial(_run, arguments.host, arguments.port))


def _run(host: str, port: int, settings: Settings, _: PlaneFiles) -> None:
    from flash.server.opening import open_plane
    from flash.server.serving import Server

    if not settings.api_key:
        raise FlashError("FLASH_API_KEY is not set; it is the key that this plane's users must give")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise FlashError(f"cannot listen on {host}, port {port}: {error}") from None
    own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{own}]' if ':' in own else own}:{listener.getsockname()[1]}"
    plane = open_plane(settings, url, settings.api_key, shared=True)
    providers = ", ".join(plane.default_providers) or "none"
    print(f"Flash is serving at {url}, from {settings.data_dir}. Default providers: {providers}", file=sys.stderr)
    Server(plane).serve(listener)


if __name__ == "__main__":
    main()
