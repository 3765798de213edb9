"""Installs the server's build of Flash and starts the worker. It is a container's command: Vast allows 4,096 bytes."""

import io
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from os import environ as env
from pathlib import Path
from urllib.request import Request, urlopen

HOME = Path(env.get("FLASH_DATA_DIR") or "~/.flash").expanduser() / "boot"
START = HOME / "bin/flash-worker-start"


def call(method: str, url: str, key: str, body: object = None) -> bytes:
    """One request, retried for ten minutes."""
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "User-Agent": "Mozilla/5.0 flash"}
    request = Request(url, json.dumps(body).encode() if body else None, headers, method=method)
    deadline = time.monotonic() + 600
    while True:
        try:
            return urlopen(request, timeout=60).read()
        except Exception as error:
            print(f"flash boot: {url}: {error}", flush=True)
            if getattr(error, "code", 0) in (401, 409) or time.monotonic() > deadline:
                sys.exit(1)
        time.sleep(3)


def install(content: bytes) -> None:
    """Install the wheel."""
    files = zipfile.ZipFile(io.BytesIO(content))
    files.extractall(HOME / "build")
    record = next(name for name in files.namelist() if name.endswith("/RECORD"))
    wheel = HOME / record.replace(".dist-info/RECORD", "-py3-none-any.whl")
    wheel.write_bytes(content)
    image = HOME / "build/flash/worker/image"
    command = ["timeout", "-v", "600", "sh", f"{image}/install.sh", f"{HOME}", f"{image}/pins.txt", f"{wheel}"]
    variables = env | {"FLASH_WORKER_TOKEN": "", "PIP_NO_DEPS": "1"}
    subprocess.check_output(command, env=variables, stderr=subprocess.STDOUT)


def start(api: str, token: str) -> None:
    """Become the worker, or report why not."""
    try:
        if not START.exists():
            install(call("GET", api + "build", token))
        signal.alarm(0)
        os.execl(START, START)
    except Exception as error:
        lines = getattr(error, "output", b"").decode(errors="replace").splitlines()[-12:] or [repr(error)]
        message = "Flash could not be installed on the machine:\n" + "\n".join(line[:300] for line in lines)
        print(message, flush=True)
        ended = {"kind": "ended", "reason": "launch_failed", "message": message}
        call("POST", api + "reports", token, {"first": 0, "events": [ended]})


if __name__ == "__main__":
    parked = Path(env.get("FLASH_KEPT_FOLDER", HOME), "parked/token")
    if parked.exists():
        env["FLASH_WORKER_TOKEN"] = parked.read_text()
    elif end_by := env.get("FLASH_END_BY"):  # The run's cap.
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
        signal.alarm(max(1, int(int(end_by) - time.time())))
    try:
        start(env["FLASH_API_URL"].rstrip("/") + "/v1/worker/", env["FLASH_WORKER_TOKEN"])
    except SystemExit:  # The server is away or has no use for this machine.
        if own := json.loads(sys.argv[1]).get(env.get("FLASH_RENTED_FROM")):  # A MachineKey.
            id_name, key_name, delete, stop = own
            method, path, body = stop if parked.exists() else delete
            call(method, env["FLASH_RENTED_AT"].rstrip("/") + path.format(env[id_name]), env[key_name], body)
        raise
    sys.exit(1)
