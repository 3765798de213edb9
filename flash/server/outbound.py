"""The server's own calls: to its public URL and to the hub. No spec chooses their host."""

import httpx

from flash.common.addresses import reach_of
from flash.server.control_plane import ControlPlane

CALL_SECONDS = 10


def client_for(plane: ControlPlane, url: str, token: str | None = None) -> httpx.Client:
    """An HTTP client for that URL, which uses no proxy for loopback."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        transport=plane.transport, timeout=CALL_SECONDS, headers=headers, trust_env=reach_of(url) != "loopback"
    )
