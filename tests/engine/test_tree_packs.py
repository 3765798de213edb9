"""Tree packs give the loss and gradients of one sequence at a time."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flash.core.sample import Sample
from flash.engine.forward.packed import PackedForward
from flash.engine.forward.unpacked import UnpackedForward
from flash.engine.logprobs import reverse_kl, token_logprobs
from flash.engine.packing import make_packs
from tests.support.models.sample_trees import (
    GROUPS,
    LeakyForward,
    accumulate_gradients,
    group,
    loss_and_gradients,
    oracle,
    random_forest,
    worst_error,
)
from tests.support.models.tiny import plan, trained_policy, write_model

TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def policy(tiny_model):
    return trained_policy(tiny_model)


def assert_agree(forward, samples, temperature=1.0):
    loss, gradients = loss_and_gradients(forward, samples, temperature)
    reference = loss_and_gradients(UnpackedForward(forward.policy, plan()), samples, temperature)
    for expected_loss, expected in (reference, oracle(forward.policy, samples, temperature)):
        assert loss == pytest.approx(expected_loss, rel=TOLERANCE)
        assert worst_error(gradients, expected) < TOLERANCE


@pytest.mark.parametrize("sizes", GROUPS, ids=str)
def test_a_group_agrees_with_the_reference(policy, sizes):
    assert_agree(PackedForward(policy, plan()), group(*sizes))


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_agree_with_the_reference(policy, seed):
    forward = PackedForward(policy, plan(pack_tokens=[16, 64, 512][seed % 3], recompute=seed % 4 == 0))
    assert_agree(forward, random_forest(seed), temperature=[1.0, 0.6][seed % 2])


@pytest.mark.parametrize("sizes", [sizes for sizes in GROUPS if sizes[1] > 1], ids=str)
def test_a_leaking_mask_fails_the_check(policy, sizes):
    samples = group(*sizes)
    loss, gradients = loss_and_gradients(LeakyForward(policy, plan()), samples)
    expected_loss, expected = oracle(policy, samples)
    assert loss != pytest.approx(expected_loss, rel=TOLERANCE)
    assert worst_error(gradients, expected) > 1000 * TOLERANCE


def test_samples_without_weight_are_skipped_but_counted(policy):
    silent = [replace(sample, weights=[0.0] * 4) for sample in group(24, 6, 4, seed=1)]
    assert_agree(PackedForward(policy, plan()), group(24, 2, 4) + silent)
    loss = accumulate_gradients(PackedForward(policy, plan()), silent)
    policy.model.zero_grad()
    assert loss.value == 0
    assert loss.sampler_gap > 0


def test_scores_and_kl_follow_their_definitions(policy, tmp_path):
    teacher = trained_policy(write_model(tmp_path, seed=5, vocab_size=272))  # The same ids, and more padding.
    samples = random_forest(3)
    ours = PackedForward(policy, plan(64, 8))
    theirs = PackedForward(teacher, plan(64, 8))
    found = zip(samples, token_logprobs(ours, samples, 0.8), reverse_kl(ours, theirs, samples, 0.8), strict=True)
    for sample, logprobs, kl in found:
        rows = torch.tensor(sample.trained) - 1
        tokens = torch.tensor([sample.tokens])
        p, q = ((one.model(tokens).logits[0, rows, :264].detach() / 0.8).log_softmax(-1) for one in (policy, teacher))
        assert logprobs == pytest.approx(p[range(len(rows)), sample.targets].tolist(), abs=1e-4)
        expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
        assert kl == pytest.approx(expected.item(), rel=1e-4)


sequences = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=20)


@given(sequences, st.integers(1, 60))
def test_each_trained_token_is_predicted_from_exactly_its_own_prefix(rows, limit):
    samples = [Sample(row, list(range(1, len(row))), [1.0] * (len(row) - 1)) for row in rows]
    packs = make_packs(samples, limit)
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(samples)))
    for pack in packs:
        seen_from = {}
        for (start, end), (first, last) in zip(pairwise(pack.segment_bounds), pairwise(pack.path_bounds), strict=True):
            for place in range(start, end):
                seen_from[place] = pack.tokens[pack.paths[first : last - (end - 1 - place)]].tolist()
                assert pack.positions[place] == len(seen_from[place]) - 1
        wanted = [samples[member].tokens[:index] for member in pack.members for index in samples[member].trained]
        assert [seen_from[place] for place in pack.predictors] == wanted
        assert len(pack.tokens) <= limit or len(pack.members) == 1
        assert len({tuple(prefix) for prefix in seen_from.values()}) == len(pack.tokens), "a prefix stands twice"


def test_packs_close_between_long_prompts_but_fill_up_across_short_ones():
    long = [sample for seed in range(6) for sample in group(1536, 8, 128, seed)]
    assert [len(pack.members) for pack in make_packs(long, 8192)] == [24, 24]
    short = [sample for seed in range(4) for sample in group(128, 8, 512, seed)]
    assert all(len(pack.tokens) > 7600 for pack in make_packs(short, 8192)[:-1])
