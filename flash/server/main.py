"""`flash-server`: a server that others reach over the network. It stays up until it is stopped."""

import argparse
import logging
import os
import socket
import sys
from functools import partial
from typing import TYPE_CHECKING

from flash.common.addresses import align_proxy_variables
from flash.common.embedded_server import ServerFiles
from flash.common.settings import Settings
from flash.core.accounts import OPERATORS, Scope
from flash.core.errors import FlashError

if TYPE_CHECKING:
    from flash.server.control_plane import ControlPlane

logger = logging.getLogger("flash.server")


def argument_parser() -> argparse.ArgumentParser:
    """The options of `flash-server`."""
    parser = argparse.ArgumentParser(
        "flash-server", description="Run a shared server. docs/reference/settings.md has its settings."
    )
    host = os.environ.get("FLASH_SERVER_HOST") or "127.0.0.1"
    port = os.environ.get("FLASH_SERVER_PORT") or "8080"
    parser.add_argument("--host", default=host, help="where to listen (FLASH_SERVER_HOST, or 127.0.0.1)")
    parser.add_argument("--port", default=port, type=int, help="the port (FLASH_SERVER_PORT, or 8080)")
    parser.add_argument("--new-admin-key", action="store_true", help="print another operator's key, and exit")
    parser.add_argument("--new-secret-key", action="store_true", help="start although the old FLASH_SECRET_KEY is lost")
    return parser


def main() -> None:
    """The entry point of `flash-server`."""
    arguments = argument_parser().parse_args()
    align_proxy_variables()
    try:
        from flash.server.http_server import run_plane
    except ModuleNotFoundError as error:
        sys.exit(f"flash-server needs {error.name}; install Flash again")
    action = _print_new_key if arguments.new_admin_key else partial(_serve, arguments)
    run_plane(action, shared=True, alone=not arguments.new_admin_key)


def _serve(arguments: argparse.Namespace, settings: Settings, _: ServerFiles) -> None:
    from flash.server.http_server import HttpServer
    from flash.server.startup.open_plane import open_plane

    host = arguments.host
    port = arguments.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise FlashError(f"cannot listen on {host}, port {port}: {error}") from None
    own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{own}]' if ':' in own else own}:{listener.getsockname()[1]}"
    plane = open_plane(settings, url, settings.api_key or "", shared=True, new_secret_key=arguments.new_secret_key)
    server = HttpServer(plane)
    key = None if settings.api_key else _issue(plane, "first admin key", only_first=True)
    if key:
        print(f"The first admin key, shown only this once: {key}", flush=True)  # Not logged, since logs are collected.
    where = "PostgreSQL" if settings.database_url else settings.data_dir
    providers = ", ".join(plane.default_providers) or "none"
    logger.info("Flash is serving at %s, from %s. Default providers: %s", url, where, providers)
    server.serve_on(listener)


def _print_new_key(settings: Settings, _: ServerFiles) -> None:
    from flash.server.startup.open_plane import open_plane

    if not settings.database_url and not (settings.data_dir / "flash.db").exists():
        raise FlashError(
            f"there is no server in {settings.data_dir}; set FLASH_DATA_DIR or FLASH_DATABASE_URL as for it"
        )
    print(_issue(open_plane(settings, "", "", shared=True), "from flash-server --new-admin-key"))


def _issue(plane: "ControlPlane", name: str, only_first: bool = False) -> str | None:
    from flash.server.accounts import keys

    with plane.sessions.begin() as session:
        keys.find_org(session, OPERATORS, lock=True)  # Replicas may start at the same moment.
        if only_first and keys.has_admin_key(session, OPERATORS):
            return None
        return keys.issue_key(session, OPERATORS, name, Scope.ADMIN, plane.clock()).key


if __name__ == "__main__":
    main()
