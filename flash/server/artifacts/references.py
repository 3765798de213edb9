"""A file is stored once, and stays while anything holds it. An organisation reaches only the files that it holds."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, func, literal, select, update
from sqlalchemy.orm import Session

from flash.core.accounts import OPERATORS
from flash.core.errors import NotFoundError, UnavailableError
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import insert_or
from flash.server.db.tables.artifacts import ArtifactReferenceRow, ArtifactRow

UPLOADS = "uploads"
# How long an upload waits for a run to use it.
UPLOAD_LASTS = timedelta(days=7)
# A file whose upload never finished is looked for after this long.
WRITING_LASTS = timedelta(days=1)


def store(
    plane: ControlPlane,
    org: str,
    digest: str,
    blocks: Iterable[bytes],
    holder: str = UPLOADS,
    lasts: timedelta = UPLOAD_LASTS,
) -> None:
    """The bytes are needed even if the file is there: to know a digest is not to have the file."""
    # One from before there were holds gets no row yet, or merely to name it would have it deleted.
    if not (is_old := _is_from_before_holds(plane, digest)):
        with plane.sessions.begin() as session:
            insert_or(session, ArtifactRow, {"digest": digest, "check_at": plane.clock() + WRITING_LASTS})
    plane.artifacts.write(digest, blocks)
    with plane.sessions.begin() as session:
        until = plane.clock() + lasts
        insert_or(session, ArtifactRow, {"digest": digest, "check_at": until}, check_at=_no_later_than(until))
        hold = {"digest": digest, "org": org, "holder": holder, "expires_at": until}
        insert_or(session, ArtifactReferenceRow, hold, expires_at=until)
        if is_old:
            insert_or(session, ArtifactReferenceRow, {"digest": digest, "org": OPERATORS, "holder": "before holds"})
    if not plane.artifacts.has(digest):
        raise UnavailableError("an unused copy of this file was being deleted at that moment; upload it again")


def has(plane: ControlPlane, org: str, digest: str) -> bool:
    return _size(plane, org, digest) is not None


def require(plane: ControlPlane, org: str, digest: str) -> int:
    """Returns the file's size."""
    if (size := _size(plane, org, digest)) is None:
        raise NotFoundError(f"there is no artifact {digest}")
    return size


def _size(plane: ControlPlane, org: str, digest: str) -> int | None:
    with plane.reads.begin() as session:
        # What was stored before there were holds, and is no run's, is the operators'.
        allowed = _holds(session, org, digest) or (org == OPERATORS and not session.get(ArtifactRow, digest))
    return plane.artifacts.size(digest) if allowed else None


def take(session: Session, plane: ControlPlane, org: str, holder: str, digests: Iterable[str]) -> None:
    """Of files that the organisation has. From then on they no longer depend on having been uploaded lately."""
    for digest in sorted(set(digests)):
        row = session.get(ArtifactRow, digest, with_for_update={"read": True, "key_share": True})
        if not (_holds(session, org, digest) if row else org == OPERATORS) or not plane.artifacts.has(digest):
            raise NotFoundError(f"there is no artifact {digest}; upload it first")
        if not row:
            insert_or(session, ArtifactRow, {"digest": digest})
        insert_or(session, ArtifactReferenceRow, {"digest": digest, "org": org, "holder": holder}, expires_at=None)


def release(
    session: Session, org: str, holders: Iterable[str], now: datetime, only: Iterable[str] | None = None
) -> None:
    chosen = [ArtifactReferenceRow.org == org, ArtifactReferenceRow.holder.in_(holders)] + (
        [] if only is None else [ArtifactReferenceRow.digest.in_(only)]
    )
    for digest in sorted(set(session.scalars(select(ArtifactReferenceRow.digest).where(*chosen)))):
        session.execute(update(ArtifactRow).where(ArtifactRow.digest == digest).values(check_at=now))
    session.execute(delete(ArtifactReferenceRow).where(*chosen))


def collect(plane: ControlPlane, most: int) -> int:
    """Deletes files that nothing holds. Returns how many were looked at."""
    now = plane.clock()
    due = select(ArtifactRow).where(ArtifactRow.check_at <= now)
    with plane.reads.begin() as session:
        digests = session.scalars(due.with_only_columns(ArtifactRow.digest).limit(most)).all()
    for digest in digests:
        with plane.sessions.begin() as session:
            if row := session.scalar(due.where(ArtifactRow.digest == digest).with_for_update()):
                own = ArtifactReferenceRow.digest == digest
                session.execute(delete(ArtifactReferenceRow).where(own, ArtifactReferenceRow.expires_at <= now))
                if session.scalar(select(ArtifactReferenceRow.org).where(own).limit(1)):
                    row.check_at = session.scalar(select(func.min(ArtifactReferenceRow.expires_at)).where(own))
                else:
                    plane.artifacts.delete(digest)
                    session.delete(row)
    return len(digests)


def _is_from_before_holds(plane: ControlPlane, digest: str) -> bool:
    def has_row() -> bool:
        with plane.reads.begin() as session:
            return session.get(ArtifactRow, digest) is not None

    # The first look tells it from a file that is being deleted, and the second from one that is being uploaded.
    return not has_row() and plane.artifacts.has(digest) and not has_row()


def _holds(session: Session, org: str, digest: str) -> bool:
    return bool(
        session.scalar(
            select(ArtifactReferenceRow.org)
            .where(ArtifactReferenceRow.digest == digest, ArtifactReferenceRow.org == org)
            .limit(1)
        )
    )


def _no_later_than(time: datetime) -> ColumnElement[datetime | None]:
    """A check that is planned already is for another hold, which ends sooner."""
    return func.coalesce(ArtifactRow.check_at, literal(time, ArtifactRow.check_at.type))
