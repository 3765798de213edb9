"""Finds where a request for a model is answered, and wakes one that has scaled to zero (a cold start)."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from anyio import to_thread
from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from flash.core.deployments import DeploymentState as State
from flash.core.errors import ConflictError, NotFoundError, OverBudgetError, UnavailableError
from flash.core.ids import CheckpointRef, is_checkpoint_ref
from flash.core.states import Reason, RunState
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DeploymentRow, lock_deployments
from flash.server.db.tables.runs import LIVE, AttemptRow, CheckpointRow, RunRow
from flash.server.deployments import hosts
from flash.server.deployments.views import listed

# After its host has failed, a model is not woken for this long: each try may be paid for.
COOLDOWN = timedelta(seconds=60)
# A waiting request counts as a use this often.
_STILL_WAITING = timedelta(seconds=30)

_AWAKE = (
    select(DeploymentRow.id, AttemptRow.id, AttemptRow.replica_url)
    .join(AttemptRow, AttemptRow.id == DeploymentRow.loaded_by)
    .where(DeploymentRow.org == bindparam("org"), DeploymentRow.state == State.READY)
    .where(LIVE, AttemptRow.stop_asked_at.is_(None))
)
_BY_NAME = _AWAKE.where(DeploymentRow.name == bindparam("model"))

T = TypeVar("T")


class QueryCoalescer:
    """Lets inference requests that arrive together share their queries. For the event loop alone.

    A request joins only a query that has not begun, so a revoked key or a moved name still acts at once.
    """

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._running: dict[tuple[Any, ...], asyncio.Task[Any]] = {}
        self._next: dict[tuple[Any, ...], asyncio.Task[Any]] = {}

    async def find(self, query: Callable[..., T], *arguments: str) -> T:
        """`query(plane, *arguments)`, in a thread."""
        key = (query, *arguments)
        if key not in self._next:
            self._next[key] = asyncio.create_task(self._run(key))
        return await asyncio.shield(self._next[key])  # One caller's hanging up must not cost the others.

    async def _run(self, key: tuple[Any, ...]) -> Any:
        if earlier := self._running.get(key):
            await asyncio.wait([earlier])
        self._running[key] = self._next.pop(key)
        try:
            return await to_thread.run_sync(key[0], self._plane, *key[1:])
        finally:
            del self._running[key]


class Target(NamedTuple):
    """Where a model's requests go."""

    deployment: str
    attempt: int
    replica_url: str | None
    """Of the replica that its worker has its tunnel to."""


def find_target(plane: ControlPlane, org: str, model: str) -> Target | None:
    """Where to send a request for the model. None while its machine or its adapter is loading."""
    with plane.reads.begin() as session:
        if found := session.execute(_BY_NAME, {"org": org, "model": model}).first():
            return Target._make(found)
        row = named_by(session, org, model)
        if found := session.execute(_AWAKE.where(DeploymentRow.id == row.id), {"org": org}).first():
            return Target._make(found)
        if row.state.is_pending or (hosts.is_up(row) and plane.clock() - row.used_at < _STILL_WAITING):
            return None
    with plane.sessions.begin() as session:
        lock_deployments(session, org)
        row = named_by(session, org, model)
        if row.state is State.READY:
            _wake(session, plane, row)
    return None


def named_by(session: Session, org: str, model: str) -> DeploymentRow:
    """The deployment that a `model` means: by its name, its id, or a checkpoint that is deployed under any name."""
    rows = listed(session, org, (DeploymentRow.name == model) | (DeploymentRow.id == model))
    if not rows and is_checkpoint_ref(model):
        wanted = CheckpointRef.parse(model)
        rows = [row for row in listed(session, org, DeploymentRow.run_id == wanted.run) if _fits(session, row, wanted)]
    if not rows:
        raise NotFoundError(f"the model `{model}` is not deployed; `flash models deployments` lists what is")
    row = min(rows, key=lambda one: (one.state is not State.READY, one.state is State.FAILED))
    if row.state is State.FAILED:
        raise ConflictError(f"the deployment of `{model}` has failed: {row.message}")
    return row


def record_tunnel(plane: ControlPlane, attempt: int, replica_url: str) -> None:
    """Tells the other replicas which one has the attempt's tunnel."""
    with plane.sessions.begin() as session:
        session.execute(update(AttemptRow).where(AttemptRow.id == attempt).values(replica_url=replica_url))


def _fits(session: Session, row: DeploymentRow, wanted: CheckpointRef) -> bool:
    if wanted.best:
        return (session.get_one(RunRow, row.run_id).best or {}).get("step") == row.step
    is_final = not wanted.final or session.get_one(CheckpointRow, (row.run_id, row.step)).final
    return is_final and wanted.step in (None, row.step)


def _wake(session: Session, plane: ControlPlane, row: DeploymentRow) -> None:
    host = row.host
    now = plane.clock()
    if host and host.state is RunState.FAILED and host.ended_at and timedelta(0) <= now - host.ended_at < COOLDOWN:
        error = OverBudgetError if host.reason is Reason.OVER_BUDGET else UnavailableError
        raise error(f"`{row.name}` has no machine: {host.message} (`flash runs log {host.id}` has more)")
    hosts.place(session, row, now)
