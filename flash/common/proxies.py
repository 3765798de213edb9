"""Makes every library in a process read the proxy variables alike."""

import os
import re
from urllib.request import getproxies_environment

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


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
