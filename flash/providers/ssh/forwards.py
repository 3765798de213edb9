"""Keeps a remote port forward open to each machine that cannot call the server, and dials again when one is cut."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, NamedTuple, Protocol

import asyncssh

from flash.common.retries import Backoff
from flash.core.errors import first_line
from flash.providers.ssh.event_loop import submit

# For every connection. Whatever a config file says, a machine gets no way back to this computer but the forward.
CONNECTION_OPTIONS: dict[str, Any] = {
    "connect_timeout": 20,
    "keepalive_interval": 10,
    "keepalive_count_max": 2,
    "agent_forwarding": False,
    "x11_forwarding": False,
}
_REDIAL = Backoff(first=0.5, longest=10, jitter=(0.5, 1))

logger = logging.getLogger(__name__)
asyncssh.set_log_level(logging.WARNING)  # It would log every channel.


class ForwardTarget(Protocol):
    """A machine to dial. It is dialled anew once it is no longer equal to the last."""

    def forward(self, port: int) -> AbstractAsyncContextManager[asyncssh.SSHClientConnection]:
        """A connection over which the machine's worker reaches that port of this computer's loopback."""


class ForwardStatus(NamedTuple):
    """Whether a machine's forward is open, since when, and why not."""

    is_up: bool
    since: datetime
    fault: str = ""
    has_been_up: bool = False


class Forwards:
    """All of a server's. Each provider's thread says which of its machines should have one."""

    def __init__(self, clock: Callable[[], datetime]) -> None:
        self.port = 0
        """Where the server answers on loopback with the worker's routes alone."""
        self.statuses: dict[str, ForwardStatus] = {}
        self.offline_at: dict[str, datetime] = {}
        """When each provider last failed to list its machines, which may mean that this computer has no network."""
        self._clock = clock
        self._kept: dict[str, dict[str, tuple[ForwardTarget, Future[None]]]] = {}

    def targets_of(self, provider: str) -> dict[str, ForwardTarget]:
        """Its machines that have a forward now, by name."""
        return {name: target for name, (target, _) in self._kept.get(provider, {}).items()}

    def keep(self, provider: str, targets: Mapping[str, ForwardTarget]) -> None:
        """Opens forwards to these machines, by name, and closes that provider's others. It never blocks."""
        kept = self._kept.setdefault(provider, {})
        for name, (target, holding) in list(kept.items()):
            if targets.get(name) != target:
                holding.cancel()
                kept.pop(name, None)
                self.statuses.pop(name, None)
        for name in targets.keys() - kept.keys():
            kept[name] = (targets[name], self._start(name, targets[name]))

    def close(self) -> None:
        for provider in list(self._kept):
            self.keep(provider, {})

    def _start(self, name: str, target: ForwardTarget) -> Future[None]:
        return submit(self._hold(name, target))

    async def _hold(self, name: str, target: ForwardTarget) -> None:
        failures = 0
        while True:
            try:
                async with target.forward(self.port) as connection:
                    failures = 0
                    self._note(name, is_up=True)
                    await connection.wait_closed()
                fault = "the connection was cut"
            except Exception as error:
                fault = fault_of(error)
            self._note(name, is_up=False, fault=fault)
            failures += 1
            await asyncio.sleep(_REDIAL.seconds(failures))

    def _note(self, name: str, is_up: bool, fault: str = "") -> None:
        last = self.statuses.get(name)
        since = last.since if last and last.is_up == is_up else self._clock()
        self.statuses[name] = ForwardStatus(is_up, since, fault, is_up or bool(last and last.has_been_up))
        if not last or last.fault != fault:
            level = logging.WARNING if last and last.is_up else logging.INFO  # A booting machine refuses at first.
            logger.log(level, "the SSH forward to %s is %s", name, "up" if is_up else f"down: {fault}")


def fault_of(error: Exception) -> str:
    """Why a connection failed."""
    return "it did not answer in time" if isinstance(error, TimeoutError) else first_line(error)
