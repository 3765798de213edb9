"""A base model with its unmerged LoRA adapter."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import Linear
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from flash.chat.model_source import ModelSource
from flash.chat.vision import FAMILIES as VISION_FAMILIES
from flash.chat.vision import Vision
from flash.core.errors import InputError, first_line
from flash.core.profile import ModelShape
from flash.core.sample import Image
from flash.engine.model import adapter_names
from flash.engine.model.fsdp import whole
from flash.engine.model.looped import LoopedModel
from flash.engine.model.merging import merged, rounded_factors
from flash.engine.model.multimodal import MultimodalInputs
from flash.plan.model_shapes import shape_of_loaded
from flash.spec.schema import TrainSpec

# Layers that choose experts, or a loop to stop at. A small change in one is a jump in the model's output.
_CHOOSERS = ("gate", "router", "shared_expert_gate", "early_exit_gate")


def model_class(config: Any) -> Any:
    """A model with a vision tower is loaded whole, so that its adapter has the names under which vLLM looks for it."""
    return AutoModelForImageTextToText if config.model_type in VISION_FAMILIES else AutoModelForCausalLM


@dataclass
class Policy:
    source: ModelSource
    model: Any
    """The transformers model; an adapter's layers are put inside it."""
    adapter: Any = None
    """The PEFT wrapper, which saves the adapter."""
    version: int = field(default=0, init=False)
    """Counts updates, so that a sampler with weights of its own knows when they are stale."""
    obstacle: str | None = field(default=None, init=False)
    """Why it cannot train in tree packs: empty if it can, and None until that is known."""

    @classmethod
    def load(
        cls, source: ModelSource, device: str, dtype: torch.dtype | None = None, at: str | None = None
    ) -> "Policy":
        """`at` is where a model that will be sharded waits for that."""
        dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
        options = {"dtype": dtype, "device_map": at or device, "output_loading_info": True}
        config = source.load(AutoConfig)
        if getattr(config, "attn_logit_softcapping", None):  # The usual attention ignores the cap.
            options["attn_implementation"] = "eager"
        model, report = source.load(model_class(config), **options)
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
            raise InputError(f"the model `{source.name}` lacks {len(missing)} of its weights, such as {missing[0]}")
        if isinstance(model, LoopedModel) and (extra := sorted(report["unexpected_keys"])):
            raise InputError(f"the model `{source.name}` has weights that its family does not, such as {extra[0]}")
        # It stays in eval mode: with dropout, the trainer's log-probs would not be the sampler's.
        return cls(source, model.requires_grad_(False).eval())

    def add_adapter(self, train: TrainSpec, seed: int) -> None:
        targets = self._targets(train.lora_targets)
        config = LoraConfig(r=train.lora_rank, lora_alpha=train.lora_alpha, target_modules=targets)
        config.task_type, config.revision = "CAUSAL_LM", self.source.revision
        torch.manual_seed(seed)
        try:
            self._attach(get_peft_model(self.model, config))
        except ValueError as error:
            raise InputError(f"PEFT cannot adapt this model; set train.lora_targets: {first_line(error)}") from error

    def load_adapter(self, folder: Path, trainable: bool) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* to a meta parameter")  # Sharding brings those from rank 0.
            warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")  # They are checked below.
            self._attach(PeftModel.from_pretrained(self.model, folder, is_trainable=trainable, torch_device="cpu"))
        with torch.no_grad():  # PEFT leaves out what it finds under another name.
            for weight, stored in self.stored_weights(folder).items():
                weight.copy_(stored)

    def stored_weights(self, folder: Path) -> dict[Tensor, Tensor]:
        """For each of the adapter's weights, its value in a saved adapter."""
        stored = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
        stored = {self.own_name(name.removeprefix("base_model.model.")): value for name, value in stored.items()}
        own = {name.replace(".default.", "."): x for name, x in self.model.named_parameters() if ".lora_" in name}
        if odd := sorted(own.keys() ^ stored.keys()):
            raise InputError(f"the adapter does not fit the model `{self.source.name}`: only one of them has {odd[0]}")
        return {weight: stored[name] for name, weight in own.items()}

    def copy_of_weights(self) -> dict[Tensor, Tensor]:
        """For each of the adapter's weights, its value now, on the host."""
        return {weight: weight.detach().to("cpu", copy=True) for weight in self.trainable().values()}

    @torch.no_grad()
    def set_weights(self, values: dict[Tensor, Tensor]) -> None:
        for weight, value in values.items():
            weight.copy_(value)
        self.version += 1

    def own_name(self, name: str) -> str:
        return adapter_names.own_name(name, self.model.config)

    def save_adapter(self, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """`weights` are an earlier copy of `trainable()`."""
        wrapped = weights and {f"base_model.model.{name}": weight for name, weight in weights.items()}
        self.adapter.save_pretrained(folder, save_embedding_layers=False, state_dict=wrapped)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
        adapter_names.add_flat_names(folder, self.model.config)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def shape(self) -> ModelShape:
        return shape_of_loaded(self.model.config)

    @cached_property
    def multimodal(self) -> MultimodalInputs:
        return MultimodalInputs(self.model, Vision.load(self.source, self.model.config))

    def inputs(self, tokens: np.ndarray, positions: np.ndarray, images: Sequence[Sequence[Image]], latent: Any) -> Any:
        """`MultimodalInputs.inputs`, on the device."""
        arrays = self.multimodal.inputs(tokens, positions, images, latent)
        return {name: value if name == "latent" else self.to_device(value) for name, value in arrays.items()}

    def to_device(self, values: Any, dtype: Any = None) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values, dtype=dtype))
        # From pinned memory the copy does not wait for the GPU, so the next pass is queued while one runs.
        return tensor.pin_memory().cuda(non_blocking=True) if self.device.type == "cuda" else tensor

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def autocast(self) -> torch.autocast:
        """The adapter is kept in fp32, where small updates survive, and multiplied in the base's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.model.dtype == torch.bfloat16)

    @torch.no_grad()
    def merged_weights(
        self, everything: bool = False, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Base plus adapter for each adapted layer, always from the untouched base: unmerging in bf16 drifts.

        Sharded weights are gathered one at a time, so all ranks must go through them together.
        """
        layers = dict(self.adapted_layers())
        for (name, layer), factors in zip(layers.items(), rounded_factors(layers.values()), strict=True):
            base = whole(layer.get_base_layer().weight)
            if (dtype or base.dtype) == torch.bfloat16:
                yield f"{name}.weight", merged(base.bfloat16(), *factors)
            else:
                yield f"{name}.weight", base + layer.get_delta_weight("default").to(base.dtype)
        for name, weight in self.model.named_parameters() if everything else ():
            if ".lora_" not in name and not name.endswith(".base_layer.weight"):
                yield name.replace(".base_layer", ""), whole(weight)

    def adapted_layers(self) -> list[tuple[str, Any]]:
        return [(name, module) for name, module in self.model.named_modules() if isinstance(module, LoraLayer)]

    def _attach(self, adapter: Any) -> None:
        self.adapter = adapter.eval()
        for _, layer in self.adapted_layers():
            layer.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, for autocast to copy back.

    def _targets(self, wanted: list[str] | None) -> list[str]:
        """Among the text decoder's linear layers: not the head, a vision tower, or fused experts."""
        inner = set(self.model.get_decoder().modules()) - {self.model.get_output_embeddings()}
        modules = dict(self.model.named_modules())
        linear = [name for name, module in modules.items() if module in inner and isinstance(module, Linear | Conv1D)]
        known = sorted({name.rpartition(".")[2] for name in linear})

        def matching(names: Iterable[str], targets: list[str]) -> list[str]:
            return [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]

        for target in wanted or []:
            if not matching(linear, [target]):
                raise InputError(
                    f"train.lora_targets: `{target}` is not one of this model's layers: {', '.join(known)}"
                )
        targets = wanted or [name for name in known if name not in _CHOOSERS]
        # Short names are what other tools expect in an adapter, but they must not reach further.
        chosen = matching(linear, targets)
        return targets if chosen == matching(modules, targets) else chosen
