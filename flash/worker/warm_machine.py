"""A rented machine's attempts, one after another. Each has a process of its own, and its secrets die with that."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from huggingface_hub.constants import HF_HUB_CACHE

from flash.client.worker import WorkerClient
from flash.common.processes import adopt_orphans, end_descendants
from flash.common.workspace import Workspace
from flash.core.errors import FlashError, NotFoundError, RefusedError
from flash.core.states import Reason
from flash.core.wire import HANDOVER_SECONDS, Assignment
from flash.worker.attempt import KILL_SECONDS, AttemptRunner
from flash.worker.isolation import own_folders
from flash.worker.parking import ParkedWork

POLL_SECONDS = 1
_COMPLETED = 0
_BROKEN = 1
_OTHERWISE_ENDED = 3


class WarmMachineLoop:
    """After a completed attempt, clears the machine and waits in the warm pool for another."""

    def __init__(
        self,
        connect: Callable[[str], WorkerClient],
        workspace: Workspace,
        stall_seconds: float,
        parked_work: ParkedWork | None = None,
    ) -> None:
        self._parked_work = parked_work
        self._connect = connect
        self._workspace = workspace
        self._stall_seconds = stall_seconds
        self._hub = Path(HF_HUB_CACHE)
        self._from_image = set(self._hub.glob("*"))
        self._models: set[str] = set()
        """Those of the last run, whose weights are on the disk."""
        # So every process that a run leaves behind becomes a child of this one, and can be found.
        self._adopts_orphans = adopt_orphans()

    def serve(self, token: str) -> None:
        """Until the control plane has no further run for this machine."""
        while True:
            next_token = secrets.token_urlsafe(32)
            if not (self._attempt(token, next_token) and self._adopts_orphans):
                return
            self._clear()
            token = next_token
            if not self._wait_for_run(token):
                return

    def _attempt(self, token: str, next_token: str) -> bool:
        """Whether it was completed."""
        child = os.fork()
        if not child:
            self._run_in_child(token, hashlib.sha256(next_token.encode()).hexdigest() if self._adopts_orphans else None)
        ended = iter(os.wait, None)  # Adopted orphans are reaped too.
        status = next(os.waitstatus_to_exitcode(code) for pid, code in ended if pid == child)
        if status not in (_COMPLETED, _OTHERWISE_ENDED):
            raise FlashError(f"the attempt's process exited with status {status}")
        return status == _COMPLETED

    def _run_in_child(self, token: str, next_token_hash: str | None) -> NoReturn:
        status = _BROKEN
        try:
            os.environ.update(own_folders(self._workspace))
            client = self._connect(token)
            attempt = AttemptRunner(client, self._workspace, self._stall_seconds, self._make_room, self._parked_work)
            status = _COMPLETED if attempt.run(next_token_hash) is Reason.COMPLETED else _OTHERWISE_ENDED
        except FlashError as error:
            print(f"flash worker: {error}", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _clear(self) -> None:
        if not end_descendants(KILL_SECONDS):
            raise FlashError("the last run has left processes that do not die")
        try:
            self._models = _models_of(Assignment.model_validate_json(self._workspace.assignment.read_bytes()))
            _remove(*(set(self._workspace.root.iterdir()) - {self._workspace.models}))
        except (OSError, ValueError) as error:
            raise FlashError(f"the last run's files could not be removed: {error}") from None

    def _make_room(self, assignment: Assignment) -> None:
        """The disk is only as large as one run needs."""
        if not self._models <= _models_of(assignment):
            _remove(self._workspace.models, *(set(self._hub.glob("*")) - self._from_image))

    def _wait_for_run(self, token: str) -> bool:
        """Raises if the control plane is away when the time that it has named is up."""
        with self._connect(token) as client, contextlib.suppress(RefusedError, NotFoundError):
            most = client.patience
            client.patience = min(client.patience, HANDOVER_SECONDS)
            while not (answer := client.next_attempt()).is_ready:
                client.patience = min(most, answer.kept_seconds)
                time.sleep(POLL_SECONDS)
            return True
        return False


def _models_of(assignment: Assignment) -> set[str]:
    spec = assignment.spec
    train = spec.get("train", {})
    teacher = (train.get("teacher_model"), train.get("teacher_revision"))
    if assignment.teacher:
        teacher = (assignment.teacher.model, assignment.teacher.revision)
    models = [(spec["model"], spec.get("revision")), teacher]
    models += [(one.get("base"), one.get("revision")) for one in spec.get("models", ())]
    folders = assignment.folders
    return {json.dumps([name, revision, folders.get(name)], sort_keys=True) for name, revision in models if name}


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
