"""Ouro: Llama's layers with a norm after each half too, and the whole stack run `total_ut_steps` times."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from flash.chat.looped_configs import OuroConfig
from flash.engine.model.looped.base import LoopedBody, LoopedModel


class _Layer(LlamaDecoderLayer):
    def __init__(self, config: OuroConfig, number: int) -> None:
        super().__init__(config, number)
        self.input_layernorm_2 = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **rest: Any) -> Tensor:
        attended, _ = self.self_attn(self.input_layernorm(hidden), attention_mask=attention_mask, **rest)
        hidden = hidden + self.input_layernorm_2(attended)
        return hidden + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(hidden)))


class _Body(LoopedBody):
    def __init__(self, config: OuroConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(config, number) for number in range(config.num_hidden_layers))
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)  # Kept for exports. No token leaves early here.

    def loops(self, tokens: Tensor, positions: Tensor, latent: Any, every: bool, **to_layers: Any) -> Iterator[Tensor]:
        hidden = self.embed_tokens(tokens)
        rotation = self.rotary_emb(hidden, positions)
        for left in reversed(range(self.config.total_ut_steps)):
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=rotation, **to_layers)
            hidden = self.norm(hidden)
            if every or not left:
                yield hidden


class OuroForCausalLM(LoopedModel):
    """Ouro with its head."""

    config_class = OuroConfig
    base_model_prefix = "model"
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.model = _Body(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
