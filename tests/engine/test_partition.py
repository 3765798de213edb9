"""However Samples are partitioned among ranks, each is run once, and no rank idles that could have worked."""

import random

from hypothesis import given
from hypothesis import strategies as st

from flash.engine.distributed.partition import partition
from flash.engine.packing import make_packs
from tests.support.models.sample_trees import group, random_forest

RANKS = st.sampled_from([2, 4, 8])


def tokens_of(samples, pack, limit):
    """The size of what must be a single pack."""
    (laid_out,) = make_packs([samples[index] for index in pack], limit)
    return len(laid_out.tokens)


@given(st.lists(st.integers(0, 999), max_size=4), RANKS, st.none() | st.integers(8, 400))
def test_ranks_get_equally_many_packs_that_hold_each_sample_once(seeds, ranks, limit):
    samples = [sample for seed in seeds for sample in random_forest(seed)]
    by_rank = partition(samples, ranks, limit)
    packs = [pack for own in by_rank for pack in own]
    assert len(by_rank) == ranks
    assert len({len(own) for own in by_rank}) == 1
    assert sorted(index for pack in packs for index in pack) == list(range(len(samples)))
    if limit is None or not all(packs):
        assert all(len(pack) <= 1 for pack in packs), "a rank idles while another's pack could be split"
    assert packs.count([]) < ranks
    if limit and samples:
        sizes = [[tokens_of(samples, pack, limit) if pack else 0 for pack in own] for own in by_rank]
        assert len(by_rank[0]) <= -(-len(make_packs(samples, limit)) // ranks)
        assert max(map(sum, sizes)) - min(map(sum, sizes)) <= max(map(max, sizes))


@given(st.integers(0, 999), RANKS, st.integers(32, 96))
def test_the_slowest_rank_of_a_grpo_step_does_little_more_than_its_share(seed, ranks, prompts):
    rng = random.Random(seed)
    samples = [one for _ in range(prompts) for one in group(rng.randint(20, 80), 4, rng.randint(5, 40), rng.random())]
    sizes = [[tokens_of(samples, pack, 2048) for pack in own] for own in partition(samples, ranks, 2048)]
    # Sharded ranks wait for each round's largest pack.
    in_step = sum(map(max, zip(*sizes, strict=True)))
    assert in_step < 1.15 * sum(len(pack.tokens) for pack in make_packs(samples, 2048)) / ranks
