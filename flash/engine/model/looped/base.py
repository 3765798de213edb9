"""What looped models share: a KV cache entry for each pass through a layer, and a prediction from each loop."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast


class _LoopedCache:
    """Stands in for the cache. Layers know only their own number, and would overwrite the last loop's keys."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._numbers = count()

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return self._cache.update(keys, values, next(self._numbers))


class LoopedBody(torch.nn.Module):
    """A looped model without its head."""

    config: Any

    def loops(self, tokens: Tensor, positions: Tensor, latent: Any, every: bool, **to_layers: Any) -> Iterator[Tensor]:
        """The states that go to the head after `every` loop, or only after the last."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        latent: Any = 0,
        every_loop: bool = False,
        **rest: Any,
    ) -> BaseModelOutputWithPast:
        """`latent` is a seed, or an array of them for each row or token. `every_loop` adds a dimension after tokens."""
        cache = DynamicCache() if use_cache and past_key_values is None else past_key_values
        if position_ids is None:
            seen = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(seen, seen + input_ids.shape[1], device=input_ids.device)[None]
        like = next(self.parameters()).new_empty(*input_ids.shape, 0)
        rest["attention_mask"] = create_causal_mask(self.config, like, attention_mask, past_key_values=cache)
        rest["past_key_values"] = None if cache is None else _LoopedCache(cache)
        states = list(self.loops(input_ids, position_ids.expand_as(input_ids), latent, every_loop, **rest))
        return BaseModelOutputWithPast(torch.stack(states, dim=2) if every_loop else states[-1], cache)


class LoopedModel(PreTrainedModel, GenerationMixin):
    """A looped model with its head, as transformers' causal LMs."""

    supports_gradient_checkpointing = _supports_sdpa = _supports_attention_backend = True

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **rest: Any,
    ) -> CausalLMOutputWithPast:
        output = self.base_model(input_ids, attention_mask, position_ids, **rest)
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(output.last_hidden_state[:, rows])
        return CausalLMOutputWithPast(logits=logits, past_key_values=output.past_key_values)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # It would have one entry for each layer.
