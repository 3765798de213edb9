"""Pushed environments. Their archives are read as streams, and never unpacked or run."""

import hashlib
import io
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.contents import check_environment
from flash.core.errors import InputError, NotFoundError, did_you_mean
from flash.core.ids import EnvironmentRef
from flash.core.wire import Environment
from flash.server.plane import Plane
from flash.server.tables import EnvironmentRow, now

NEWEST_FIRST = select(EnvironmentRow).order_by(EnvironmentRow.pushed_at.desc())


def publish(plane: Plane, name: str, archive: bytes, project: str | None) -> Environment:
    """Files that were pushed under this name before become its newest version again."""
    contents = check_environment(io.BytesIO(archive))
    with plane.sessions.begin() as session:
        stored = session.scalar(select(EnvironmentRow.archive).where(EnvironmentRow.digest == contents.digest).limit(1))
    if stored is None or not plane.artifacts.has(stored):
        plane.artifacts.write(stored := hashlib.sha256(archive).hexdigest(), [archive])
    with plane.sessions.begin() as session:
        row = session.get(EnvironmentRow, (name, contents.digest)) or EnvironmentRow(name=name, digest=contents.digest)
        row.archive, row.entry, row.file_count, row.size = stored, contents.entry, len(contents.files), contents.size
        row.project, row.pushed_at = project or row.project, now()
        session.add(row)
        return view_environment(row)


def find_versions(session: Session, reference: str) -> list[EnvironmentRow]:
    """Every version of a bare name, newest first, or the one that a digest names."""
    name, digest = EnvironmentRef.parse(reference)
    versions = session.scalars(NEWEST_FIRST.where(EnvironmentRow.name == name)).all()
    if not versions:
        hint = did_you_mean(name, session.scalars(select(EnvironmentRow.name).distinct()))
        raise NotFoundError(f"no environment `{name}` has been pushed{hint or '; `flash env list` shows the names'}")
    matching = [row for row in versions if row.digest.startswith(digest)]
    if not matching:
        raise NotFoundError(f"`{name}` has no version {digest}; `flash env list` shows its versions")
    if digest and len(matching) > 1:
        raise InputError(f"`{reference}` fits {len(matching)} versions; give more of the digest")
    return matching


def find_environment(plane: Plane, reference: str) -> Environment:
    with plane.sessions.begin() as session:
        return view_environment(find_versions(session, reference)[0])


def view_environment(row: EnvironmentRow) -> Environment:
    derived: dict[str, Any] = {"id": row.name, "pinned": f"{row.name}@{row.digest}"}
    return Environment(**{key: getattr(row, key) for key in Environment.model_fields if key not in derived}, **derived)
