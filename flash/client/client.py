"""The client that a user's key opens: one method for each route."""

import base64
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flash.chat.template_source import with_template_text
from flash.client.jobs import NamedModel, evaluation_spec
from flash.client.predictions import (
    PredictionFile,
    base_tables,
    prediction_key,
    prediction_spec,
    require_writable,
    trained_tables,
)
from flash.client.session import MODEL_TIMEOUT, ApiSession, Progress
from flash.client.submission import Notify, Submitted, Submitter, checked_idempotency_key, default_name, log_notice
from flash.client.wandb import with_tracking
from flash.common.package_contents import check_environment
from flash.common.scratch import scratch_folder
from flash.common.secrets import WANDB_KEY, find_secrets
from flash.common.workspace import Workspace
from flash.core.accounts import FoundedOrg, Identity, IssuedKey, Key, Limits, Org, Project, Scope
from flash.core.checkup import Checkup, Examination
from flash.core.deployments import NAME_PATTERN, Deployment
from flash.core.errors import FlashError, InputError, NotFoundError
from flash.core.events import Metrics
from flash.core.ids import CheckpointRef, EnvironmentRef, file_digest, is_local, is_run_id, short_id
from flash.core.machines import PROVIDERS, Device, only_local
from flash.core.profile import Profile
from flash.core.quote import CatalogModel, Quote, QuoteRequest
from flash.core.states import RunState
from flash.core.wire import (
    ADAPTER_FILES,
    Allowance,
    Checkpoint,
    EnvironmentVersion,
    Health,
    LogLine,
    LogPage,
    Push,
    Run,
    RunEvent,
    Submission,
    Usage,
)
from flash.results.comparison import Comparison
from flash.results.curves import Curves
from flash.results.rollouts import Rollouts
from flash.spec.jobs import InferenceSpec, PredictionSpec
from flash.spec.lineage import pick_checkpoint
from flash.spec.loading import load_spec, with_rubric_text
from flash.spec.schema import GpuSpec, RunSpec
from flash.spec.sweep import SweepSpec
from flash.spec.validation import parse_spec, with_environment

POLL_SECONDS = 1
_CHAT = "/serve/chat/completions"

Spec = RunSpec | dict[str, Any] | Path | str
"""Parsed, as tables, or the path of a TOML file."""


class Client(ApiSession):
    """The REST API, typed. Its errors are those of `flash.core.errors`."""

    def submit(
        self,
        spec: Spec,
        package: Path | None = None,
        device: Device | None = None,
        secrets: dict[str, str] | None = None,
        profile: Profile | None = None,
        *,
        idempotency_key: str | None = None,
        dry_run: bool = False,
        repeat_only: bool = False,
        progress: Progress | None = None,
        code: Path | None = None,
        rows: Path | None = None,
        spec_folder: Path | None = None,
        notify: Notify = log_notice,
    ) -> Submitted:
        """Finds the spec's secrets, pushes its environment, and uploads its data, and model folders if asked to.

        A caller that has packed the run gives its `package`, and as `code` the environment's archive that went into it.
        `flash train` also gives the `rows` that it has tokenized.
        """
        key = uuid.uuid4().hex if idempotency_key is None else checked_idempotency_key(idempotency_key)
        if isinstance(spec, str | os.PathLike):
            spec_folder = spec_folder or Path(spec).parent
        folders = [Path.cwd(), spec_folder or Path.cwd()]
        spec = with_template_text(_parsed(with_rubric_text(spec, folders) if isinstance(spec, dict) else spec))
        secrets = dict(secrets or {})
        secrets |= find_secrets([name for name in spec.secret_names if name not in secrets], folders, "secrets")
        route = f"/{spec.kind}s" if isinstance(spec, InferenceSpec | SweepSpec) else "/runs"
        if isinstance(spec, SweepSpec) and spec.wandb:
            notify("warning", "not sent to W&B: a sweep's curves are in `flash dashboard`")
            spec = spec.model_copy(update={"wandb": None})
        if route == "/runs":
            spec, wandb_key = with_tracking(spec, secrets.pop(WANDB_KEY, None), folders, notify)
            secrets |= wandb_key
        with scratch_folder() as scratch:
            if package is None:
                spec, package, code = self._pack(spec, scratch, notify)
            named = spec.environment.id or ""
            if code and is_local(named) and not dry_run:
                pushed = self.push_environment(default_name(Path(named)), code, spec.project)
                notify("info", f"Pushed {short_id(pushed.pinned)}")
                spec = with_environment(spec, pushed.pinned)
            digest = None
            if package:
                digest = file_digest(package)
                self.upload(package, digest, progress)
        submission = Submission(
            spec=spec.to_tables(), package=digest, runtime_secrets=secrets, device=device, profile=profile
        )
        submission.dry_run = dry_run
        submission.repeat_only = repeat_only
        if rows and not dry_run:
            submission.rows = self._upload_rows(rows, progress, notify)
        submission.hf_token = self._hub_token(spec.gpu)
        return Submitter(self, self.checkpoint, key, progress, route).submit(spec, submission)

    def evaluate(self, spec: Spec, models: Sequence[NamedModel], **options: Any) -> Submitted:
        """Scores `models` on the spec's held-out cases. It returns at once, and takes the options of `submit`."""
        if isinstance(spec, str | os.PathLike):
            options.setdefault("spec_folder", Path(spec).parent)
        return self.submit(evaluation_spec(_parsed(spec), models, options.get("spec_folder")), **options)

    def sweep(self, spec: Spec, over: Mapping[str, Sequence[Any]], **options: Any) -> Submitted:
        """Tries each combination of the values in `over`, by their dotted keys. The job's `sweep` has the trials.

        It returns at once, and takes the options of `submit`.
        """
        if isinstance(spec, str | os.PathLike):
            options.setdefault("spec_folder", Path(spec).parent)
        if isinstance(spec, dict):
            spec = with_rubric_text(spec, [Path.cwd(), options.get("spec_folder") or Path.cwd()])
        return self.submit(SweepSpec.of(_parsed(spec), over), **options)

    def predict(self, model: str, file: Path | str, to: Path | str, overwrite: bool = False, **settings: Any) -> Run:
        """Writes the file's rows to `to` with their predictions, and returns the ended job. A repeated call goes on.

        `settings` are those of `prediction_spec`.
        """
        run: Run = self.submit_prediction(self.prediction_spec(model, file, **settings), Path(to), overwrite)
        out = PredictionFile(self, Path(to))
        while True:
            out.catch_up(run)
            if run.is_settled:
                return run
            time.sleep(POLL_SECONDS)
            run = self.run(run.id)

    def prediction_spec(
        self, model: str, file: Path | str, column: str = "prediction", overrides: Sequence[str] = ()
    ) -> PredictionSpec:
        """It prompts a checkpoint as its run did. `overrides` are as those of `--set`."""
        if is_run_id(model.partition("/")[0]):
            checkpoint = self.checkpoint(model)
            tables = trained_tables(self, self.run(checkpoint.id.partition("/")[0]), checkpoint)
        else:
            tables = base_tables(model)
        return prediction_spec(tables, Path(file), column, overrides)

    def submit_prediction(self, spec: PredictionSpec, to: Path, overwrite: bool = False, **options: Any) -> Submitted:
        """Starts the job that fills `to`, or finds it again and resumes it. It takes the options of `submit`."""
        require_writable(to, Path(str(spec.environment.dataset)))
        has_rows = to.exists() and to.stat().st_size > 0 and not overwrite
        try:
            run = self.submit(spec, idempotency_key=prediction_key(spec), repeat_only=has_rows, **options)
        except NotFoundError as error:
            if not (has_rows and "Idempotency-Key" in str(error)):
                raise
            cause = "and is not from this model, file and options; name another file, or add --overwrite"
            raise InputError(f"{to} exists, {cause}") from None
        if not has_rows:
            to.write_bytes(b"")
        if run.state in (RunState.FAILED, RunState.CANCELLED):
            return Submitted(**dict(self.resume(run.id)), repeated=True)
        return run

    def quote(self, spec: Spec, profile: Profile | None = None, device: Device | None = None) -> Quote:
        spec = _parsed(spec)
        request = QuoteRequest(spec=spec.to_tables(), profile=profile, device=device).model_dump()
        request |= {"kind": spec.kind} if isinstance(spec, InferenceSpec | SweepSpec) else {}
        return Quote(**self.call("POST", "/quotes", json=request))

    def runs(
        self, project: str | None = None, state: RunState | str | None = None, limit: int | None = None
    ) -> list[Run]:
        """Newest first."""
        return list(self.iter_runs(project, state, limit))

    def iter_runs(
        self, project: str | None = None, state: RunState | str | None = None, limit: int | None = None
    ) -> Iterator[Run]:
        """The same, fetched a page at a time."""
        return (Run(**run) for run in self._items("/runs", limit, project=project, state=state and str(state)))

    def run(self, run: str) -> Run:
        return Run(**self.call("GET", _path(run)))

    def events(self, run: str, cursor: int = 0, follow: bool = True) -> Iterator[RunEvent]:
        """Each event after `cursor` once, across broken connections, until `end` or, without `follow`, until now."""
        return self._events(f"{_path(run)}/events", cursor, follow)

    def log(self, run: str, offset: int = 0, output_only: bool = False) -> tuple[list[LogLine], int]:
        """Every line after `offset`, and the offset from which to read on."""
        lines: list[LogLine] = []
        path = f"{_path(run)}/{'worker' if output_only else 'logs'}"
        while True:
            page = LogPage(**self.call("GET", path, params={"offset": offset}))
            if not page.lines:
                return lines, offset
            lines += page.lines
            offset = page.offset

    def metrics(self, run: str) -> list[Metrics]:
        return self.call("GET", f"{_path(run)}/metrics")

    def curves(self, run: str, points: int = 500) -> Curves:
        """Each metric in at most `points` points."""
        return Curves(**self.call("GET", f"{_path(run)}/curves", params={"points": points}))

    def rollouts(self, run: str, step: int | None = None) -> Rollouts:
        return Rollouts(**self.call("GET", f"{_path(run)}/rollouts", params={"step": step} if step else {}))

    def compare(self, run: str, *others: str) -> Comparison:
        """Where the runs differ, and the paired difference of each two that were judged on the same cases."""
        return Comparison(**self.call("GET", f"{_path(run)}/comparison", params={"with": list(others)}))

    def checkpoints(self, run: str, pruned: bool = False) -> list[Checkpoint]:
        """With `pruned`, also those of which only the episodes are left."""
        return [Checkpoint(**one) for one in self._items(f"{_path(run)}/checkpoints", pruned=pruned)]

    def checkpoint(self, reference: CheckpointRef | str) -> Checkpoint:
        wanted = CheckpointRef.parse(reference) if isinstance(reference, str) else reference
        saved = self.checkpoints(wanted.run, pruned=True)
        if not saved and (sweep := self.run(wanted.run).sweep):
            raise sweep.refusal(wanted.run)
        return pick_checkpoint(wanted, saved)

    def download_adapter(self, reference: CheckpointRef | str, folder: Path | str) -> Checkpoint:
        checkpoint = self.checkpoint(reference)
        self.download_checkpoint(checkpoint, Path(folder), ADAPTER_FILES)
        return checkpoint

    def cancel(self, run: str) -> Run:
        return Run(**self.call("POST", f"{_path(run)}/cancel"))

    def resume(self, run: str, allowance: Allowance | None = None) -> Run:
        body = (allowance or Allowance()).model_dump()
        if token := self._hub_token(GpuSpec.model_validate(self.run(run).spec.get("gpu", {}))):
            body["hf_token"] = token
        return Run(**self.call("POST", f"{_path(run)}/resume", repeatable=False, json=body))

    def delete(self, run: str) -> None:
        self.call("DELETE", _path(run), repeatable=False)

    def usage(self, since: datetime | None = None) -> Usage:
        return Usage(**self.call("GET", "/usage", params={"since": since.isoformat()} if since else {}))

    def deploy(self, reference: CheckpointRef | str, name: str | None = None, **options: Any) -> Deployment:
        """It returns at once. `options` are `idle_seconds`, `provider`, `gpu`, `device` and `dry_run`."""
        checkpoint = self.checkpoint(reference)
        run = checkpoint.id.partition("/")[0]
        provider = options.get("provider")
        named = {"provider": provider} if provider in PROVIDERS else self.run(run).spec.get("gpu", {})
        token = self._hub_token(GpuSpec.model_validate(named))
        body = {"step": checkpoint.step, "name": name, "hf_token": token, **options}
        return Deployment(**self.call("POST", f"{_path(run)}/deploy", json=body))

    def deployment(self, name: str) -> Deployment:
        """A name's newest, or the one with that id."""
        return Deployment(**self.call("GET", _deployed(name)))

    def deployments(self) -> list[Deployment]:
        return [Deployment(**one) for one in self._items("/deployments")]

    def undeploy(self, name: str) -> list[Deployment]:
        """A run's id stands for all deployments of that run."""
        path = f"/runs/{name}/deploy" if is_run_id(name) else _deployed(name)
        return [Deployment(**one) for one in self.call("DELETE", path, repeatable=False)]

    def chat(self, model: str, messages: list[dict[str, Any]], **fields: Any) -> dict[str, Any]:
        """A chat completion, as OpenAI writes it. It waits out a cold start."""
        body = {"model": model, "messages": messages, **fields}
        return self.call("POST", _CHAT, json=body, timeout=MODEL_TIMEOUT)

    def stream_chat(self, model: str, messages: list[dict[str, Any]], **fields: Any) -> Iterator[dict[str, Any]]:
        """The same, streamed in chunks."""
        return self._chunks(_CHAT, {"model": model, "messages": messages, **fields, "stream": True})

    def push_environment(self, name: str, archive: Path, project: str | None = None) -> EnvironmentVersion:
        """An archive that holds a key is refused before it is sent."""
        with archive.open("rb") as file:
            check_environment(file)
        push = Push(name=name, package_b64=base64.b64encode(archive.read_bytes()).decode(), project_id=project)
        return EnvironmentVersion(**self.call("POST", "/envs", json=push.model_dump()))

    def environments(self) -> list[EnvironmentVersion]:
        return [EnvironmentVersion(**one) for one in self._items("/envs")]

    def environment(self, reference: str) -> EnvironmentVersion:
        return EnvironmentVersion(**self.call("GET", f"/envs/{EnvironmentRef.parse(reference)}"))

    def download_environment(self, environment: EnvironmentVersion, archive: Path) -> None:
        self.download(environment.archive, archive, f"/envs/{EnvironmentRef.parse(environment.pinned)}/package")

    def delete_environment(self, reference: str, project: str | None = None) -> list[EnvironmentVersion]:
        path = f"/envs/{EnvironmentRef.parse(reference)}"
        headers = {"X-Freesolo-Project-Id": quote(project or "")}
        return [EnvironmentVersion(**one) for one in self.call("DELETE", path, repeatable=False, headers=headers)]

    def me(self) -> Identity:
        return Identity(**self.call("GET", "/me"))

    def create_project(self, name: str, description: str = "") -> Project:
        return Project(**self.call("POST", "/projects", json={"name": name, "description": description}))

    def projects(self) -> list[Project]:
        return [Project(**one) for one in self._items("/projects")]

    def create_key(self, name: str, scope: Scope | str = Scope.WRITE, org: str | None = None) -> IssuedKey:
        body = {"name": name, "scope": scope, "org": org}
        return IssuedKey(**self.call("POST", "/keys", repeatable=False, json=body))

    def api_keys(self, org: str | None = None) -> list[Key]:
        return [Key(**one) for one in self._items("/keys", org=org)]

    def revoke_key(self, key_id: str) -> Key:
        if not re.fullmatch(r"key-[0-9a-f]+", key_id):  # It may be the key itself, which must stay out of logs.
            raise NotFoundError("that is not a key's id; `flash keys list` shows the ids, as in key-1a2b3c4d5e6f")
        return Key(**self.call("DELETE", f"/keys/{key_id}"))

    def create_org(self, name: str, limits: Limits | None = None) -> FoundedOrg:
        body = {"name": name, **(limits or Limits()).model_dump()}
        return FoundedOrg(**self.call("POST", "/orgs", repeatable=False, json=body))

    def orgs(self) -> list[Org]:
        return [Org(**one) for one in self._items("/orgs")]

    def set_limits(self, org: str, limits: Limits) -> Org:
        """A limit that is given as None is lifted, and one that is left out stays."""
        if not re.fullmatch(r"[\w-]+", org, re.ASCII):
            raise NotFoundError(f"there is no organisation `{org}`; `flash orgs list` shows the names")
        return Org(**self.call("PATCH", f"/orgs/{org}", json=limits.model_dump(exclude_unset=True)))

    def health(self) -> Health:
        return Health(**self.call("GET", "/health"))

    def models(self) -> list[CatalogModel]:
        return [CatalogModel(**one) for one in self.call("GET", "/models")]

    def doctor(self, spec: Spec | None = None, device: Device | None = None) -> Checkup:
        asked = Examination(device=device)
        if spec is not None:
            spec = _parsed(spec)
            asked.spec = spec.to_tables()
            asked.hf_token = self._hub_token(spec.gpu)
        return Checkup(**self.call("POST", "/doctor", json=asked.model_dump()))

    def _pack(self, spec: RunSpec, scratch: Path, notify: Notify) -> tuple[RunSpec, Path | None, Path | None]:
        """The spec with a pushed environment pinned, the run's package if it needs one, and its code's archive."""
        from flash.client.packing import spec_to_pack  # They bring the readers of every data format.
        from flash.data.text.files import unread_files
        from flash.envs.packaging.package import pack, pack_environment
        from flash.envs.packaging.selection import select_files

        spec, adapter = spec_to_pack(spec)
        named = spec.environment
        workspace = Workspace(scratch)
        if named.id and is_local(named.id):
            pack_environment(select_files(Path(named.id)), workspace.code)
        elif named.id:
            if not (named.dataset or named.eval_dataset or adapter):
                return spec, None, None
            pushed = self.environment(named.id)
            self.download_environment(pushed, workspace.code)
            spec = with_environment(spec, pushed.pinned)
        code = workspace.code if named.id else None
        for warning in unread_files(named, spec.algorithm):
            notify("warning", warning)
        pack(spec.environment, workspace.package, code, adapter)
        return spec, workspace.package, code

    def _upload_rows(self, rows: Path, progress: Progress | None, notify: Notify) -> str | None:
        """Their digest. They only save time, so a run goes without those that the server does not take."""
        digest = file_digest(rows)
        try:
            self.upload(rows, digest, progress)
        except FlashError as error:
            notify("info", f"The run will tokenize its rows again, since they could not be uploaded: {error}")
            return None
        return digest

    def _hub_token(self, gpu: GpuSpec) -> str | None:
        """It goes only where a worker may need it. The embedded server has it already."""
        if only_local(gpu.named_providers) or (not gpu.named_providers and self._is_embedded):
            return None
        from huggingface_hub import get_token

        return get_token()


def _parsed(spec: Spec) -> RunSpec:
    if isinstance(spec, str | os.PathLike):
        return load_spec(Path(spec))
    return parse_spec(spec) if isinstance(spec, dict) else spec


def _deployed(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise NotFoundError(f"`{name}` is not deployed; `flash models deployments` lists what is")
    return f"/deployments/{name}"


def _path(run: str) -> str:
    if not is_run_id(run):
        raise NotFoundError(f"there is no run `{run}`; `flash runs list` shows the ids")
    return f"/runs/{run}"
