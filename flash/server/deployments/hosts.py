"""Puts a deployment on its organisation's host for that base model, and queues a serving job if there is none."""

from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.wire import JobKind
from flash.server.db.tables.deployments import LIVE_HOST, DeploymentRow
from flash.server.db.tables.runs import RunRow
from flash.server.runs import lifecycle


def is_up(row: DeploymentRow) -> bool:
    """Whether it is on a host that has not ended."""
    return row.placed and row.host is not None and not row.host.state.ended


def place(session: Session, row: DeploymentRow, now: datetime) -> None:
    """Marks a deployment as used, and puts it on a host unless it is on one."""
    row.used_at = now
    if is_up(row):
        return
    alike = select(RunRow).where(LIVE_HOST, RunRow.org == row.org, RunRow.serves == row.base)
    # vLLM sets aside room for the highest rank as it starts.
    roomy = (one for one in session.scalars(alike) if one.spec["max_lora_rank"] >= row.host_spec["max_lora_rank"])
    row.host = max(roomy, key=lambda one: one.spec["max_lora_rank"], default=None) or _new_host(session, row, now)
    row.placed = True
    row.loaded_by = None


def _new_host(session: Session, row: DeploymentRow, now: datetime) -> RunRow:
    trained = row.run
    model = row.host_spec["model"]
    host = RunRow(
        kind=JobKind.SERVING,
        org=row.org,
        project=trained.project,
        serves=row.base,
        spec=row.host_spec,
        providers=row.providers,
        device=row.device,
        hf_token=row.hf_token,
        profile=trained.profile and trained.profile | {"teacher": None},
        # It needs no reference to these files: a run that is deployed cannot be deleted.
        folders={model: trained.folders[model]} if model in trained.folders else {},
        created_at=now,
    )
    lifecycle.enqueue(session, host)
    return host
