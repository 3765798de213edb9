"""An organisation's compile caches. Each is a file with its own reference, and holds code that a trainer will run."""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.machines import CLOUDS
from flash.core.states import Reason
from flash.server.accounts.keys import find_org
from flash.server.accounts.worker_tokens import WorkerIdentity, attempt_of
from flash.server.artifacts import references
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.artifacts import ArtifactReferenceRow as Reference
from flash.server.db.tables.runs import AttemptRow

MOST_CACHES = 20
CACHE_LASTS = timedelta(days=30)
_CRASHES = (Reason.TRAINER_CRASHED, Reason.TRAINER_KILLED, Reason.STALLED)
# The range lets the index find them, in any collation.
_IS_CACHE = Reference.holder.between("c", "d") & Reference.holder.startswith("cache/")


def find(session: Session, attempt: AttemptRow, versions: str, now: datetime) -> str | None:
    """The digest of an attempt's cache. After a crash there is none, so that a cache which was to blame is replaced."""
    run = attempt.run
    if attempt.number > 1 and run.attempts[attempt.number - 2].reason in _CRASHES:
        return None
    own = select(Reference.digest).where(Reference.org == run.org, Reference.holder == _holder(attempt, versions))
    return session.scalar(own.where(Reference.expires_at > now).order_by(Reference.expires_at.desc()).limit(1))


def store(plane: ControlPlane, worker: WorkerIdentity, versions: str, digest: str, blocks: Iterable[bytes]) -> None:
    """Stores a cache in place of the one with its key, and evicts the organisation's oldest if there are too many."""
    with plane.reads.begin() as session:
        holder = _holder(attempt_of(session, worker, lock=False), versions)
    references.store(plane, worker.org, digest, blocks, holder, CACHE_LASTS)
    with plane.sessions.begin() as session:
        find_org(session, worker.org, lock=True)
        now = plane.clock()
        stored = select(Reference.holder, Reference.digest).where(Reference.org == worker.org, _IS_CACHE)
        caches = session.execute(stored.order_by(Reference.expires_at.desc())).all()
        if (holder, digest) in caches:  # Otherwise another upload has replaced it already, and must stay.
            others = [*dict.fromkeys(name for name, _ in caches if name != holder)]
            references.release(session, worker.org, others[MOST_CACHES - 1 :], now)
            references.release(session, worker.org, [holder], now, only={one for _, one in caches} - {digest})


def _holder(attempt: AttemptRow, versions: str) -> str:
    """A worker names only its versions, so it cannot leave code for a machine that is more trusted than its own."""
    spec = attempt.run.spec
    machine = attempt.machine
    offer = machine.placement["offer"]
    stranger = offer.get("host") if machine.provider in CLOUDS else None  # A market's host has an owner of its own.
    key = [spec["model"], offer.get("gpu"), machine.provider, stranger, versions]
    return f"cache/{hashlib.sha256(json.dumps(key).encode()).hexdigest()}"
