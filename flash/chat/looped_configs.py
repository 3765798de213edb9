"""Configs of looped models. transformers has none, and their makers' code was written for its version 4."""

from typing import Any, ClassVar

from transformers import AutoConfig, LlamaConfig, PreTrainedConfig


class OuroConfig(LlamaConfig):
    """Llama's, with the number of loops."""

    model_type = "ouro"
    total_ut_steps: int = 4


class HuginnConfig(PreTrainedConfig):
    """Under its makers' names, with the published model's values."""

    model_type = "huginn_raven"
    attribute_map: ClassVar = {
        "hidden_size": "n_embd",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "max_position_embeddings": "block_size",
    }
    n_embd: int = 5280
    n_heads: int = 55
    n_layers: int = 8
    block_size: int = 4096
    vocab_size: int = 65536
    intermediate_size: int = 17920
    n_layers_in_prelude: int = 2
    n_layers_in_recurrent_block: int = 4
    n_layers_in_coda: int = 2
    mean_recurrence: int = 32
    norm_eps: float = 1e-6
    rope_base: float | int = 50_000
    qk_bias: bool = True
    bias: bool = False
    tie_embeddings: bool = True

    def __post_init__(self, **others: Any) -> None:
        super().__post_init__(**others | {"tie_word_embeddings": self.tie_embeddings})


# transformers prefers a registered class to the code in a model's repository.
AutoConfig.register(OuroConfig.model_type, OuroConfig)
AutoConfig.register(HuginnConfig.model_type, HuginnConfig)
