"""Starts, finds and stops the control plane that serves this machine when no server is configured."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from flash import __version__
from flash.client.connection import Connection
from flash.common.embedded_server import Address, ServerFiles, fingerprint, key_digests, renting_variables
from flash.common.settings import load_settings
from flash.core.errors import FlashError
from flash.core.wire import OpenMachine, Usage

START_SECONDS = 120


class EmbeddedServer:
    """The background server of this user's data folder."""

    def __init__(self) -> None:
        self.files = ServerFiles(load_settings().data_dir)
        # Held while starting or stopping: until a new server is up, the recorded process id is the last one's.
        self._turn = FileLock(self.files.folder / "start.lock")

    def address(self) -> Address | None:
        """Where it listens, if it is running."""
        return self.files.read() if self._is_running() else None

    def start(self, fresh_environment: bool = False) -> Address:
        """Replaces an older server, and with `fresh_environment` one with other settings, as HF_TOKEN. Runs go on."""
        self.files.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._turn:
            address = self.address()
            is_stale = address and fresh_environment and address.fingerprint != fingerprint()
            if address and (is_stale or _is_older(address) or _needs_this_shell(address)):
                _require_same_providers(address)
                self.stop()
                address = None
            return address or self._spawn()

    def stop(self) -> bool:
        """Returns whether it was running."""
        if not self._is_running():
            return False
        with self._turn, contextlib.suppress(ProcessLookupError):
            if address := self.address():
                os.kill(address.pid, signal.SIGTERM)
        try:
            with FileLock(self.files.lock, timeout=30):
                return True
        except Timeout:
            raise FlashError(f"the control plane did not stop; see {self.files.log}") from None

    def _is_running(self) -> bool:
        if not self.files.folder.exists():
            return False
        try:
            with FileLock(self.files.lock, blocking=False):
                return False
        except Timeout:
            return True

    def _spawn(self) -> Address:
        require_modules("a control plane on this machine", "fastapi", "sqlalchemy")
        with self.files.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "flash.server"],
                env=portable_environment() | {"FLASH_DATA_DIR": str(self.files.folder)},
                cwd=self.files.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C and a closed terminal must not reach it.
            )
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            address = self.files.read()
            if address and address.pid == process.pid:
                return address
            time.sleep(0.05)
        process.kill()
        if not shutil.disk_usage(self.files.folder).free:  # Then it could not even write why.
            raise FlashError(f"the control plane did not start: the disk of {self.files.folder} is full; free 1 MB")
        last_words = self.files.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise FlashError(f"the control plane did not start: {last_words} (see {self.files.log})")


def paid_machines(address: Address) -> list[OpenMachine]:
    """Those that are being billed. A server that does not answer must still be stoppable, so then there are none."""
    try:
        usage = Usage(**Connection(address.url, address.api_key, patience=1).call("GET", "/usage"))
    except FlashError:
        return []
    return [one for one in usage.open_machines if one.hourly_usd]


def _is_older(address: Address) -> bool:
    """After an upgrade in place, it would start this version's workers and give them its own assignments."""
    theirs, ours = ([*map(int, re.findall(r"\d+", version))] for version in (address.version, __version__))
    return theirs < ours


def _needs_this_shell(address: Address) -> bool:
    """After a reboot it may have started without a cloud's key, and then cannot end the machines that it has rented."""
    return set(renting_variables()) > set(address.renting) and any(one.problem for one in paid_machines(address))


def _require_same_providers(address: Address) -> None:
    missing = [name for name in address.renting if name not in renting_variables()]
    changed = [name for name, digest in key_digests().items() if address.key_digests.get(name, digest) != digest]
    paid = paid_machines(address) if missing or changed else []
    if missing and paid:
        raise FlashError(
            f"the control plane is renting machines (see `flash usage`), and this shell lacks {', '.join(missing)}, "
            "which it was started with. Set the same here, since the server is restarted with this shell's settings"
        )
    if paid and not any(one.problem for one in paid):  # Otherwise its own key may be the one that is wrong.
        raise FlashError(
            f"the control plane is renting machines (see `flash usage`), and this shell has another "
            f"{', '.join(changed)} than it was started with. Set the same here, or run `flash server stop` to change it"
        )


def portable_environment() -> dict[str, str]:
    """Ours, with paths that still hold in the server's working folder."""
    variables = dict(os.environ)
    for name in ("PYTHONPATH", "HF_HOME", "FLASH_SSH_CONFIG"):
        if value := variables.get(name):
            variables[name] = os.pathsep.join(
                str(Path(path).expanduser().absolute()) for path in value.split(os.pathsep)
            )
    return variables


def require_modules(purpose: str, *modules: str) -> None:
    """Raises, naming the extras to install, unless all of them can be imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise FlashError(
            f"{purpose} needs {', '.join(missing)}. Install Flash again, with the extra [train] to train on a CPU "
            "or [gpu] on a GPU, or use a shared server with `flash login` or FLASH_API_URL"
        )
