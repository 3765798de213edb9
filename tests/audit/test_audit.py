"""The audit passes honest runs, and names each fault."""

import gzip
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from flash.audit.bundle import INDEX_FILE, AuditBundle, Index
from flash.audit.findings import failed, report_of, unchecked
from flash.core.audit_record import RECORD_FILE, Inputs, SamplingRound
from flash.core.errors import InputError
from flash.core.probe import TOLERANCE
from flash.core.wire import EPISODES_FILE
from flash.train.checkpoints.saver import manifest
from tests.support.harness.attempts import MergedWeights, audited, play, told, with_own_weights
from tests.support.models.families import write_family
from tests.support.models.tiny import write_model

WEIGHTS = "adapter_model.safetensors"
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def honest(tiny_model, tmp_path_factory):
    """At the default learning rate, with a verdict, and resumed after its third step."""
    return play(tmp_path_factory.mktemp("honest"), tiny_model, stop_at=3, eval_examples=4)


@pytest.fixture
def root(honest, tmp_path):
    return shutil.copytree(honest.root, tmp_path / "bundle")


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def relist(root, edit=lambda index: None):
    """Makes the server's lists of files agree with the files, as if it had been sent these."""
    index = Index.model_validate_json((root / INDEX_FILE).read_bytes())
    for checkpoint in index.checkpoints:
        checkpoint.files = manifest(root / f"step-{checkpoint.step}")
    index.run.verdict_files = manifest(root / "verdict")
    edit(index)
    (root / INDEX_FILE).write_text(index.model_dump_json())


def nudge(file, name):
    """One element, by its last bit."""
    tensors = load_file(file)
    bits = tensors[name].view(torch.int16 if tensors[name].dtype == torch.bfloat16 else torch.int32)
    bits[3, 5] ^= 1
    save_file({key: one.clone() for key, one in tensors.items()}, file, {"format": "pt"})


def swap(one, other):
    aside = one.with_name("aside")
    one.rename(aside)
    other.rename(one)
    aside.rename(other)


def assert_passes(report, *names):
    assert (report.ok, report.complete) == (True, True), report
    assert {check.name for check in report.checks} == {"spec", "environment", "model", "tokenizer", *names}


SAMPLED = ("checkpoints", "hand-overs", "weights", "log-probs", "learning")


def test_honest_grpo_passes_across_attempts(honest, tiny_model):
    report = audited(honest.root, tiny_model)
    assert_passes(report, *SAMPLED, "episodes")
    assert "weights: the sampler's equal base plus adapter, bit for bit, at the start, step-2, step-3, step-4" in told(
        report, "passed"
    )
    phases = [(one.from_step, one.phase) for one in AuditBundle(honest.root).entries(Inputs)]
    assert list(dict.fromkeys(phases)) == [
        *((0, "set-up"), (0, "scoring before training"), (0, "training")),
        *((3, "set-up"), (3, "training"), (3, "the last save"), (3, "scoring after training")),
    ]
    with gzip.open(honest.root / "step-2" / EPISODES_FILE) as lines:
        named = {(one["step"], one["version"], one["weights"]) for one in map(json.loads, lines)}
    assert sorted(one[:2] for one in named) == [(1, 0), (2, 1)] and len({one[2] for one in named}) == 2


def test_honest_sft_passes(tiny_model, tmp_path):
    run = play(tmp_path, tiny_model, "sft", reward=None, eval_examples=4, weight_decay=0.1)
    assert_passes(audited(run.root, tiny_model), "checkpoints", "log-probs", "learning")


def test_honest_opd_passes(tiny_model, tmp_path):
    teacher = str(write_model(tmp_path / "teacher", seed=1))
    settings = {"teacher_model": teacher, "structured_outputs": {"regex": "[a-z]{3}"}, "temperature": 0.7}
    run = play(tmp_path, tiny_model, "opd", reward=None, **settings)
    assert_passes(audited(run.root, tiny_model), *SAMPLED, "episodes", "teacher")
    nudge(tmp_path / "teacher" / "model.safetensors", f"{UP}.weight")
    assert told(audited(run.root, tiny_model), "failed") == [
        f"teacher: {teacher}/model.safetensors is not the file that the run read"
    ]


@pytest.mark.parametrize("family", ["ouro", "huginn_raven"])
def test_an_honest_looped_model_passes(tmp_path, family):
    model = write_family(tmp_path / "model", family)
    run = play(tmp_path, model, loop_weighting="uniform", max_steps=2)
    assert_passes(audited(run.root, model), *SAMPLED, "episodes")


def test_a_changed_tokenizer_file_is_named(honest, model):
    file = model / "chat_template.jinja"
    file.write_text(file.read_text() + " ")
    (model / "added_tokens.json").write_text("{}")
    assert told(audited(honest.root, model), "failed") == [
        f"tokenizer: {file} is not the file that the run read",
        f"tokenizer: {model}/added_tokens.json would be loaded, and the run did not have it",
    ]


def test_files_that_change_while_a_run_trains_are_named_even_if_put_back(model, tmp_path):
    file = model / "tokenizer.json"
    before = file.read_text()
    reward = f"[open(name, 'a').write(' ') for name in ({str(file)!r}, __file__)] and len(text)"
    run = play(tmp_path, model, reward=reward, max_steps=1)
    file.write_text(before)
    assert told(audited(run.root, model), "failed") == [
        "environment: environment.py had changed on the machine by the last save",
        "tokenizer: tokenizer.json changed between set-up and the last save",
    ]


def test_one_changed_element_of_the_base_is_named(honest, model):
    nudge(model / "model.safetensors", f"{UP}.weight")
    file, *weights = told(audited(honest.root, model), "failed")
    assert file == f"model: {model}/model.safetensors is not the file that the run read"
    assert len(weights) == 4 and all(one.endswith(f"1 of 53 tensors differ: {UP}.weight") for one in weights)


def test_one_changed_element_of_a_checkpoint_is_named(root, tiny_model):
    name = f"base_model.model.{UP}.lora_B.weight"
    nudge(root / "step-2" / WEIGHTS, name)
    assert f"checkpoints: step-2/{WEIGHTS} is not the file that was saved" in told(audited(root, tiny_model), "failed")
    relist(root)
    assert told(audited(root, tiny_model), "failed") == [
        f"checkpoints: in step-2, 1 tensor changed after saving: {name}",
        f"weights: the sampler did not hold base plus step-2; 1 of 53 tensors differ: {UP}.lora_B.default.weight",
    ]


@pytest.mark.parametrize("relisted", [False, True])
@pytest.mark.parametrize("part", ["", WEIGHTS])
def test_swapped_checkpoints_are_named(root, tiny_model, part, relisted):
    swap(root / "step-2" / part, root / "step-4" / part)
    if relisted:
        relist(root)
    faults = "\n".join(told(audited(root, tiny_model), "failed"))
    assert "step-2 is swapped: it holds the adapter of step 4" in faults
    assert "the sampler did not hold base plus step-4" in faults


def test_one_skipped_weight_sync_is_named_at_a_low_learning_rate(tiny_model, tmp_path, monkeypatch):
    with_own_weights(monkeypatch, [3])
    run = play(tmp_path, tiny_model, max_steps=6, save_every=6, learning_rate=1e-5)
    assert max(step["sampler_gap"] for step in run.metrics) < 0.005, "less than bf16 makes on a GPU"
    assert told(audited(run.root, tiny_model), "failed") == [
        "hand-overs: the weight sync after step 3 was skipped: the sampler kept its earlier weights"
    ]


def test_what_merging_in_bf16_rounds_away_is_not_held_against_the_sampler(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("flash.train.components.TransformersSampler", MergedWeights)
    run = play(tmp_path, tiny_model, max_steps=4, save_every=2)
    assert run.metrics[-1]["sampler_gap"] > 1e-3
    monkeypatch.setitem(TOLERANCE, True, 1e-4)  # SmolLM2's gap passes the real one in a few steps.
    report = audited(run.root, tiny_model)
    assert report.complete and told(report, "failed") == []


def test_a_sampler_that_holds_the_right_weights_and_reports_other_log_probs_is_named(root, tiny_model):
    entries = AuditBundle(root).records["step-2"]
    for drawn in (drawn for one in entries if isinstance(one, SamplingRound) for drawn in one.drawn):
        drawn.logprobs = [value + 0.05 for value in drawn.logprobs]
    with gzip.open(root / "step-2" / RECORD_FILE, "wt") as out:
        out.writelines(one.model_dump_json() + "\n" for one in entries)
    relist(root)
    assert told(audited(root, tiny_model), "failed") == [
        "log-probs: the sampler's log-probs differ from those of the start by 0.05 nats a token, "
        "and rounding explains only 0.01"
    ]


def test_constant_rewards_are_named_although_a_kl_penalty_and_decay_act(tiny_model, tmp_path):
    run = play(tmp_path, tiny_model, reward="0.7", kl_penalty_coef=0.1, weight_decay=0.1, max_steps=2)
    faults = told(audited(run.root, tiny_model), "failed")
    assert "learning: no step had a learning signal: the rewards within every group were constant" in faults
    assert all(fault.startswith("learning") for fault in faults)


def test_a_teacher_that_is_the_student_gives_no_signal(tiny_model, tmp_path):
    settings = {"teacher_model": str(tiny_model), "structured_outputs": {"regex": "[a-z]{3}"}, "max_steps": 1}
    run = play(tmp_path, tiny_model, "opd", reward=None, **settings)
    assert "the teacher never differed" in told(audited(run.root, tiny_model), "failed")[0]


def test_weight_decay_as_the_only_update_is_named(tiny_model, tmp_path):
    run = play(tmp_path, tiny_model, weight_decay=0.5, learning_rate=0.01, max_grad_norm=1e-30)
    early, late = (load_file(run.root / f"step-{step}" / WEIGHTS) for step in (2, 4))
    name = f"base_model.model.{UP}.lora_A.weight"
    assert not torch.equal(early[name], late[name])
    of_record, of_weights = told(audited(run.root, tiny_model), "failed")
    assert of_record.startswith("learning: weight decay was the only update")
    assert of_weights == "learning: the adapter of step-4 differs from its initial weights by weight decay at most"


def test_another_spec_or_package_or_version_is_named(root, tiny_model):
    file = root / "step-4" / EPISODES_FILE
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()).replace(b'"version": 3', b'"version": 2', 1)))
    relist(root, lambda index: index.run.spec["train"].update(learning_rate=2e-5))
    (root / "package.tar.gz").write_bytes(b"other")
    faults = told(audited(root, tiny_model), "failed")
    assert [fault.partition(":")[0] for fault in faults] == ["spec", "environment", "episodes"]
    assert "episodes of step 4 name version 2" in faults[2]


def test_it_says_what_it_could_not_check(root, tiny_model):
    report = audited(root, None)
    assert (report.ok, report.complete) == (True, False)
    assert [one.partition(":")[0] for one in told(report, "unchecked")] == [
        "model",
        "tokenizer",
        "weights",
        "log-probs",
    ]

    for file in (root / "step-2").iterdir():
        if file.name not in (RECORD_FILE, EPISODES_FILE):
            file.unlink()
    relist(root)
    report = audited(root, tiny_model)
    assert report.ok
    assert told(report, "unchecked") == ["weights: step-2: pruned, so nothing is left to rebuild from"]


def test_checkpoints_without_their_records_fail(root, tiny_model):
    for file in root.glob(f"*/{RECORD_FILE}"):
        file.unlink()
    relist(root)
    assert told(audited(root, tiny_model), "failed") == [
        f"checkpoints: step-{step} was stored without its {RECORD_FILE}" for step in (2, 3, 4)
    ]


def test_many_faults_of_one_kind_are_counted():
    checks = [failed("weights", str(number)) for number in range(8)] + [unchecked("spec", "why")] * 2
    assert [check.detail for check in report_of("run", checks).checks] == ["why", *"0123", "4 (and 3 more such)"]


@pytest.mark.parametrize("name", [RECORD_FILE, EPISODES_FILE, WEIGHTS, "adapter_config.json", "probe.json"])
def test_a_file_that_cannot_be_read_fails_and_does_not_crash(root, tiny_model, name):
    (root / "step-2" / name).write_bytes(b"\x1f\x8b nonsense")
    relist(root)
    assert "step-2" in told(audited(root, tiny_model), "failed")[0]


def test_a_folder_that_is_no_bundle_is_refused(root):
    relist(root, lambda index: index.run.spec["train"].update(max_steps=4.5))
    with pytest.raises(InputError, match=r"the spec in \S+run\.json: train\.max_steps"):
        AuditBundle(root)
    (root / INDEX_FILE).write_text("")
    with pytest.raises(InputError, match=r"run\.json cannot be read: Invalid JSON"):
        AuditBundle(root)
    (root / INDEX_FILE).write_text('{"format": 2}')
    with pytest.raises(InputError, match=r"run\.json cannot be read: format"):
        AuditBundle(root)
    with pytest.raises(InputError, match=r"has no run\.json"):
        AuditBundle(root / "step-2")
