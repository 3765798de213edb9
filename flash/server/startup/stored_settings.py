"""Stores the settings whose absence would lose something, and holds a server that starts without them to those."""

from sqlalchemy import select

from flash.core.errors import FlashError
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.artifacts import ArtifactReferenceRow
from flash.server.db.tables.runs import PlaneRow
from flash.server.startup.key_rotation import reencrypt

SAMPLED_FILES = 20


def apply_stored_settings(plane: ControlPlane, new_secret_key: bool = False) -> None:
    """Raises, with nothing changed, if this start lacks the database's artifact store or its secret key."""
    settings = plane.settings
    with plane.reads.begin() as session:
        stored_url, needs_secret_key = session.execute(select(PlaneRow.artifacts_url, PlaneRow.needs_secret_key)).one()
    if not settings.artifacts_url:
        _require_files_in_folder(plane, stored_url)
    # The embedded server has no --new-secret-key, so it goes on if its own key file is lost.
    reencrypt(plane, strict=(plane.shared or needs_secret_key) and not new_secret_key)
    with plane.sessions.begin() as session:
        row = session.scalars(select(PlaneRow).with_for_update()).one()
        row.needs_secret_key = bool(settings.secret_key)
        row.artifacts_url = settings.artifacts_url
        if "keep_checkpoint_days" in settings.model_fields_set:
            row.keep_checkpoint_days = settings.keep_checkpoint_days
            row.retention_unknown_until = None


def _require_files_in_folder(plane: ControlPlane, stored_url: str | None) -> None:
    """Otherwise runs would fail for want of their files, and new ones would be stored where no replica looks."""
    folder = plane.settings.data_dir / "artifacts"
    # A database whose store is not recorded shows that it had a bucket by having files, and no folder for them.
    if not stored_url and (not plane.shared or folder.exists()):
        return
    with plane.reads.begin() as session:
        stored = select(ArtifactReferenceRow.digest).order_by(ArtifactReferenceRow.digest)
        digests = session.scalars(stored.limit(SAMPLED_FILES)).all()
    # Before the first file is stored, only other replicas can still depend on the bucket.
    may_be_in_use = not digests and stored_url and plane.settings.database_url
    if may_be_in_use or not all(map(plane.artifacts.has, digests)):
        raise FlashError(
            f"this database's files are not in {folder}. Start flash-server with "
            f"FLASH_ARTIFACTS_URL={stored_url or 's3://BUCKET/FOLDER'} as before, or copy them into that folder"
        )
