"""Passes a run's steps and samples to W&B, through a process of its own, so that training never waits for it."""

import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from subprocess import PIPE, Popen
from typing import Any

import psutil

from flash.common.processes import descendants, kill_all
from flash.common.redaction import masked
from flash.common.secrets import WANDB_KEY
from flash.core.events import EVENT, Event, Judged, Log, Saved, Stepped, Warned
from flash.core.states import Reason
from flash.core.wire import CASES_FILE, EPISODES_FILE, Assignment

_FOLDERS = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")


class WandbLogger:
    """The worker's side: queues events for `wandb_process`, and passes on what that reports."""

    def __init__(self, assignment: Assignment, folder: Path, emit: Callable[[Event], None]) -> None:
        self._assignment = assignment
        self._folder = folder
        self._emit = emit
        self._secrets = [*assignment.secrets.values(), *filter(None, [assignment.hf_token])]
        self._waiting: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._waiting.put({"run": assignment.run, "spec": assignment.spec})
        self._process: Popen[bytes] | None = None
        self._is_open = True
        self._is_dropped = False

    def run(self) -> None:
        """Until W&B has all that was put in before `finish`, or its process has ended."""
        try:
            self._folder.mkdir(exist_ok=True)
            output = self._folder / "output.log"
            with output.open("wb") as errors:
                command = [sys.executable, "-P", "-m", "flash.worker.wandb_process"]
                self._process = Popen(command, env=self._variables(), stdin=PIPE, stdout=PIPE, stderr=errors)
            threading.Thread(target=self._feed, daemon=True).start()
            for line in self._process.stdout or ():
                if line.endswith(b"\n"):
                    self._emit(EVENT.validate_json(line))
            status = self._process.wait()
            if status and not self._is_dropped:
                last = output.read_text(errors="replace").strip().rpartition("\n")[2]
                self._warn(last if status > 0 else f"its process was ended by signal {-status}")
        except OSError as error:
            self._warn(str(error))
        finally:
            self._is_open = False

    def put(self, event: Stepped | Warned | Saved | Judged, files: Path | None = None) -> None:
        """`files` is the folder of a checkpoint or of the verdict. It may be removed as soon as this returns."""
        if not self._is_open:
            return
        message: dict[str, Any] = {"event": masked(event, self._secrets).model_dump_json()}
        if files:
            with suppress(OSError):  # SFT has no episodes.
                self._folder.mkdir(exist_ok=True)  # `run` may not have begun.
                link = self._folder / files.name
                link.hardlink_to(files / (CASES_FILE if isinstance(event, Judged) else EPISODES_FILE))
                message["file"] = str(link)
        self._waiting.put(message)

    def finish(self, reason: Reason) -> None:
        self._waiting.put({"exit_code": int(reason not in (Reason.COMPLETED, Reason.CANCELLED))})
        self._waiting.put(None)

    def drop(self) -> None:
        """Ends its process, if that is still going."""
        if self._process and self._process.poll() is None:
            self._is_dropped = True
            with suppress(psutil.Error):
                own = psutil.Process(self._process.pid)
                kill_all(lambda: [own, *descendants(own.pid)])
            self._warn("it had not taken everything when the attempt ended")

    def _feed(self) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            while message := self._waiting.get():
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def _variables(self) -> dict[str, str]:
        """The machine's own login and settings are not this run's."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        own = dict.fromkeys(_FOLDERS, str(self._folder)) | {"NETRC": str(self._folder / "netrc")}
        return inherited | own | {WANDB_KEY: self._assignment.secrets.get(WANDB_KEY, "").strip()}

    def _warn(self, why: str) -> None:
        text = f"W&B's curves are missing or incomplete: {why.rstrip('.')}. `flash runs metrics` has them all"
        self._emit(Log(level="warning", text=text))
