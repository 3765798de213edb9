"""Asks Math-Verify whether two formulas are equal, in a process of its own, which runs this file.

Math-Verify limits its time with SIGALRM, which works only on the main thread and cancels the caller's own alarm.
Without a limit, 9^{9^{9^9}} never returns. A process can be asked from any thread, and can be ended.
"""

import atexit
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from typing import Any

CPU_SECONDS = 5  # Not wall time, so that a busy machine changes no score.
MEMORY_BYTES = 2 * 1024**3
# Math-Verify takes a difference below its precision for none. At its default of 15 digits, 2^{-99} equals 2^{-98}.
EXACT_PRECISION = 300
FLOAT_PRECISION = 15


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
            [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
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


def _parsed(formula: str) -> list[Any]:
    """The formula as SymPy's object, if it can be read, and as normalised text."""
    from math_verify import LatexExtractionConfig, parse

    # Its removal of units is off, since it also makes 2 of 2ab, and of 2t.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    return parse(
        f"$${formula} $$",
        extraction_config=[LatexExtractionConfig(normalization_config=normalization)],
        extraction_mode="first_match",  # Or else a piece of a formula that it cannot read stands for the whole.
        parsing_timeout=None,
    )


def _equal(answer: str, reference: str, places: int) -> bool:
    """Whether Math-Verify finds the two formulas equal."""
    from math_verify import verify

    precision = FLOAT_PRECISION if "." in answer + reference else EXACT_PRECISION
    return verify(
        _parsed(reference), _parsed(answer), float_rounding=places, numeric_precision=precision, timeout_seconds=None
    )


def _serve() -> None:
    """Answer each line of JSON with `true` or `false`. One over its time ends the process, even inside C code."""
    import resource

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, whose end closes the input.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.disable()
    warnings.simplefilter("ignore")
    replies = sys.stdout
    sys.stdout = sys.stderr
    _equal("x + 1", "1 + x", places=1)  # The imports are not charged to the first answer.
    with contextlib.suppress(ValueError, OSError):  # The limit may be lower already, and macOS refuses any.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        is_equal = _equal(**json.loads(line))
        print(json.dumps(bool(is_equal)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
