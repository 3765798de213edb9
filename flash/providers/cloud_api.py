"""What the three GPU clouds share: the key, pacing, retries, and replies that cannot be trusted."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from flash import __version__
from flash.common.addresses import reach_of
from flash.common.secrets import mask
from flash.plan.gpus import Gpu, classes_named
from flash.providers.base import DeclinedError, LaunchRequest, NoCapacityError, NotConfiguredError, ProviderError

Shape = TypeVar("Shape", bound=BaseModel)
State = Literal["starting", "running", "failed", "ending"]

# They tell a worker that its machine was rented for it, and from whom.
CLOUD_VARIABLE, URL_VARIABLE = "FLASH_RENTED_FROM", "FLASH_RENTED_AT"
TRIES = 4
# Rather than wait longer, a call fails, and the server comes back to it.
LONGEST_WAIT = 20
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class CloudResponse:
    status: int
    body: dict[str, Any]
    """Empty unless it is a JSON object."""
    secrets: tuple[str, ...]

    def __repr__(self) -> str:
        return f"Reply({self.status})"  # Clouds echo a machine's variables and tokens.


class CloudApi:
    name: str
    title: ClassVar[str]
    key_variable: ClassVar[str]
    limits: ClassVar[Mapping[str, tuple[int, float]]]
    """For each kind of call, how many may be made in how many seconds. "any" counts all of them."""

    def __init__(
        self,
        key: str,
        url: str,
        transport: httpx.BaseTransport | None = None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._key, self.url, self._clock, self._sleep = key, url, clock, sleep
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
    def configured(cls, key: str, url: str) -> Self:
        if not (key := key.strip()):
            raise NotConfiguredError(f"{cls.key_variable} is not set")
        if not all("!" <= character <= "~" for character in key):
            raise NotConfiguredError(f"{cls.key_variable} holds a space or another character that no key has")
        try:
            if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
                return cls(key, url)
        except httpx.InvalidURL:
            pass
        raise NotConfiguredError(f"FLASH_{cls.name.upper()}_URL is not an http or https URL")

    def _variables(self, order: LaunchRequest) -> dict[str, str]:
        return {**order.variables, CLOUD_VARIABLE: self.name, URL_VARIABLE: self.url}

    def _class_of(self, provider_id: str, memory_gib: float | None) -> Gpu | None:
        """One name can cover two sizes of a GPU, and hosts sell rebuilt GPUs under the stock name."""
        for gpu in classes_named(self.name, provider_id):
            if memory_gib is None or 0.97 <= memory_gib / gpu.memory_gib <= 1.1:
                return gpu
        return None

    def _call(
        self, kind: str, method: str, path: str, order: LaunchRequest | None = None, **options: Any
    ) -> CloudResponse:
        """A call with an `order` rents a machine. It is repeated only where it cannot have been acted on."""
        # Very short values, such as "cuda", are no secrets, and masking them would garble the message.
        secrets = (self._key, *(value for value in (order.variables.values() if order else ()) if len(value) >= 8))
        problem = "its rate limit is used up"
        for tried in range(TRIES):
            if not self._await_turn(kind):
                break
            pause = 2.0**tried
            try:
                response = self._http.request(method, path, **options)
            except httpx.RequestError as error:
                problem = mask(f"{type(error).__name__}: {error}", secrets)
                if order and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise ProviderError(f"{self.title} did not answer the launch ({problem})") from None
                if isinstance(error, httpx.TimeoutException):
                    break  # The server has waited long enough.
            else:
                if response.status_code == 429:
                    problem, pause = "its rate limit is used up", _retry_after(response) or 2 * pause
                elif response.is_server_error and not order:
                    problem = f"HTTP {response.status_code}"
                else:
                    return CloudResponse(response.status_code, _json_object(response), secrets)
            self._quiet_until = max(self._quiet_until, self._clock() + pause)
        raise (NoCapacityError if order else ProviderError)(f"{self.title} is not taking requests: {problem}")

    def _await_turn(self, kind: str) -> bool:
        limits = {name: self.limits[name] for name in (kind, "any") if name in self.limits}
        with self._lock:
            turn = max(now := self._clock(), self._quiet_until)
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

    def _read(self, shape: type[Shape], reply: CloudResponse) -> Shape:
        """The body of a success. Anything else raises, so that an error never passes for an empty list."""
        if not 200 <= reply.status < 300 or self._complaint(reply.body):
            raise self._failure(reply)
        try:
            return shape.model_validate(reply.body)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise ProviderError(f"{self.title}'s reply has no usable `{field}` (HTTP {reply.status})") from None

    def _failure(self, reply: CloudResponse) -> ProviderError:
        if not (complaint := self._complaint(reply.body)):  # A proxy's page says nothing of what the cloud did.
            return ProviderError(f"{self.title} answered HTTP {reply.status} and gave no reason")
        kind = self._kind_of(reply) if reply.status < 500 else ProviderError
        text = " ".join(mask(complaint, reply.secrets).split())[:_LONGEST_MESSAGE]
        hint = f"; check {self.key_variable}" if kind is DeclinedError and self._blames_key(reply) else ""
        return kind(f"{self.title}: {text} (HTTP {reply.status}){hint}")

    def _complaint(self, body: dict[str, Any]) -> str:
        """The message of an error in this cloud's own format, or nothing."""
        raise NotImplementedError

    def _kind_of(self, reply: CloudResponse) -> type[ProviderError]:
        raise NotImplementedError

    def _blames_key(self, reply: CloudResponse) -> bool:
        return reply.status == 401


def well_formed(shape: type[Shape], records: Iterable[object]) -> list[Shape]:
    """For offers only: one odd record should not hide the rest."""
    kept = []
    for record in records:
        try:
            kept.append(shape.model_validate(record))
        except ValidationError:
            continue
    return kept


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _retry_after(response: httpx.Response) -> float | None:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), 600) if seconds.isdecimal() else None
