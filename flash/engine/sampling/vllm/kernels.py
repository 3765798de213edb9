"""Puts two kernels of our own into vLLM's decoding step, for the models that the fused layers cover."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample import sampler

from flash.engine.kernels import cascade_attention
from flash.engine.kernels.cross_entropy import read_logprobs

# With fewer, attention is a small part of a step, and vLLM's kernel spreads it better over the GPU.
FEWEST_SEQUENCES = 24


def install() -> None:
    register_backend(AttentionBackendEnum.FLASH_ATTN, f"{__name__}.{CascadeAttentionBackend.__name__}")
    sampler.compute_topk_scores = _sampled_logprobs


class CascadeAttention(FlashAttentionImpl):
    """A decoding step reads a group's prompt once."""

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        step: Any,
        output: Tensor,
        **rest: Any,
    ) -> Tensor:
        if step is None or step.max_query_len > 1 or step.num_actual_tokens < FEWEST_SEQUENCES:
            return super().forward(layer, query, key, value, cache, step, output, **rest)
        count = step.num_actual_tokens
        (keys, values) = cache.transpose(1, 2).split(self.head_size, dim=-1)
        query = query[:count]
        pages = step.block_table[:count]
        lengths = step.seq_lens[:count]
        # The first layer works it out for all, each time: a CUDA graph must hold this work too.
        if vars(step).setdefault("first_layer", self) is self:
            step.sharing = cascade_attention.find_sharing(pages, lengths, query, keys)
        cascade_attention.attend(query, keys, values, pages, lengths, step.sharing, self.scale, output)
        return output


class CascadeAttentionBackend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[CascadeAttention]:
        return CascadeAttention


def _sampled_logprobs(logits: Tensor, _: int, sampled: Tensor, *__: Any, **___: Any) -> Any:
    """In one pass over the logits. vLLM takes three, to give each token's rank too, which nothing here reads."""
    return LogprobsTensors(sampled[:, None], read_logprobs(logits, sampled)[:, None], sampled)
