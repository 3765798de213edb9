"""Takes idle deployments off their hosts, and ends hosts that have none left. It calls no provider."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from flash.core.deployments import DeploymentState as State
from flash.core.machines import PROVIDERS
from flash.core.states import RunState
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import LIVE_HOST, DeploymentRow, lock_deployments
from flash.server.db.tables.runs import RunRow, lock_run
from flash.server.periodic import IntervalTimer, contained
from flash.server.runs import lifecycle

EVERY_SECONDS = 1
# One in its cold start stays at least this long, since its caller may have given up and be about to try again.
COLD_START_SECONDS = 1800
# On an own machine, one that has been idle this long gives way to a run of its organisation that waits there.
YIELDING_SECONDS = 30


class ScaleToZero:
    """Finds the changes without locks, and makes them under each organisation's."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._interval = IntervalTimer(plane.clock)

    def step(self) -> None:
        if not self._interval.has_passed(EVERY_SECONDS):
            return
        self._interval.restart()
        with self._plane.reads.begin() as session:
            orgs = {org for org, _ in _changes(session, None, self._plane.clock())}
        for org in orgs:
            with contained(org), self._plane.sessions.begin() as session:
                lock_deployments(session, org)
                for _, change in _changes(session, org, self._plane.clock()):
                    change()


def _changes(session: Session, org: str | None, now: datetime) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each with its organisation."""
    placed = select(DeploymentRow).where(DeploymentRow.placed, *([DeploymentRow.org == org] if org else []))
    hosts = session.execute(select(RunRow.id, RunRow.org).where(LIVE_HOST, *([RunRow.org == org] if org else []))).all()
    in_use = set()
    crowded = _crowded(session, {one.org for one in hosts})
    for row in session.scalars(placed.options(joinedload(DeploymentRow.host))).all():
        assert row.host
        if row.host.state.ended:
            yield row.org, partial(_strand, row, row.host)
        elif row.state is State.READY and _is_idle(row, row.host, crowded, now):
            yield row.org, row.unplace
        else:
            in_use.add(row.host_id)
    for host in hosts:
        if host.id not in in_use:
            yield host.org, partial(_release, session, host.id, now)


def _crowded(session: Session, orgs: set[str]) -> set[tuple[str, str]]:
    """The own providers at which each organisation has a run waiting."""
    waiting = select(RunRow.org, RunRow.providers).where(RunRow.state == RunState.QUEUED, RunRow.waiting.is_not(None))
    found = session.execute(waiting.where(RunRow.org.in_(orgs))).all() if orgs else []
    return {(org, name) for org, names in found for name in names if not PROVIDERS[name].is_cloud}


def _is_idle(row: DeploymentRow, host: RunRow, crowded: set[tuple[str, str]], now: datetime) -> bool:
    limit = row.idle_seconds
    if not limit:
        return False
    if row.loaded_by is None:
        limit = max(limit, COLD_START_SECONDS)
    elif crowded and host.state is RunState.RUNNING and (row.org, host.attempts[-1].machine.provider) in crowded:
        limit = min(limit, YIELDING_SECONDS)
    return (now - row.used_at).total_seconds() > limit


def _strand(row: DeploymentRow, host: RunRow) -> None:
    why = f"its host {host.id} is {host.state}" + (f": {host.message}" if host.message else "")
    if row.state.is_pending:
        return row.end(State.FAILED, why)
    row.message = why
    row.unplace()


def _release(session: Session, host_id: str, now: datetime) -> None:
    host = lock_run(session, host_id)
    session.refresh(host)  # It may have been read before it was locked.
    if not host.state.ended:
        lifecycle.release(session, host, now)
