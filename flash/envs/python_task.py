"""An `environment.py`, run in a process of its own with time limits and without the caller's secrets."""

import contextlib
import json
import os
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from flash.core.errors import InputError
from flash.core.spec import EnvironmentSpec
from flash.envs.task import Example, Score

# Loading may import large libraries and read every row, so it gets longer than one scoring call.
LOAD_SECONDS = 600
_PASSED_VARIABLES = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TZ", "PYTHONPATH", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "HF_HOME", "HF_HUB_OFFLINE"),
)


class PythonTask:
    def __init__(self, spec: EnvironmentSpec, entry: Path, train_file: Path | None, eval_file: Path | None) -> None:
        self._spec, self._entry = spec, entry
        self._files = [str(file) if file else None for file in (train_file, eval_file)]
        self._process: subprocess.Popen[bytes] | None = None
        try:
            count = self._start()
            examples = [Example(**fields) for fields in self._call(LOAD_SECONDS, "examples")]
        except BaseException:
            self.close()
            raise
        self.train = examples[:count]
        self.eval = examples[count:] if eval_file else None

    def score(self, example: Example, response: str) -> Score:
        if self._process is None:
            self._start()  # The last one hung or died.
        try:
            return Score(self._call(self._spec.timeout_seconds, "score", example.number, response))
        except InputError as error:
            return Score(None, f"{example.where}: {error}")

    def close(self) -> None:
        self._end_process()

    def _end_process(self) -> int | None:
        """Returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(psutil.NoSuchProcess):
            for helper in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.kill()  # Left alive, it would hold our standard error open.
        process.kill()
        self._connection.close()
        return process.wait()

    def _start(self) -> int:
        self._connection, theirs = Pipe()
        variables = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "flash.envs.host", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                # A fixed hash seed keeps rows that were built from sets in the same order after a restart.
                env=variables | {"PYTHONHASHSEED": "0"},
                cwd=self._entry.parent,
                stdin=subprocess.DEVNULL,
                stdout=2,  # What the environment prints must not get into --json output.
            )
        return self._call(LOAD_SECONDS, "load", str(self._entry), self._spec.model_dump(), *self._files)

    def _call(self, seconds: float, name: str, *arguments: Any) -> Any:
        try:
            self._connection.send_bytes(json.dumps([name, arguments]).encode())
            if not self._connection.poll(seconds):
                self.close()
                raise InputError(f"{self._entry.name} did not answer within {seconds:g} s")
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            status = self._end_process()
            raise InputError(f"the process running {self._entry.name} died (exit status {status})") from None
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["result"]
