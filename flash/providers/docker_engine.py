"""The few calls of Docker's Engine API that the `docker` provider needs."""

import json
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx

from flash.core.errors import first_line
from flash.providers.base import DeclinedError, ProviderError

# A large layer is unpacked in silence.
PULL_SILENCE_SECONDS = 900


# Not the docker SDK: its `pull` takes no timeout, so a stalled one would hang for ever instead of failing the machine.
class DockerEngine:
    """A client for the engine at a Unix socket, which raises the providers' errors."""

    def __init__(self, socket: str) -> None:
        self._socket = socket
        self._http = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://docker", timeout=60)

    def containers(self, label: str) -> list[dict[str, Any]]:
        return self._call("GET", "/containers/json", all="1", filters=json.dumps({"label": [label]})).json()

    def has_image(self, image: str) -> bool:
        return self._call("GET", f"/images/{quote(image, safe='/:@')}/json", missing_ok=True).is_success

    def pull(self, image: str) -> None:
        tagged = image if ":" in image.rpartition("/")[2] else f"{image}:latest"  # Or every tag is pulled.
        progress = self._call("POST", "/images/create", timeout=PULL_SILENCE_SECONDS, fromImage=tagged)
        for line in filter(None, progress.text.splitlines()):  # A failure midway comes under status 200.
            if problem := json.loads(line).get("errorDetail"):
                raise ProviderError(f"Docker: {problem.get('message')}")

    def run(self, name: str, container: dict[str, Any]) -> None:
        self._call("POST", "/containers/create", container, name=name)
        try:
            self._call("POST", f"/containers/{name}/start")
        except ProviderError as error:
            self.remove(name)
            raise DeclinedError(str(error)) from None

    def remove(self, name: str) -> None:
        self._call("DELETE", f"/containers/{name}", missing_ok=True, force="1", v="1")

    @cached_property
    def _version(self) -> str:
        """The engine's own: each release refuses versions that are too old or too new for it."""
        return self._http.get("/_ping").raise_for_status().headers.get("Api-Version", "1.41")

    def _call(
        self, method: str, path: str, body: Any = None, missing_ok: bool = False, timeout: float = 60, **query: str
    ) -> httpx.Response:
        try:
            response = self._http.request(method, f"/v{self._version}{path}", params=query, json=body, timeout=timeout)
        except httpx.HTTPError as error:
            raise ProviderError(f"Docker did not answer at {self._socket}: {first_line(error)}") from None
        if response.is_success or (missing_ok and response.status_code == 404):
            return response
        try:
            message = response.json()["message"]
        except (ValueError, KeyError, TypeError):
            message = f"status {response.status_code}"
        declined = response.is_client_error and response.status_code != 409
        raise (DeclinedError if declined else ProviderError)(f"Docker: {message}")
