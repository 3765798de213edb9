"""The client that a user's key opens."""

import base64
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from flash.client.connection import Connection
from flash.core.errors import NotFoundError
from flash.core.events import Metrics
from flash.core.ids import CheckpointRef, EnvironmentRef, file_digest, is_run_id
from flash.core.lineage import pick_checkpoint
from flash.core.profile import Profile
from flash.core.quote import Quote, QuoteRequest
from flash.core.settings import Device
from flash.core.spec import RunSpec
from flash.core.wire import Allowance, Checkpoint, Environment, LogLine, LogPage, Push, Run, Submission, Usage


class Client(Connection):
    def submit(
        self,
        spec: RunSpec,
        package: Path,
        device: Device | None = None,
        secrets: dict[str, str] | None = None,
        profile: Profile | None = None,
    ) -> Run:
        self.upload(package, digest := file_digest(package))
        submission = Submission(
            spec=spec.to_tables(), package=digest, runtime_secrets=secrets, device=device, profile=profile
        )
        # The token goes only where a worker may need it. A plane on this machine has it already.
        named, nearby = spec.gpu.named_providers, self._http.base_url.host in ("127.0.0.1", "localhost")
        if named != ["local"] and (named or not nearby):
            from huggingface_hub import get_token

            submission.hf_token = get_token()
        return Run(**self.call("POST", "/runs", repeatable=False, json=submission.model_dump()))

    def quote(self, spec: RunSpec, profile: Profile | None = None, device: Device | None = None) -> Quote:
        request = QuoteRequest(spec=spec.to_tables(), profile=profile, device=device)
        return Quote(**self.call("POST", "/quotes", json=request.model_dump()))

    def runs(self) -> list[Run]:
        return [Run(**run) for run in self.call("GET", "/runs")]

    def run(self, run: str) -> Run:
        return Run(**self.call("GET", _path(run)))

    def log(self, run: str, offset: int = 0) -> tuple[list[LogLine], int]:
        """Every line after `offset`, and the offset from which to read on."""
        lines: list[LogLine] = []
        while (page := LogPage(**self.call("GET", f"{_path(run)}/logs", params={"offset": offset}))).lines:
            lines += page.lines
            offset = page.offset
        return lines, offset

    def metrics(self, run: str) -> list[Metrics]:
        return self.call("GET", f"{_path(run)}/metrics")

    def checkpoints(self, run: str) -> list[Checkpoint]:
        return [Checkpoint(**checkpoint) for checkpoint in self.call("GET", f"{_path(run)}/checkpoints")]

    def checkpoint(self, reference: CheckpointRef) -> Checkpoint:
        return pick_checkpoint(reference, self.checkpoints(reference.run))

    def cancel(self, run: str) -> Run:
        return Run(**self.call("POST", f"{_path(run)}/cancel"))

    def resume(self, run: str, allowance: Allowance | None = None) -> Run:
        body = allowance and allowance.model_dump()
        return Run(**self.call("POST", f"{_path(run)}/resume", repeatable=False, json=body))

    def usage(self, since: datetime | None = None) -> Usage:
        return Usage(**self.call("GET", "/usage", params={"since": since.isoformat()} if since else {}))

    def push_environment(self, name: str, archive: Path, project: str | None = None) -> Environment:
        push = Push(name=name, package_b64=base64.b64encode(archive.read_bytes()).decode(), project_id=project)
        return Environment(**self.call("POST", "/envs", json=push.model_dump()))

    def environments(self) -> list[Environment]:
        return [Environment(**one) for one in self.call("GET", "/envs")]

    def environment(self, reference: str) -> Environment:
        return Environment(**self.call("GET", f"/envs/{EnvironmentRef.parse(reference)}"))

    def download_environment(self, environment: Environment, archive: Path) -> None:
        self.download(environment.archive, archive, f"/envs/{EnvironmentRef.parse(environment.pinned)}/package")

    def delete_environment(self, reference: str, project: str | None = None) -> list[Environment]:
        path, headers = f"/envs/{EnvironmentRef.parse(reference)}", {"X-Freesolo-Project-Id": quote(project or "")}
        return [Environment(**one) for one in self.call("DELETE", path, repeatable=False, headers=headers)]


def _path(run: str) -> str:
    if not is_run_id(run):
        raise NotFoundError(f"there is no run `{run}`; `flash runs list` shows the ids")
    return f"/runs/{run}"
