"""Deploys a checkpoint under a name, and takes names down."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from flash.core.adapter_config import HEAD, adapts_head
from flash.core.deployments import MAX_COST_USD, Deployment, DeployRequest
from flash.core.deployments import DeploymentState as State
from flash.core.errors import ConflictError, InputError
from flash.core.ids import CheckpointRef, is_run_id
from flash.core.machines import only_local
from flash.core.profile import Profile
from flash.core.quote import Caps
from flash.core.wire import ADAPTER_FILES, Checkpoint
from flash.core.wording import dollars
from flash.server.accounts.keys import find_org
from flash.server.billing.caps import Budget
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DEPLOYED, LISTED, DeploymentRow, lock_deployments
from flash.server.db.tables.runs import RunRow
from flash.server.deployments import hosts
from flash.server.deployments.views import view_deployment
from flash.server.placement.demand import Demand
from flash.server.placement.offers import providers_of
from flash.server.placement.readiness import Models
from flash.server.runs.admission import usable_providers
from flash.server.runs.views import find_checkpoint, find_run
from flash.spec.jobs import ServingSpec
from flash.spec.schema import GpuSpec

MOST_DEPLOYED = 500
# The ranks that a host is started for. The first is the spec's default.
RANKS = (32, 64, 128)
_LARGEST_CONFIG = 2**20
# A host is ended for being idle, or for a cap or a budget, and never for its age.
_NO_TIME_CAP = 10**9


def deploy(plane: ControlPlane, org: str, run_id: str, asked: DeployRequest, url: str) -> Deployment:
    """Checks that a checkpoint can be served, and places it under its name."""
    name = asked.name or run_id
    if name != run_id and (is_run_id(name) or re.fullmatch("dep-[0-9a-f]{12}", name)):
        raise InputError(f"name: `{name}` would be taken for an id")
    cap = _cap_of(plane, org, name) if asked.max_cost_usd is None else asked.max_cost_usd
    row = _validate(plane, org, CheckpointRef(run_id, asked.step), asked, cap)
    row.id = f"dep-{secrets.token_hex(6)}"
    row.name = name
    row.idle_seconds = asked.idle_seconds
    row.max_cost_usd = cap
    with plane.sessions() as session:
        lock_deployments(session, org)
        find_run(session, org, run_id, lock=True)
        find_checkpoint(session, org, CheckpointRef(run_id, row.step))  # It may have been pruned since it was checked.
        now = plane.clock()
        row = _upsert(session, row, now)
        hosts.place(session, row, now)
        session.flush()
        view = view_deployment(row, url)
        if asked.dry_run:
            return view.model_copy(update={"state": State.DRY_RUN, "status": None, "host": None, "message": None})
        session.commit()
        return view


def undeploy(rows: Sequence[DeploymentRow], url: str) -> list[Deployment]:
    """Ends these deployments. Requests that are under way are still answered."""
    for row in rows:
        row.end(State.UNDEPLOYED, None)
    return [view_deployment(row, url) for row in rows]


def _cap_of(plane: ControlPlane, org: str, name: str) -> float:
    """A name that is deployed again keeps its cap."""
    caps = select(DeploymentRow.max_cost_usd).where(DeploymentRow.org == org, DeploymentRow.name == name, DEPLOYED)
    with plane.reads.begin() as session:
        cap = session.scalar(caps.order_by(DeploymentRow.created_at.desc()).limit(1))
    return MAX_COST_USD if cap is None else cap


def _upsert(session: Session, new: DeploymentRow, now: datetime) -> DeploymentRow:
    """The name's row for that checkpoint. One that is ready answers until this one is."""
    own = select(DeploymentRow).where(DeploymentRow.org == new.org)
    same = None
    for row in session.scalars(own.where(DeploymentRow.name == new.name, LISTED)).all():
        if (row.checkpoint, row.base) == (new.checkpoint, new.base) and row.state is not State.FAILED:
            if 0 < new.max_cost_usd <= row.cost_usd:
                raise InputError(f"max_cost_usd: `{row.name}` has already cost {dollars(row.cost_usd)}; name more")
            same = row
            row.idle_seconds = new.idle_seconds
            row.max_cost_usd = new.max_cost_usd
            row.hf_token = new.hf_token or row.hf_token
        elif row.state is not State.READY:
            row.end(State.UNDEPLOYED, f"{new.checkpoint} was deployed in its place")
    if same:
        return same
    if (session.scalar(own.with_only_columns(func.count()).where(DEPLOYED)) or 0) >= MOST_DEPLOYED:
        raise ConflictError(f"`{new.org}` is at its limit of {MOST_DEPLOYED} deployments; undeploy one")
    new.created_at = new.used_at = now
    session.add(new)
    session.flush()
    return new


def _validate(
    plane: ControlPlane, org: str, reference: CheckpointRef, asked: DeployRequest, cap: float
) -> DeploymentRow:
    """Refuses what no machine could serve, before one is paid for."""
    with plane.reads.begin() as session:
        checkpoint = find_checkpoint(session, org, reference)
        run = find_run(session, org, reference.run)
        spec = _host_spec(run, _config_of(plane, checkpoint), asked)
        folders = run.folders
        profile = Profile.model_validate(run.profile | {"teacher": None}) if run.profile else None
        quota = Quota.of(session, find_org(session, org), plane.clock())
        as_trained = [] if asked.provider else [name for name in run.providers if name in plane.providers]
        device = asked.device or run.device
    # The cap is the deployment's and not its host's, but one that cannot pay for a start is refused like a run's.
    budget = Budget(Caps(max_cost_usd=cap or None, cost_is_default=False))
    demand = Demand(spec, as_trained or providers_of(plane, spec), profile, device, spent=budget)
    models = Models(spec, None, plane.hub_token(org, asked.hf_token), folders)
    providers, _ = usable_providers(plane, demand, models, quota)
    shared: list[object] = [
        spec.model,
        spec.revision,
        spec.trust_remote_code,
        folders.get(spec.model),
        asked.provider,
        asked.gpu,
    ]
    if spec.adapts_head:  # They may need another inference engine.
        shared.append(HEAD)
    if spec.quantization != "none":
        shared.append(spec.quantization)
    if spec.gpu.hosts:
        shared.append(spec.gpu.hosts)
    row = DeploymentRow(org=org, run_id=reference.run, step=checkpoint.step, device=device)
    row.host_spec = spec.model_dump(exclude_defaults=True)
    row.base = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()
    row.providers = providers
    row.hf_token = plane.vault.seal(asked.hf_token) if asked.hf_token and not only_local(providers) else None
    return row


def _host_spec(run: RunRow, config: dict[str, Any], asked: DeployRequest) -> ServingSpec:
    count = run.spec.get("gpu", {}).get("count", 1)
    types = [asked.gpu] if asked.gpu else None
    machines = run.spec.get("gpu", {}).get("hosts") if asked.provider in (None, "ssh") else None
    gpu = GpuSpec(provider=asked.provider, hosts=machines, type=types, count=count, max_wall_seconds=_NO_TIME_CAP)
    base: dict[str, Any] = {key: run.spec[key] for key in ("model", "revision", "trust_remote_code") if key in run.spec}
    base["quantization"] = run.spec.get("train", {}).get("quantization", "none")
    rank = next(one for one in RANKS if one >= config["r"])
    return ServingSpec(**base, max_lora_rank=rank, adapts_head=adapts_head(config), gpu=gpu)


def _config_of(plane: ControlPlane, checkpoint: Checkpoint) -> dict[str, Any]:
    """The adapter's. The spec does not have its rank, if the run went on from another's adapter."""
    if all(name in checkpoint.files for name in ADAPTER_FILES):
        with plane.artifacts.open(checkpoint.files[ADAPTER_FILES[0]]) as file:
            text = file.read(_LARGEST_CONFIG)
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            config = json.loads(text)
            if 1 <= config["r"] <= RANKS[-1] and isinstance(config.get("target_modules") or [], list):
                return config
    raise ConflictError(f"{checkpoint.id} holds no adapter that can be served")
