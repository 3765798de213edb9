"""`run_code`: starts a sandbox, waits for it, and removes all that it leaves."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flash.core.errors import FlashError
from flash.envs.sandbox.watch import MAX_THREADS, MAX_WRITTEN_MIB, Limit, watch

MIN_MEMORY_MIB = 64
_VARIABLES = {
    "PYTHONHASHSEED": "0",
    # Each further thread and arena would reserve much of the address space that the memory limit counts.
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
    if not timeout > 0:
        raise ValueError(f"run_code's timeout must be above 0, not {timeout}")
    if memory_mib < MIN_MEMORY_MIB:
        raise ValueError(f"run_code's memory_mib must be at least {MIN_MEMORY_MIB}, not {memory_mib}")
    if sys.platform != "linux":
        raise SandboxUnavailableError(f"it runs {sys.platform}")
    with ExitStack() as stack:
        folder = stack.enter_context(_scratch_folder())
        (folder / "main.py").write_bytes(source.encode(errors="surrogatepass"))
        # Files, and not pipes, so that the limit on a file's size holds for them and nothing has to drain them.
        given, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin.encode(errors="surrogatepass"))
        given.seek(0)
        process = _start(folder, memory_mib, stdin=given, stdout=output, stderr=errors)
        try:
            limit = watch(process.pid, timeout)
        finally:
            process.kill()
            process.wait()
        stderr = _text_of(errors)
        if limit:
            stderr += _notice_of(limit, timeout)
        return CodeResult(stdout=_text_of(output), stderr=stderr, exit_code=process.returncode, limit=limit)


def _start(
    folder: Path, memory_mib: int, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Returns once the process is confined."""
    # Every environment imports this module, and few need these.
    from landlock import LandlockError

    from flash.envs.sandbox.files import package_folders, ruleset_for
    from flash.envs.sandbox.system_calls import compiled_filter

    script = Path(__file__).with_name("confined.py")
    loader_path = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as ready:
        with os.fdopen(writer, "wb"), ExitStack() as stack:
            try:
                instructions = compiled_filter()
                ruleset = stack.enter_context(ruleset_for(folder))
            except (OSError, LandlockError) as error:
                raise SandboxUnavailableError(error) from error
            arguments = [os.getpid(), writer, ruleset, instructions.hex(), memory_mib << 20, MAX_WRITTEN_MIB << 20]
            process = subprocess.Popen(
                # -S, since a .pth file may run any code. -u, so that what was printed before a kill is kept.
                [sys.executable, "-SPBu", "-X", "utf8", script, *map(str, arguments), *package_folders()],
                pass_fds=[writer, ruleset],
                cwd=folder,
                env={**_VARIABLES, **loader_path, "HOME": str(folder), "TMPDIR": str(folder)},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        if not ready.read():
            status = process.wait()
            raise SandboxUnavailableError(_text_of(stderr).strip().rpartition("\n")[2] or f"it ended with {status}")
    return process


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


def _notice_of(limit: Limit, timeout: float) -> str:
    reasons = {
        "time": f"it took more than {timeout:g} s",
        "threads": f"it started more than {MAX_THREADS} threads",
        "writes": f"it wrote more than {MAX_WRITTEN_MIB} MiB",
    }
    return f"\nKilled: {reasons[limit]}.\n"
