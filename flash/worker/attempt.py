"""One attempt: fetch the inputs, supervise the trainer, and pass on what it produces."""

import os
import shutil
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from flash.client.worker import WorkerClient
from flash.core.errors import FlashError
from flash.core.events import Ended, Event, Judged, Log, Orders, Progress, Saved, Stepped
from flash.core.secrets import mask
from flash.core.states import Reason
from flash.core.wire import ADAPTER_FILES, TRAINED_FILE
from flash.core.workspace import Workspace
from flash.worker.trainer_process import TrainerProcess

REPORT_SECONDS = 0.3
EVENTS_PER_REPORT = 500
# How long a cancelled trainer gets to finish its step and save it.
STOP_SECONDS = 60
# How long a killed trainer is waited for. One that is stuck in the driver may never go.
KILL_SECONDS = 30


class Attempt:
    def __init__(self, client: WorkerClient, workspace: Workspace, stall_seconds: float) -> None:
        self._client, self._workspace, self._stall_seconds = client, workspace, stall_seconds
        self._secrets: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        self._outbox: deque[Event] = deque()
        self._ending: Ended | None = None
        self._unsaved_steps = self._is_training = False
        self._uploading = threading.Event()
        self._heard_at = time.monotonic()
        self._stop_asked_at: float | None = None
        self._killed_at: float | None = None

    def run(self) -> None:
        if self._fetch_inputs():
            trainer = TrainerProcess(self._workspace, self._secrets, self._on_event)
            try:
                while not trainer.is_over() and not self._has_outlived_its_kill():
                    self._supervise(trainer, self._report())
            finally:
                trainer.kill()
                self._workspace.write_secrets({})
            self._ending = self._ending or trainer.cause_of_death()
        assert self._ending
        while self._outbox:
            self._report()
        self._client.report([self._masked(self._ending)])

    def _fetch_inputs(self) -> bool:
        with ThreadPoolExecutor(1) as pool:
            fetching = pool.submit(self._download)
            while not fetching.done():
                self._report()  # Heartbeats go on during a long download.
        if error := fetching.exception():
            self._ending = Ended(reason=Reason.LAUNCH_FAILED, message=f"the run's files could not be fetched: {error}")
        return error is None

    def _download(self) -> None:
        workspace, assignment = self._workspace, self._client.assignment()
        self._secrets = dict(assignment.secrets)
        if assignment.hf_token:
            # The trainer inherits it, and an environment's process does not. It is masked under a name of no variable.
            os.environ["HF_TOKEN"] = self._secrets["the hub's token"] = assignment.hf_token
        self._client.download(assignment.package, workspace.package)
        workspace.assignment.write_text(assignment.model_dump_json(exclude={"secrets", "hf_token"}), encoding="utf-8")
        if assignment.resume:
            self._client.download_checkpoint(assignment.resume, workspace.resume)
        for checkpoint, folder in ((assignment.init, workspace.init), (assignment.teacher, workspace.teacher)):
            if checkpoint:
                self._client.download_checkpoint(checkpoint, folder, [*ADAPTER_FILES, TRAINED_FILE])
        for path, files in assignment.folders.items():
            self._paths[str(workspace.model(path))] = path
            for name, digest in files.items():
                self._client.download(digest, workspace.model(path) / name)
        workspace.write_secrets(assignment.secrets)
        self._heard_at = time.monotonic()

    def _report(self) -> Orders:
        """Send what is waiting."""
        events = [self._masked(self._outbox.popleft()) for _ in range(min(len(self._outbox), EVENTS_PER_REPORT))]
        orders = self._client.report(events)
        if len(events) < EVENTS_PER_REPORT:
            time.sleep(REPORT_SECONDS)
        return orders

    def _masked(self, event: Event) -> Event:
        if isinstance(event, Log):
            return event.model_copy(update={"text": self._clean(event.text)})
        if isinstance(event, Ended):
            return event.model_copy(update={"message": self._clean(event.message)})
        return event

    def _clean(self, text: str) -> str:
        for copy, path in self._paths.items():
            text = text.replace(copy, path)
        return mask(text, self._secrets)

    def _supervise(self, trainer: TrainerProcess, orders: Orders) -> None:
        now = time.monotonic()
        if orders.stop and self._stop_asked_at is None:
            self._stop_asked_at = now
            trainer.ask_to_stop()
            self._outbox.append(Log(level="detail", text="Stopping"))
        if self._uploading.is_set():
            return
        if self._stop_asked_at is not None and not self._is_worth_waiting(orders, now - self._stop_asked_at):
            self._ending = self._ending or Ended(reason=Reason.CANCELLED)
        elif now - self._heard_at > self._stall_seconds:
            message = f"the trainer showed no progress for {self._stall_seconds:g} s"
            self._ending = self._ending or Ended(reason=Reason.STALLED, message=message)
        if self._ending:
            self._killed_at = self._killed_at or now
            trainer.kill()

    def _has_outlived_its_kill(self) -> bool:
        if self._killed_at is None or self._uploading.is_set():
            return False
        return time.monotonic() - max(self._killed_at, self._heard_at) > KILL_SECONDS

    def _is_worth_waiting(self, orders: Orders, waited: float) -> bool:
        if orders.finish_step:  # The plane ends the attempt when its time is up.
            return self._is_training
        return self._unsaved_steps and waited <= STOP_SECONDS

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Ended):
            self._ending = self._ending or event
            return
        if isinstance(event, Saved | Judged) and not self._upload(event):
            return
        if isinstance(event, Progress) and event.phase == "training":
            self._is_training = True
        if isinstance(event, Stepped | Saved):
            self._unsaved_steps = isinstance(event, Stepped)
        if not (isinstance(event, Log) and event.level == "output"):  # A hung library may well keep printing.
            self._heard_at = time.monotonic()
        self._outbox.append(event)

    def _upload(self, event: Saved | Judged) -> bool:
        """The event is passed on only when all its files are stored, so nobody sees a torn checkpoint."""
        folder = self._workspace.checkpoint(event.step) if isinstance(event, Saved) else self._workspace.verdict
        self._uploading.set()
        try:
            for name, digest in event.files.items():
                self._client.upload(folder / name, digest)
            shutil.rmtree(folder)
        except (FlashError, OSError) as error:
            self._ending = Ended(reason=Reason.UPLOAD_FAILED, message=f"{folder.name} could not be stored: {error}")
            return False
        finally:
            self._heard_at = time.monotonic()
            self._uploading.clear()
        return True
