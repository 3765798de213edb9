"""The proxy variables, and from where a URL's host can be reached, judged by its name alone."""

import ipaddress
import os
import re
from typing import Literal
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PRIVATE_NAMES = (".local", ".internal", ".lan", ".home.arpa")


def align_proxy_variables() -> None:
    """For the start of Flash's own processes, whose children inherit the result.

    websockets, W&B and Kubernetes do not read ALL_PROXY, and no library spares loopback unless NO_PROXY names it.
    """
    proxies = getproxies_environment()
    spared = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    for scheme in ("all", "http", "https"):
        if url := proxies.get(scheme) or proxies.get("all"):
            # Desktops write `socks://`, which httpx refuses. With the `h`, the proxy looks up names for all of them.
            _set(f"{scheme}_proxy", re.sub(r"^socks5?://", "socks5h://", url))
    if proxies and "*" not in spared:
        _set("no_proxy", ",".join(dict.fromkeys([*spared, *_LOOPBACK])))


def _set(name: str, value: str) -> None:
    os.environ[name] = os.environ[name.upper()] = value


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
