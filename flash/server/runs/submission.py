"""Takes a submission from its checks to a queued run."""

import hashlib
import json
from collections.abc import Sequence

from pydantic_core import to_json
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from flash.common.archive import size_text
from flash.common.package_contents import ROWS_LIMITS
from flash.common.secrets import require_secrets
from flash.core.errors import ConflictError, InputError, NotFoundError, TooLargeError
from flash.core.ids import LONGEST_PROJECT, CheckpointRef
from flash.core.machines import only_local
from flash.core.states import RunState
from flash.core.sweep import Sweep, Trial, Value
from flash.core.wire import Checkpoint, Folders, JobKind, Run, Submission
from flash.plan.inference_jobs import job_cap_basis
from flash.server.accounts.keys import find_org, use_project
from flash.server.artifacts import references
from flash.server.billing.caps import follow_quote
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import RunRow, SecretRow, SourceRow
from flash.server.placement.demand import Demand
from flash.server.placement.offers import providers_of
from flash.server.placement.profiles import complete_profile
from flash.server.placement.readiness import Models
from flash.server.runs import history, lifecycle
from flash.server.runs.admission import admit, usable_providers
from flash.server.runs.views import find_run, view_adapters, view_lineage, view_run
from flash.spec.jobs import parse_job, without_teacher
from flash.spec.lineage import Lineage
from flash.spec.schema import is_file_name, is_template_text
from flash.spec.sweep import SweepSpec

MOST_SPEC_BYTES = 256 * 2**10
_SHARED_WITH_TRIALS = ("org", "project", "package", "folders", "providers", "device", "profile", "created_at")


def submit(
    plane: ControlPlane, org: str, submission: Submission, key: str | None, kind: JobKind = JobKind.TRAINING
) -> tuple[Run, bool]:
    """The run, and whether it is that of an earlier submission with the same idempotency key."""
    key = None if submission.dry_run else key
    if first := _earlier(plane, org, submission, key):
        return first, True
    if submission.repeat_only:
        raise NotFoundError("no job was submitted with this Idempotency-Key")
    try:
        return _submit(plane, org, submission, key, kind), False
    except IntegrityError:  # The same submission has just reached another thread or replica.
        if first := _earlier(plane, org, submission, key):
            return first, True
        raise


def _earlier(plane: ControlPlane, org: str, submission: Submission, key: str | None) -> Run | None:
    with plane.reads.begin() as session:
        run = session.scalar(select(RunRow).where(RunRow.org == org, RunRow.idempotency_key == key)) if key else None
        if run and run.request_digest != _digest(submission):
            raise ConflictError(f"this Idempotency-Key was used for {run.id}, whose spec or files are different")
        return view_run(run, plane.clock()) if run else None


def _digest(submission: Submission) -> str:
    """Without the secrets, which could be guessed from it."""
    asked = submission.model_dump(include={"spec", "package", "folders"})
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


def _submit(plane: ControlPlane, org: str, submission: Submission, key: str | None, kind: JobKind) -> Run:
    # Every list of runs carries the one, and every line of the log is searched for the other.
    for name in ("spec", "runtime_secrets") if plane.shared else ():
        if len(to_json(getattr(submission, name))) > MOST_SPEC_BYTES:
            raise TooLargeError(f"{name}: it is over its limit of {size_text(MOST_SPEC_BYTES)}; put data in files")
    spec = parse_job(kind, submission.spec)
    secrets = submission.runtime_secrets or {}
    if len(spec.project or "") > LONGEST_PROJECT:
        raise InputError(f"project: a name has at most {LONGEST_PROJECT} characters")
    if spec.chat_template and not is_template_text(spec.chat_template):  # No worker reads a path that a spec names.
        raise InputError("chat_template: send the template's own text, as `flash train` and the Python client do")
    if spec.environment.judge and is_file_name(spec.environment.judge.rubric):
        raise InputError("environment.judge.rubric: send the file's text, as `flash train` and the Python client do")
    require_secrets(spec.secret_names, secrets)
    providers = providers_of(plane, spec)
    spec, package = admit(plane, org, spec, submission.package)
    with plane.reads.begin() as session:
        lineage = view_lineage(session, org, spec)
        pinned, adapters = view_adapters(session, org, lineage.spec)
        lineage = lineage._replace(spec=pinned)
        sources = [one for one in (lineage.teacher, lineage.init, *adapters) if one]
        quota = Quota.of(session, find_org(session, org), plane.clock())
        models = Models(without_teacher(lineage.spec), lineage.teacher, plane.hub_token(org, submission.hf_token))
        folders = _folders(session, org, sources, models, submission.folders)
    profile = complete_profile(plane, lineage.spec, submission.profile, lineage.teacher, models.hub_token)
    demand = Demand(models.spec, providers, profile, submission.device)
    usable, warnings = usable_providers(plane, demand, models._replace(uploaded=folders), quota)
    rows = _rows(plane, org, submission.rows)

    run = RunRow(
        org=org,
        kind=kind,
        spec=lineage.spec.to_tables(),
        package=package,
        folders=folders,
        providers=usable,
        device=submission.device,
        profile=profile.model_dump() if profile else None,
        idempotency_key=key,
        request_digest=key and _digest(submission),
        secrets=[SecretRow(name=name, value=plane.vault.seal(value)) for name, value in secrets.items()],
        created_at=plane.clock(),
    )
    follow_quote(run, job_cap_basis(lineage.spec, profile))
    if submission.hf_token and not only_local(providers):
        run.hf_token = plane.vault.seal(submission.hf_token)
    with plane.sessions() as session:
        _queue(session, plane, run, lineage, sources, warnings)
        if rows:
            references.add(session, plane, org, f"{run.id}/rows", [rows])
            references.release(session, org, [references.UPLOADS], run.created_at, only=[rows])
        view = view_run(run, plane.clock())
        if submission.dry_run:
            return view.model_copy(update={"state": RunState.DRY_RUN, "message": "; ".join(warnings) or None})
        session.commit()
        return view


def _rows(plane: ControlPlane, org: str, digest: str | None) -> str | None:
    """They only save time, so a file that is missing or too large is passed over."""
    size = references.size_of(plane, org, digest) if digest else None
    return digest if size and size <= ROWS_LIMITS.packed else None


def _folders(session: Session, org: str, sources: list[Checkpoint], models: Models, given: Folders) -> Folders:
    """An earlier run's model is the one that was uploaded for it, whatever that path holds now."""
    names = {name for _, name, _ in models.named()}
    if extra := given.keys() - {name for name in names if name.startswith("/")}:
        raise InputError(f"folders: `{min(extra)}` is not a folder that the spec names as its model or teacher")
    folders = dict(given)
    for source in sources:
        if files := find_run(session, org, CheckpointRef.parse(source.id).run).folders.get(source.model):
            folders[source.model] = files
    return folders


def _queue(
    session: Session,
    plane: ControlPlane,
    run: RunRow,
    lineage: Lineage,
    sources: list[Checkpoint],
    warnings: Sequence[str],
) -> None:
    needed = sorted({CheckpointRef.parse(one.id) for one in sources})
    for source in needed:
        find_run(session, run.org, source.run, lock=True)
    view_lineage(session, run.org, lineage.spec)  # They may have been pruned or deleted since they were checked.
    view_adapters(session, run.org, lineage.spec)
    label = lineage.spec.project
    run.project = label and use_project(session, run.org, label, run.created_at).name
    lifecycle.enqueue(session, run)
    session.add_all(SourceRow(run_id=run.id, source=source.run, step=source.step) for source in needed)
    inputs = [run.package, *(digest for files in run.folders.values() for digest in files.values())]
    try:
        references.add(session, plane, run.org, run.id, inputs)
    except NotFoundError as error:
        raise InputError(str(error)) from None
    references.release(session, run.org, [references.UPLOADS], run.created_at, only=inputs)
    for warning in warnings:
        history.log(session, run, "warning", warning)
    if isinstance(lineage.spec, SweepSpec):
        trials = [_add_trial(session, plane, run, lineage.spec, values, inputs) for values in lineage.spec.points]
        run.sweep = Sweep(trials=trials).model_dump()


def _add_trial(
    session: Session, plane: ControlPlane, sweep: RunRow, spec: SweepSpec, values: dict[str, Value], inputs: list[str]
) -> Trial:
    """It holds the inputs too, so that it outlives its sweep as a run like any other."""
    shared = {key: getattr(sweep, key) for key in _SHARED_WITH_TRIALS}
    row = RunRow(spec=spec.trial_spec(values).to_tables(), trial_of=sweep.id, **shared)
    lifecycle.enqueue(session, row)
    references.add(session, plane, row.org, row.id, inputs)
    return Trial(run=row.id, values=values)
