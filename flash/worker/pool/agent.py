"""This computer as a member of a control plane's pool: it polls for orders, and runs each as a worker process."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from flash.client.connection import Connection
from flash.core.errors import ConflictError, FlashError, ForbiddenError, RefusedError, first_line
from flash.providers.base import ProviderError
from flash.providers.host.processes import WorkerProcesses
from flash.providers.pool_protocol import JoinRequest, JoinResponse, PollRequest, PollResponse, StartOrder, WorkerStatus

POLL_SECONDS = 1
TIMEOUT_SECONDS = 15


class DismissedError(FlashError):
    """The control plane will no longer have this member."""


class PoolAgent:
    """Joins the pool, then starts and ends workers as it is told. Each poll is also its heartbeat."""

    def __init__(self, url: str, key: str, joining: JoinRequest, folder: Path, log: Callable[[str], None]) -> None:
        """Workers that an earlier member left running in `folder` are taken over."""
        self._url = url
        self._joining = joining
        self._log = log
        self.key = key
        """Once it has joined, a member key."""
        self._connection = Connection(url, "")
        self._workers = WorkerProcesses(folder / "machines")
        self._start_errors: dict[str, str] = {}
        self._polls = 0

    def join(self) -> None:
        with Connection(self._url, self.key, patience=5) as connection:
            joined = JoinResponse(**connection.call("POST", "/pool/members", json=self._joining.model_dump()))
        self.key = joined.key or self.key
        self._connection = Connection(self._url, joined.token, patience=0)
        self._polls = 0

    def serve(self) -> None:
        """Until it is interrupted or dismissed. It waits for an absent control plane for ever."""
        is_failing = False
        while True:
            try:
                self.poll()
                if is_failing:
                    self._log("Polling works again.")
                is_failing = False
            except DismissedError:
                raise
            except (FlashError, ValueError, TypeError) as error:  # A proxy may answer anything in its stead.
                if not is_failing:
                    self._log(f"Trying again until this passes: {first_line(error)}")
                is_failing = True
            time.sleep(POLL_SECONDS)

    def poll(self) -> None:
        self._polls += 1
        poll = PollRequest(number=self._polls, workers=self._report())
        try:
            answer = self._connection.call("POST", "/pool/polls", json=poll.model_dump(), timeout=TIMEOUT_SECONDS)
        except RefusedError:
            return self._join_again()
        orders = PollResponse(**answer)
        for name in orders.end:  # First, since a new worker may have been given their GPUs.
            self._end(name)
        for start in orders.start:
            self._start(start)
        if orders.version != self._joining.version and not poll.workers and not orders.start:
            raise DismissedError(
                f"the server now has Flash {orders.version} and this machine has {self._joining.version}; "
                "install the server's version and join again"
            )

    def leave(self) -> None:
        for worker in self._report():
            self._end(worker.name)
        try:
            with contextlib.suppress(RefusedError):  # It has forgotten this member already.
                self._connection.call("DELETE", "/pool/membership", timeout=TIMEOUT_SECONDS)
        except (FlashError, ValueError) as error:
            self._log(f"The server was not told, and will find out from the silence: {first_line(error)}")

    def _join_again(self) -> None:
        try:
            self.join()
        except (RefusedError, ForbiddenError, ConflictError) as error:
            raise DismissedError(f"the server has dropped this machine, and it cannot join again: {error}") from None

    def _report(self) -> list[WorkerStatus]:
        failures = {machine.name: machine.detail or None for machine in self._workers.machines()} | self._start_errors
        return [WorkerStatus(name=name, failure=failure) for name, failure in failures.items()]

    def _start(self, start: StartOrder) -> None:
        try:
            self._workers.start(start.name, start.variables | {"FLASH_API_URL": self._url}, start.cards)
            self._log(f"Started {start.name}")
        except ProviderError as error:
            self._start_errors[start.name] = str(error)
            self._log(f"{start.name}: {error}")

    def _end(self, name: str) -> None:
        self._start_errors.pop(name, None)
        try:
            self._workers.end(name)
            self._log(f"Ended {name}")
        except ProviderError as error:
            self._log(str(error))
