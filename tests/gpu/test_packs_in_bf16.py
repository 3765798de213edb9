"""Against fp32, tree packs in bf16 err at most twice as much as the reference path in bf16."""

import pytest
import torch

from flash.engine.forward.packed import PackedForward
from flash.engine.forward.selection import make_forward
from flash.engine.forward.unpacked import UnpackedForward
from flash.engine.logprobs import token_logprobs
from tests.support.models.sample_trees import (
    GROUPS,
    LeakyForward,
    group,
    loss_and_gradients,
    random_forest,
    worst_error,
)
from tests.support.models.tiny import plan, trained_policy

CASES = {str(sizes): group(*sizes) for sizes in GROUPS} | {f"forest {seed}": random_forest(seed) for seed in range(6)}
MODES = {"eager": {}, "compiled": {"compile": True}, "compiled, recomputed": {"compile": True, "recompute": True}}


@pytest.fixture(scope="module")
def exact(small_model):
    return UnpackedForward(trained_policy(small_model, "cuda", torch.float32), plan())


@pytest.fixture(scope="module")
def policy(small_model):
    return trained_policy(small_model, "cuda")


@pytest.fixture(scope="module")
def fusable(small_model):
    return trained_policy(small_model, "cuda")


def errors(forward, exact, samples):
    """The error of the log-probs, which the loss sums, and that of the worst gradient."""
    ours, wanted = (torch.tensor([x for row in token_logprobs(f, samples) for x in row]) for f in (forward, exact))
    gradients = (loss_and_gradients(f, samples)[1] for f in (forward, exact))
    return ((ours - wanted).norm() / wanted.norm()).item(), worst_error(*gradients)


def error_ratios(forward, exact, samples):
    packed, reference = (errors(f, exact, samples) for f in (forward, UnpackedForward(forward.policy, plan())))
    print(f"log-probs {packed[0]:.2e} against {reference[0]:.2e}, gradients {packed[1]:.2e} against {reference[1]:.2e}")
    return [ours / theirs for ours, theirs in zip(packed, reference, strict=True)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", MODES)
def test_error_is_at_most_twice_the_reference_paths(policy, exact, mode, case):
    assert all(ratio <= 2 for ratio in error_ratios(PackedForward(policy, plan(**MODES[mode])), exact, CASES[case]))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_fused_layers_err_at_most_twice_as_much_too(fusable, exact, recompute, case):
    forward = make_forward(fusable, plan(compile=True, recompute=recompute))
    assert type(forward).__name__ == "FusedForward"
    assert all(ratio <= 2 for ratio in error_ratios(forward, exact, CASES[case]))


@pytest.mark.parametrize("sizes", [sizes for sizes in GROUPS if sizes[1] > 1], ids=str)
def test_a_leaking_mask_fails_the_check(policy, exact, sizes):
    assert all(ratio > 2 for ratio in error_ratios(LeakyForward(policy, plan()), exact, group(*sizes)))
