"""What preflight and the server make of a model, before any machine is rented."""

import json

import pytest
from transformers import T5Config

from flash.chat.model_source import ModelSource
from flash.cli.preflight import model as preflight
from flash.core.errors import InputError
from flash.engine.model.meta import try_out
from flash.plan.catalog import CONFIGS, MODELS
from flash.plan.estimate import estimated_profile
from flash.plan.model_shapes import shape_of
from flash.plan.quote import guessed_sizes
from flash.server.placement import hub
from flash.spec.validation import parse_spec
from tests.plan.test_planner import job
from tests.support.harness.command import Flash, write_rows, write_spec
from tests.support.harness.control_plane import World
from tests.support.matrices import by_family
from tests.support.models.tiny import write_model
from tests.support.models.unlisted import write_unlisted

ROWS = [{"input": f"What follows {n}?", "output": str(n + 1)} for n in range(12)]


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(preflight, "_BUILDERS", ("a-package-that-is-not-installed",))


def spec_of(model, **train):
    return parse_spec({"model": str(model), "algorithm": "sft", "environment": {"dataset": "x.csv"}, "train": train})


def check(model, teacher=None, **train):
    return preflight.check_models(spec_of(model, **train), teacher and ModelSource(str(teacher)))


def test_an_unlisted_model_is_built_in_a_child_process_once(tmp_path, monkeypatch):
    folder = write_unlisted(tmp_path / "model", "nemotron_h")
    write_rows(tmp_path / "rows.jsonl", ROWS)
    assert not Flash(tmp_path / "data").train(write_spec(tmp_path, folder), "--cost")["estimated"]
    monkeypatch.delattr(preflight, "run_in_child")
    shape = check(folder).model
    assert shape == try_out(ModelSource(str(folder)), None) and shape.layer_widths


def test_a_target_that_only_the_built_model_can_refute_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"^train.lora_targets: `layers.9.self_attn.q_proj` is not one of"):
        check(write_model(tmp_path / "model"), lora_targets=["layers.9.self_attn.q_proj"])


def test_a_model_that_cannot_be_built_or_adapted_is_refused(tmp_path):
    with pytest.raises(InputError, match="PEFT cannot adapt this model"):
        try_out(ModelSource(str(write_model(tmp_path / "mamba", "mamba"))), spec_of("a/b").train)
    T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(InputError, match="cannot be built as a language model"):
        try_out(ModelSource(str(tmp_path / "t5")), None)
    with pytest.raises(InputError, match="is a `t5`, which is no causal language model"):
        check(tmp_path / "t5")


@pytest.mark.parametrize(
    ("model", "target"),
    [("Qwen/Qwen3-8B", "qproj"), ("Qwen/Qwen3-30B-A3B", "up_proj"), ("microsoft/phi-4", "q_proj")],
)
def test_the_targets_of_a_catalog_model_are_checked_without_torch(without_torch, model, target):
    assert check(model, lora_targets=["o_proj"]).model == MODELS[model]
    with pytest.raises(InputError, match=f"`{target}` is not one of this model's layers: .*o_proj"):
        check(model, lora_targets=["o_proj", target])


def test_the_head_is_a_target_only_beside_others(without_torch):
    assert check("Qwen/Qwen3-8B", lora_targets=["q_proj", "lm_head"]).model == MODELS["Qwen/Qwen3-8B"]
    with pytest.raises(InputError, match="name some of the decoder's layers beside `lm_head`"):
        check("Qwen/Qwen3-8B", lora_targets=["lm_head"])


def test_a_catalog_model_is_not_fetched_for_the_sake_of_a_dotted_target(capsys):
    assert check("Qwen/Qwen3-8B", lora_targets=["self_attn.q_proj"]).model == MODELS["Qwen/Qwen3-8B"]
    assert "checked in full only" in capsys.readouterr().err


def test_without_torch_the_weight_files_give_the_size_and_a_warning_says_what_is_unchecked(tmp_path, without_torch):
    folder = write_unlisted(tmp_path / "model", "nemotron_h")
    shape = check(folder).model
    assert shape.parameters == pytest.approx(try_out(ModelSource(str(folder)), None).parameters, rel=0.001)
    (warning,) = guessed_sizes(estimated_profile(spec_of(folder), shape, None))
    assert "`nemotron_h`, which has not been built here" in warning


def test_a_student_or_teacher_in_an_unknown_quantized_form_is_refused(tmp_path):
    folder = write_model(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(InputError, match=r"^the model .* is quantized \(fp8\)"):
        check(folder)
    with pytest.raises(InputError, match=r"^train.teacher_model: the model .* is quantized \(fp8\)"):
        check("Qwen/Qwen3-4B", teacher=folder)


def test_the_server_checks_what_it_can_for_itself(tmp_path, monkeypatch):
    configs = {
        "some/fp8": CONFIGS["Qwen/Qwen3-8B"] | {"quantization_config": {"quant_method": "fp8"}},
        "some/phi": CONFIGS["microsoft/phi-4"],
    }
    monkeypatch.setattr(hub, "read_config", lambda _, model, *__: json.dumps(configs[model]).encode())
    world = World(tmp_path)
    spec, profile = job(algorithm="opd", gpu={"provider": "runpod"})
    tables = spec.to_tables()

    def quote(profile=None, model=spec.model, **train):
        body = {"spec": tables | {"model": model, "train": tables["train"] | train}, "profile": profile}
        return world.user.post("/quotes", json=body)

    assert "is quantized (fp8)" in quote(teacher_model="some/fp8").json()["detail"]
    assert "`qproj` is not one of" in quote(profile.model_dump(), lora_targets=["qproj"]).json()["detail"]
    assert any("has not been built here" in warning for warning in quote(model="some/phi").json()["warnings"])
    uncounted = shape_of(configs["some/phi"]).model_dump(exclude={"guessed"})  # As an earlier client sends it.
    assert quote(profile.model_dump() | {"model": uncounted}, "some/phi", lora_targets=["qkv_proj"]).is_success
    understated = profile.model_dump() | {"model": MODELS["Qwen/Qwen3-0.6B"].model_dump()}
    assert quote(understated).json() == quote(profile.model_dump()).json()


@pytest.mark.parametrize("family", by_family(["gemma4", "mistral3", "phi3"]))
def test_a_run_is_checked_trained_audited_and_merged(tmp_path, family):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    environment = {"dataset": "rows.jsonl", "reward": "exact"}
    model = write_unlisted(tmp_path / "model", family)
    spec = write_spec(tmp_path, model, "grpo", environment, max_steps=2, max_completion_tokens=6, save_every=1)
    with Flash(tmp_path / "data") as flash:
        notes = flash.train(spec, "--dry-run")["notes"]
        assert any("transformers samples and serves" in note for note in notes) == (family != "phi3")
        run = flash.train(spec)
        assert ("LongRoPE" in flash("runs", "log", run["id"]).stdout) == (family == "phi3")
        checks = {one["name"]: one["status"] for one in flash.json("runs", "audit", run["id"], code=None)["checks"]}
        assert checks["log-probs"] == checks["weights"] == "passed"
        flash("models", "export", run["id"], "--to", tmp_path / "merged", "--merge")
