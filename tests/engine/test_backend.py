"""The backend's named adapters, its custom losses, and its saved state."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from flash.chat.model_source import ModelSource
from flash.engine.backend import Backend
from flash.engine.forward.packed import PackedForward
from flash.engine.model.policy import Policy
from flash.engine.optimizer import AdamParams
from flash.engine.sampling.base import SampleRequest
from flash.engine.sampling.transformers_sampler import TransformersSampler
from flash.spec.schema import TrainSpec
from tests.support.models.sample_trees import group, take_gradients, worst_error
from tests.support.models.tiny import END, plan, trained_policy

SHAPES = {"wide": TrainSpec(lora_rank=8), "narrow": TrainSpec(lora_rank=2, lora_targets=["v_proj"])}
WORK = {"wide": group(6, 3, 4), "narrow": group(9, 2, 5, seed=1)}
REQUESTS = [SampleRequest([1, 70, 71], 6, 0.9, seed) for seed in range(3)]


def backend_with(model, *names):
    policy = Policy.load(ModelSource(str(model)), "cpu")
    backend = Backend(PackedForward(policy, plan()), sampler=TransformersSampler(policy, {END}, 4096))
    for name in names:
        backend.add_adapter(name, SHAPES[name], seed=0)
    return backend


def step(backend, *names, samples=None):
    """Gradients for all of them come before any update."""
    for name in names:
        backend.forward_backward(samples or WORK[name], "importance_sampling", adapter=name)
    for name in names:
        assert backend.optim_step(AdamParams(0.05), adapter=name).moved


def test_adapters_on_one_base_train_and_sample_as_each_would_alone(tiny_model):
    together = backend_with(tiny_model, *SHAPES)
    for _ in range(3):
        step(together, *SHAPES)
    for name in SHAPES:
        alone = backend_with(tiny_model, name)
        for _ in range(3):
            step(alone, name)
        assert together.forward(WORK["wide"], adapter=name) == alone.forward(WORK["wide"], adapter=name)
        assert together.sample(REQUESTS, adapter=name) == alone.sample(REQUESTS, adapter=name)
    assert together.forward(WORK["wide"], adapter="wide") != together.forward(WORK["wide"], adapter="narrow")


def test_merging_one_adapter_after_another_leaves_nothing_of_the_first(tiny_model):
    backend = backend_with(tiny_model, *SHAPES)
    step(backend, *SHAPES)
    plain = Policy.load(ModelSource(str(tiny_model)), "cpu").model
    tokens = torch.tensor([[1, 70, 71]])
    for name in SHAPES:
        backend.policy.activate(name)
        plain.load_state_dict(dict(backend.policy.merged_weights()), strict=False)
        assert torch.allclose(plain(tokens).logits, backend.policy.model(tokens).logits, atol=1e-4)


def test_a_saved_state_goes_on_under_another_name_as_it_would_have(tiny_model, tmp_path):
    backend = backend_with(tiny_model, *SHAPES)
    step(backend, "narrow")
    write = backend.save_state("narrow")
    step(backend, *SHAPES)
    write(tmp_path)  # It holds the state from before that step.
    backend.load_state(tmp_path, "copy")
    step(backend, "copy", samples=WORK["narrow"])
    assert backend.forward(WORK["wide"], adapter="copy") == backend.forward(WORK["wide"], adapter="narrow")


def test_without_its_file_the_optimizer_starts_afresh(tiny_model, tmp_path):
    backend = backend_with(tiny_model, "wide")
    backend.save_state("wide")(tmp_path)
    step(backend, "wide")
    first = backend.forward(WORK["wide"], adapter="wide")
    (tmp_path / "optimizer.safetensors").unlink()
    backend.load_state(tmp_path, "wide")
    step(backend, "wide")
    assert backend.forward(WORK["wide"], adapter="wide") == first


def test_a_custom_loss_has_the_gradient_that_autograd_gives_it(tiny_model):
    def preference(logprobs):
        return -logsigmoid(0.3 * (logprobs[0].sum() - logprobs[1].sum()))

    policy = trained_policy(tiny_model)
    samples = WORK["wide"]
    loss = Backend(PackedForward(policy, plan())).forward_backward_custom(samples, preference)
    gradients = take_gradients(policy)
    plain = []
    for sample in samples:
        logprobs = policy.model(torch.tensor([sample.tokens])).logits[0].log_softmax(-1)
        plain.append(logprobs[[index - 1 for index in sample.trained], sample.targets])
    preference(plain).backward()
    assert loss.value == pytest.approx(preference(plain).item(), rel=1e-5)
    assert worst_error(gradients, take_gradients(policy)) < 1e-4


def test_the_reference_model_is_the_base_for_whichever_adapter_is_asked(tiny_model):
    backend = backend_with(tiny_model, *SHAPES)
    base = backend.forward(WORK["wide"], adapter="narrow")
    reference = backend.reference_model(None)
    step(backend, *SHAPES)
    for name in SHAPES:
        assert reference.forward(WORK["wide"], adapter=name) == base != backend.forward(WORK["wide"], adapter=name)
