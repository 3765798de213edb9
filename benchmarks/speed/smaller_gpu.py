"""Makes the GPU stand in for one with less memory."""

import ctypes

import torch

from flash.plan.fit import usable_bytes
from flash.plan.memory import GIB
from flash.train.planning import CONTEXT_BYTES


def take_away(gpu_gib: float | None) -> float:
    """Allocates all beyond `gpu_gib` past torch, as another program would. Returns how many GiB that is."""
    size = int(torch.cuda.mem_get_info()[0] + CONTEXT_BYTES - usable_bytes(gpu_gib)) if gpu_gib else 0
    if size <= 0:
        return 0
    if ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size)):
        raise MemoryError(f"{size} bytes could not be taken from the GPU")
    return size / GIB
