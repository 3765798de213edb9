"""`flash models export`: an adapter, a merged model, and an upload to a stand-in for the Hub."""

import errno
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.chat.model_source import ModelSource
from flash.chat.templates.traits import QUESTION
from flash.client.export_changes import ExportFolder, plan_changes
from flash.core.errors import ConflictError, InputError
from flash.core.probe import PROBE_FILE, LogprobProbe
from flash.serve import export
from tests.support.fakes.hub import TOKEN
from tests.support.harness.checkpoints import add_export_files, finished_run, write_adapter
from tests.support.harness.control_plane import World, tar_gz
from tests.support.harness.http_server import Command, ServedWorld
from tests.support.harness.tasks import write_files
from tests.support.models.tiny import write_model

VERDICT = {"metric": "exact", "before": 0.1, "after": 0.9, "gain": 0.8, "low": 0.6, "high": 1, "cases": 20}
CASE = {"input": "a private row", "expected": "2", "before": {"score": 0}, "after": {"score": 1, "answer": "2"}}
JUDGED = {"kind": "judged", "verdict": VERDICT | {"result": "better", "examples": [CASE]}, "files": {}}
SYSTEM = "Be brief.\n```\n# <script>"
ADAPTER_EXPORT = [
    *("README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "flash_export.json"),
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json"),
]


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return write_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ServedWorld(World(tmp_path_factory.mktemp("plane"))) as plane:
        yield plane


@pytest.fixture(scope="module")
def run(served, tiny_model, adapter):
    environment = {"dataset": "/home/ada/rows.csv", "system": SYSTEM}
    return finished_run(served.world, tiny_model, adapter, adapter, events=[JUDGED], environment=environment)


@pytest.fixture
def flash(served, capsys, monkeypatch):
    monkeypatch.setenv("FLASH_API_URL", served.url)
    monkeypatch.setenv("FLASH_API_KEY", "key")
    return Command(capsys, monkeypatch)


def test_a_merged_model_is_the_adapted_one_in_plain_transformers(flash, run, adapter, hub, tmp_path):
    options = ["--merge", "--dtype", "float32", "--to", tmp_path / "out", "--repository", "ada/whole"]
    done = flash.json("models", "export", run, *options)
    assert (done["merged"], done["checked"], done["url"]) == (True, True, f"{hub.url}/ada/whole")
    assert "vllm serve PATH --dtype float32" in (tmp_path / "out/README.md").read_text()
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    tokens = AutoTokenizer.from_pretrained(done["path"])("Is it the same?", return_tensors="pt").input_ids
    merged = AutoModelForCausalLM.from_pretrained(done["path"])(tokens).logits
    adapted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert SYSTEM in AutoTokenizer.from_pretrained(done["path"]).apply_chat_template([QUESTION], tokenize=False)
    assert hub.repositories["ada/whole"].files == {f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()}
    assert [one.name for one in tmp_path.iterdir()] == ["out"]
    assert not any(bytes(adapter.parent) in content for content in hub.repositories["ada/whole"].files.values())

    again = ["models", "export", run, "--no-check"]
    assert "--force" in flash(*again, "--merge", "--to", done["path"], code=1).stderr
    assert "looks like a model" in flash(*again, "--to", done["path"], code=1).stderr
    assert "holds a whole model" in flash(*again, "--repository", "ada/whole", code=1).stderr


def test_a_merge_never_replaces_its_base(flash, run, tiny_model):
    assert "not exported" in flash("models", "export", run, "--merge", "-f", "--to", tiny_model, code=1).stderr


def test_the_card_has_the_base_the_spec_and_the_verdict_and_nothing_private(flash, run, tiny_model, tmp_path):
    flash("models", "export", run, "--to", tmp_path, "--no-check")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)  # A folder is no name on the Hub.
    assert f"`{tiny_model.name}`" in card.text and "| `exact` | 20 | 0.1 | 0.9 | +0.8 | +0.6 to +1 |" in card.text
    spec = json.loads(card.text.split("```json\n")[1].split("\n```")[0])
    assert (spec["environment"]["dataset"], spec["train"]["lora_rank"]) == ("rows.csv", 32)
    private = ("/home/ada", str(tiny_model.parent), "private row", "Be brief")
    assert not [word for word in private if word in card.content]
    flash("models", "export", f"{run}/step-1", "--to", tmp_path, "--no-check")
    assert "not this one" in (tmp_path / "README.md").read_text()


def test_a_readme_of_the_users_own_stays(flash, run, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "MODEL_CARD.md" in flash("models", "export", run, "--to", tmp_path, "--no-check", "--force").stderr
    assert (tmp_path / "README.md").read_text() == "mine" and run in (tmp_path / "MODEL_CARD.md").read_text()


def test_an_upload_is_private_unless_asked_and_is_compared_with_what_was_sent(flash, run, adapter, hub, monkeypatch):
    upload = ["models", "export", "--adapter-id", run, "--no-check", "--repository"]
    flash(*upload, "ada/closed")
    closed = hub.repositories["ada/closed"]
    assert closed.private
    assert sorted(closed.files) == ADAPTER_EXPORT
    assert closed.files["adapter_model.safetensors"] == (adapter / "adapter_model.safetensors").read_bytes()
    assert "holds the system prompt" in flash(*upload, "ada/open", "--public").stderr
    assert not hub.repositories["ada/open"].private
    assert "exists and is public" in flash(*upload, "ada/open", code=1).stderr
    assert "write OWNER/NAME" in flash(*upload, "../../api", code=1).stderr
    refusal = flash(*upload, "ada/other", "--api-key", "hf_may_not", code=1).stderr
    assert "does not let this token write" in refusal and "hf_may_not" not in refusal
    hub.damages = True
    assert "is not the file that was sent" in flash(*upload, "ada/damaged", code=1).stderr


def test_the_path_of_a_local_base_stays_on_this_machine(flash, served, run, tiny_model, hub, tmp_path):
    flash("models", "export", run, "--no-check", "--repository", "ada/command", "--to", tmp_path)
    served.world.user.post(f"/runs/{run}/export", json={"hf_token": TOKEN, "repository": "ada/route"})
    for name in ("ada/command", "ada/route"):
        files = hub.repositories[name].files
        assert not [name for name, content in files.items() if str(tiny_model.parent).encode() in content]
        assert json.loads(files["adapter_config.json"])["r"] and b"(BASE), PATH)" in files["README.md"]
    assert json.loads((tmp_path / "adapter_config.json").read_bytes())["base_model_name_or_path"] == str(tiny_model)


def test_no_parameter_reaches_any_file(flash, served, tiny_model, adapter, tmp_path, monkeypatch):
    params = {"api_key": "sk-proj-hunter2", "judge": {"url": "https://ada:hunter2@judge.example"}, "pin": 90210777}
    environment = {"id": "/home/ada/environment.py", "params": params, "pip": ["hunter2-tools"]}
    package = served.world.upload(tar_gz({"code/environment.py": b""}))
    monkeypatch.setattr(served.world, "package", package)
    run = finished_run(served.world, tiny_model, adapter, environment=environment)
    said = flash("models", "export", run, "--to", tmp_path, "--no-check").stderr
    assert "does not record a system prompt" in said
    for file in tmp_path.iterdir():
        assert b"hunter2" not in file.read_bytes() and b"90210777" not in file.read_bytes()


def test_an_export_without_its_system_prompt_keeps_the_order_of_tools_keys(
    flash, served, tiny_model, adapter, tmp_path
):
    saved = shutil.copytree(adapter, tmp_path / "saved")
    add_export_files(tiny_model, saved, system="Be brief.", tool_keys=["description", "name"])
    run = finished_run(served.world, tiny_model, saved)
    assert flash.json("models", "export", run, "--no-system-prompt", "--to", tmp_path / "out")["checked"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    text = tokenizer.apply_chat_template([QUESTION], [{"name": "f", "description": "g"}], tokenize=False)
    assert '{"description": "g", "name": "f"}' in text and "Be brief." not in text
    card = (tmp_path / "out/README.md").read_text()
    assert "a system prompt that this export leaves out" in card and "as training did" not in card


def test_an_export_and_its_card_say_that_a_secret_was_masked_in_the_prompt(
    flash, served, tiny_model, adapter, tmp_path
):
    warned = {"kind": "warned", "code": "masked_prompt", "step": 0, "text": "masked", "keys": []}
    run = finished_run(served.world, tiny_model, adapter, events=[warned])
    assert "is masked here" in flash("models", "export", run, "--no-check", "--to", tmp_path).stderr
    card = (tmp_path / "README.md").read_text()
    assert "is masked here" in card and "as training did" not in card


def test_a_terminal_is_asked_before_the_system_prompt_is_published(flash, run, hub, monkeypatch):
    monkeypatch.setattr("tests.support.harness.http_server.io", SimpleNamespace(StringIO=Terminal))
    upload = ["models", "export", run, "--no-check", "--public", "--repository", "ada/open"]
    flash(*upload, stdin="n\n", code=1)
    assert not hub.repositories
    assert "anyone can then read" not in flash(*upload, "--no-system-prompt").stderr
    assert not [name for name, content in hub.repositories["ada/open"].files.items() if b"Be brief" in content]
    flash(*upload, stdin="y\n")
    assert b"Be brief" in hub.repositories["ada/open"].files["chat_template.jinja"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_route_uploads_what_the_command_does_and_asks_before_it_publishes_a_prompt(
    flash, served, run, tiny_model, adapter, hub, tmp_path
):
    def export_of(run, **asked):
        return served.world.user.post(f"/runs/{run}/export", json={"hf_token": TOKEN, **asked})

    saved = add_export_files(tiny_model, shutil.copytree(adapter, tmp_path / "saved"), system="From the code.")
    (saved / "trained.txt").write_text("digests of rows")
    newer = finished_run(served.world, tiny_model, saved)
    refusal = export_of(newer, repository="ada/open", public=True)
    assert refusal.status_code == 409 and "system prompt" in refusal.text and not hub.repositories
    assert export_of(newer, repository="ada/open", public=True, publish_system_prompt=True).json()["chat_template"]
    flash("models", "export", newer, "--no-check", "--repository", "ada/command")
    files = hub.repositories["ada/open"].files
    assert files == hub.repositories["ada/command"].files
    assert sorted(files) == ADAPTER_EXPORT and b"From the code." in files["chat_template.jinja"]

    assert export_of(run, repository="ada/older").json()["chat_template"] is False
    hub.repositories["ada/older"].files["adapter_config.json"] += b" "
    assert export_of(run, repository="ada/older").status_code == 409
    assert export_of(run, repository="ada/older", force=True).is_success


@pytest.fixture(params=["folder", "hub"])
def place(request, flash, run, hub, tmp_path):
    """An export's destination, whose files a test reads and edits."""
    is_folder = request.param == "folder"
    to = ["--to", tmp_path] if is_folder else ["--repository", "ada/model"]

    def files():
        if is_folder:
            return {file.name: file.read_bytes() for file in tmp_path.iterdir()}
        return dict(hub.repositories["ada/model"].files)

    def write(name, content):
        if is_folder and content:
            (tmp_path / name).write_bytes(content)
        elif is_folder:
            (tmp_path / name).unlink()
        elif content:
            hub.repositories["ada/model"].files[name] = content
        else:
            del hub.repositories["ada/model"].files[name]

    def export_again(*options, code=0):
        return flash("models", "export", run, "--no-check", *to, *options, code=code).stderr

    flash("models", "export", f"{run}/step-1", "--no-check", *to)
    return SimpleNamespace(files=files, write=write, export=export_again)


def test_an_export_that_nobody_has_edited_is_replaced(place):
    place.export()
    assert sorted(place.files()) == ADAPTER_EXPORT and b"This is step 2" in place.files()["README.md"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_edited_card_and_an_added_file_stay(place, has_manifest):
    edited = place.files()["README.md"] + b"My notes."
    place.write("README.md", edited)
    place.write("notes.txt", b"mine")
    if not has_manifest:
        place.write("flash_export.json", None)
    for _ in range(2):
        assert "MODEL_CARD.md" in place.export()
        assert place.files()["README.md"] == edited and b"This is step 2" in place.files()["MODEL_CARD.md"]
    place.export("--force")
    assert sorted(place.files()) == sorted([*ADAPTER_EXPORT, "notes.txt"]) and place.files()["README.md"] != edited


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "flash_export.json"])
def test_an_edited_file_stops_the_export_and_nothing_changes(place, name):
    place.write(name, b"mine")
    before = place.files()
    assert name in place.export(code=1)
    assert place.files() == before
    place.export("--force")
    assert place.files()[name] != b"mine"


def test_only_weights_that_would_be_loaded_instead_are_removed_and_only_with_force(tmp_path):
    new = write_files(tmp_path / "new", dict.fromkeys(["README.md", "config.json", "model.safetensors"], "new"))
    shards = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    old = ExportFolder(write_files(tmp_path / "old", dict.fromkeys([*shards, "model-backup.safetensors"], "old")))
    files = {file.name: file for file in new.iterdir()}
    with pytest.raises(ConflictError, match=shards[0]):
        plan_changes(files, old, force=False)
    assert plan_changes(files, old, force=True).removed == shards


def test_an_export_that_fails_half_way_leaves_the_earlier_one_whole(flash, run, hub, tmp_path, monkeypatch):
    flash("models", "export", f"{run}/step-1", "--no-check", "--to", tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    again = ["models", "export", run, "--no-check", "--no-system-prompt", "--force", "--to", tmp_path]
    flash(*again, "--repository", "ada/model", "--api-key", "hf_may_not", code=1)
    replace = Path.replace

    def fail_late(source, target):
        if target == tmp_path / "tokenizer.json" and source.parent.name == "adapter":
            raise OSError(errno.EIO, "the disk has failed")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_late)
    with pytest.raises(OSError, match="the disk has failed"):
        flash(*again)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_next_export_sweeps_what_a_killed_one_left(flash, run, tmp_path):
    killed = "import os; from flash.cli import export, main; export._deliver = lambda *_: os.kill(os.getpid(), 9)"
    words = ["models", "export", run, "--no-check", "--to", str(tmp_path / "model")]
    assert subprocess.run([sys.executable, "-c", f"{killed}; main.main()", *words]).returncode == -9
    assert list(tmp_path.rglob("adapter_model.safetensors"))
    write_files(tmp_path, {".flash-notes/lock": "the user's own"})
    flash(*words)
    assert sorted(file.name for file in tmp_path.iterdir()) == [".flash-notes", "model"]


def changed(adapter, folder, change):
    file = shutil.copytree(adapter, folder) / "adapter_model.safetensors"
    save_file(change(load_file(file)), file)
    return folder


def nested(weights):
    return {key.replace(".layers.", ".language_model.layers."): value for key, value in weights.items()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (nested, "28 of the adapter's 28 keys match no layer"),
        (lambda weights: dict([*weights.items()][1:]), "has nothing for"),
        (lambda weights: {key: value[:4].contiguous() for key, value in weights.items()}, r"has \(4, 64\) for"),
    ],
)
def test_an_adapter_that_does_not_suit_its_base_fails_the_check(tiny_model, adapter, tmp_path, change, cause):
    assert export.check(ModelSource(str(tiny_model)), adapter) == {}
    with pytest.raises(InputError, match=cause):
        export.check(ModelSource(str(tiny_model)), changed(adapter, tmp_path / "bad", change))


@pytest.mark.slow
def test_the_command_writes_only_what_it_could_load(flash, served, run, tiny_model, adapter, tmp_path):
    assert flash.json("models", "export", run, "--to", tmp_path / "good")["checked"]
    bad = finished_run(served.world, tiny_model, changed(adapter, tmp_path / "nested", nested))
    assert "match no layer" in flash("models", "export", bad, "--to", tmp_path / "bad", code=1).stderr
    assert not (tmp_path / "bad").exists()
    lost = finished_run(served.world, tmp_path / "no-base", adapter)
    assert "was not checked" in flash("models", "export", lost, "--to", tmp_path / "lost").stderr


@pytest.mark.parametrize(("rounded", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_a_merge_has_the_precision_of_its_verdict(tiny_model, adapter, tmp_path, rounded, dtype):
    probe = shutil.copytree(adapter, tmp_path / "adapter") / PROBE_FILE
    probe.write_text(json.dumps(json.loads(probe.read_text()) | {"rounded": rounded}))
    export.merge(ModelSource(str(tiny_model)), probe.parent, tmp_path / "merged", None)
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["dtype"] == dtype


def test_a_merge_notices_another_base_and_an_update_that_16_bits_lose(tiny_model, adapter, tmp_path):
    with pytest.raises(InputError, match="is not the model that was trained"):
        export.merge(ModelSource(str(write_model(tmp_path / "other", seed=1))), adapter, tmp_path / "a", None)
    assert export.merge(ModelSource(str(tiny_model)), adapter, tmp_path / "b", "bfloat16")["gap"] < 0.1
    saved = LogprobProbe(tokens=[1, 2, 3], adapted=[-1.1, -2.1], base=[-1, -2], rounded=True)
    assert "as the base model does" in saved.fault(saved.model_copy(update={"adapted": saved.base}))
    assert "nearer to the base" in saved.fault(saved.model_copy(update={"adapted": [-1.01, -2.01]}))
    assert saved.fault(saved.model_copy(update={"adapted": [-1.09, -2.11]})) is None
