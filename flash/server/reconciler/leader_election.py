"""Of several replicas, one runs the reconciler. It holds a lease in the database while it keeps renewing it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import select, update
from sqlalchemy.exc import SQLAlchemyError

from flash.core.errors import first_line
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import is_sqlite
from flash.server.db.tables.runs import PlaneRow
from flash.server.metrics import LEADING
from flash.server.reconciler.loop import Reconciler

RENEW_SECONDS = 1
LEASE_SECONDS = 10
# How long a call to a provider that is under way gets at a shutdown.
FINISH_SECONDS = 20

logger = logging.getLogger(__name__)


class Lease:
    """Each replica times the lease on its own clock, from when it saw it change, so clocks need not agree."""

    def __init__(self, plane: ControlPlane, clock: Callable[[], float] = time.monotonic) -> None:
        self._plane = plane
        self._clock = clock
        self._name = secrets.token_hex(6)
        self._renewals = 0
        self._seen: str | None = None
        self._seen_at = self._until = clock()

    @property
    def is_held(self) -> bool:
        return self._clock() < self._until

    def renew(self) -> None:
        """Or take it, if it is free or its holder has fallen silent."""
        asked_at = self._clock()
        with self._plane.sessions.begin() as session:
            row = session.scalars(select(PlaneRow).with_for_update()).one()
            if row.lease != self._seen:
                self._seen = row.lease
                self._seen_at = self._clock()
            if row.lease and not row.lease.startswith(self._name) and asked_at - self._seen_at < LEASE_SECONDS:
                self._until = asked_at
                return
            self._renewals += 1
            row.lease = f"{self._name}/{self._renewals}"
        self._until = asked_at + LEASE_SECONDS - RENEW_SECONDS

    def give_up(self) -> None:
        self._until = self._clock()
        with self._plane.sessions.begin() as session:
            session.execute(update(PlaneRow).where(PlaneRow.lease.startswith(self._name)).values(lease=None))


def lead(plane: ControlPlane, stop: threading.Event) -> None:
    """Runs a reconciler whenever this replica holds the lease, until `stop` is set and its work in hand is done."""
    lease = None if is_sqlite(plane.engine) else Lease(plane)  # A file's lock has seen to it that there is no other.
    term: threading.Event | None = None
    threads: list[threading.Thread] = []
    while not stop.is_set():
        try:
            if lease:
                lease.renew()
        except SQLAlchemyError as error:
            logger.warning("could not renew the lease: %s", first_line(error))
        leads = not lease or lease.is_held
        if leads and not term and not any(one.is_alive() for one in threads):
            logger.info("this replica runs the reconciler")
            term = threading.Event()
            threads = Reconciler(plane).start(term)  # A new one: another may have led meanwhile.
        elif term and not leads:
            logger.warning("this replica has lost the lease")
            plane.forwards.close()  # The next leader dials the machines.
            term.set()
            term = None
        LEADING.set(leads)
        stop.wait(RENEW_SECONDS)
    if term:
        term.set()
    deadline = time.monotonic() + FINISH_SECONDS
    with suppress(SQLAlchemyError):  # Then the lease runs out by itself.
        while any(one.is_alive() for one in threads) and time.monotonic() < deadline:
            if lease and term:
                lease.renew()
            time.sleep(0.05)
        if lease:
            lease.give_up()
