"""`run_code`: starts a sandbox, waits for it, and removes all that it leaves."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flash.core.errors import FlashError
from flash.envs.sandbox.watch import MAX_THREADS, MAX_WRITTEN_MIB, Limit, watch

MIN_MEMORY_MIB = 32
MAX_MEMORY_MIB = 1 << 20
# Libraries and threads reserve far more than they use. This bounds what a program can take between two looks at it.
_SPARE_ADDRESS_MIB = 4096
_FLUSH_SECONDS = 0.5
_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "USER": "sandbox",
    # Libraries would otherwise start a thread and an arena for each core.
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


class SandboxUnavailableError(FlashError):
    """This machine cannot confine code, so none was run."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"run_code has no sandbox on this machine, and ran nothing: {cause}. "
            "It needs Linux 5.13 or later with Landlock on, and libseccomp"
        )


@dataclass(frozen=True)
class CodeResult:
    """What a program printed, and how it ended."""

    stdout: str
    stderr: str
    exit_code: int
    """Negative for a signal, as in `subprocess`."""
    limit: Limit | None = None
    """The limit at which it was killed. The last line of `stderr` then says so too."""


def run_code(source: str, timeout: float = 5, *, stdin: str = "", memory_mib: int = 512) -> CodeResult:
    """Runs a Python program with no network, secrets, other processes or files but its own.

    `timeout` is in seconds, and leaves out the program's waits for a CPU.
    """
    _check_arguments(source, timeout, stdin, memory_mib)
    if sys.platform != "linux":
        raise SandboxUnavailableError(f"it runs {sys.platform}")
    with ExitStack() as stack:
        folder = stack.enter_context(_scratch_folder())
        (folder / "main.py").write_bytes(source.encode(errors="surrogatepass"))
        # Files, and not pipes, so that the limit on a file's size holds for them and nothing has to drain them.
        given, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin.encode(errors="surrogatepass"))
        given.seek(0)
        with _sandbox(folder, memory_mib, stdin=given, stdout=output, stderr=errors) as process:
            limit = watch(process.pid, timeout, memory_mib)
            if limit == "time":
                process.send_signal(signal.SIGXCPU)  # It flushes its output on this.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_FLUSH_SECONDS)
        if limit:
            stderr = _text_of(errors) + _notice_of(limit, timeout, memory_mib)
            return CodeResult(stdout=_text_of(output), stderr=stderr, exit_code=-signal.SIGKILL, limit=limit)
        return CodeResult(stdout=_text_of(output), stderr=_text_of(errors), exit_code=process.returncode)


def _check_arguments(source: object, timeout: object, stdin: object, memory_mib: object) -> None:
    for name, text in {"source": source, "stdin": stdin}.items():
        if not isinstance(text, str):
            raise TypeError(f"run_code's {name} must be a str, not {type(text).__name__}")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"run_code's timeout must be a number of seconds above 0, not {timeout!r}")
    if not (isinstance(memory_mib, int) and MIN_MEMORY_MIB <= memory_mib <= MAX_MEMORY_MIB):
        allowed = f"a whole number from {MIN_MEMORY_MIB} to {MAX_MEMORY_MIB:,}"
        raise ValueError(f"run_code's memory_mib must be {allowed}, not {memory_mib!r}")


@contextmanager
def _sandbox(
    folder: Path, memory_mib: int, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Gives the process once it is confined, and kills it afterwards."""
    # Every environment imports this module, and few need these.
    from landlock import LandlockError

    from flash.envs.sandbox.files import package_folders, ruleset_for
    from flash.envs.sandbox.system_calls import compiled_filter

    script = Path(__file__).with_name("confined.py")
    loader_path = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    limits = [(memory_mib + _SPARE_ADDRESS_MIB) << 20, MAX_WRITTEN_MIB << 20]
    with ExitStack() as stack:
        reader, writer = os.pipe()
        ready = stack.enter_context(os.fdopen(reader, "rb"))
        their_end = stack.enter_context(os.fdopen(writer, "wb"))
        try:
            instructions = compiled_filter()
            ruleset = stack.enter_context(ruleset_for(folder, [file.fileno() for file in (stdin, stdout, stderr)]))
        except (OSError, LandlockError, ValueError) as error:  # The last is landlock's, on a release such as 6.1.85+.
            raise SandboxUnavailableError(error) from error
        arguments = [os.getpid(), writer, ruleset, instructions.hex(), *limits, *package_folders()]
        process = subprocess.Popen(
            [sys.executable, "-SPB", "-X", "utf8", script, *map(str, arguments)],  # -S, as a .pth file can run code.
            pass_fds=[writer, ruleset],
            cwd=folder,
            env={**_VARIABLES, **loader_path, "HOME": str(folder), "TMPDIR": str(folder)},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        their_end.close()
        if not ready.read():
            status = process.wait()
            raise SandboxUnavailableError(_text_of(stderr).strip().rpartition("\n")[2] or f"it ended with {status}")
        yield process


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="flash-sandbox-"))
    try:
        yield folder
    finally:
        try:
            (folder / "main.py").unlink()
            folder.rmdir()
        except OSError:
            # shutil.rmtree fails on folders that are nested deeply, or that cannot be listed.
            subprocess.run(["chmod", "-R", "u+rwx", folder], check=False)
            subprocess.run(["rm", "-rf", folder], check=False)


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _notice_of(limit: Limit, timeout: float, memory_mib: int) -> str:
    reasons = {
        "time": f"it took more than {timeout:g} s",
        "memory": f"it used more than {memory_mib} MiB of memory",
        "threads": f"it started more than {MAX_THREADS} threads",
        "writes": f"it wrote more than {MAX_WRITTEN_MIB} MiB",
    }
    return f"\nKilled: {reasons[limit]}.\n"
