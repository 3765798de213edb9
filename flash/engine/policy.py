"""A base model with its unmerged LoRA adapter."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Linear
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from flash.chat.source import ModelSource
from flash.core.errors import InputError, first_line
from flash.core.profile import Shape
from flash.core.spec import TrainSpec
from flash.engine.sharding import whole
from flash.plan.shapes import shape_of_loaded


@dataclass
class Policy:
    source: ModelSource
    model: Any
    """The transformers model; an adapter's layers are put inside it."""
    adapter: Any = None
    """The PEFT wrapper, which saves the adapter."""
    version: int = field(default=0, init=False)
    """Counts updates, so that a sampler with weights of its own knows when they are stale."""

    @classmethod
    def load(
        cls, source: ModelSource, device: str, dtype: torch.dtype | None = None, at: str | None = None
    ) -> "Policy":
        """`at` is where a model that will be sharded waits for that."""
        dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
        options = {"dtype": dtype, "device_map": at or device, "output_loading_info": True}
        model, report = source.load(AutoModelForCausalLM, **options)
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
            raise InputError(f"the model `{source.name}` lacks {len(missing)} of its weights, such as {missing[0]}")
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
            self._attach(PeftModel.from_pretrained(self.model, folder, is_trainable=trainable, torch_device="cpu"))

    def save_adapter(self, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """`weights` are an earlier copy of `trainable()`."""
        wrapped = weights and {f"base_model.model.{name}": weight for name, weight in weights.items()}
        self.adapter.save_pretrained(folder, save_embedding_layers=False, state_dict=wrapped)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def shape(self) -> Shape:
        return shape_of_loaded(self.model.config)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def autocast(self) -> torch.autocast:
        """The adapter is kept in fp32, where small updates survive, and multiplied in the base's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.model.dtype == torch.bfloat16)

    @torch.no_grad()
    def merged_weights(self, everything: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Base plus adapter for each adapted layer, always from the untouched base: unmerging in bf16 drifts.

        Sharded weights are gathered one at a time, so all ranks must go through them together.
        """
        for name, layer in self.adapted_layers():
            base = whole(layer.get_base_layer().weight)
            a, b = (half["default"].weight.to(base.dtype) for half in (layer.lora_A, layer.lora_B))
            factors = (a.T, b.T) if layer.fan_in_fan_out else (b, a)
            yield f"{name}.weight", torch.addmm(base, *factors, alpha=layer.scaling["default"])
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
        targets = wanted or known
        # Short names are what other tools expect in an adapter, but they must not reach further.
        chosen = matching(linear, targets)
        return targets if chosen == matching(modules, targets) else chosen
