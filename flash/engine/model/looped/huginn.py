"""Huginn: a prelude, a core that refines a random latent `mean_recurrence` times, and a coda that reads it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from flash.chat.looped_configs import HuginnConfig
from flash.engine.model.looped.base import LoopedBody, LoopedModel

LATENT_DEVIATION = 0.4**0.5
_PAGE = 64


def starting_latent(seeds: Any, positions: np.ndarray, width: int) -> Tensor:
    """It depends on nothing but the seed and the position, so a token has the same in any pack or batch."""
    pairs = zip(np.broadcast_to(seeds, positions.shape).ravel().tolist(), positions.ravel().tolist(), strict=True)
    rows = [_page(seed, position // _PAGE, width)[position % _PAGE] for seed, position in pairs]
    return torch.from_numpy(np.stack(rows)).view(*positions.shape, width)


@lru_cache(maxsize=128)
def _page(seed: int, number: int, width: int) -> np.ndarray:
    rng = np.random.default_rng([seed, number])
    values = rng.standard_normal((_PAGE, width), dtype=np.float32)
    while (far := np.abs(values) > 3).any():
        values[far] = rng.standard_normal(far.sum(), dtype=np.float32)
    return values * np.float32(LATENT_DEVIATION)


class _Attention(nn.Module):
    is_causal = True

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.config = config
        self.size = config.n_embd // config.n_heads
        self.Wqkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)
        self.proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, config.n_heads, self.size)) if config.qk_bias else None

    def forward(
        self, hidden: Tensor, freqs_cis: Tensor, attention_mask: Tensor | None, past_key_values: Any, **rest: Any
    ) -> Tensor:
        query, key, value = self.Wqkv(hidden).unflatten(-1, (3, -1, self.size)).unbind(2)
        if self.qk_bias is not None:
            query = query + self.qk_bias[0]
            key = key + self.qk_bias[1]
        query, key, value = (x.transpose(1, 2) for x in (_rope(query, freqs_cis), _rope(key, freqs_cis), value))
        if past_key_values is not None:
            key, value = past_key_values.update(key, value)
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        return self.proj(attend(self, query, key, value, attention_mask, scaling=self.size**-0.5, **rest)[0].flatten(2))


def _rope(heads: Tensor, freqs_cis: Tensor) -> Tensor:
    """Each two neighbours are one complex number."""
    pairs = torch.view_as_complex(heads.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * freqs_cis).flatten(-2).to(heads.dtype)


class _Layer(GradientCheckpointingLayer):
    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        width = config.n_embd
        inner = config.intermediate_size
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (LlamaRMSNorm(width, config.norm_eps) for _ in range(4))
        self.attn = _Attention(config)
        self.mlp = nn.ModuleDict({"fc": nn.Linear(width, 2 * inner, False), "proj": nn.Linear(inner, width, False)})

    def forward(self, hidden: Tensor, **to_attention: Any) -> Tensor:
        hidden = self.norm_2(hidden + self.attn(self.norm_1(hidden), **to_attention))
        gate, up = self.mlp["fc"](self.norm_3(hidden)).chunk(2, dim=-1)
        return self.norm_4(hidden + self.mlp["proj"](silu(gate) * up))


class _Body(LoopedBody):
    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.prelude = nn.ModuleList(_Layer(config) for _ in range(config.n_layers_in_prelude))
        self.adapter = nn.Linear(2 * config.n_embd, config.n_embd, bias=config.bias)
        self.core_block = nn.ModuleList(_Layer(config) for _ in range(config.n_layers_in_recurrent_block))
        self.coda = nn.ModuleList(_Layer(config) for _ in range(config.n_layers_in_coda))
        self.ln_f = LlamaRMSNorm(config.n_embd, config.norm_eps)

    def loops(self, tokens: Tensor, positions: Tensor, latent: Any, every: bool, **to_layers: Any) -> Iterator[Tensor]:
        config = self.config
        size = config.n_embd // config.n_heads
        angles = positions[..., None, None] * config.rope_base ** -(torch.arange(0, size, 2).to(tokens.device) / size)
        freqs_cis = torch.polar(torch.ones_like(angles), angles)

        def through(layers: nn.ModuleList, hidden: Tensor) -> Tensor:
            for layer in layers:
                hidden = layer(hidden, freqs_cis=freqs_cis, **to_layers)
            return hidden

        read = through(self.prelude, self.wte(tokens) * config.n_embd**0.5)
        state = starting_latent(latent, positions.cpu().numpy(), config.n_embd).to(read)
        for left in reversed(range(config.mean_recurrence)):
            state = through(self.core_block, self.adapter(torch.cat([state, read], dim=-1)))
            if every or not left:
                yield self.ln_f(through(self.coda, self.ln_f(state)))


class RavenForCausalLM(LoopedModel):
    """Huginn, under the name that its config gives."""

    config_class = HuginnConfig
    base_model_prefix = "transformer"
    _tied_weights_keys: ClassVar = {"lm_head.weight": "transformer.wte.weight"}
    _keys_to_ignore_on_load_unexpected: ClassVar = ["freqs_cis"]

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__(config)
        self.transformer = _Body(config)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.transformer.wte
