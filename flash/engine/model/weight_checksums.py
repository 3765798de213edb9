"""Takes the checksums of a policy's weights as a sampler would hold them, to compare with what one does hold."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from flash.core.audit_record import TensorSlice, WeightChecksums
from flash.engine.kernels.checksum import digests_of
from flash.engine.model.experts import GATE_UP
from flash.engine.model.fsdp import full_tensor
from flash.engine.model.policy import DEFAULT_ADAPTER, Policy
from flash.engine.model.quantization import is_packed

DigestCache = dict[str, str]
"""Digests of the base's tensors that need not be taken again, by `repr` of their TensorSlice."""


def slice_of(name: str, tensor: Tensor, **part: tuple[int, int] | None) -> TensorSlice:
    """Names a tensor, or the `rows` or `columns` of it that a GPU holds."""
    return TensorSlice.model_validate({"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), **part})


def own_weights(policy: Policy) -> dict[str, Tensor]:
    """The base's under their own names, and the active adapter's, as they are named once it is loaded alone."""
    active = f".{policy.active}.weight"
    weights = {}
    for name, weight in policy.model.named_parameters():
        if ".lora_" not in name:
            weights[name.replace(".base_layer", "")] = weight
        elif name.endswith(active):
            weights[f"{name.removesuffix(active)}.{DEFAULT_ADAPTER}.weight"] = weight
    return weights


class PolicyChecksumReader:
    """For a sampler that decodes from a policy's own model. The frozen base is read only when that is asked for."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._places: list[TensorSlice] = []
        self._digests: dict[str, str] = {}

    def read(self, afresh: bool) -> WeightChecksums:
        weights = own_weights(self._policy)
        # A GPU may round a few weights to other codes than the CPU of an audit does.
        unread = [name for name, weight in weights.items() if is_packed(weight) and weight.is_cuda]
        weights = {name: weight for name, weight in weights.items() if name not in unread}
        adapter = {name: weight for name, weight in weights.items() if ".lora_" in name}
        if afresh or not self._places:
            self._places = [slice_of(name, weight) for name, weight in weights.items()]
            self._digests = {
                name: "" if name in adapter else digests_of([full_tensor(x)])[0] for name, x in weights.items()
            }
        self._digests.update(zip(adapter, digests_of(list(adapter.values())), strict=True))
        return WeightChecksums(merged=False, places=self._places, digests=list(self._digests.values()), unread=unread)


def rebuild_checksums(
    policy: Policy, readings: list[WeightChecksums], known: DigestCache | None = None
) -> list[WeightChecksums]:
    """What each would be with the policy's weights. A tensor that the policy lacks has an empty digest."""
    known = {} if known is None else known
    adapted = policy.layers_by_weight()
    places: dict[str, dict[str, TensorSlice]] = {}
    for place in (place for reading in readings for place in reading.places):
        places.setdefault(place.name, {})[repr(place)] = place
    found: DigestCache = {}
    is_merged = any(reading.merged for reading in readings)
    for name, tensor in _tensors(policy, places, is_merged):
        digests = found if ".lora_" in name or (is_merged and name in adapted) else known
        missing = {key: place for key, place in places[name].items() if key not in digests}
        if missing:
            tensor = full_tensor(tensor)
            digests.update(zip(missing, digests_of([_part(tensor, one) for one in missing.values()]), strict=True))
        found |= {key: digests[key] for key in places[name]}
    return [one.model_copy(update={"digests": [found.get(repr(x), "") for x in one.places]}) for one in readings]


def _tensors(policy: Policy, wanted: Mapping[str, object], is_merged: bool) -> Iterator[tuple[str, Tensor]]:
    rest = own_weights(policy)
    for name, tensor in policy.merged_weights(dtype=torch.bfloat16) if is_merged else ():
        rest.pop(name, None)  # A tied head is listed only as the embedding.
        if name in wanted:
            yield name, tensor
    yield from ((name, tensor) for name, tensor in rest.items() if name in wanted)


def _part(tensor: Tensor, place: TensorSlice) -> Tensor:
    if place.rows and place.name.endswith(GATE_UP):  # Those rows of each expert's gate, and of its up projection.
        tensor = tensor.unflatten(1, (2, -1))[:, :, slice(*place.rows)]
    elif place.rows:
        tensor = tensor[slice(*place.rows)]
    return (tensor[..., slice(*place.columns)] if place.columns else tensor).to(getattr(torch, place.dtype))
