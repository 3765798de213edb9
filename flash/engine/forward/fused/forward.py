"""Tree packs through fused decoder layers, whose forward and backward passes are written by hand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash.core.sample import Sample
from flash.engine.forward.fused.attention import Attention
from flash.engine.forward.fused.graphs import StackRunner
from flash.engine.forward.fused.layers import fuse_layer
from flash.engine.forward.fused.layout import PackLayout
from flash.engine.forward.packed import PackedForward
from flash.engine.kernels.attention_tiles import tiles_of, tilings_for
from flash.engine.kernels.delta_chunks import chunks_of
from flash.engine.model.looped import LoopedModel
from flash.engine.packing import Forks, Pack, make_packs


class FusedForward(PackedForward):
    """It follows the policy's active adapter. A switch lays the layers' weights out again, which copies them once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fuses_logprobs = True
        model = self.policy.model
        self._decoder: Any = model.base_model if isinstance(model, LoopedModel) else model.get_decoder()
        self._fuse_layers()

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        if self._looks_ahead(samples):
            yield from super().passes(samples)
            return
        if self._fused_for != (self.policy.active, self.policy.adapters):
            self._fuse_layers()
        self.runner.copy_adapter()
        for pack in self._packs(samples):
            states = self._looped_states(pack) if self.policy.shape.loops > 1 else self._fused_states(pack)
            self.tick()
            yield pack.members, states

    def _looks_ahead(self, samples: Sequence[Sample]) -> bool:
        """The fused attention looks only back."""
        return self.policy.multimodal.bidirectional_images and any(sample.images for sample in samples)

    def _packs(self, samples: Sequence[Sample]) -> list[Pack]:
        return make_packs(samples, self.plan.pack_tokens, copied_paths=self._looks_ahead(samples))

    def _fused_states(self, pack: Pack) -> Tensor:
        hidden = self.runner.run(pack, self._stack_inputs)
        return self._decoder.norm(hidden.index_select(0, self.to_device(pack.predictors)))

    def _looped_states(self, pack: Pack) -> Tensor:
        """Ouro's layers take in their own normed output again."""
        inputs = self._stack_inputs(pack)
        predictors = self.to_device(pack.predictors)
        states = []
        for _ in range(self.policy.shape.loops):
            hidden = self._decoder.norm(self.runner.run(pack, lambda _: inputs))  # noqa: B023
            inputs = hidden, inputs[1]
            states.append(hidden.index_select(0, predictors))
        return torch.stack(states, dim=1) if self._of_loops() else states[-1]

    def _fuse_layers(self) -> None:
        self._fused_for = self.policy.active, self.policy.adapters
        self._attentions: list[Attention] = []
        vars(self).pop("runner", None)  # First, so that each old matrix is freed as soon as it is copied.
        layers = [fuse_layer(module, self.policy.active) for module in self._decoder.layers]
        self._attentions = [one.block for layer in layers for one in layer if isinstance(one.block, Attention)]
        # A teacher runs under its student's plan, which has room for the student's graphs alone.
        has_graphs = self.policy.adapters and not self.policy.shape.in_4_bits
        self.runner = StackRunner(layers, self.plan if has_graphs else replace(self.plan, graph_tokens=0))

    @torch.no_grad()
    def _stack_inputs(self, pack: Pack) -> tuple[Tensor, PackLayout]:
        inputs = self._model_inputs(pack)
        tokens = inputs.pop("input_ids")[0]
        positions = inputs.pop("position_ids")
        hidden = self._decoder.embed_tokens(tokens)
        deepstack = self._add_images(hidden, tokens, inputs) if pack.images else []
        cos_sin = {
            kind: self._cos_sin(positions, kind) for kind in dict.fromkeys(x.rope_type for x in self._attentions)
        }
        tiles = {
            window: tiles_of(pack, heads, tilings_for(heads, hidden.device), self.to_device, window)
            for window, heads in {one.window: one.heads for one in self._attentions}.items()
        }
        chunks = None
        if self._has_deltanet:
            chunks = chunks_of(Forks(pack, self.to_device), self._decoder.config.linear_conv_kernel_dim)
        return hidden, PackLayout(cos_sin, tiles, chunks, deepstack)

    def _add_images(self, hidden: Tensor, tokens: Tensor, pixels: dict[str, Any]) -> list[Tensor]:
        """Puts them in the places of their token, and returns what later layers get of them."""
        with self.policy.autocast():
            seen = self.policy.model.base_model.get_image_features(**pixels, return_dict=True)
        places = (tokens == self.policy.model.config.image_token_id)[:, None]
        hidden.masked_scatter_(places, torch.cat(list(seen.pooler_output)).to(hidden.dtype))
        deepstack = seen.get("deepstack_features", ())
        return [torch.zeros_like(hidden).masked_scatter_(places, one.to(hidden.dtype)) for one in deepstack]

    def _cos_sin(self, positions: Tensor, kind: str | None) -> Tensor:
        in_fp32 = self._head.new_empty(0, dtype=torch.float32)
        if hasattr(self._decoder.rotary_emb, "mrope_section"):  # A model without its tower is given only one row.
            positions = positions.expand(3, 1, -1)
        cos, sin = self._decoder.rotary_emb(in_fp32, positions, *[kind] if kind else [])
        half = cos.shape[-1] // 2
        return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
