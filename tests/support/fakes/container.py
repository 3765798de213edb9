"""A stand-in for a container: a real process with a home of its own, and only the variables that it is given."""

import contextlib
import subprocess

import psutil

SYSTEM_PATH = "/usr/bin:/bin"


class Container:
    def __init__(self, home, command, variables):
        home.mkdir(parents=True, exist_ok=True)
        self._log = home / "output.log"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                env={"HOME": str(home), "PATH": SYSTEM_PATH} | variables,
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def status(self):
        """As a shell gives it. None while it runs."""
        code = self._process.poll()
        return code and (128 - code if code < 0 else code)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def variables(self):
        return psutil.Process(self._process.pid).environ()

    @property
    def arguments(self):
        return psutil.Process(self._process.pid).cmdline()

    def wait(self):
        self._process.wait()
        return self.status

    def kill(self):
        if self.status is None:
            with contextlib.suppress(psutil.Error):
                first = psutil.Process(self._process.pid)
                for process in [first, *first.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        self.wait()
