"""Key rotation: brings all that is encrypted under the server's first key, as it starts."""

import logging

from sqlalchemy import select

from flash.core.errors import FlashError
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import is_sqlite
from flash.server.db.tables.deployments import DeploymentRow
from flash.server.db.tables.pool import PoolMachineRow
from flash.server.db.tables.runs import MachineRow, PlaneRow, RunRow, SecretRow
from flash.server.storage.encryption import SealedError

logger = logging.getLogger(__name__)


def reencrypt(plane: ControlPlane, strict: bool) -> None:
    """Encrypts all secrets again. With `strict`, a key other than the database's is an error: one start's mistake."""
    vault = plane.vault
    with plane.sessions.begin() as session:
        row = session.scalars(select(PlaneRow).with_for_update()).one()
        try:
            sample = vault.open(row.sealed_id) if row.sealed_id else None
        except SealedError:
            if strict:
                fault = "not" if plane.settings.secret_key else "missing, and secret.key is not"
                raise FlashError(
                    f"FLASH_SECRET_KEY is {fault} the key that this database's secrets were encrypted with. If that is "
                    "lost, start flash-server once with --new-secret-key; runs that have secrets cannot go on then"
                ) from None
            logger.warning("the key of the stored secrets is gone; runs that have secrets cannot go on")
            sample = None
        row.sealed_id = vault.renew(row.sealed_id) if row.sealed_id and sample else vault.seal(row.id)
        for secret in session.scalars(select(SecretRow)).all():
            secret.value = vault.renew(secret.value)
        for run in session.scalars(select(RunRow).where(RunRow.hf_token.is_not(None))).all():
            run.hf_token = run.hf_token and vault.renew(run.hf_token)
        for deployed in session.scalars(select(DeploymentRow).where(DeploymentRow.hf_token.is_not(None))).all():
            deployed.hf_token = deployed.hf_token and vault.renew(deployed.hf_token)
        for rented in session.scalars(select(MachineRow).where(MachineRow.ssh_client_key.is_not(None))).all():
            rented.ssh_client_key = rented.ssh_client_key and vault.renew(rented.ssh_client_key)
        for machine in session.scalars(select(PoolMachineRow)).all():
            if machine.variables:
                machine.variables = {name: vault.renew(value) for name, value in machine.variables.items()}
    if is_sqlite(plane.engine):  # The write-ahead log still has the pages as they were.
        connection = plane.engine.raw_connection()
        connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.close()
