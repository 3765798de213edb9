"""`flash models export`: an adapter, a merged model, and an upload to a stand-in for the Hub."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.chat.source import ModelSource
from flash.core.errors import InputError
from flash.core.probe import Probe
from flash.serve import export
from tests.exported import finished_run, write_adapter
from tests.plane import World
from tests.served import Command, Served
from tests.tiny import write_model

VERDICT = {"metric": "exact", "before": 0.1, "after": 0.9, "gain": 0.8, "low": 0.6, "high": 1, "cases": 20}
CASE = {"input": "a private row", "expected": "2", "before": {"score": 0}, "after": {"score": 1, "answer": "2"}}
JUDGED = {"kind": "judged", "verdict": VERDICT | {"result": "better", "examples": [CASE]}, "files": {}}
SYSTEM = "Be brief.\n```\n# <script>"


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return write_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Served(World(tmp_path_factory.mktemp("plane"))) as plane:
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
    tokens = AutoTokenizer.from_pretrained(done["path"])("Is it the same?", return_tensors="pt").input_ids
    merged = AutoModelForCausalLM.from_pretrained(done["path"])(tokens).logits
    adapted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert hub.repositories["ada/whole"].files == {f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()}
    assert [one.name for one in tmp_path.iterdir()] == ["out"]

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
    spec = json.loads(card.text.split("````json\n")[1].split("\n````")[0])
    assert (spec["environment"]["dataset"], spec["environment"]["system"]) == ("rows.csv", SYSTEM)
    assert not [word for word in ("/home/ada", str(tiny_model.parent), "private row") if word in card.content]
    flash("models", "export", f"{run}/step-1", "--to", tmp_path, "--no-check")
    assert "not this one" in (tmp_path / "README.md").read_text()


def test_a_readme_of_the_users_own_stays(flash, run, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "MODEL_CARD.md" in flash("models", "export", run, "--to", tmp_path, "--no-check", "--force").stderr
    assert (tmp_path / "README.md").read_text() == "mine" and run in (tmp_path / "MODEL_CARD.md").read_text()


def test_an_upload_is_private_unless_asked_and_is_compared_with_what_was_sent(flash, run, adapter, hub, monkeypatch):
    upload = ["models", "export", "--adapter-id", run, "--no-check", "--repository"]
    flash(*upload, "ada/closed")
    assert (closed := hub.repositories["ada/closed"]).private
    assert sorted(closed.files) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    assert closed.files["adapter_model.safetensors"] == (adapter / "adapter_model.safetensors").read_bytes()
    flash(*upload, "ada/open", "--public")
    assert not hub.repositories["ada/open"].private
    assert "exists and is public" in flash(*upload, "ada/open", code=1).stderr
    assert "write OWNER/NAME" in flash(*upload, "../../api", code=1).stderr
    refusal = flash(*upload, "ada/other", "--api-key", "hf_may_not", code=1).stderr
    assert "does not let this token write" in refusal and "hf_may_not" not in refusal
    hub.damages = True
    assert "is not the file that was sent" in flash(*upload, "ada/damaged", code=1).stderr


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


def test_a_merge_notices_another_base_and_an_update_that_16_bits_lose(tiny_model, adapter, tmp_path):
    with pytest.raises(InputError, match="is not the model that was trained"):
        export.merge(ModelSource(str(write_model(tmp_path / "other", seed=1))), adapter, tmp_path / "a", None)
    assert export.merge(ModelSource(str(tiny_model)), adapter, tmp_path / "b", None)["gap"] < 0.1
    assert json.loads((tmp_path / "b" / "config.json").read_text())["dtype"] == "bfloat16"
    saved = Probe(tokens=[1, 2, 3], adapted=[-1.1, -2.1], base=[-1, -2], rounded=True)
    assert "as the base model does" in saved.fault(saved.model_copy(update={"adapted": saved.base}))
    assert "nearer to the base" in saved.fault(saved.model_copy(update={"adapted": [-1.01, -2.01]}))
    assert saved.fault(saved.model_copy(update={"adapted": [-1.09, -2.11]})) is None
