"""What one GPU can show of several: a world of one over NCCL, and two ranks that share the GPU over gloo."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch
from torch.distributed.tensor import DTensor

from flash.core.sample import Sample
from flash.core.states import Reason
from flash.engine.distributed.executor import MultiGpuExecutor
from flash.engine.forward.packed import PackedForward
from flash.engine.forward.unpacked import UnpackedForward
from flash.engine.sampling.base import SampleRequest
from flash.engine.sampling.vllm.sampler import VllmSampler
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from tests.support.harness.command import write_rows
from tests.support.harness.scripted import generate
from tests.support.harness.tasks import write_files
from tests.support.harness.torchrun import lay_out, on_ranks
from tests.support.models.sample_trees import (
    accumulate_gradients,
    group,
    loss_and_gradients,
    random_forest,
    take_gradients,
    worst_error,
)
from tests.support.models.tiny import END, plan, trained_policy

WORK = {"many packs": random_forest(0) + group(256, 32, 8), "an empty rank": group(24, 1, 8)}
PATHS = {
    "tree": (PackedForward, plan(384)),
    "tree, compiled and recomputed": (PackedForward, plan(384, compile=True, recompute=True)),
    "reference, recomputed": (UnpackedForward, plan(recompute=True)),
}
# One prompt, long enough to be cached, more often than one rank keeps it to itself.
REQUESTS = [SampleRequest(group(100, 1, 1)[0].tokens, 20, 0.6, seed) for seed in range(32)]
GAME = """
class Game:
    dataset = [{"input": f"item {number}"} for number in range(12)]

    def score_response(self, example, text):
        return sum(map(ord, text)) % 5

def load_environment():
    return Game()
"""


def load(model, executor):
    return trained_policy(model, "cuda", at=executor.loads_at)


def gradients(ranks, model):
    found = {}
    for sharded in (False, True):
        executor = ranks.make(MultiGpuExecutor, ranks, "cuda", sharded)
        policy = executor.load(load, model, executor)
        for (path, (kind, its_plan)), name in product(PATHS.items(), WORK):
            accumulate_gradients(executor.make(kind, policy, its_plan), WORK[name], 1.0, executor)
            found[sharded, path, name] = take_gradients(policy)
    return found


def gather_plainly(weight):
    """DTensor's own gather is a coalesced one, in which gloo crashes on a GPU's tensors."""
    whole = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    torch.distributed.all_gather_into_tensor(whole, weight.to_local(), weight.device_mesh.get_group())
    return whole


def split_over_gloo():
    """NCCL refuses two ranks on one GPU. gloo takes them, but cannot be captured in CUDA graphs."""
    os.environ |= {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    import vllm
    from vllm.platforms import current_platform

    current_platform.dist_backend = "gloo"
    vllm.LLM = partial(vllm.LLM, enforce_eager=True)
    DTensor.full_tensor = gather_plainly


def sharded_sampling(ranks, model, its_plan):
    """The sampler's gap before and after an update, that of stale samples, and the gradients in between."""
    if ranks.size > 1:
        ranks.run(split_over_gloo)
    executor = ranks.make(MultiGpuExecutor, ranks, "cuda", True)
    policy = executor.load(load, model, executor)
    forward = executor.make(PackedForward, policy, its_plan)
    sampler = executor.sampler(policy, VllmSampler, {END}, its_plan, 256, 0, ranks.size)

    def sample():
        torch.rand(1, device="cuda")  # As the loop may, on rank 0 alone.
        completions = generate(sampler, REQUESTS)
        prompt = REQUESTS[0].prompt
        sampler.sleep()
        places = [list(range(len(prompt), len(prompt) + len(one.tokens))) for one in completions]
        pairs = zip(completions, places, strict=True)
        return [Sample(prompt + one.tokens, at, [1.0] * len(at), one.logprobs) for one, at in pairs]

    def gap(samples):
        return accumulate_gradients(forward, samples, 0.6, executor).sampler_gap

    old = sample()
    before = gap(old)
    first_gradients = take_gradients(policy)
    with torch.no_grad():
        for name, weight in policy.trainable().items():
            weight *= -1 if "lora_B" in name else 1
    policy.version += 1
    return before, gap(sample()), gap(old), old, first_gradients


def silent():
    return Reporter(lambda _: None)


def attempt(ranks, workspace, sharded):
    events = []
    reporter = ranks.make(silent)
    reporter.send = events.append
    executor = ranks.make(MultiGpuExecutor, ranks, "cuda", sharded)
    return run_attempt(workspace, "cuda", reporter, lambda: False, executor), events


def workspace_for(folder, model, algorithm):
    write_files(folder, {"game/environment.py": GAME})
    rows = write_rows(folder / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(12)])
    train = {"max_steps": 3, "eval_examples": 4, "learning_rate": 0.003}
    environment = {"dataset": str(rows)}
    if algorithm == "grpo":
        train |= {"prompts_per_step": 4, "group_size": 4, "max_completion_tokens": 8}
        environment = {"id": str(folder / "game")}
    tables = {"model": str(model), "algorithm": algorithm, "environment": environment, "train": train}
    return lay_out(folder / algorithm, tables)


@pytest.fixture(scope="module")
def launches(small_model, tmp_path_factory):
    """Side by side, since each mostly waits for imports and compilers."""
    grpo, sft = (workspace_for(tmp_path_factory.mktemp(name), small_model, name) for name in ("grpo", "sft"))
    launch = partial(on_ranks, seconds=150)
    with ThreadPoolExecutor(4) as pool:
        return {
            "gradients": pool.submit(launch, 2, gradients, small_model),
            "split": pool.submit(launch, 2, sharded_sampling, small_model, plan()),
            "grpo on two copies": pool.submit(launch, 2, attempt, grpo, False),
            "sharded sft over NCCL": pool.submit(launch, 1, attempt, sft, True, backend="nccl"),
        }


@pytest.fixture(scope="module")
def error_ratio(small_model):
    """Against fp32, the error of some gradients over that of one rank's reference path in bf16."""
    exact, plain = (UnpackedForward(trained_policy(small_model, "cuda", x), plan()) for x in (torch.float32, None))

    def ratio(found, samples, temperature=1.0):
        wanted, usual = (loss_and_gradients(forward, samples, temperature)[1] for forward in (exact, plain))
        return worst_error(found, wanted) / worst_error(usual, wanted)

    return ratio


def check_sampling(result, error_ratio):
    before, after, stale, samples, found = result
    ratio = error_ratio(found, samples, 0.6)
    print(f"gap {before:.4f} before the update, {after:.4f} after, {stale:.4f} stale; gradient error ratio {ratio:.2f}")
    assert max(before, after) < 0.05
    assert stale > 10 * after
    assert len({tuple(sample.tokens) for sample in samples}) > len(samples) / 2
    assert ratio <= 2


def test_two_ranks_err_at_most_twice_as_much_as_one(launches, error_ratio):
    ratios = {case: error_ratio(found, WORK[case[2]]) for case, found in launches["gradients"].result().items()}
    print(f"worst ratio {max(ratios.values()):.2f} in {len(ratios)} cases")
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("name", ["grpo on two copies", "sharded sft over NCCL"])
def test_a_whole_attempt(launches, name):
    reason, events = launches[name].result()
    steps = [event.metrics for event in events if event.kind == "stepped"]
    print([(step["grad_norm"], step.get("sampler_gap")) for step in steps])
    assert (reason, len(steps)) == (Reason.COMPLETED, 3)
    assert all(step["grad_norm"] > 0 and step.get("sampler_gap", 0) < 0.05 for step in steps)
    assert [event.verdict.cases for event in events if event.kind == "judged"] == [4]


def test_a_sampler_split_over_two_ranks_follows_the_adapter(launches, error_ratio):
    check_sampling(launches["split"].result(), error_ratio)


def test_sharded_weights_wake_a_sleeping_sampler_over_nccl(small_model, error_ratio):
    # By itself, because vLLM takes it for an error when the GPU has less free after a sleep than before.
    its_plan = plan(compile=True, recompute=True, sleep=True)
    check_sampling(on_ranks(1, sharded_sampling, small_model, its_plan, backend="nccl", seconds=120), error_ratio)
