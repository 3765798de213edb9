"""The plane's own calls: to its public URL and to the hub. No spec chooses their host."""

import ipaddress
from urllib.parse import urlsplit

import httpx

from flash.server.plane import Plane

CALL_SECONDS = 10
_PRIVATE_NAMES = (".local", ".internal", ".lan", ".home.arpa")


def client_for(plane: Plane, url: str, token: str | None = None) -> httpx.Client:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        transport=plane.transport, timeout=CALL_SECONDS, headers=headers, trust_env=reach_of(url) != "loopback"
    )


def reach_of(url: str) -> str:
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if host.rpartition(".")[2] == "localhost":
            return "loopback"
        return "private" if "." not in host or host.endswith(_PRIVATE_NAMES) else "public"
    return "loopback" if address.is_loopback or address.is_unspecified else "public" if address.is_global else "private"
