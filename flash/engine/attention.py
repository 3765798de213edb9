"""Attention over a tree pack: each segment attends to its own path, causally, with their ends aligned.

That is what a variable-length flash kernel computes, so no mask is built and a pack can have any length.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "tree"


class Tree(NamedTuple):
    """A Pack's layout, as tensors."""

    paths: Tensor
    segment_bounds: Tensor
    path_bounds: Tensor
    longest: Tensor
    """The longest segment and path. A CPU tensor, because a compiled layer would specialise on plain numbers."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, tree: Tree | None = None, **rest: Any
) -> tuple[Tensor, None]:
    if tree is None:  # The reference path and the transformers sampler run the same model.
        return sdpa_attention_forward(module, query, key, value, mask, **rest)
    # Normalisation under autocast can leave queries and keys in fp32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    if query.is_cuda and query.dtype == torch.bfloat16:
        return _flash(query, key, value, *tree, rest["scaling"])[0][None], None
    return _segment_by_segment(query, key, value, tree, rest["scaling"])[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def _segment_by_segment(query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float) -> Tensor:
    path_lengths = tree.path_bounds.diff().tolist()
    queries = query.split(tree.segment_bounds.diff().tolist())
    keys, values = (x.index_select(0, tree.paths).split(path_lengths) for x in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        prefix = len(k) - len(q)
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(prefix) if prefix else None
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=not prefix, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


# An operator of our own around torch's kernel: the copies of the paths are made again in the backward pass instead
# of being kept for every layer, and a prefix's gradient is summed over its branches in fp32.
@torch.library.custom_op("flash::tree_attention", mutates_args=())
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    paths: Tensor,
    segment_bounds: Tensor,
    path_bounds: Tensor,
    longest: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    keys, values = key.index_select(0, paths), value.index_select(0, paths)
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query, keys, values, segment_bounds, path_bounds, *longest.tolist(), 0.0, True, False, scale=scale
    )
    return output, logsumexp


@torch.library.custom_op("flash::tree_attention_backward", mutates_args=())
def _flash_backward(
    gradient: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    paths: Tensor,
    segment_bounds: Tensor,
    path_bounds: Tensor,
    longest: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = key.index_select(0, paths), value.index_select(0, paths)
    layout = (segment_bounds, path_bounds, *longest.tolist())
    no_dropout = (query.new_empty(2, dtype=torch.uint64), query.new_empty(0))
    to_query, *to_paths = torch.ops.aten._flash_attention_backward(
        gradient, query, keys, values, output, logsumexp, *layout, 0.0, True, *no_dropout, scale=scale
    )
    if len(paths) > len(key):  # Otherwise nothing is shared, and the paths are the pack itself.
        sums = (torch.zeros_like(key, dtype=torch.float32).index_add_(0, paths, x.float()) for x in to_paths)
        to_paths = [total.to(key.dtype) for total in sums]
    return to_query, to_paths[0], to_paths[1]


@_flash.register_fake
def _flash_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_flash_backward.register_fake
def _flash_backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x) for x in arguments[3:6])


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_flash_backward(gradient.contiguous(), *ctx.saved_tensors, ctx.scale), None, None, None, None, None


_flash.register_autograd(_differentiate, setup_context=_keep_for_backward)
