"""The trainer as a subprocess, so that a kill or a hang can be reported from outside it."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from subprocess import PIPE, STDOUT, Popen
from typing import Any

from flash.client.worker import WorkerClient
from flash.common import caches
from flash.common.secrets import mask
from flash.common.workspace import Workspace
from flash.core.events import EVENT, Ended, Event, Log
from flash.train.exits import ending_of_exit
from flash.worker.isolation import start_run

MAX_LINE_CHARACTERS = 4000
# No more of a line is held. That leaves room for the longest secret, quoted, to be seen whole and masked.
MAX_READ_BYTES = 2**19
_DEFAULT_VARIABLES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false", "TQDM_DISABLE": "1"}


class TrainerProcess:
    """Starts the trainer, and reads its events and its output."""

    def __init__(
        self,
        workspace: Workspace,
        secrets: dict[str, str],
        on_event: Callable[[Event], None],
        serves: WorkerClient | None = None,
    ) -> None:
        """`on_event` is called from threads of this object's own, with the trainer's events in their order.

        With `serves`, it is an inference server, which calls the control plane as that client does.
        """
        self._secrets = secrets
        self._on_event = on_event
        # A local worker inherits them from the shell that started the control plane.
        variables = {name: value for name, value in os.environ.items() if name not in secrets}
        variables |= {"FLASH_API_URL": serves.url, "FLASH_WORKER_TOKEN": serves.key} if serves else {}
        self._who = "the inference server" if serves else "the trainer"
        module = "flash.serve" if serves else "flash.train"
        reading, writing = os.pipe()
        command = [sys.executable, "-P", "-u", "-m", module, str(workspace.root), str(writing)]
        start: partial[Any] = partial(Popen, command, pass_fds=[writing], stdin=PIPE, stdout=PIPE, stderr=STDOUT)
        variables = _DEFAULT_VARIABLES | variables | caches.variables(workspace.cache)
        self._process: Popen[bytes] = start_run(start, variables, workspace)
        os.close(writing)
        self._events = threading.Thread(target=self._read_events, args=[reading], daemon=True)
        self._output = threading.Thread(target=self._read_output, daemon=True)
        self._events.start()
        self._output.start()

    def is_over(self) -> bool:
        """Whether the process has ended and all its events have been handled."""
        if self._events.is_alive() or self._process.poll() is None:
            return False
        self._output.join(timeout=1)  # A process that it left behind may hold this pipe open.
        return True

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"stop\n")

    def kill(self) -> None:
        self._process.kill()

    def cause_of_death(self) -> Ended:
        """The ending of a trainer that reported none."""
        return ending_of_exit(self._process.returncode, self._who)

    def _read_events(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):  # A kill can tear the last one.
                    self._on_event(EVENT.validate_json(line))

    def _read_output(self) -> None:
        assert self._process.stdout
        is_start = True
        while line := self._process.stdout.readline(MAX_READ_BYTES):
            # Masked before it is cut, or half of a secret would be left.
            text = mask(line.decode(errors="replace"), self._secrets).rstrip() if is_start else ""
            if text:
                self._on_event(Log(level="output", text=text[:MAX_LINE_CHARACTERS]))
            is_start = line.endswith(b"\n")
