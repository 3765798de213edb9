"""Posts calls to an OpenAI-style API: so many at once, each with a time limit, retries and a price."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx

from flash.common.addresses import reach_of
from flash.common.model_api.endpoint import Call, Endpoint
from flash.common.model_api.meter import Meter
from flash.common.model_api.responses import is_beyond_it, usage_of
from flash.common.retries import Backoff, retry_after
from flash.common.secrets import mask
from flash.core.errors import InputError, ScoringError, first_line
from flash.core.wording import duration

BACKOFF = Backoff(first=0.5, longest=30, jitter=(0.75, 1.25))
# A machine is paid for meanwhile. Beyond this, it is cheaper to save and be resumed.
LONGEST_RETRY_AFTER = 600
LONGEST_COMPLAINT = 300
# Near the cap, a call looks this often whether the others have left room for it.
ROOM_SECONDS = 0.02
_UNREACHABLE = "it cannot be reached"
_PASSING = (408, 409, 425, 429)


class ApiDownError(ScoringError):
    """Every try has failed, in a way that may pass."""

    def __init__(self, message: str, is_unreachable: bool) -> None:
        super().__init__(message)
        self.is_unreachable = is_unreachable


class ApiRejectedError(ScoringError):
    """The API has refused a call, and would refuse it again."""

    def __init__(self, message: str, status: int, complaint: str) -> None:
        super().__init__(message)
        self.status = status
        self.complaint = complaint

    @property
    def is_bad_request(self) -> bool:
        """Whether the fault lies in the call's body, and not in the address, the model or the key."""
        return self.status in (400, 415, 422)


class _Failure(NamedTuple):
    cause: str
    retry_after: float = 0
    is_rate_limit: bool = False


def _ignore(_: object) -> None:
    """Nobody is listening."""


@dataclass(frozen=True, kw_only=True)
class CallingRun:
    """The run that makes the calls: what they may cost it, and what it is told. By default, there is none."""

    meter: Meter = field(default_factory=Meter)
    should_stop: Callable[[], bool] = lambda: False
    on_progress: Callable[[str], None] = _ignore
    on_retry: Callable[[str], None] = _ignore
    on_spend: Callable[[float], None] = _ignore
    """Gets all that the client has spent so far."""
    on_answer: Callable[[float], None] = _ignore
    """Gets the seconds of each try that was answered."""


class ApiClient:
    """One rate limit pauses all its calls, and a stop of the run ends their waits. Threads may share it."""

    def __init__(self, endpoint: Endpoint, key: str | None, caller: CallingRun | None = None) -> None:
        self.endpoint = endpoint
        self.caller = caller or CallingRun()
        self.url = endpoint.url.rstrip("/")
        self.spent_usd = 0.0
        self.answered = 0
        """How many calls the API has answered."""
        self._key = (key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{endpoint.keys['api_key_env']}: its value must be one line of ASCII")
        self._tls = httpx.create_ssl_context()  # It is slow to make.
        self._not_before = self._told_usd = 0.0
        self._told: set[str] = set()
        self._state = threading.Condition()
        self._batches = 0
        self._is_closed = False

    @property
    def is_stopping(self) -> bool:
        return self._is_closed or self.caller.should_stop()

    def ask(self, calls: Sequence[Call]) -> list[dict[str, Any] | None]:
        """Each one's answer, or None if it is beyond what the server can read."""
        self.caller.meter.require(sum(map(self._most_usd, calls)), self.endpoint.role)  # A part would be of no use.
        with self._state:
            if not self._batches:
                self._told.clear()
            self._batches += 1
        try:
            return asyncio.run(self._ask_all(calls)) if calls else []
        finally:
            with self._state:
                self._tell_spend()
                self._batches -= 1
                self._state.notify_all()

    def close(self) -> None:
        """Gives up other threads' calls, and waits until their price has been told."""
        with self._state:
            self._is_closed = True
            self._state.wait_for(lambda: not self._batches)

    def masked(self, text: str) -> str:
        """Something that the API said, without the key."""
        return mask(text, [self._key])

    async def _ask_all(self, calls: Sequence[Call]) -> list[dict[str, Any] | None]:
        slots = asyncio.Semaphore(self.endpoint.concurrency)
        async with httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,  # It would limit each read, and not a whole call.
            limits=httpx.Limits(max_connections=None),
            verify=self._tls,
            trust_env=reach_of(self.url) != "loopback",
        ) as http:
            tasks = [asyncio.create_task(self._ask_one(http, slots, call)) for call in calls]
            waiting = set(tasks)
            try:
                while waiting:
                    if self._is_closed:
                        raise ApiDownError(f"the calls to the {self.endpoint.role} were given up", is_unreachable=False)
                    done, waiting = await asyncio.wait(waiting, timeout=1, return_when=asyncio.FIRST_EXCEPTION)
                    for task in done:
                        task.result()
                    # Waiting counts as progress too, since every call has a time limit of its own.
                    progress = f"{len(tasks) - len(waiting)}/{len(tasks)} calls to the {self.endpoint.role}"
                    self.caller.on_progress(progress if waiting else "")
                    self._tell_spend()
            finally:
                for task in waiting:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        return [task.result() for task in tasks]

    async def _ask_one(self, http: httpx.AsyncClient, slots: asyncio.Semaphore, call: Call) -> Any:
        role = self.endpoint.role
        retries = self.endpoint.retries
        async with slots:  # Kept between tries, so that a server in trouble gets fewer calls.
            tries = 0
            due = 0.0
            cause = "it asked for a pause"
            answered = self.answered
            while await self._wait_until(due):
                answer = await self._try(http, call)
                if not isinstance(answer, _Failure):
                    return answer
                # A call that loses the race for a rate limit's room, while others get through, has met no outage.
                if not (tries and answer.is_rate_limit and self.answered > answered):
                    tries += 1
                answered = self.answered
                cause = answer.cause
                if answer.retry_after > LONGEST_RETRY_AFTER:
                    cause += f", and asks for a pause of {duration(answer.retry_after)}"
                if tries > retries or answer.retry_after > LONGEST_RETRY_AFTER:
                    break
                self._tell_retry(f"{role.capitalize()}: try {tries} of {retries + 1} failed: {cause}")
                due = time.monotonic() + BACKOFF.seconds(tries)
                self._not_before = max(self._not_before, time.monotonic() + answer.retry_after)  # For every call.
        times = f" {tries} times in a row" if tries > 1 else ""
        raise ApiDownError(f"the {role}'s API at {self.url} failed{times}: {cause}", cause.startswith(_UNREACHABLE))

    async def _wait_until(self, due: float) -> bool:
        """False if the run is asked to stop meanwhile: it has little time to save."""
        while (left := max(due, self._not_before) - time.monotonic()) > 0:
            if self.is_stopping:
                return False
            await asyncio.sleep(min(left, 0.5))
        return True

    async def _try(self, http: httpx.AsyncClient, call: Call) -> Any:
        endpoint = self.endpoint
        # A call that gets no answer may have been charged all the same.
        paid = held = self._most_usd(call)
        while not self.caller.meter.hold(held, endpoint.role):
            await asyncio.sleep(ROOM_SECONDS)
        started = time.monotonic()
        try:
            async with asyncio.timeout(endpoint.timeout_seconds):
                response = await http.post(f"{self.url}/{call.path}", json={"model": endpoint.model} | call.body)
            if not response.is_success:
                paid = 0
                return self._failure_of(response)
            with suppress(ValueError):
                answer = response.json()
                if isinstance(answer, dict) and call.needs and not answer.get(call.needs):
                    paid = endpoint.prices.of(*usage_of(answer) or (0, 0))
                    return _Failure(f"its answer has no `{call.needs}` ({self._complaint(response.text)})")
                if isinstance(answer, dict):
                    paid = endpoint.prices.of(*usage_of(answer, call.written) or (call.read, call.written))
                    with self._state:
                        self.answered += 1
                    self.caller.on_answer(time.monotonic() - started)
                    return answer
            return _Failure(f"its answer is not a JSON object ({self._complaint(response.text)})")
        except TimeoutError:
            limit = f"{endpoint.timeout_seconds:g} s ({endpoint.keys['timeout_seconds']})"
            return _Failure(f"it did not answer within {limit}")
        except (httpx.ConnectError, httpx.ProxyError, httpx.InvalidURL) as error:
            paid = 0
            return _Failure(f"{_UNREACHABLE} ({self._complaint(first_line(error))})")
        except httpx.HTTPError as error:
            return _Failure(f"its answer broke off ({self._complaint(first_line(error))})")
        finally:
            self.caller.meter.settle(held, paid)
            with self._state:
                self.spent_usd += paid

    def _most_usd(self, call: Call) -> float:
        return self.endpoint.prices.of(call.read, call.written)

    def _failure_of(self, response: httpx.Response) -> _Failure | None:
        status = response.status_code
        said = response.text
        if is_beyond_it(status, said):
            return None
        with suppress(ValueError, KeyError, TypeError):
            said = str(response.json()["error"]["message"])
        complaint = self._complaint(said) or response.reason_phrase
        cause = f"status {status} ({complaint})"
        if status in _PASSING or (status >= 500 and status != 501):
            return _Failure(f"it answered with {cause}", retry_after(response.headers), is_rate_limit=status == 429)
        if status < 400:
            cause = f"a redirect to {self._complaint(response.headers.get('location', 'nowhere'))}"
        endpoint = self.endpoint
        message = f"the {endpoint.role}'s API at {self.url} answered a call for `{endpoint.model}` with {cause}"
        raise ApiRejectedError(message + self._advice(status), status, complaint)

    def _advice(self, status: int) -> str:
        keys = self.endpoint.keys
        if status < 400:
            return f"; the key follows none, so set {keys['url']} to the API"
        if status in (401, 403):
            setting = keys["api_key_env"]
            return f"; check the key that {setting} names" if self._key else f"; name its key's variable with {setting}"
        return f"; check {keys['url']}, and the model's name there ({keys['model']})" if status == 404 else ""

    def _complaint(self, text: str) -> str:
        return " ".join(self.masked(text).split())[:LONGEST_COMPLAINT]

    def _tell_retry(self, line: str) -> None:
        if line not in self._told:  # The calls of one batch mostly fail alike.
            self._told.add(line)
            self.caller.on_retry(line)

    def _tell_spend(self) -> None:
        with self._state:
            if self.spent_usd != self._told_usd:
                self._told_usd = self.spent_usd
                self.caller.on_spend(self.spent_usd)
