"""Installs the plane's build of Flash and starts the worker. This text is the container's command: keep it short."""

import io
import json
import os
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

HOME = Path(os.environ.get("FLASH_DATA_DIR") or "~/.flash").expanduser() / "boot"
START = HOME / "bin/flash-worker-start"


def call(path: str, body: object = None) -> bytes:
    headers = {"Authorization": "Bearer " + os.environ["FLASH_WORKER_TOKEN"], "User-Agent": "flash-boot"}
    url = os.environ["FLASH_API_URL"].rstrip("/") + "/v1/worker/" + path
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, headers | {"Content-Type": "application/json"})
    deadline = time.monotonic() + 600
    while True:
        try:
            return urllib.request.urlopen(request, timeout=60).read()
        except Exception as error:
            if getattr(error, "code", 0) == 401 or time.monotonic() > deadline:
                sys.exit(f"flash boot: {url}: {error}")
        time.sleep(2)


def install() -> None:
    content = call("build")
    zipfile.ZipFile(io.BytesIO(content)).extractall(HOME / "build")
    wheel = HOME / (next(HOME.glob("build/*.dist-info")).stem + "-py3-none-any.whl")
    wheel.write_bytes(content)
    scripts = HOME / "build/flash/worker/image"
    command = ["timeout", "-v", "600", "sh", scripts / "install.sh", HOME, scripts / "pins.txt", wheel]
    variables = os.environ | {"FLASH_WORKER_TOKEN": "", "PIP_NO_DEPS": "1"}
    subprocess.check_output(command, env=variables, stderr=subprocess.STDOUT)  # type: ignore[arg-type]


if __name__ == "__main__":
    try:
        if not START.exists():
            install()
        os.execv(START, [START])
    except Exception as error:
        lines = getattr(error, "output", b"").decode(errors="replace").splitlines()[-12:] or [repr(error)]
        message = "Flash could not be installed on the machine:\n" + "\n".join(line[:300] for line in lines)
        print(message, flush=True)
        call("reports", {"first": 0, "events": [{"kind": "ended", "reason": "launch_failed", "message": message}]})
        sys.exit(1)
