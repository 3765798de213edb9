"""Attention over a tree pack: each segment attends to its own path, causally, with their ends aligned.

That is what a variable-length flash kernel computes, so no mask is built and a pack can have any length.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "tree"
SOFTCAP_QUERIES = 512


class Tree(NamedTuple):
    """A Pack's layout, as tensors."""

    paths: Tensor
    segment_bounds: Tensor
    path_bounds: Tensor
    longest: Tensor
    """The longest segment and path. A CPU tensor, because a compiled layer would specialise on plain numbers."""
    reach: Tensor | None = None
    """For each token, the last position that it attends to, where that is not always its own."""


def install(model: Any) -> None:
    """For the text model only. Without a tree it then runs as with transformers' own attention."""
    model.config.get_text_config()._attn_implementation = IMPLEMENTATION


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree: Tree | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    scale = rest.get("scaling") or query.shape[-1] ** -0.5
    window = rest.get("sliding_window")
    softcap = rest.get("softcap")
    if tree is None:  # The unpacked forward and the transformers sampler run the same model.
        if softcap:  # transformers' function would ignore it.
            return _softcapped(query, key, value, attention_mask, scale, softcap).transpose(1, 2).contiguous(), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **rest)
    # Normalisation under autocast can leave queries and keys in fp32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    has_kernel = query.shape[-1] == value.shape[-1] <= 256 and not softcap and tree.reach is None
    if query.is_cuda and query.dtype == torch.bfloat16 and has_kernel:
        layout = (tree.paths, tree.segment_bounds, tree.path_bounds, tree.longest)
        return _flash(query, key, value, *layout, scale, window)[0][None], None
    return _segment_by_segment(query, key, value, tree, scale, window, softcap)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def _segment_by_segment(
    query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    def attend(q: Tensor, path: Tensor, reach: Tensor | None) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, key.index_select(0, path), value.index_select(0, path)))
        mask = None
        if len(path) > min(q.shape[2], window or len(path)) or reach is not None:
            mask = _visible(q.shape[2], len(path), q.device, window, reach)
        if softcap:
            return _softcapped(q, k, v, mask, scale, softcap)[0].transpose(0, 1)
        if q.is_cuda:  # With a mask, only the kernel that holds all scores takes fewer heads of keys than of queries.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        return output[0].transpose(0, 1)

    sizes = tree.segment_bounds.diff().tolist()
    reaches = [None] * len(sizes) if tree.reach is None else tree.reach.split(sizes)
    segments = zip(query.split(sizes), tree.paths.split(tree.path_bounds.diff().tolist()), reaches, strict=True)
    # On a GPU, the copies of the paths are made again for the backward pass, as the plan counts them.
    return torch.cat([checkpoint(attend, *x, use_reentrant=False) if query.is_cuda else attend(*x) for x in segments])


def _visible(
    queries: int, keys: int, device: torch.device, window: int | None = None, reach: Tensor | None = None
) -> Tensor:
    places = torch.arange(keys, device=device)
    own = places[keys - queries :, None]
    return (places <= (own if reach is None else reach[:, None])) & (places > own - (window or keys))


def _softcapped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float) -> Tensor:
    """Gemma 2's scores pass through a tanh, which no kernel of torch's does. Few of them are held at a time."""

    def attend(q: Tensor, seen: Tensor) -> Tensor:
        scores = (q.unflatten(1, (key.shape[1], -1)) @ key[:, :, None].mT).float().mul(scale / softcap).tanh() * softcap
        probs = scores.masked_fill(~seen.unsqueeze(-3), torch.finfo(scores.dtype).min).softmax(-1)
        return (probs.to(value.dtype) @ value[:, :, None]).flatten(1, 2)

    mask = _visible(query.shape[2], key.shape[2], query.device) if mask is None else mask
    blocks = zip(query.split(SOFTCAP_QUERIES, dim=2), mask.split(SOFTCAP_QUERIES, dim=-2), strict=True)
    return torch.cat([checkpoint(attend, *block, use_reentrant=False) for block in blocks], dim=2)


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
    window: int | None,
) -> tuple[Tensor, Tensor]:
    keys = key.index_select(0, paths)
    values = value.index_select(0, paths)
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query, keys, values, segment_bounds, path_bounds, *longest.tolist(), 0.0, True, False, **_options(scale, window)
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
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    keys = key.index_select(0, paths)
    values = value.index_select(0, paths)
    layout = (segment_bounds, path_bounds, *longest.tolist())
    no_dropout = (query.new_empty(2, dtype=torch.uint64), query.new_empty(0))
    dq, *dk_dv = torch.ops.aten._flash_attention_backward(
        gradient, query, keys, values, output, logsumexp, *layout, 0.0, True, *no_dropout, **_options(scale, window)
    )
    if len(paths) > len(key):  # Otherwise nothing is shared, and the paths are the pack itself.
        sums = (torch.zeros_like(key, dtype=torch.float32).index_add_(0, paths, x.float()) for x in dk_dv)
        dk_dv = [total.to(key.dtype) for total in sums]
    return dq, dk_dv[0], dk_dv[1]


def _options(scale: float, window: int | None) -> dict[str, Any]:
    return {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


@_flash.register_fake
def _flash_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_flash_backward.register_fake
def _flash_backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x) for x in arguments[3:6])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_flash_backward(gradient.contiguous(), *ctx.saved_tensors, ctx.scale, ctx.window), *[None] * 6


_flash.register_autograd(_backward, setup_context=_save_for_backward)
