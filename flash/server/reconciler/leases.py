"""Cancels the runs whose followers have gone silent, as when a CI job is killed."""

from datetime import datetime, timedelta

from sqlalchemy import select

from flash.core.wire import LEASE_SECONDS
from flash.core.wording import duration
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import RunRow, lock_run
from flash.server.periodic import contained
from flash.server.runs import history, lifecycle


def expire_leases(plane: ControlPlane, listening_since: datetime) -> None:
    """Time in which the server was away does not count: no follower could be heard."""
    now = plane.clock()
    oldest = now - timedelta(seconds=LEASE_SECONDS)
    if listening_since > oldest:
        return
    with plane.reads.begin() as session:
        expired = session.scalars(select(RunRow.id).where(RunRow.followed_at < oldest)).all()
    for run_id in expired:
        with contained(run_id), plane.sessions.begin() as session:
            run = lock_run(session, run_id)
            if run.followed_at and run.followed_at < oldest:
                why = f"its follower has been silent for {duration(LEASE_SECONDS)}"
                history.log(session, run, "warning", f"cancelling the run, since {why}")
                lifecycle.cancel(session, run, now)
