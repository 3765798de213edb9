"""Where the trainer's libraries keep what they compile, and how much of it is stored."""

import os
from pathlib import Path

from flash.core.archive import Limits

CACHE_LIMITS = Limits("the compile cache", 256 * 2**20, 2**30, entries=50_000, advice="the run goes on without it")
_SUBFOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
    "CUDA_CACHE_PATH": "cuda",
}


def variables(folder: Path) -> dict[str, str]:
    """Those that put every cache in `folder`. One that is set in this process keeps its value."""
    return {name: os.environ.get(name) or str(folder / part) for name, part in _SUBFOLDERS.items()}
