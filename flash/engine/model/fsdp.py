"""Shards the frozen weights of a model's layers over the ranks, with FSDP2. All else stays whole on every rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn import Module, ModuleList, Parameter

from flash.core.errors import InputError


def shard(model: Any, device: torch.device) -> None:
    """Rank 0's model is on the host, and the others' on the meta device. It reaches the GPUs a layer at a time."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    layers = _layers(model)
    for layer in layers:
        _broadcast(list(layer.modules()), device)
        adapter = {weight for name, weight in layer.named_parameters() if "lora_" in name}
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=adapter)
    inside = {module for layer in layers for module in layer.modules()}
    _broadcast([module for module in model.modules() if module not in inside], device)
    # The root holds no weights. Through it the layers share their streams, and fetch each other's weights ahead.
    fully_shard(model, mesh=mesh, ignored_params=set(model.parameters()))


def gathered(module: Module, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, with a sharded module's weights made whole around it as they are around its `forward`."""
    vars(module)["_gathered"] = function
    register_fsdp_forward_method(module, "_gathered")
    return vars(module).pop("_gathered")


def full_tensor(weight: Tensor) -> Tensor:
    """The full tensor of a weight that may be sharded. All ranks must then ask for it together."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def _layers(model: Any) -> list[Module]:
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, ModuleList)]
    if not stacks:
        raise InputError(f"a `{model.config.model_type}` model has no list of layers to split over GPUs")
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


@torch.no_grad()
def _broadcast(modules: list[Module], device: torch.device) -> None:
    """Put rank 0's values of the modules' own tensors on every rank's device. Tied ones stay tied."""
    places = [
        (module, name, tensor)
        for module in modules
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    ]
    received: dict[Tensor, Tensor] = {}
    for module, name, old in places:
        if old not in received:
            new = torch.empty(old.shape, dtype=old.dtype, device=device)
            dist.broadcast(new if dist.get_rank() else new.copy_(old), 0)
            received[old] = Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new
        setattr(module, name, received[old])
