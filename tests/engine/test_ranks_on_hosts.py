"""Ranks on two hosts compute what one rank does. Add -s for the errors."""

from itertools import product

import pytest

from flash.engine.distributed.executor import ONE_PROCESS, MultiGpuExecutor
from flash.engine.forward.selection import make_forward
from flash.engine.sampling.transformers_sampler import TransformersSampler
from tests.engine.test_ranks import MODES, PATHS, REQUESTS, TOLERANCE, WORK, load, models  # noqa: F401
from tests.support.harness.hosts import hosts
from tests.support.harness.scripted import generate_with_pauses
from tests.support.harness.torchrun import on_ranks
from tests.support.models.sample_trees import accumulate_gradients, take_gradients, worst_error
from tests.support.models.tiny import END, plan

pytestmark = pytest.mark.network


def compute(executor, folder):
    found = {}
    for path, (family, recompute) in PATHS.items():
        policy = executor.load(load, folder / family, executor)
        forward = executor.make(make_forward, policy, plan(96, 16, recompute))
        for name, samples in WORK.items():
            found[path, name] = accumulate_gradients(forward, samples, 0.8, executor), take_gradients(policy)
    sampler = executor.sampler(policy, TransformersSampler, {END}, 4096)
    found["tokens"] = [one.tokens for one in generate_with_pauses(sampler, REQUESTS, every=3)[0]]
    return found


def job(ranks, folder):
    assert ranks.nodes == 2
    executors = {mode: ranks.make(MultiGpuExecutor, ranks, "cpu", sharded) for mode, sharded in MODES.items()}
    return {mode: compute(executor, folder) for mode, executor in executors.items()}


@pytest.mark.parametrize("count", [2, 4])
def test_gradients_and_samples_are_one_ranks(models, count):  # noqa: F811
    one = compute(ONE_PROCESS, models)
    with hosts(2) as two:
        several = on_ranks(count, job, models, hosts=two)
    for mode, found in several.items():
        errors = {case: worst_error(found[case][1], one[case][1]) for case in product(PATHS, WORK)}
        print(
            f"{count} ranks on 2 hosts, {mode}: worst relative error {max(errors.values()):.1e} in {len(errors)} cases"
        )
        assert max(errors.values()) < TOLERANCE, errors
        assert all(found[case][0] == pytest.approx(one[case][0], rel=TOLERANCE) for case in errors)
        assert found["tokens"] == one["tokens"]
