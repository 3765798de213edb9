"""Digests show one changed element, the merge has one result, and vLLM's layout is read as the model's own."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flash.engine.kernels.checksum import SPAN, digests_of
from flash.engine.model.merging import _on_grid, merged
from flash.engine.model.policy import Policy
from flash.engine.model.weight_checksums import PolicyChecksumReader, rebuild_checksums
from flash.engine.sampling.vllm.weight_checksums import VllmChecksumReader
from flash.spec.schema import TrainSpec
from tests.support.models.tiny import VOCABULARY, trained_policy, write_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VALUES = torch.randn(2 * SPAN + 24, generator=torch.Generator().manual_seed(0))


@given(st.sampled_from([torch.bfloat16, torch.float32]), st.integers(0, len(VALUES) - 1), st.integers(0, 14))
def test_any_changed_bit_or_exchange_shows(dtype, at, bit):
    values = VALUES.to(dtype)
    flipped = values.clone()
    exchanged = values.clone()
    negated = values.clone()
    flipped.view(torch.int16 if dtype == torch.bfloat16 else torch.int32)[at] ^= 1 << bit
    exchanged[[at, at - 1]] = values[[at - 1, at]]
    negated[[at, at - 4]] *= -1
    assert len(set(digests_of([values, flipped, exchanged, negated]))) == 4 - int(values[at] == values[at - 1])


def test_stored_digests_keep_their_meaning():
    values = (torch.arange(SPAN + 8) % 251 - 125).float()
    assert digests_of([values, values.bfloat16()]) == ["87b941ca28269e45", "ec5d4790160c1361"]
    assert digests_of([torch.tensor([-0.0, 1])]) == digests_of([torch.tensor([0.0, 1])])


def test_the_kernel_gives_the_same_digests():
    pytest.importorskip("triton")
    from flash.engine.kernels.fused_checksum import FusedChecksums

    values = VALUES.bfloat16().to(DEVICE)
    values[5] = -0.0
    tensors = [values, values[:8], values[1:9], values[:13], values[:4096].view(64, 64).T, values[:64].float()]
    assert FusedChecksums(tensors)() == digests_of([tensor.cpu() for tensor in tensors])


@given(st.integers(1, 128), st.integers(-60, 10), st.integers(0, 2**32 - 1))
def test_the_merge_does_not_depend_on_the_order_of_its_sums(rank, size, seed):
    generator = torch.Generator().manual_seed(seed)
    base, b, a = (torch.randn(shape, generator=generator) for shape in ((24, 40), (24, rank), (rank, 40)))
    b, a = (b.abs(), a.abs()) if seed % 2 else (b, a)  # The largest sums.
    left = _on_grid(b * 2.0**size, 1)
    right = _on_grid(a.clone(), 0)
    exact = left.double() @ right.double()
    terms = (left.float()[:, :, None] * right.float()).numpy()[:, torch.randperm(rank, generator=generator).numpy()]
    assert np.array_equal(terms.cumsum(1, dtype=np.float32)[:, -1], exact.numpy())
    assert torch.equal(
        merged(base.bfloat16(), left, right), (exact.float().bfloat16().float() + base.bfloat16()).bfloat16()
    )
    if size > -35:
        assert (exact - b.double() @ a.double() * 2.0**size).norm() < 0.01 * exact.norm()


def as_vllm_holds_it(policy, rank, split):
    """With fused projections and a padded vocabulary, and split as its tensor parallelism does."""
    weights = dict(policy.merged_weights(everything=True))
    model = torch.nn.Module()
    model.packed_modules_mapping = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def hold(name, tensor, **facts):
        module = model
        for part in name.split(".")[:-1]:
            module = module._modules.setdefault(part, torch.nn.Module())
        module.weight = torch.nn.Parameter(tensor.contiguous())
        vars(module).update(facts, tp_size=split)

    for fused, parts in model.packed_modules_mapping.items():
        for name in [name for name in weights if f".{parts[0]}." in name]:
            shares = [min(split, 2) if part in ("k_proj", "v_proj") else split for part in parts]  # Two key heads.
            whole = [weights.pop(name.replace(parts[0], part)) for part in parts]
            own = [one.chunk(count)[rank * count // split] for one, count in zip(whole, shares, strict=True)]
            hold(name.replace(parts[0], fused), torch.cat(own), output_partition_sizes=list(map(len, own)))
    for name, weight in weights.items():
        if len(weight) == VOCABULARY:
            start = rank * 320 // split
            end = min(VOCABULARY, (rank + 1) * 320 // split)
            shard = SimpleNamespace(org_vocab_start_index=start, org_vocab_end_index=end)
            hold(name, torch.nn.functional.pad(weight, (0, 0, 0, 56)).chunk(split)[rank], shard_indices=shard)
        else:
            hold(name, weight.chunk(split, dim=1)[rank] if weight.dim() == 2 else weight.clone())
    return model


@pytest.mark.parametrize(("rank", "split"), [(0, 1), (1, 2), (1, 4), (3, 4)])
def test_a_gpus_share_of_bf16_weights_is_rebuilt_from_fp32(tmp_path, rank, split):
    pytest.importorskip("triton")
    sampled = trained_policy(write_model(tmp_path), DEVICE, torch.bfloat16)
    auditors = trained_policy(tmp_path)
    model = as_vllm_holds_it(sampled, rank, split)
    reader = VllmChecksumReader(sampled, model, rank)
    honest = reader.read()
    assert not honest.unread and len(honest.places) == 25
    assert rebuild_checksums(auditors, [honest]) == [honest]

    model.get_parameter("model.layers.1.self_attn.qkv_proj.weight").data.view(torch.int16)[-1, 0] ^= 1
    pairs = zip(honest.places, honest.digests, reader.read().digests, strict=True)
    assert [place.name for place, old, new in pairs if old != new] == ["model.layers.1.self_attn.v_proj.weight"]


def test_beside_a_lora_the_base_is_read_and_the_adapter_counts_as_unread(tmp_path):
    pytest.importorskip("triton")
    policy = trained_policy(write_model(tmp_path), DEVICE, torch.bfloat16)
    wrapped = policy.model  # vLLM wraps each layer as PEFT does, with its own weight in a `base_layer`.
    checksums = VllmChecksumReader(policy, wrapped, merged=False).read()
    assert len(checksums.places) == 25 and list(map(policy.own_name, checksums.unread)) == list(policy.trainable())
    assert rebuild_checksums(policy, [checksums]) == [checksums]


def test_an_adapter_among_several_has_the_checksums_that_it_has_alone(tiny_model, tmp_path):
    several = trained_policy(tiny_model)
    several.add_adapter(TrainSpec(lora_rank=2), seed=1, name="other")
    several.save_adapter(tmp_path)
    alone = Policy.load(several.source, "cpu")
    alone.load_adapter(tmp_path, trainable=False)
    assert PolicyChecksumReader(several).read(afresh=True) == PolicyChecksumReader(alone).read(afresh=True)
