"""The trainer as a subprocess, so that a kill or a hang can be reported from outside it."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from flash.client.worker import WorkerClient
from flash.common import caches
from flash.common.secrets import mask
from flash.common.workspace import Workspace
from flash.core.events import EVENT, Ended, Event, Log
from flash.train.exits import ending_of_exit
from flash.worker.isolation import start_run

LONGEST_LINE = 4000
# No more of a line is held. That leaves room for the longest secret, quoted, to be seen whole and masked.
LONGEST_READ = 2**19
_DEFAULT_VARIABLES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false", "TQDM_DISABLE": "1"}


class TrainerProcess:
    def __init__(
        self,
        workspace: Workspace,
        secrets: dict[str, str],
        on_event: Callable[[Event], None],
        serves: WorkerClient | None = None,
    ) -> None:
        """`on_event` is called from threads of this object's own, with the trainer's events in their order.

        With `serves`, it is a server in the trainer's place, which calls the server as that client does.
        """
        self._secrets = secrets
        self._on_event = on_event
        # A local worker inherits them from the shell that started the server.
        variables = {name: value for name, value in os.environ.items() if name not in secrets}
        variables |= {"FLASH_API_URL": serves.url, "FLASH_WORKER_TOKEN": serves.token} if serves else {}
        self._module, self._who = ("flash.serve", "the server") if serves else ("flash.train", "the trainer")
        reading, writing = os.pipe()
        command = [sys.executable, "-P", "-u", "-m", self._module, str(workspace.root), str(writing)]

        def start(env: dict[str, str]) -> subprocess.Popen[bytes]:
            pipe = subprocess.PIPE
            return subprocess.Popen(
                command, env=env, pass_fds=[writing], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
            )

        self._process = start_run(start, _DEFAULT_VARIABLES | variables | caches.variables(workspace.cache), workspace)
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
        while line := self._process.stdout.readline(LONGEST_READ):
            # Masked before it is cut, or half of a secret would be left.
            if is_start and (text := mask(line.decode(errors="replace"), self._secrets).rstrip()[:LONGEST_LINE]):
                self._on_event(Log(level="output", text=text))
            is_start = line.endswith(b"\n")
