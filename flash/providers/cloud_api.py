"""What GPU clouds share: the API key, rate limits, retries, and responses that cannot be trusted."""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError

from flash import __version__
from flash.common.addresses import reach_of
from flash.common.retries import Backoff, retry_after
from flash.common.secrets import mask
from flash.common.settings import Settings
from flash.plan.gpus import Gpu, classes_named
from flash.providers.base import (
    DeclinedError,
    LaunchRequest,
    Machine,
    NoCapacityError,
    NotConfiguredError,
    Provider,
    ProviderError,
)

Shape = TypeVar("Shape")

# They tell a worker that its machine was rented for it, and from whom.
CLOUD_VARIABLE = "FLASH_RENTED_FROM"
URL_VARIABLE = "FLASH_RENTED_AT"
# It names the folder that a machine keeps while it is stopped.
KEPT_VARIABLE = "FLASH_KEPT_FOLDER"
KEPT_FOLDER = "/flash-kept"
TRIES = 4
# Rather than wait longer, a call fails, and the server comes back to it.
LONGEST_WAIT = 20
_LONGEST_RETRY_AFTER = 600
_LONGEST_MESSAGE = 300
_BACKOFF = Backoff(first=1)


class MachineKey(NamedTuple):
    """The variables in which a cloud gives a machine its id and a key of its own, and the calls that it may make."""

    id_variable: str
    key_variable: str
    delete: tuple[str, str, None]
    stop: tuple[str, str, dict[str, str]]
    """Each is a method, a path with a place for the id, and a body."""


@dataclass(frozen=True)
class CloudResponse:
    """A cloud's answer, and the secrets to mask in it."""

    status: int
    body: dict[str, Any]
    """Empty unless it is a JSON object."""
    secrets: tuple[str, ...]

    def __repr__(self) -> str:
        return f"CloudResponse({self.status})"  # Clouds echo a machine's variables and tokens.


class CloudApi(Provider):
    """A provider behind a JSON API, configured by <NAME>_API_KEY and FLASH_<NAME>_URL."""

    title: ClassVar[str]
    default_url: ClassVar[str]
    machine_key: ClassVar[MachineKey | None] = None
    rate_limits: ClassVar[Mapping[str, tuple[int, float]]]
    """For each kind of call, how many may be made in how many seconds. "any" counts all of them."""

    def __init__(
        self,
        key: str,
        url: str,
        transport: httpx.BaseTransport | None = None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.url = url
        self._key = key
        self._clock = clock
        self._sleep = sleep
        self._sent: dict[str, list[float]] = defaultdict(list)
        self._quiet_until = -math.inf
        self._lock = threading.Lock()
        self._http = httpx.Client(
            base_url=url,
            # Cloudflare turns away the User-Agents of HTTP libraries.
            headers={"Authorization": f"Bearer {key}", "User-Agent": f"Mozilla/5.0 (compatible; flash/{__version__})"},
            timeout=httpx.Timeout(30, connect=10),
            transport=transport,
            trust_env=reach_of(url) != "loopback",  # No proxy can reach our loopback.
        )

    @classmethod
    def configure(cls, settings: Settings) -> Self:
        prefix = cls.name.upper()
        key = variable(f"{prefix}_API_KEY").strip()
        if not key:
            raise NotConfiguredError(f"{prefix}_API_KEY is not set")
        if not all("!" <= character <= "~" for character in key):
            raise NotConfiguredError(f"{prefix}_API_KEY holds a space or another character that no key has")
        url = variable(f"FLASH_{prefix}_URL") or cls.default_url
        with suppress(httpx.InvalidURL):
            parsed = httpx.URL(url)
            if parsed.scheme in ("http", "https") and parsed.host:
                return cls(key, cls._base_url(url))
        raise NotConfiguredError(f"FLASH_{prefix}_URL is not an http or https URL")

    def terminate_self(self, machine: Machine) -> None:
        """`terminate`, called from the machine with its own key."""
        self.terminate(machine)

    def stop_self(self, machine: Machine) -> None:
        """Ends the bill for its GPUs and keeps KEPT_FOLDER. It is called from the machine with its own key."""
        assert self.machine_key
        method, path, body = self.machine_key.stop
        self._require_success(self._call("stop", method, path.format(machine.id), json=body))

    @staticmethod
    def _base_url(url: str) -> str:
        return url

    def _variables(self, request: LaunchRequest) -> dict[str, str]:
        kept = {KEPT_VARIABLE: KEPT_FOLDER} if self.machine_key else {}
        return {**request.variables, CLOUD_VARIABLE: self.name, URL_VARIABLE: self.url, **kept}

    def _class_of(self, provider_id: str, memory_gib: float | None) -> Gpu | None:
        """One name can cover two sizes of a GPU, and hosts sell rebuilt GPUs under the stock name."""
        for gpu in classes_named(self.name, provider_id):
            if memory_gib is None or 0.97 <= memory_gib / gpu.memory_gib <= 1.1:
                return gpu
        return None

    def _call(
        self, kind: str, method: str, path: str, request: LaunchRequest | None = None, **options: Any
    ) -> CloudResponse:
        """A call with a `request` rents a machine. It is repeated only where it cannot have been acted on."""
        # Very short values, such as "cuda", are no secrets, and masking them would garble the message.
        secrets = (self._key, *(value for value in (request.variables.values() if request else ()) if len(value) >= 8))
        problem = "its rate limit is used up"
        # Not a tenacity loop: a pause holds for all of this cloud's calls, and is waited out with the rate limits.
        for tried in range(1, TRIES + 1):
            if not self._await_turn(kind):
                break
            pause = _BACKOFF.seconds(tried)
            try:
                response = self._http.request(method, path, **options)
            except httpx.RequestError as error:
                problem = mask(f"{type(error).__name__}: {error}", secrets)
                if request and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise ProviderError(f"{self.title} did not answer the launch ({problem})") from None
                if isinstance(error, httpx.TimeoutException):
                    break  # The server has waited long enough.
            else:
                if response.status_code == 429:
                    problem = "its rate limit is used up"
                    pause = min(retry_after(response.headers), _LONGEST_RETRY_AFTER) or 2 * pause
                elif response.is_server_error and not request:
                    problem = f"HTTP {response.status_code}"
                else:
                    return CloudResponse(response.status_code, _json_object(response), secrets)
            self._quiet_until = max(self._quiet_until, self._clock() + pause)
        raise (NoCapacityError if request else ProviderError)(f"{self.title} is not taking requests: {problem}")

    def _await_turn(self, kind: str) -> bool:
        limits = {name: self.rate_limits[name] for name in (kind, "any") if name in self.rate_limits}
        with self._lock:
            now = self._clock()
            turn = max(now, self._quiet_until)
            for name, (calls, seconds) in limits.items():
                if len(self._sent[name]) == calls:
                    turn = max(turn, self._sent[name][0] + seconds)
            if turn - now > LONGEST_WAIT:
                return False
            for name, (calls, _) in limits.items():
                self._sent[name] = sorted([*self._sent[name], turn])[-calls:]
        if turn > now:
            self._sleep(turn - now)
        return True

    def _read(self, shape: type[Shape], response: CloudResponse, key: str = "") -> Shape:
        """A success's body, or its `key`. Anything else raises, so that an error never passes for an empty list."""
        self._require_success(response)
        try:
            return TypeAdapter(shape).validate_python(response.body.get(key) if key else response.body)
        except ValidationError as error:
            field = ".".join(map(str, [key, *error.errors()[0]["loc"]])).lstrip(".")
            raise ProviderError(f"{self.title}'s reply has no usable `{field}` (HTTP {response.status})") from None

    def _require_success(self, response: CloudResponse) -> None:
        if not 200 <= response.status < 300 or self._complaint(response.body):
            raise self._failure(response)

    def _failure(self, response: CloudResponse) -> ProviderError:
        complaint = self._complaint(response.body)
        if not complaint:  # A proxy's page says nothing of what the cloud did.
            return ProviderError(f"{self.title} answered HTTP {response.status} and gave no reason")
        kind = self._kind_of(response) if response.status < 500 else ProviderError
        text = " ".join(mask(complaint, response.secrets).split())[:_LONGEST_MESSAGE]
        hint = f"; check {self.name.upper()}_API_KEY" if kind is DeclinedError and self._blames_key(response) else ""
        return kind(f"{self.title}: {text} (HTTP {response.status}){hint}")

    def _complaint(self, body: dict[str, Any]) -> str:
        """The message of an error in this cloud's own format, or nothing."""
        raise NotImplementedError

    def _kind_of(self, response: CloudResponse) -> type[ProviderError]:
        raise NotImplementedError

    def _blames_key(self, response: CloudResponse) -> bool:
        return response.status == 401


def variable(name: str) -> str:
    """An environment variable, named in any case like all settings. Empty if it is not set."""
    return {key.upper(): value for key, value in os.environ.items()}.get(name, "")


def well_formed(shape: type[Shape], records: Iterable[object]) -> list[Shape]:
    """For offers only: one odd record should not hide the rest."""
    adapter = TypeAdapter(shape)
    kept = []
    for record in records:
        with suppress(ValidationError):
            kept.append(adapter.validate_python(record))
    return kept


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
