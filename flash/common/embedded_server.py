"""The files through which the CLI finds the control plane that it started in the background."""

import hashlib
import os
import sys
from pathlib import Path

from pydantic import BaseModel, ValidationError

from flash.common.scratch import write_private
from flash.core.machines import CLOUDS

# What a run on this machine inherits from the shell in which the server was started.
_INHERITED = (
    "HF_",
    "CUDA_",
    "VLLM_",
    "OMP_",
    "PIP_",
    "PYTHONPATH",
    "FLASH_COMPILE",
    "FLASH_SERVE_",
    "FLASH_LOCAL",
    "FLASH_STALL",
    "FLASH_KEEP",
    "FLASH_PROVIDERS",
    "FLASH_WORKER_IMAGE",
    "DOCKER_",
    "FLASH_DOCKER",
    *("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
_CLOUD_KEYS = tuple(f"{cloud.upper()}_API_KEY" for cloud in CLOUDS)
# Without these, a server loses sight of the machines that it has rented, or their workers lose sight of it.
_RENTING = (
    *_CLOUD_KEYS,
    *(f"FLASH_{cloud.upper()}" for cloud in CLOUDS),
    *("FLASH_PUBLIC_URL", "FLASH_SSH_CONFIG", "KUBECONFIG", "FLASH_KUBERNETES"),
)


class Address(BaseModel):
    """Where the server listens. It outlives the server, so that the next one keeps its port and key."""

    port: int
    api_key: str
    pid: int
    fingerprint: str
    renting: list[str] = []
    """The names of the variables for renting that it was started with."""
    key_digests: dict[str, str] = {}
    """Of the clouds' keys among them, by name."""
    version: str = "0.1.0"
    """Of its Flash. That release wrote none."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


class ServerFiles:
    """The lock, the log and the address file in a server's data folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = folder / "server.lock"
        """Held for as long as the server runs."""
        self.log = folder / "server.log"

    def read(self) -> Address | None:
        try:
            return Address.model_validate_json((self.folder / "server.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, address: Address) -> None:
        write_private(self.folder / "server.json", address.model_dump_json())


def renting_variables() -> list[str]:
    """The names of those that are set here."""
    return sorted(name for name, value in os.environ.items() if value and name.startswith(_RENTING))


def key_digests() -> dict[str, str]:
    """Tells whether two shells have the same keys for the clouds, and keeps none."""
    keys = {name: os.environ.get(name, "").strip() for name in _CLOUD_KEYS}
    return {name: hashlib.sha256(os.fsencode(key)).hexdigest() for name, key in keys.items() if key}


def fingerprint() -> str:
    """Changes when a new run would behave otherwise under a server started from this shell."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_INHERITED + _RENTING))
    package = Path(__file__).parents[1]  # An upgrade in place must replace the server too.
    code = package, max(file.stat().st_mtime_ns for file in package.rglob("*.py"))
    return hashlib.sha256(repr((code, sys.prefix, variables)).encode()).hexdigest()
