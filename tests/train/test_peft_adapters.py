"""`init_from_adapter` with adapters that other programs saved with PEFT."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig

from flash.chat.model_source import ModelSource
from flash.client import Client
from flash.client.starting_adapter import with_starting_adapter
from flash.core.errors import InputError
from flash.core.provenance import read_provenance
from flash.engine.model.meta import meta_model
from flash.engine.model.peft_import import import_adapter
from flash.engine.model.policy import Policy, model_class
from flash.serve.adapters import layer_sizes, require_fit
from flash.spec.validation import parse_spec
from tests.support.harness.attempts import Played, audited, tables_for, told
from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.control_plane import World
from tests.support.harness.faulty_server import FaultyServer
from tests.support.models.families import write_family
from tests.support.models.tiny import CHATML, trained_policy, write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.arange(20, 40)[None]
PATTERNS = {"rank_pattern": {"v_proj": 12, "layers.0.mlp.up_proj": 2}, "alpha_pattern": {"o_proj": 50}}


def load(model):
    return model_class(AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=torch.float32)


def save_with_peft(model, folder, pickled=False, untouched="\0", **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    adapted = get_peft_model(load(model), LoraConfig(**settings))
    for name, weight in adapted.named_parameters():
        if ".lora_B." in name and untouched not in name:
            weight.data.normal_(std=0.1)
    adapted.save_pretrained(folder, safe_serialization=not pickled)
    return folder


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))
    return folder


def imported(model, folder, to):
    policy = Policy.load(ModelSource(str(model)), "cpu")
    import_adapter(folder, policy, to)
    policy.load_adapter(to, trainable=True)
    return policy


def assert_same_model(model, folder, to):
    """In the trainer, in plain PEFT, and by the one scale that vLLM reads."""
    expected = PeftModel.from_pretrained(load(model), folder).eval()(TOKENS).logits
    assert not expected.allclose(load(model)(TOKENS).logits, atol=1e-2)
    policy = imported(model, folder, to)
    for adapted in (policy.model, PeftModel.from_pretrained(load(model), to)):
        torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    config = json.loads((to / "adapter_config.json").read_bytes())
    scales = [layer.scaling["default"] for _, layer in policy.adapted_layers()]
    assert scales == pytest.approx([config["lora_alpha"] / config["r"]] * len(scales)) and not config["use_rslora"]
    assert require_fit(to, layer_sizes(meta_model(policy.source)), policy.model.config)


def spec_of(model, adapter):
    return parse_spec(
        {"model": model, "environment": {"dataset": "rows"}, "train": {"init_from_adapter": str(adapter)}}
    )


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return save_with_peft(tiny_model, tmp_path_factory.mktemp("adapter"), use_rslora=True, **PATTERNS)


@pytest.fixture
def copied(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.5, "pickled": True},
        {"use_rslora": True, **PATTERNS},
        {"target_modules": r".*\.1\..*(q|down)_proj"},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0]},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
)
def test_it_changes_the_model_as_it_does_in_peft(tiny_model, tmp_path, settings):
    assert_same_model(tiny_model, save_with_peft(tiny_model, tmp_path / "theirs", **settings), tmp_path / "ours")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn"]}),
        ("llava", {"target_modules": ["q_proj"], "untouched": "vision_tower"}),
        (
            "qwen3_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
        ("qwen3_moe", None),
    ],
)
def test_other_families_and_flashs_own_adapter_on_experts(tmp_path, family, settings):
    model = write_family(tmp_path / "model", family)
    if settings:
        save_with_peft(model, tmp_path / "theirs", **settings)
    else:
        trained_policy(model).save_adapter(tmp_path / "theirs")
    assert_same_model(model, tmp_path / "theirs", tmp_path / "ours")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "it has `use_dora`"),
        ({"modules_to_save": ["lm_head"]}, "it has `modules_to_save`"),
        ({"bias": "all"}, "it has `bias`"),
        ({"init_lora_weights": "pissa"}, "is pissa, which changed the base"),
        ({"peft_type": "IA3"}, "`peft_type` is IA3"),
        ({"task_type": "SEQ_CLS"}, "`task_type` is SEQ_CLS"),
        ({"r": 256}, "its rank is 256"),
        ({"r": None}, "`r` in its adapter_config.json"),
        ({"base_model_name_or_path": "Qwen/Qwen3-8B-Base"}, "adapter for `Qwen/Qwen3-8B-Base`, not `Qwen/Qwen3-8B`"),
    ],
)
def test_what_its_config_rules_out_is_refused_by_name(copied, changes, cause):
    with pytest.raises(InputError, match=f"train.init_from_adapter: .*{cause}"):
        with_starting_adapter(spec_of("Qwen/Qwen3-8B", edit_config(copied, **changes)))


def test_unsloths_copy_of_the_base_counts_as_the_base_and_its_template_comes_along(copied, tiny_model, tmp_path):
    edit_config(copied, base_model_name_or_path="unsloth/qwen3-8b-unsloth-bnb-4bit", unsloth_fixed=True)
    (copied / "chat_template.jinja").write_text(CHATML)
    assert with_starting_adapter(spec_of("Qwen/Qwen3-8B", copied))[0].chat_template == CHATML
    assert_same_model(tiny_model, copied, tmp_path / "ours")


def test_a_hub_id_gives_the_files_of_one_commit(adapter, tmp_path, monkeypatch):
    asked = []

    def snapshot_download(name, revision, allow_patterns):
        if name != "someone/adapter":
            raise OSError("404")
        asked.append(revision)
        (tmp_path / "c0ffee").mkdir(exist_ok=True)
        for file in (adapter / one for one in allow_patterns if (adapter / one).exists()):
            shutil.copy(file, tmp_path / "c0ffee")
        return str(tmp_path / "c0ffee")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    _, files = with_starting_adapter(spec_of("org/model", "someone/adapter"))
    assert [file.read_bytes() for file in files] == [(adapter / file.name).read_bytes() for file in files]
    assert asked == [None, "c0ffee"]
    with pytest.raises(InputError, match="someone/else: it is neither a folder"):
        with_starting_adapter(spec_of("org/model", "someone/else"))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 48}, "they differ in model.layers.0"),
        ({"num_hidden_layers": 1}, "has no model.layers.1"),
        ({"num_hidden_layers": 3}, "it lacks model.layers.2"),
    ],
)
def test_another_base_is_refused(tiny_model, tmp_path, sizes, cause):
    adapter = save_with_peft(tiny_model, tmp_path / "theirs", target_modules=["q_proj"])
    with pytest.raises(InputError, match=f"train.init_from_adapter: the adapter does not fit .*{cause}"):
        imported(write_model(tmp_path / "model", **sizes), adapter, tmp_path / "ours")


def test_weights_that_would_be_lost_are_refused(tiny_model, tmp_path):
    vision = write_family(tmp_path / "vision", "llava")
    other = write_model(tmp_path / "other", seed=1)
    cases = [
        (tiny_model, tiny_model, ["q_proj", "embed_tokens"], "holds model.embed_tokens"),
        (vision, vision, ["q_proj"], "changes model.vision_tower"),
        (other, tiny_model, ["q_proj", "lm_head"], "trained on another `lm_head`"),
    ]
    for number, (trained_on, model, targets, cause) in enumerate(cases):
        folder = save_with_peft(trained_on, tmp_path / str(number), target_modules=targets)
        with pytest.raises(InputError, match=cause):
            imported(model, folder, tmp_path / "ours")


def test_a_pickle_runs_no_code(copied, tiny_model, tmp_path):
    class Copies:
        def __reduce__(self):
            return shutil.copy, (str(copied / "adapter_config.json"), str(tmp_path / "ran"))

    (copied / "adapter_model.safetensors").unlink()
    torch.save({"weight": Copies()}, copied / "adapter_model.bin")
    with pytest.raises(InputError, match="holds code"):
        imported(tiny_model, copied, tmp_path / "ours")
    assert not (tmp_path / "ran").exists()


def test_grpo_goes_on_from_it_through_a_resume_and_passes_its_audit(adapter, tiny_model, tmp_path):
    tables = tables_for(tmp_path, tiny_model, init_from_adapter=str(adapter), kl_penalty_coef=0.1, eval_examples=2)
    run = Played(tmp_path, tables, stop_at=2)
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert any("trained elsewhere" in caveat for caveat in run.of("judged")[0].verdict.caveats)
    assert read_provenance(run.root / "step-4").outside_start
    report = audited(run.root, tiny_model)
    assert not told(report, "failed")
    assert any("bit for bit, at the start" in line for line in told(report, "passed"))
    padded = load_file(run.root / "step-4/adapter_model.safetensors")
    ranks = {name: int(weight.any(0).sum()) for name, weight in padded.items() if ".0.self_attn" in name}
    assert [ranks[f"base_model.model.model.layers.0.self_attn.{x}_proj.lora_B.weight"] for x in "qv"] == [4, 12]


@pytest.mark.slow
def test_a_folder_and_a_templates_file_reach_a_worker_that_has_neither(copied, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DEVICE", "cpu")
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(4)])
    (copied / "own.jinja").write_text("{# own #}" + CHATML)
    spec = write_spec(tmp_path, tiny_model, init_from_adapter="adapter", eval_examples=0, max_steps=1)
    spec.write_text('chat_template = "adapter/own.jinja"\n' + spec.read_text())
    with closing(FaultyServer(World(tmp_path))) as served:
        run = Client(served.url, "key").submit(spec).id
        shutil.rmtree(copied)
        served.work(tmp_path / "worker").result()
        assert served.world.get(run)["state"] == "done", served.world.get(run, "/logs")["logs"]
        (checkpoint,) = served.world.get(run, "/checkpoints")
        stored = {name: served.world.user.get(f"/artifacts/{digest}") for name, digest in checkpoint["files"].items()}
        assert stored["adapter_config.json"].json()["r"] == 12 and "{# own #}" in stored["chat_template.jinja"].text
        refusal = served.world.submit(train={"init_from_adapter": "/home/someone/adapter"}).json()["detail"]
        assert "belong under init/ in the package" in refusal


@pytest.mark.slow
def test_the_dry_run_tries_it_on_the_model(flash, adapter, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}])
    spec = write_spec(tmp_path, tiny_model, init_from_adapter=str(adapter))
    assert flash.json("train", spec, "--dry-run")["spec"]["train"]["init_from_adapter"] == str(adapter)
    wider = write_model(tmp_path / "wider", hidden_size=48)
    refusal = flash("train", spec, "--dry-run", f"--set=model={wider}", code=None)
    assert refusal.returncode and "does not fit" in " ".join(refusal.stderr.split())
