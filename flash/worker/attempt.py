"""One attempt: fetch the inputs, supervise the trainer, and pass on what it produces.

Reports and uploads have threads of their own, so the trainer goes on, and is watched, during an outage.
"""

import math
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from flash.client.worker import WorkerClient
from flash.common.secrets import WANDB_KEY
from flash.common.workspace import Workspace
from flash.core.deployments import DRAIN_SECONDS
from flash.core.errors import DamagedError, NotFoundError
from flash.core.events import (
    PATIENCE_SECONDS,
    Ended,
    Event,
    Judged,
    Log,
    Progress,
    Ranked,
    ReportReply,
    Saved,
    Stepped,
    Warned,
    unwrapped,
)
from flash.core.ids import file_digest
from flash.core.provenance import PROVENANCE_FILE
from flash.core.states import Reason
from flash.core.wire import ADAPTER_FILES, OPTIMIZER_FILE, TRAINED_FILE, Assignment, JobKind
from flash.train.exits import ending_of_full_disk, is_full_disk
from flash.worker.compile_cache import CompileCache
from flash.worker.downloads import DownloadWatch
from flash.worker.gang.leader import GangLeader
from flash.worker.isolation import hub_cache_of
from flash.worker.offline import OfflineClient
from flash.worker.outbox import Outbox
from flash.worker.parking import ParkedWork
from flash.worker.trainer_process import TrainerProcess
from flash.worker.uploads import Uploads, WithFiles
from flash.worker.wandb_logger import WandbLogger

POLL_SECONDS = 0.1
# How long a cancelled trainer gets to finish its step and save it.
STOP_SECONDS = 60
# How long a killed trainer is waited for. One that is stuck in the driver may never go.
KILL_SECONDS = 30
# With less than this free, a trainer that crashed may not even have been able to record why.
FULL_DISK_BYTES = 2**20
# How long the compile cache may hold up the trainer's start, and the attempt's end.
CACHE_FETCH_SECONDS = 20
CACHE_SAVE_SECONDS = 10
# How long W&B may hold up the attempt's end, and that of one that is told to stop.
WANDB_FINISH_SECONDS = 30
WANDB_STOP_SECONDS = 10
# After these the cache is sound, and nobody has asked for the machine to stop.
_SAVES_CACHE_AFTER = (Reason.COMPLETED, Reason.BAD_INPUT, Reason.SCORING_FAILED)

T = TypeVar("T")


def fetch_inputs(client: WorkerClient, assignment: Assignment, workspace: Workspace) -> None:
    """Lays out in the workspace all that the trainer will read."""
    if assignment.package is None:
        workspace.root.mkdir(parents=True, exist_ok=True)
    else:
        client.download(assignment.package, workspace.package)
    workspace.assignment.write_text(assignment.model_dump_json(exclude={"secrets", "hf_token"}), encoding="utf-8")
    resumed = {workspace.resume: assignment.resume}
    resumed |= {workspace.trial(trial.run).resume: trial.resume for trial in assignment.trials}
    for folder, checkpoint in resumed.items():
        for name, digest in checkpoint.files.items() if checkpoint else ():
            # A backup's database may name an optimizer state that was replaced before the files were copied.
            with suppress(NotFoundError) if name == OPTIMIZER_FILE else nullcontext():
                client.download(digest, folder / name)
    adapters = {workspace.init: assignment.init, workspace.teacher: assignment.teacher, workspace.best: assignment.best}
    adapters |= {workspace.adapter(checkpoint.id): checkpoint for checkpoint in assignment.adapters}
    adapters |= {workspace.trial(trial.run).best: trial.best for trial in assignment.trials}
    for folder, checkpoint in adapters.items():
        if checkpoint:
            optional = checkpoint.files.keys() & {PROVENANCE_FILE}
            client.download_checkpoint(checkpoint, folder, [*ADAPTER_FILES, TRAINED_FILE, *optional])
    for path, files in assignment.folders.items():
        for name, digest in files.items():
            # The machine's last run may have had the same model.
            file = workspace.model(path) / name
            if not file.is_file() or file_digest(file) != digest:
                client.download(digest, file)
    if assignment.rows:
        with suppress(NotFoundError, DamagedError, OSError):  # The trainer can make them.
            client.download(assignment.rows, workspace.uploaded_rows)


def hand_down_secrets(assignment: Assignment) -> dict[str, str]:
    """Puts the hub's token where the trainer will find it, and returns all that its output must not show."""
    secrets = dict(assignment.secrets)
    if assignment.hf_token:
        # The trainer inherits it, and an environment's process does not. It is masked under a name of no variable.
        os.environ["HF_TOKEN"] = secrets["the hub's token"] = assignment.hf_token
    return secrets


class AttemptRunner:
    """Runs one attempt of a training or serving job to its end."""

    def __init__(
        self,
        client: WorkerClient,
        workspace: Workspace,
        stall_seconds: float,
        make_room: Callable[[Assignment], None] = lambda _: None,
        parked_work: ParkedWork | None = None,
    ) -> None:
        self._client = client
        self._workspace = workspace
        self._stall_seconds = stall_seconds
        self._make_room = make_room
        self._outbox = Outbox(client)
        self._offline = client if isinstance(client, OfflineClient) else None
        self._kept_cap: Reason | None = None
        self._cache = CompileCache(client, workspace.cache, lambda text: self._emit(Log(level="detail", text=text)))
        self._uploads = Uploads(client, workspace, self._outbox, self._on_stored)
        self._parked_work = parked_work
        self._parking_began_at: float | None = None
        self._asked_steps: list[int] = []
        self._user_paths: dict[str, str] = {}
        """The user's own path for the copy of each uploaded folder."""
        self._wandb: WandbLogger | None = None
        self._gang: GangLeader | None = None
        self._ending: Ended | None = None
        self._phases: set[str] = set()
        self._progress = Progress(phase="starting")
        self._last_step: tuple[str | None, int] | None = None
        """With its trial, in a sweep."""
        self._saved_step: tuple[str | None, int] | None = None
        self._progress_at = time.monotonic()
        self._stop_asked_at: float | None = None
        self._killed_at = math.inf

    def run(self, next_token_hash: str | None = None) -> Reason:
        """Raises, with the trainer killed, once the control plane refuses this worker or has been away for too long."""
        self._delivering = _in_thread(self._outbox.deliver)
        try:
            ending = self._work()
            if self._parking_began_at is None:
                self._finish_wandb(ending.reason)
                self._emit(ending.model_copy(update={"next_token_hash": next_token_hash}))
                self._wait_or_park(self._delivering)
            if self._parking_began_at is None:
                return ending.reason
            self._park(ending, self._parking_began_at)
            return Reason.INTERRUPTED
        finally:
            if self._wandb:
                self._wandb.drop()

    def _park(self, ending: Ended, began_at: float) -> None:
        assert self._parked_work and self._offline
        unreported = self._uploads.take_back()  # First, or one might enter the outbox after the backlog has left it.
        backlog = self._outbox.take_back()
        for event in (*self._parked_work.keep_files(self._workspace, unreported, self._asked_steps), ending):
            self._emit(event)
        unheard_seconds = self._offline.unheard_seconds()
        self._parked_work.seal(self._client.key, backlog, self._outbox.take_back(), unheard_seconds)
        if self._offline.unheard_seconds() < time.monotonic() - began_at:  # The control plane has just come back.
            self._client.patience = PATIENCE_SECONDS
            self._parked_work.hand_over(self._client)
        else:
            self._finish_wandb(ending.reason)

    def _wait_or_park(self, job: Future[T]) -> T | None:
        """A machine that only waits for the control plane does so stopped, if that takes long."""
        while not self._has_finished(job):
            if self._parked_work and self._offline and self._offline.should_park():
                self._parking_began_at = time.monotonic()
                return None
        return job.result()

    def _work(self) -> Ended:
        fetching = _in_thread(self._fetch)
        caching = _in_thread(self._cache.fetch)
        while not self._has_finished(fetching):
            if self._outbox.orders.stop:
                return Ended(reason=Reason.CANCELLED)
        if error := fetching.exception():
            if is_full_disk(error):
                return ending_of_full_disk("the run's files were fetched")
            return Ended(reason=Reason.LAUNCH_FAILED, message=f"the run's files could not be fetched: {error}")
        if fetching.result().nodes > 1 and (ending := self._gather_gang(fetching.result().nodes)):
            return ending
        used_cache = bool(self._result_within(CACHE_FETCH_SECONDS, caching)) and self._cache.adopt()
        self._start_wandb(fetching.result())
        uploading = _in_thread(self._uploads.run)
        try:
            ending = self._train(fetching.result(), uploading)
        finally:
            self._uploads.close()
            self._workspace.write_secrets({})
        if ending.reason in _SAVES_CACHE_AFTER:  # Beside the last checkpoint's upload.
            self._result_within(CACHE_SAVE_SECONDS, _in_thread(self._cache.save))
        return self._wait_or_park(uploading) or ending.model_copy(update={"used_cache": used_cache})

    def _fetch(self) -> Assignment:
        assignment = self._client.assignment()
        self._outbox.secrets = [*assignment.secrets.values(), *filter(None, [assignment.hf_token])]
        self._user_paths = {str(self._workspace.model(path)): path for path in assignment.folders}
        self._asked_steps = assignment.spec.get("train", {}).get("save_at_steps") or []
        self._make_room(assignment)
        fetch_inputs(self._client, assignment, self._workspace)
        if assignment.resume and not (self._workspace.resume / OPTIMIZER_FILE).exists():
            text = f"the optimizer state of {assignment.resume.id} is not in the store, so the optimizer starts afresh"
            self._emit(Log(level="warning", text=text))
        self._workspace.write_secrets({name: one for name, one in assignment.secrets.items() if name != WANDB_KEY})
        return assignment

    def _gather_gang(self, nodes: int) -> Ended | None:
        """Waits for the other machines. Returns the attempt's ending if they do not all come."""
        self._gang = gang = GangLeader(self._client, self._workspace, nodes, self._emit)
        gathering = _in_thread(lambda: gang.gather(self._stall_seconds))
        while not self._has_finished(gathering):
            if self._outbox.orders.stop:
                return Ended(reason=Reason.CANCELLED)
        if not gathering.result():
            _in_thread(gang.watch)
        return gathering.result()

    def _start_wandb(self, assignment: Assignment) -> None:
        if assignment.kind is JobKind.TRAINING and ("wandb" in assignment.spec or WANDB_KEY in assignment.secrets):
            self._wandb = WandbLogger(assignment, self._workspace.root / "wandb-files", self._emit)
            self._logging_to_wandb = _in_thread(self._wandb.run)

    def _finish_wandb(self, reason: Reason) -> None:
        if self._wandb and not self._logging_to_wandb.done():
            self._wandb.finish(reason)
            began = time.monotonic()
            while not self._has_finished(self._logging_to_wandb):
                limit = WANDB_STOP_SECONDS if self._outbox.orders.stop else WANDB_FINISH_SECONDS
                if time.monotonic() - began > limit:
                    self._wandb.drop()  # Now, since its warning would not count after the ending.
                    break

    def _train(self, assignment: Assignment, uploading: Future[Ended | None]) -> Ended:
        secrets = hand_down_secrets(assignment)
        self._progress_at = time.monotonic()
        downloads = DownloadWatch(hub_cache_of(assignment.org))
        trainer = TrainerProcess(self._workspace, secrets, self._on_event, self._client if assignment.serves else None)
        try:
            while not trainer.is_over() and time.monotonic() <= self._killed_at + KILL_SECONDS:
                if self._has_finished(uploading) and (failure := uploading.result()):
                    return failure
                self._report_downloads(downloads)
                self._supervise(trainer, self._orders())
        finally:
            trainer.kill()
        ending = self._ending or trainer.cause_of_death()
        if self._kept_cap and ending.reason is Reason.CANCELLED:
            return Ended(reason=self._kept_cap, message="its worker did so while the server was away")
        if ending.reason is Reason.TRAINER_CRASHED and shutil.disk_usage(self._workspace.root).free < FULL_DISK_BYTES:
            return ending_of_full_disk(f"the trainer ran ({ending.message})")
        return ending

    def _has_finished(self, job: Future[T]) -> bool:
        """It waits a moment for that, and raises what has stopped the reports, if anything has."""
        wait(list[Future[Any]]([job, self._delivering]), POLL_SECONDS, FIRST_COMPLETED)
        if self._delivering.done():
            self._delivering.result()
        return job.done()

    def _result_within(self, seconds: float, job: Future[T]) -> T | None:
        deadline = time.monotonic() + seconds
        while not self._has_finished(job):
            if self._outbox.orders.stop or time.monotonic() > deadline:
                return None
        return job.result()

    def _report_downloads(self, downloads: DownloadWatch) -> None:
        """Once the models are loaded, a download is another run's, and must not hide a stall."""
        if not self._phases.isdisjoint(("training", "serving")):
            return
        if news := downloads.news() or (self._gang and self._gang.download_news()):
            self._on_event(self._progress.model_copy(update={"detail": news}))

    def _orders(self) -> ReportReply:
        """The control plane's, or the one that it would give for a cap if it were there."""
        orders = self._outbox.orders
        if self._offline and not orders.stop:
            self._kept_cap = self._kept_cap or self._offline.cap_to_keep()
        return ReportReply(stop=True, finish_step=True) if self._kept_cap and not orders.stop else orders

    def _supervise(self, trainer: TrainerProcess, orders: ReportReply) -> None:
        now = time.monotonic()
        if orders.stop and self._stop_asked_at is None:
            self._stop_asked_at = now
            trainer.ask_to_stop()
            self._emit(Log(level="detail", text="Stopping"))
        if self._stop_asked_at is not None and not self._is_worth_waiting(orders, now - self._stop_asked_at):
            self._ending = self._ending or Ended(reason=Reason.CANCELLED)
        elif now - self._progress_at > self._stall_seconds:
            message = f"the trainer showed no progress for {self._stall_seconds:g} s"
            self._ending = self._ending or Ended(reason=Reason.STALLED, message=message)
        if self._gang:
            self._ending = self._ending or self._gang.failure
        if self._ending:
            self._killed_at = min(self._killed_at, now)
            trainer.kill()

    def _is_worth_waiting(self, orders: ReportReply, waited: float) -> bool:
        if "serving" in self._phases:  # It drains the requests in flight.
            return waited <= DRAIN_SECONDS
        if orders.finish_step:  # The control plane ends the attempt when its time is up, if it is there.
            return "training" in self._phases and not (self._offline and self._offline.is_out_of_time())
        return self._saved_step != self._last_step and waited <= STOP_SECONDS

    def _on_event(self, told: Event) -> None:
        trial, event = unwrapped(told)
        if self._offline:
            self._offline.observe(event)
        if isinstance(event, Ended):
            self._ending = self._ending or event
            return
        if isinstance(event, Progress):
            if event.phase == "serving" and event.phase not in self._phases:
                _in_thread(self._cache.save)  # So that the next cold start compiles nothing.
            self._phases.add(event.phase)
            self._progress = event
        if isinstance(event, Stepped):
            if not self._last_step:  # Most has been compiled by now.
                _in_thread(self._cache.save)
            self._last_step = trial, event.step
        if isinstance(event, Saved):
            self._saved_step = trial, event.step
        if not (isinstance(event, Log) and event.level == "output"):  # A hung library may well keep printing.
            self._progress_at = time.monotonic()
        if self._wandb and isinstance(event, Stepped | Warned):
            self._wandb.put(event)
        if isinstance(event, WithFiles | Ranked):  # A standing must not be stored before the checkpoints in it.
            self._uploads.put(told)
        else:
            self._emit(told)

    def _on_stored(self, event: WithFiles, folder: Path) -> None:
        if self._wandb and isinstance(event, Saved | Judged):
            self._wandb.put(event, folder)

    def _emit(self, event: Event) -> None:
        for copy, path in self._user_paths.items():
            if isinstance(event, Log):
                event = event.model_copy(update={"text": event.text.replace(copy, path)})
            elif isinstance(event, Ended):
                event = event.model_copy(update={"message": event.message.replace(copy, path)})
        self._outbox.put(event)


def _in_thread(job: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not hold up the exit of a worker that is refused in mid-transfer."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
