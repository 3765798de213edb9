"""Puts a deployment on its organisation's host for that base, and makes one if there is none."""

import hashlib
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.ids import new_run_id
from flash.core.states import RunState
from flash.server.db.tables.deployments import LIVE_HOST, DeploymentRow
from flash.server.db.tables.runs import RunRow
from flash.server.runs import history

# A host has no package, but every run names one.
_NOTHING = hashlib.sha256().hexdigest()


def is_up(row: DeploymentRow) -> bool:
    """Whether it is on a host that has not ended."""
    return row.placed and row.host is not None and not row.host.state.ended


def place(session: Session, row: DeploymentRow, now: datetime) -> None:
    row.used_at = now
    if is_up(row):
        return
    alike = select(RunRow).where(LIVE_HOST, RunRow.org == row.org, RunRow.serves == row.base)
    # vLLM sets aside room for the highest rank as it starts.
    roomy = (one for one in session.scalars(alike) if _rank(one.spec) >= _rank(row.host_spec))
    row.host = max(roomy, key=lambda one: _rank(one.spec), default=None) or _new_host(session, row, now)
    row.placed = True
    row.loaded_by = None


def _new_host(session: Session, row: DeploymentRow, now: datetime) -> RunRow:
    while session.get(RunRow, run_id := new_run_id()):
        pass
    trained = row.run
    model = row.host_spec["model"]
    host = RunRow(id=run_id, org=row.org, project=trained.project, serves=row.base, spec=row.host_spec, created_at=now)
    host.package = _NOTHING
    host.providers = row.providers
    host.device = row.device
    host.hf_token = row.hf_token
    host.profile = trained.profile and trained.profile | {"teacher": None}
    # It needs no hold on them: a run that is deployed cannot be deleted.
    host.folders = {model: trained.folders[model]} if model in trained.folders else {}
    session.add(host)
    session.flush()
    history.move(session, host, RunState.QUEUED)
    return host


def _rank(spec: dict) -> int:
    return spec["train"]["lora_rank"]
