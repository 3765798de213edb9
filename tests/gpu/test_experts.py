"""Mixtures of experts on a GPU: the grouped kernels, and the fused block against the model's own."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from flash.engine.backend import Backend
from flash.engine.forward.selection import make_forward
from flash.engine.model.experts import sort_by_expert
from tests.gpu.cut_down import write_cut_down
from tests.support.models.families import write_family
from tests.support.models.grouped_products import kernel_errors
from tests.support.models.sample_trees import accumulate_gradients, group, take_gradients, worst_error
from tests.support.models.tiny import plan, trained_policy

triton = pytest.importorskip("triton")

from flash.engine.forward.fused.experts import Experts  # noqa: E402
from flash.engine.kernels import grouped  # noqa: E402

BLOCKS = {"qwen3_moe": Qwen3MoeSparseMoeBlock, "qwen3_5_moe_text": Qwen3_5MoeSparseMoeBlock}
# Others than the one in use, to compare with it.
TILINGS = [(128, 256, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (64, 256, 64, 4, 3)]


@pytest.mark.parametrize("as_on_hopper", [True, False])
@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(2048, 1536, 4), (72, 136, 20)])
def test_the_kernels_err_by_rounding_alone(monkeypatch, as_on_hopper, inputs, outputs, rank):
    if not as_on_hopper:
        monkeypatch.setattr(grouped, "_is_hopper", lambda _: False)
    errors = kernel_errors([0, 128, 1, 0, 1003, 300, 0], inputs, outputs, rank, torch.bfloat16, "cuda")
    assert max(errors.values()) < 0.005, errors


@pytest.mark.parametrize("family", BLOCKS)
@torch.no_grad()
def test_the_block_equals_the_models_own_and_never_waits(family):
    sizes = {"hidden_size": 1024, "num_experts": 64, "moe_intermediate_size": 256}
    torch.manual_seed(0)
    module = BLOCKS[family](AutoConfig.for_model(family, experts_implementation="eager", **sizes))
    for weight in module.requires_grad_(False).to("cuda", torch.bfloat16).parameters():
        weight.normal_(0, 0.03)
    block = Experts(module, "default")
    x = block.new_input(1000).normal_()
    gradient = torch.randn_like(x)
    with torch.enable_grad():  # In bf16 too, so that it routes alike.
        own = x.clone().requires_grad_()
        expected = module(own[None])[0]
        expected.backward(gradient)
    for mode in ("default", "error"):  # The first pass loads the kernels.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            update, saved = block.forward(x, None)
            dx = block.backward(gradient, saved, None)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    errors = [((a - b).float().norm() / b.float().norm()).item() for a, b in ((update, expected), (dx, own.grad))]
    assert max(errors) < 0.02, errors


def test_unfused_experts_that_get_no_token_get_no_gradient(tmp_path):
    """The sharded trainer's path. For such an expert, `grouped_mm` sums no terms, into memory that it did not clear."""
    write_family(tmp_path, "qwen3_moe", num_experts=8, num_hidden_layers=1)
    x = torch.randn(37, 32, generator=torch.Generator().manual_seed(0))
    chosen = torch.tensor([[1, 4]] * 30 + [[4, 5]] * 7)
    gradients = {}
    for device in ("cpu", "cuda"):
        policy = trained_policy(tmp_path, device)
        experts = policy.model.model.layers[0].mlp.experts
        weights = {name: weight for name, weight in experts.named_parameters() if weight.requires_grad}
        freed = [torch.full((2048,), torch.nan, device=device) for _ in range(1000)]
        del freed
        with policy.autocast():
            y = experts(x.to(device), chosen.to(device), torch.full(chosen.shape, 0.5, device=device))
        y.square().sum().backward()
        gradients[device] = {name: weight.grad.cpu() for name, weight in weights.items()}
    assert len(gradients["cuda"]) == 4
    for name, expected in gradients["cpu"].items():
        found = gradients["cuda"][name]
        assert not found[expected == 0].any(), name
        assert (found - expected).norm() < 0.05 * expected.norm(), name


def test_graphs_follow_the_routing(tmp_path):
    write_cut_down(tmp_path, "mixtral")
    plans = (replace(plan(compile=True), graph_tokens=tokens) for tokens in (512, 0))
    backends = [Backend(make_forward(trained_policy(tmp_path, "cuda"), one)) for one in plans]
    errors = []
    for seed in range(4):
        for backend in backends:
            accumulate_gradients(backend.model, group(400, 8, 12, seed))
        errors.append(worst_error(*(take_gradients(backend.policy) for backend in backends)))
    assert backends[0].model.runner.replays == 3
    assert max(errors) < 0.15, errors  # Other roundings send a few tokens to other experts.


def test_the_products_with_an_adapter_keep_up_with_torchs_without():
    """At the sizes of Qwen3-30B-A3B. It prints what a choice of tilings needs."""
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    milliseconds = partial(triton.testing.do_bench, warmup=5, rep=30, return_mode="median")
    _, tokens, bounds = sort_by_expert(torch.rand(12_288, 128, device="cuda").topk(8).indices, 128)
    weights = torch.rand(len(tokens), device="cuda")
    gate_up = random(128, 1536, 2048)
    down = random(128, 2048, 768)
    cases = {
        "gate_up": (gate_up.mT, tokens),
        "down": (down.mT, None),
        "d_down": (down, tokens),
        "d_gate_up": (gate_up, None),
    }
    ratios = []
    for name, (matrices, rows) in cases.items():
        _, inputs, outputs = matrices.shape
        x = random(len(tokens) if rows is None else 12_288, inputs)
        shrink = partial(grouped.shrink, x, rows, random(128, 4, inputs), bounds, 2.0)
        term = grouped.LowRank(shrink(), random(128, 4, outputs))
        da = torch.zeros(128, 4, inputs, device="cuda")
        calls = {
            "plain": partial(grouped.product, x, rows, matrices, bounds),
            "adapted": partial(grouped.product, x, rows, matrices, bounds, term),
            "shrink": shrink,
            "gradient": partial(grouped.add_gradient, term.shrunk, weights, x, rows, bounds, da),
        }
        launch = partial(grouped.launch_product, x, rows, matrices, bounds, term, outputs, 1.0)
        if grouped._is_hopper(x.device):
            calls |= {str(tiling): partial(launch, grouped.GroupedTiling(*tiling)) for tiling in TILINGS}
        times = {key: round(milliseconds(call), 3) for key, call in calls.items()}
        print(f"{name}, {2e-9 * len(tokens) * inputs * outputs:.0f} GFLOP, in ms: {times}")
        ratios.append(times["adapted"] / times["plain"])
    assert sum(ratios) / len(ratios) < 1.4, ratios
