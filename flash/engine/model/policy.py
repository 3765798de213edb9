"""A base model with its LoRA adapters."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from flash.chat.model_source import ModelSource
from flash.chat.vision import FAMILIES as VISION_FAMILIES
from flash.chat.vision import Vision
from flash.core.errors import InputError, first_line
from flash.core.profile import ModelShape, Quantization
from flash.core.sample import Image
from flash.engine.model import adapter_files
from flash.engine.model.counting import shape_of_model
from flash.engine.model.experts import keep_unmerged
from flash.engine.model.fsdp import full_tensor
from flash.engine.model.looped import LoopedModel
from flash.engine.model.lora_targets import lora_targets
from flash.engine.model.merging import base_weight, merged, rounded_factors, weight_name
from flash.engine.model.multimodal import MultimodalInputs
from flash.engine.model.quantization import keep_peft_from_importing_bitsandbytes, load_quantized
from flash.plan.quantization import quantized
from flash.spec.schema import TrainSpec

keep_peft_from_importing_bitsandbytes()

DEFAULT_ADAPTER = "default"


def model_class(config: Any) -> Any:
    """A model with a vision tower is loaded whole, so that its adapter has the names under which vLLM looks for it."""
    kind = type(config)
    is_only_whole = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
    is_whole = is_only_whole or config.model_type in VISION_FAMILIES
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


@dataclass
class Policy:
    """A frozen base and any number of unmerged adapters. Passes, samples and the methods here use the active one."""

    source: ModelSource
    model: Any
    """The transformers model; the adapters' layers are put inside it."""
    peft: Any = None
    """The PEFT wrapper, once there is an adapter."""
    quantization: Quantization = "none"
    active: str = field(default=DEFAULT_ADAPTER, init=False)
    version: int = field(default=0, init=False)
    """Counts updates and changes of adapter, so that a sampler with weights of its own knows when they are stale."""
    obstacle: str | None = field(default=None, init=False)
    """Why its sequences cannot be packed: empty if they can, and None until that is known."""

    @classmethod
    def load(
        cls, source: ModelSource, device: str, dtype: torch.dtype | None = None, at: str | None = None
    ) -> "Policy":
        """In bf16 on a GPU. `at` is where a model that will be sharded waits for that."""
        dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
        options = {"dtype": dtype, "device_map": at or device, "output_loading_info": True}
        # cuDNN's attention builds a plan for each new length, and so for each token that is decoded.
        torch.backends.cuda.enable_cudnn_sdp(False)
        config = source.load(AutoConfig)
        if getattr(config, "attn_logit_softcapping", None):  # The usual attention ignores the cap.
            options["attn_implementation"] = "eager"
        model, report, quantization = load_quantized(source, config, model_class(config), **options)
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
            raise InputError(f"the model `{source.name}` lacks {len(missing)} of its weights, such as {missing[0]}")
        if isinstance(model, LoopedModel) and (extra := sorted(report["unexpected_keys"])):
            raise InputError(f"the model `{source.name}` has weights that its family does not, such as {extra[0]}")
        # It stays in eval mode: with dropout, the trainer's log-probs would not be the sampler's.
        return cls(source, model.requires_grad_(False).eval(), quantization=quantization)

    @property
    def adapters(self) -> list[str]:
        return list(self.peft.peft_config) if self.peft else []

    @property
    def adapts_head(self) -> bool:
        """Whether the active adapter changes the output head."""
        head = self.model.get_output_embeddings()
        return isinstance(head, LoraLayer) and self.active in head.r

    def add_adapter(
        self,
        train: TrainSpec,
        seed: int,
        name: str = DEFAULT_ADAPTER,
        with_experts: bool = True,
        with_head: bool = False,
    ) -> None:
        """A new adapter, which becomes the active one. Without `with_experts`, it goes by linear layers alone."""
        config = LoraConfig(
            r=train.lora_rank,
            lora_alpha=train.lora_alpha,
            task_type="CAUSAL_LM",
            revision=self.source.revision,
            **lora_targets(self.model, train, with_experts, with_head),
        )
        torch.manual_seed(seed)
        try:
            self._attach(name, config)
        except ValueError as error:
            raise InputError(f"PEFT cannot adapt this model; set train.lora_targets: {first_line(error)}") from error

    def load_adapter(self, folder: Path, trainable: bool, name: str = DEFAULT_ADAPTER) -> None:
        """A saved adapter, which becomes the active one."""
        config = adapter_files.read_config(folder, self.model.config)
        config.inference_mode = not trainable
        self._attach(name, config)
        self.set_weights(self.stored_weights(folder))

    def activate(self, name: str) -> None:
        if name != self.active:
            self.peft.set_adapter(name)
            self.active = name
            self.version += 1

    def trainable(self) -> dict[str, Tensor]:
        """The active adapter's weights, by the names that PEFT saves them under, less its prefix."""
        return {
            f"{name}.{factor}.weight": getattr(layer, factor)[self.active].weight
            for name, layer in self.adapted_layers()
            for factor in ("lora_A", "lora_B")
        }

    def stored_weights(self, folder: Path) -> dict[Tensor, Tensor]:
        """For each of the adapter's weights, its value in a saved adapter."""
        stored = adapter_files.read_weights(folder, self.model.config)
        own = self.trainable()
        if odd := sorted(own.keys() ^ stored.keys()):
            raise InputError(f"the adapter does not fit the model `{self.source.name}`: only one of them has {odd[0]}")
        if odd := [name for name, weight in own.items() if weight.shape != stored[name].shape]:
            raise InputError(f"the adapter does not fit the model `{self.source.name}`: they differ in {odd[0]}")
        return {weight: stored[name] for name, weight in own.items()}

    def copy_of_weights(self) -> dict[Tensor, Tensor]:
        """For each of the adapter's weights, its value now, on the host."""
        return {weight: weight.detach().to("cpu", copy=True) for weight in self.trainable().values()}

    @torch.no_grad()
    def set_weights(self, values: dict[Tensor, Tensor]) -> None:
        for weight, value in values.items():
            weight.copy_(value)
        self.version += 1

    def own_name(self, stored: str) -> str:
        """A key of a stored optimizer, with the name that `trainable` has. Format 1's hold the adapter's."""
        name = stored.replace(f".{DEFAULT_ADAPTER}.", ".")
        return adapter_files.own_name(name, self.model.config)

    def snapshot_adapter(self) -> Callable[[Path], None]:
        """Copies the adapter to the host. The result writes it to a folder in PEFT's format, from any thread."""
        weights = {name: x.detach().to("cpu", copy=True) for name, x in self.trainable().items()}
        config = copy(self.peft.peft_config[self.active])
        config.inference_mode = True
        return partial(adapter_files.write_adapter, config=config, weights=weights, model=self.model)

    def save_adapter(self, folder: Path) -> None:
        self.snapshot_adapter()(folder)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def shape(self) -> ModelShape:
        return quantized(shape_of_model(self.model), self.quantization)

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
        layers = self.layers_by_weight()
        for (name, layer), factors in zip(layers.items(), rounded_factors(layers.values()), strict=True):
            base = full_tensor(base_weight(layer))
            if (dtype or base.dtype) == torch.bfloat16:
                yield name, merged(base.bfloat16(), *factors)
            else:
                yield name, base + layer.get_delta_weight(self.active).to(base.dtype)
        if not everything and len(self.adapters) < 2:
            return
        for wrapped, weight in self.model.named_parameters():
            name = wrapped.replace(".base_layer", "")
            if ".lora_" in name or name in layers:
                continue
            if everything or name != wrapped:  # Another adapter may have been merged into it.
                yield name, full_tensor(weight)

    def adapted_layers(self) -> list[tuple[str, Any]]:
        modules = self.model.named_modules()
        return [(name, x) for name, x in modules if isinstance(x, LoraLayer) and self.active in x.r]

    def layers_by_weight(self) -> dict[str, Any]:
        """The adapted layers, each by the name of the base's weight that it changes."""
        return {weight_name(name, layer): layer for name, layer in self.adapted_layers()}

    def _attach(self, name: str, config: LoraConfig) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # A tied embedding is meant to stay as it is.
            if self.peft:
                self.peft.add_adapter(name, config)
            else:
                config.base_model_name_or_path = None  # PEFT fills it in, and warns of another.
                self.peft = get_peft_model(self.model, config, name)
        keep_unmerged(self.model)
        self.activate(name)
        self.peft.eval()
        for _, layer in self.adapted_layers():
            layer.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, for autocast to copy back.
