"""Our cascade attention as an attention backend of vLLM's. `patches.install_decoding_kernels` registers it."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from flash.engine.kernels import cascade_attention

# With fewer, attention is a small part of a step, and vLLM's kernel spreads it better over the GPU.
FEWEST_SEQUENCES = 24


class CascadeAttention(FlashAttentionImpl):
    """A decoding step reads a group's prompt once."""

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: Any,
        output: Tensor,
        **rest: Any,
    ) -> Tensor:
        if metadata is None or metadata.max_query_len > 1 or metadata.num_actual_tokens < FEWEST_SEQUENCES:
            return super().forward(layer, query, key, value, kv_cache, metadata, output, **rest)
        count = metadata.num_actual_tokens
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        query = query[:count]
        block_table = metadata.block_table[:count]
        seq_lens = metadata.seq_lens[:count]
        # The first layer works it out for all, each time: a CUDA graph must hold this work too.
        if vars(metadata).setdefault("first_layer", self) is self:
            metadata.sharing = cascade_attention.find_sharing(block_table, seq_lens, query, keys)
        cascade_attention.attend(query, keys, values, block_table, seq_lens, metadata.sharing, self.scale, output)
        return output


class CascadeAttentionBackend(FlashAttentionBackend):
    """vLLM's FlashAttention backend, but for its decoding steps."""

    @staticmethod
    def get_impl_cls() -> type[CascadeAttention]:
        return CascadeAttention
