"""A decoding step's inputs over a paged cache, and plain attention over them."""

import random
from typing import NamedTuple

import torch

PAGE = 16


class Batch(NamedTuple):
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    pages: torch.Tensor
    lengths: torch.Tensor


def paged_batch(groups, heads, device, dtype):
    """Each group is a prompt's length and its answers' lengths. They share the prompt's full pages."""
    lengths = [prompt + answer for prompt, answers in groups for answer in answers]
    count = sum(length // PAGE + 1 for length in lengths) + 1
    free = random.Random(0).sample(range(1, count), count - 1)
    rows = []
    for prompt, answers in groups:
        shared = [free.pop() for _ in range(prompt // PAGE)]
        rows += [shared + [free.pop() for _ in range(-(-(prompt + x) // PAGE) - len(shared))] for x in answers]
    # Beyond a sequence's length, its row of the table holds what an earlier sequence left there.
    longest = max(rows, key=len)
    pages = [row + longest[len(row) :] for row in rows]
    torch.manual_seed(0)
    cache = torch.randn(count, PAGE, heads.keys, 2 * heads.size, device=device, dtype=dtype)
    queries = torch.randn(len(rows), heads.queries, heads.size, device=device, dtype=dtype)
    tables = (torch.tensor(x, device=device, dtype=torch.int32) for x in (pages, lengths))
    return Batch(queries, *cache.split(heads.size, -1), *tables)


def decoding_error(batch):
    """How the kernels shared the pages, and the largest relative error of any sequence."""
    from flash.engine.kernels import cascade_attention

    out = torch.full_like(batch.queries, torch.nan)
    errors = []
    sharing = cascade_attention.find_sharing(batch.pages, batch.lengths, batch.queries, batch.keys)
    cascade_attention.attend(*batch, sharing, 0.2, out)
    assert out.isfinite().all()
    for query, pages, length, found in zip(batch.queries, batch.pages, batch.lengths.tolist(), out, strict=True):
        if length:
            k, v = (x[pages].flatten(0, 1)[:length].transpose(0, 1).float() for x in (batch.keys, batch.values))
            weights = (query.float().view(len(k), -1, k.shape[2]) @ k.mT * 0.2).softmax(-1)
            expected = (weights @ v).flatten(0, 1)
            errors.append(((found - expected).norm() / expected.norm()).item())
    return sharing, max(errors)
