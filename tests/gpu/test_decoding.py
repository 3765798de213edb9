import random

import pytest
import torch

from tests.support.models.paged_cache import decoding_error, paged_batch


@pytest.mark.parametrize("sizes", [(32, 8, 128), (9, 3, 64)], ids=str)
@pytest.mark.parametrize("prompts", [3, 40])
def test_decoding_over_shared_pages_gives_plain_attention(sizes, prompts):
    from flash.engine.kernels.attention_tiles import Heads

    rng = random.Random(prompts)
    groups = [(rng.randrange(900), [rng.randrange(1500) for _ in range(rng.randint(1, 11))]) for _ in range(prompts)]
    sharing, error = decoding_error(paged_batch([*groups, (0, [0, 0])], Heads(*sizes), "cuda", torch.bfloat16))
    assert sharing.shared.any()
    assert error < 2**-7  # bf16 rounds the weights and the result, each by at most 2**-8.
