"""Spares a run the minutes in which Triton would compile and time every setting of the linear attention kernels."""

from types import ModuleType


def skip_autotuning(*modules: ModuleType) -> None:
    """Of those that each kernel's makers list: one with four warps and the fewest stages, which any GPU can hold."""
    from triton.runtime import Autotuner, KernelInterface

    for kernel in (value for module in modules for value in vars(module).values()):
        while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            best = min((abs(one.num_warps - 4), one.num_stages) for one in kernel.configs)
            tiles = [one for one in kernel.configs if (abs(one.num_warps - 4), one.num_stages) == best]
            kernel.configs = [tiles[len(tiles) // 2]]
