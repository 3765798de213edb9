"""From where a URL's host can be reached, judged by its name alone."""

import ipaddress
from typing import Literal
from urllib.parse import urlsplit

_PRIVATE_NAMES = (".local", ".internal", ".lan", ".home.arpa")


def reach_of(url: str) -> Literal["loopback", "private", "public"]:
    """Whether it is on this machine, on a private network, or on the internet."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if host.rpartition(".")[2] == "localhost":
            return "loopback"
        return "private" if "." not in host or host.endswith(_PRIVATE_NAMES) else "public"
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    return "public" if address.is_global else "private"


def is_loopback(url: str) -> bool:
    """Whether it is on this machine."""
    return reach_of(url) == "loopback"
