"""A real file system of a few MB, which needs no privileges: a tmpfs in a user namespace."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from flash.core.errors import NO_SPACE_ERRNOS
from tests.support.paths import ROOT


class SmallDisk:
    """Only commands that begin with `prefix` see it at `folder`. This process sees it at `seen`."""

    def __init__(self, folder, megabytes):
        folder.mkdir()
        script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && exec cat'
        self._holder = shutil.which("unshare") and subprocess.Popen(
            ["unshare", "-rm", "sh", "-c", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not self._holder or not self._holder.stdout.readline():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs user namespaces, to mount a small disk")
        self.folder = folder
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self.prefix.append(f"--wd={ROOT}")
        self.seen = Path(f"/proc/{self._holder.pid}/root{folder}")

    def fill(self, leaving=0):
        fill(self.seen, leaving)

    def free(self):
        (self.seen / "filler").unlink()

    def close(self):
        self._holder.communicate()


def fill(folder, leaving=0):
    """As another program would."""
    with (folder / "filler").open("ab", buffering=0) as filler:
        try:
            while not leaving or shutil.disk_usage(folder).free > leaving:
                filler.write(bytes(4096))
        except OSError as error:
            assert error.errno in NO_SPACE_ERRNOS
