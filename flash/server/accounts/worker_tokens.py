"""A worker's token reaches one attempt, and only while that attempt lasts."""

from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from flash.core.errors import RefusedError
from flash.core.states import AttemptState
from flash.server.accounts.keys import hash_token
from flash.server.db.tables.runs import AttemptRow, RunRow, lock_run

_NO_ATTEMPT = "this token belongs to no attempt that is still going on"
_BY_HASH = (
    select(AttemptRow.id, RunRow.id, RunRow.org, AttemptRow.token_hash)
    .join(RunRow)
    .where(AttemptRow.token_hash == bindparam("hash"), AttemptRow.state != AttemptState.ENDED)
)


class WorkerIdentity(NamedTuple):
    """The attempt behind a worker's request."""

    attempt: int
    run: str
    org: str
    token_hash: str


def find_worker(session: Session, token: str) -> WorkerIdentity:
    """Whose token it is. Raises unless that attempt is live."""
    if row := session.execute(_BY_HASH, {"hash": hash_token(token)}).first():
        return WorkerIdentity._make(row)
    raise RefusedError(_NO_ATTEMPT)


def attempt_of(session: Session, worker: WorkerIdentity, lock: bool = True) -> AttemptRow:
    """The worker's live attempt. Call it in the transaction that acts, so that the attempt cannot end in between."""
    if lock:
        session.info["locked"] = lock_run(session, worker.run)  # The session alone would forget it, and load it again.
    return require_live(session.get(AttemptRow, worker.attempt), worker)


def require_live(attempt: AttemptRow | None, worker: WorkerIdentity) -> AttemptRow:
    """The attempt, unless it has ended or is not this worker's."""
    # SQLite gives the id of a withdrawn attempt to the next one.
    if attempt is None or attempt.state is AttemptState.ENDED or attempt.token_hash != worker.token_hash:
        raise RefusedError(_NO_ATTEMPT)
    return attempt
