"""The machine at hand: whether its device can be used, and the Plan for it."""

import psutil
import torch

from flash.core.errors import InputError
from flash.core.machines import Device
from flash.core.profile import Profile
from flash.engine.forward.selection import can_fuse, why_not_packed
from flash.engine.kernels.toolchain import compile_setting
from flash.engine.model.policy import Policy
from flash.plan.fit import leanest_plan, plan_for_cpu, plan_for_gpu, usable_bytes
from flash.plan.gpus import FALLBACK_GPU, identify
from flash.plan.memory import GIB, memory_of
from flash.plan.model_shapes import require_suited
from flash.plan.quantization import student_shape
from flash.plan.work import Plan, Work
from flash.spec.schema import RunSpec

CONTEXT_BYTES = 0.5 * GIB


def require_device(device: Device) -> str:
    """A description of the device. A run that was placed on a GPU never moves to the CPU."""
    if device == "cpu":
        return f"CPU, {torch.get_num_threads()} threads, fp32"
    if not torch.cuda.is_available():
        advice = "install Flash with its `gpu` extra, or set FLASH_DEVICE=cpu to train on the CPU"
        raise InputError(f"this run was placed on a GPU, but torch {torch.__version__} cannot use one; {advice}")
    name = torch.cuda.get_device_name()
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError(f"{name} has no bf16; use an Ampere or later GPU, or FLASH_DEVICE=cpu")
    return f"{name}, bf16"


def make_plan(
    spec: RunSpec,
    profile: Profile,
    policy: Policy,
    gpus: int = 1,
    sharded: bool = False,
    shrink: int = 0,
    nodes: int = 1,
) -> Plan:
    """By the functions that made the quote, for the memory that is free now."""
    require_suited(spec, profile.model)
    # The quote could not probe it.
    model = student_shape(spec, profile.model).model_copy(update={"packs": not why_not_packed(policy)})
    profile = profile.model_copy(update={"model": model})
    work = Work(spec, profile, gpus, sharded, fusable=can_fuse(policy), nodes=nodes)
    if work.fp8 and (obstacle := _why_not_fp8(work, policy)):
        raise InputError(f'train.precision = "fp8" needs {obstacle}; without the key, the run trains in bf16')
    if policy.device.type == "cpu":
        return plan_for_cpu(work, psutil.virtual_memory().total * nodes // gpus, shrink)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    gpu = identify(torch.cuda.get_device_name(), total / GIB)
    compile = compile_setting()
    # Other programs may hold a part of the GPU.
    budget = free + torch.cuda.memory_reserved() + CONTEXT_BYTES
    budget = min(budget, usable_bytes(gpu.memory_gib)) if gpu else budget
    if plan := plan_for_gpu(work, gpu or FALLBACK_GPU, budget, shrink, compile):
        return plan
    short = (memory_of(work, leanest_plan(work, compile)).total - budget) / GIB
    raise InputError(
        f"this run needs about {short:.1f} GiB more than the GPU has free; "
        "use a smaller model or a larger GPU, or lower train.max_context_tokens"
    )


def _why_not_fp8(work: Work, policy: Policy) -> str | None:
    if policy.device.type == "cpu" or torch.cuda.get_device_capability() < (8, 9):
        return "an Ada or later GPU"
    if compile_setting() is False:
        return "a C compiler on the machine, and FLASH_COMPILE unset or 1"
    if work.layers(leanest_plan(work)) != "fused":
        return "fused layers, which cannot run this model and adapter"
    return None
