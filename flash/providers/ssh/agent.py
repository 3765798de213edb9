"""What the `ssh` provider runs on a host. It is sent with each call, and needs only the standard library.

A machine is a folder, and a supervisor that holds its lock, installs the libraries and runs the worker. The supervisor
keeps the worker's port for as long as that lives, and relays it to the Unix socket of the latest forward. So a forward
that was cut blocks no other, and no other user of the host can take the port while the server is away.
"""

from __future__ import annotations

import base64
import fcntl
import hashlib
import io
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

MARK = "FLASH_MACHINE_FOLDER"
PATIENCE_SECONDS = 600


def main(call: str) -> None:
    """Carries out one call, and prints its answer as the last line."""
    action, arguments = json.loads(call)
    actions: dict[str, Any] = {one.__name__: one for one in (describe, machines, launch, new_socket, end)}
    print("\n" + json.dumps(actions[action](**arguments)), flush=True)


def describe(queries: list[list[str]]) -> dict[str, Any]:
    """The host's memory, its Python, its machines, and nvidia-smi's answer to each query."""
    smi = shutil.which("nvidia-smi")
    answers = [subprocess.run([smi, *one], capture_output=True, text=True, timeout=60) for one in queries if smi]
    python = _python()
    return {
        "nvidia_smi": [[one.returncode, one.stdout, one.stderr] for one in answers],
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
        "python": python,
        "gang_address": os.environ.get("FLASH_GANG_ADDRESS") or _login_address(),
        "machines": machines(),
    }


def machines() -> list[dict[str, Any]]:
    """Those of all servers that log in as this user."""
    found = []
    for file in sorted(_machines().glob("*/gpus.json")):
        with suppress(OSError, ValueError):  # It is being started or ended.
            folder = file.parent
            is_running = _is_running(folder)
            last_words = "" if is_running else (folder / "log").read_text(errors="replace").strip().split("\n")[-1]
            gpus = json.loads(file.read_bytes())
            found.append({"name": folder.name, "is_running": is_running, "gpus": gpus, "last_words": last_words[:300]})
    return found


def launch(name: str, variables: dict[str, str], gpus: list[str], requirements: list[str], pip: str) -> bool:
    """Starts a supervisor, unless those GPUs, or the CPU, have been taken. `pip` is a zip of it, in base64."""
    folder = _machines() / name
    with _locked(_machines().with_name("launch.lock")):
        if any(one["is_running"] and (set(gpus) & set(one["gpus"]) or gpus == one["gpus"]) for one in machines()):
            return False
        (folder / "attempt").mkdir(parents=True)
        log = (folder / "log").open("ab")
        lock = (folder / "lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "gpus.json").write_text(json.dumps(gpus))
    if pid := os.fork():
        (folder / "pid").write_text(str(pid))
        return True
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        _supervise(folder, {**variables, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}, requirements, pip)
    except BaseException:
        traceback.print_exc()
    finally:
        _kill_marked(folder)
        os._exit(0)


def new_socket(name: str) -> str:
    """The path for the next forward. It is not in the machine's folder, since a socket's path has only 107 bytes."""
    link = _machines() / name / "forward"
    if not link.parent.is_dir():
        sys.exit(f"there is no machine {name}")
    _remove_socket(link)
    link.symlink_to(Path(tempfile.mkdtemp(prefix="flash-", dir="/tmp"), "socket"))
    return os.path.realpath(link)


def end(name: str) -> None:
    """Kills its processes and removes its folder."""
    folder = _machines() / name
    with suppress(OSError, ValueError):
        if _is_running(folder):  # Otherwise that id may be a stranger's by now.
            os.killpg(int((folder / "pid").read_text()), signal.SIGKILL)
    if not _kill_marked(folder):
        sys.exit(f"{name} has processes that do not die")
    _remove_socket(folder / "forward")
    with suppress(FileNotFoundError):
        (folder / "gpus.json").unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _root() -> Path:
    root = Path(os.environ.get("FLASH_DATA_DIR") or "~/.flash").expanduser() / "ssh-host"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


def _machines() -> Path:
    return _root() / socket.gethostname() / "machines"  # Hosts may share a home.


def _login_address() -> str | None:
    """The one at which this login came in, unless that was through a tunnel, and so says nothing."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    return words[2] if len(words) == 4 and not words[2].startswith(("127.", "::1")) else None


def _python() -> str | None:
    names = ("python3.12", "python3.13", "python3.11")
    is_recent = sys.hexversion >= 0x030B0000
    return sys.executable if is_recent else next(filter(None, map(shutil.which, names)), None)


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _is_running(folder: Path) -> bool:
    with (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _kill_marked(folder: Path) -> bool:
    """The mark is inherited, so it finds also the processes that have left their session. False if one lives on."""
    for _ in range(100):
        killed = 0
        for file in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"{MARK}={folder}".encode() in file.read_bytes().split(b"\0"):
                    os.kill(int(file.parent.name), signal.SIGKILL)
                    killed += 1
        if not killed:
            return True
        time.sleep(0.1)
    return False


def _remove_socket(link: Path) -> None:
    path = Path(os.path.realpath(link))
    if link.is_symlink():
        link.unlink()
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()


def _supervise(folder: Path, variables: dict[str, str], requirements: list[str], pip: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_relay, args=[listener, folder / "forward"], daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    token = variables["FLASH_WORKER_TOKEN"]
    inherited = {**os.environ, MARK: str(folder)}
    zipfile.ZipFile(io.BytesIO(_call(url, token, "build"))).extractall(folder / "build")
    try:
        programs = _install(folder, requirements, pip, inherited) / "bin"
    except subprocess.CalledProcessError as error:
        lines = [line[:300] for line in error.output.decode(errors="replace").splitlines()[-12:]]
        message = "\n".join(["Flash could not be installed on the machine:", *lines])
        ended = {"kind": "ended", "reason": "launch_failed", "message": message}
        _call(url, token, "reports", {"first": 0, "events": [ended]})
        return
    own = {"FLASH_API_URL": url, "PYTHONPATH": str(folder / "build"), "PATH": f"{programs}:{os.environ['PATH']}"}
    command = [str(programs / "python"), "-P", "-m", "flash.worker", str(folder / "attempt")]
    subprocess.run(command, env={**inherited, **variables, **own}, cwd=folder / "attempt")


def _install(folder: Path, requirements: list[str], pip: str, variables: dict[str, str]) -> Path:
    """The libraries are installed once, for all runs and builds of Flash that want the same."""
    python = str(_python())
    image = folder / "build/flash/worker/image"
    wanted = "\n".join([(image / "pins.txt").read_text(), *requirements])
    prefix = _root() / "libraries" / hashlib.sha256(f"{python}\n{wanted}".encode()).hexdigest()[:16]
    with _locked(prefix.with_suffix(".lock")):
        if not (prefix / "installed").exists():
            tools = folder / "tools"
            zipfile.ZipFile(io.BytesIO(base64.b64decode(pip))).extractall(tools)  # Debian's Python comes without.
            (tools / "wanted.txt").write_text(wanted)
            (tools / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
            (tools / "python3").chmod(0o700)
            own = {"PATH": f"{tools}:{variables['PATH']}", "PYTHONPATH": str(tools)}
            command = ["sh", str(image / "install.sh"), str(prefix), str(tools / "wanted.txt")]
            shutil.rmtree(prefix, ignore_errors=True)  # One that was killed half-way may have left torn files.
            subprocess.check_output(command, env={**variables, **own}, stderr=subprocess.STDOUT)
            (prefix / "installed").touch()
    return prefix


def _call(url: str, token: str, route: str, body: object = None) -> bytes:
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = Request(f"{url}/v1/worker/{route}", json.dumps(body).encode() if body else None, headers)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return build_opener(ProxyHandler({})).open(request, timeout=60).read()
        except Exception as error:
            if getattr(error, "code", 0) in (401, 409) or time.monotonic() > deadline:
                raise
        time.sleep(1)


def _relay(listener: socket.socket, link: Path) -> None:
    while True:
        worker, _ = listener.accept()
        threading.Thread(target=_connect, args=[worker, link], daemon=True).start()


def _connect(worker: socket.socket, link: Path) -> None:
    with suppress(OSError), worker, socket.socket(socket.AF_UNIX) as server:
        worker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        path = Path(os.path.realpath(link))
        if path.parent.stat().st_uid != os.getuid():  # /tmp was cleared, and another user has taken the name.
            return
        server.connect(str(path))
        threading.Thread(target=_copy, args=[server, worker, link, path], daemon=True).start()
        _copy(worker, server, link, path)


def _copy(source: socket.socket, sink: socket.socket, link: Path, path: Path) -> None:
    """Until either side closes, or a new forward replaces this one, which sshd may not know to be dead."""
    source.settimeout(2)
    sink.settimeout(2)
    pending = b""
    with suppress(OSError):
        while True:
            try:
                pending = pending or source.recv(2**16)
                if not pending:
                    break
                pending = pending[sink.send(pending) :]
            except socket.timeout:  # noqa: UP041 (not yet a TimeoutError in the oldest Python that runs this)
                if os.path.realpath(link) != str(path):
                    break
    for one in (source, sink):
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
