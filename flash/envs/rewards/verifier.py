"""Asks Math-Verify whether two formulas are equal, in a process of its own.

Math-Verify limits its time with SIGALRM, which works only on the main thread and cancels the caller's own alarm.
Without a limit, 9^{9^{9^9}} never returns. A process can be asked from any thread, and can be ended.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

_PROGRAM = Path(__file__).with_name("verifier_process.py")


class Verifier:
    """Starts its process on first use, and again after a comparison that ended it."""

    _process: subprocess.Popen[str] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def equal(self, answer: str, reference: str, places: int) -> bool:
        """False also if the comparison passes its limits. Decimals are compared to `places`."""
        request = json.dumps({"answer": answer, "reference": reference, "places": places})
        with self._lock:
            try:
                process = self._running()
                assert process.stdin and process.stdout
                print(request, file=process.stdin, flush=True)
                reply = process.stdout.readline()
            except BaseException:  # The reply may still come, and would be taken for the next one.
                self._stop()
                raise
            if not reply:
                self._stop()
            return reply == "true\n"

    def _running(self) -> subprocess.Popen[str]:
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(_PROGRAM)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self._process.stdout
        if self._process.stdout.readline() != "ready\n":  # No answer is to blame, so none is scored 0 for it.
            raise RuntimeError("Math-Verify did not start; the cause is on standard error")
        return self._process

    def _stop(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None

    def _forget(self) -> None:
        """A forked child must share neither its parent's process nor its lock."""
        self._lock = threading.Lock()
        self._process = None


verifier = Verifier()
