"""From where a URL's host can be reached, judged by its name alone."""

import ipaddress
from urllib.parse import urlsplit

_PRIVATE_NAMES = (".local", ".internal", ".lan", ".home.arpa")


def reach_of(url: str) -> str:
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if host.rpartition(".")[2] == "localhost":
            return "loopback"
        return "private" if "." not in host or host.endswith(_PRIVATE_NAMES) else "public"
    return "loopback" if address.is_loopback or address.is_unspecified else "public" if address.is_global else "private"
