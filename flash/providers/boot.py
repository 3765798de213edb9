"""The image and the command that make a container a worker."""

import json
from dataclasses import dataclass
from pathlib import Path

from flash import __version__
from flash.common.settings import Settings
from flash.providers.self_termination import machine_keys

VLLM_VERSION = "0.26.0"  # The GPU lock's.
# CUDA 13.0, Python 3.12 and the GPU lock's torch.
VLLM_IMAGE = f"vllm/vllm-openai:v{VLLM_VERSION}"


@dataclass(frozen=True)
class Boot:
    """What a worker's container starts with."""

    image: str
    command: list[str]

    @property
    def build(self) -> str:
        return f"{__version__} on {self.image}"


def boot(settings: Settings) -> Boot:
    """The operator's worker image, or else vLLM's with the bootstrap script."""
    if settings.worker_image:
        return Boot(settings.worker_image, ["flash-worker-start"])
    script = Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")
    return Boot(VLLM_IMAGE, ["python3", "-c", script, json.dumps(machine_keys())])
