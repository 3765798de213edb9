"""Pushed environments. Their archives are read as streams, and never unpacked or run."""

import hashlib
import io
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.common.package_contents import Contents, check_environment
from flash.core.errors import InputError, NotFoundError, UnavailableError, did_you_mean
from flash.core.ids import EnvironmentRef, short_id
from flash.core.wire import EnvironmentVersion
from flash.server.accounts.keys import find_org, find_project, use_project
from flash.server.artifacts import references
from flash.server.control_plane import ControlPlane
from flash.server.db.columns import now
from flash.server.db.tables.runs import EnvironmentRow

RACES = 2


def publish(plane: ControlPlane, org: str, name: str, archive: bytes, project: str | None) -> EnvironmentVersion:
    """Stores a new version. Files that were pushed under this name before become its newest version again."""
    contents = check_environment(io.BytesIO(archive))
    for _ in range(RACES):
        with suppress(NotFoundError, UnavailableError):  # The same files were being deleted at that moment.
            return _record(plane, org, name, archive, contents, project)
    return _record(plane, org, name, archive, contents, project)


def _record(
    plane: ControlPlane, org: str, name: str, archive: bytes, contents: Contents, project: str | None
) -> EnvironmentVersion:
    alike = select(EnvironmentRow.archive).where(EnvironmentRow.org == org, EnvironmentRow.digest == contents.digest)
    with plane.reads.begin() as session:
        stored = session.scalar(alike.limit(1))
    if stored is None or not plane.artifacts.has(stored):
        stored = hashlib.sha256(archive).hexdigest()
        references.store(plane, org, stored, [archive])
    key = {"org": org, "name": name, "digest": contents.digest}
    with plane.sessions.begin() as session:
        find_org(session, org, lock=True)  # Against a deletion of the same version.
        row = session.get(EnvironmentRow, key) or EnvironmentRow(**key)
        row.archive = stored
        row.entry = contents.entry
        row.file_count = len(contents.files)
        row.size = contents.size
        row.project = project or row.project
        row.pushed_at = now()
        session.add(row)
        references.add(session, plane, org, _holder(row), [stored])
        references.release(session, org, [references.UPLOADS], plane.clock(), only=[stored])
        if project:
            use_project(session, org, project, plane.clock())
        return view_environment(row)


def withdraw(plane: ControlPlane, org: str, reference: str, project: str) -> list[EnvironmentVersion]:
    """Deletes the versions that a reference names, and returns them."""
    with plane.sessions.begin() as session:
        find_org(session, org, lock=True)
        wanted = EnvironmentRef.parse(reference)
        if project:
            wanted = wanted._replace(project="")
        rows = [row for row in find_versions(session, org, wanted) if not project or row.project == project]
        if not rows:
            raise NotFoundError(f"`{reference}` was not pushed to the project `{project}`")
        references.release(session, org, [_holder(row) for row in rows], plane.clock())
        for row in rows:
            session.delete(row)
        return [view_environment(row) for row in rows]


def find_versions(session: Session, org: str, reference: EnvironmentRef) -> list[EnvironmentRow]:
    """Every version of a bare name, newest first, or the one that a digest names."""
    name = reference.name
    digest = reference.digest
    own = select(EnvironmentRow).where(EnvironmentRow.org == org)
    versions = session.scalars(own.where(EnvironmentRow.name == name).order_by(EnvironmentRow.pushed_at.desc())).all()
    if not versions:
        hint = did_you_mean(name, session.scalars(own.with_only_columns(EnvironmentRow.name).distinct()))
        raise NotFoundError(f"no environment `{name}` has been pushed{hint or '; `flash env list` shows the names'}")
    matching = [row for row in versions if row.digest.startswith(digest)]
    if not matching:
        raise NotFoundError(f"`{name}` has no version {digest}; `flash env list` shows its versions")
    if digest and len(matching) > 1:
        raise InputError(f"`{reference}` fits {len(matching)} versions; give more of the digest")
    if reference.project and not digest:
        _require_one_project(session, org, reference, matching)
    return matching


def _require_one_project(session: Session, org: str, reference: EnvironmentRef, versions: list[EnvironmentRow]) -> None:
    """Projects share a name, so `org/project/name` could otherwise train or delete another project's code."""
    newest = {row.project: row for row in reversed(versions) if row.project}
    projects = (find_project(session, org, label) for label in [*newest, reference.project])
    if len({project.id for project in projects if project}) > 1:
        choices = [f"`{short_id(view_environment(row).pinned)}` in {label}" for label, row in newest.items()]
        raise InputError(f"`{reference}` could be another project's; name a version: {', '.join(choices)}")


def find_environment(plane: ControlPlane, org: str, reference: str) -> EnvironmentVersion:
    """The version that a reference names, or else the newest."""
    with plane.reads.begin() as session:
        return view_environment(find_versions(session, org, EnvironmentRef.parse(reference))[0])


def view_environment(row: EnvironmentRow) -> EnvironmentVersion:
    """A version as the API shows it."""
    stored = {key: getattr(row, key) for key in EnvironmentVersion.model_fields if key not in ("id", "pinned")}
    return EnvironmentVersion(id=row.name, pinned=f"{row.name}@{row.digest}", **stored)


def _holder(row: EnvironmentRow) -> str:
    return f"env/{row.name}@{row.digest}"
