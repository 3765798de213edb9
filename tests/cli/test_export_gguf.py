"""`flash models export --gguf`: its refusals, and a tiny model in the real llama.cpp and Ollama."""

import json
from pathlib import Path

import pytest

from flash.chat.gguf.llama_cpp_template import llama_cpp_template
from flash.chat.gguf.modelfile import modelfile
from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.templates.chat_template import TemplateRefusedError
from flash.client import Client
from flash.client.export_changes import ExportFolder, plan_changes
from flash.common import llama_cpp
from flash.core.errors import ConflictError, InputError
from flash.core.messages import tool_call
from flash.core.prompting import Prompting
from flash.data.formats.messages import with_system
from flash.results.model_card import model_card
from flash.serve.gguf.convert import convert
from flash.serve.gguf.llama_server import llama_server
from tests.support.harness.checkpoints import add_export_files, finished_run, write_adapter
from tests.support.harness.command import Flash
from tests.support.harness.control_plane import World
from tests.support.harness.gguf_programs import llama_cpp_folder, ollama
from tests.support.harness.http_server import Command, ServedWorld
from tests.support.harness.services import program
from tests.support.harness.tasks import write_files
from tests.support.models.gguf import write_convertible_model
from tests.support.models.templates import TEMPLATES, WEATHER, chat, family_renderer, renderer_for

SYSTEM = 'Say """ {{ 7 * 7 }} {% endif %} \\n \\u0041 \x1b é\n"'
PROMPTING = Prompting(system=SYSTEM, tools=[WEATHER], tool_keys=["name", "description", "parameters"])
CALLS = [tool_call("weather", {"city": 'Å, "b": c', "days": days}, f"call0000{days}") for days in (1, 2)]
RESULTS = [{"role": "tool", "content": "Rain.", "name": "weather", "tool_call_id": call["id"]} for call in CALLS]
TEXT_CHATS = [chat("Hi"), [{"role": "system", "content": "Be brief."}, *chat("Hi", "Yes?", "Well")]]
TOOL_CHATS = [
    chat("Hi"),
    [*chat("Hi"), {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}, RESULTS[0]],
    [*chat("Hi"), {"role": "assistant", "content": "So.", "tool_calls": CALLS}, *RESULTS, *chat("", "Wet.", "Oh")[1:]],
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ServedWorld(World(tmp_path_factory.mktemp("plane"))) as plane:
        yield plane


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_convertible_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def run(served, model, tmp_path_factory):
    adapter = write_adapter(model, tmp_path_factory.mktemp("adapter"))
    return finished_run(served.world, model, add_export_files(model, adapter, **PROMPTING.model_dump()))


@pytest.fixture
def flash(served, capsys, monkeypatch):
    monkeypatch.setenv("FLASH_API_URL", served.url)
    monkeypatch.setenv("FLASH_API_KEY", "key")
    return Command(capsys, monkeypatch)


def test_all_that_is_missing_is_named_before_the_run_is_looked_up(flash, monkeypatch, tmp_path):
    monkeypatch.setenv("FLASH_LLAMA_CPP", str(write_files(tmp_path, {"build/bin/llama-server": ""})))
    monkeypatch.setattr(llama_cpp, "find_spec", lambda name: name != "gguf")
    error = flash("models", "export", "run-00000000", "--to", tmp_path / "out", "--gguf", "Q4_K_M", code=1).stderr
    assert "found no convert_hf_to_gguf.py, llama-quantize in FLASH_LLAMA_CPP" in error
    assert "micromamba create" in error and "packages gguf: install Flash with its [gguf] extra" in error
    assert not (tmp_path / "out").exists()


def test_only_the_programs_that_an_export_runs_are_needed(monkeypatch, tmp_path):
    monkeypatch.delenv("FLASH_LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", str(write_files(tmp_path, {llama_cpp.CONVERTER: ""})))
    monkeypatch.setattr(llama_cpp, "find_spec", bool)
    assert llama_cpp.LlamaCpp.find("q8_0", check=False).converter == tmp_path / llama_cpp.CONVERTER


def test_an_unknown_type_is_refused(flash, tmp_path):
    assert "q4_k_m" in flash("models", "export", "run-00000000", "--to", tmp_path, "--gguf", "q3", code=2).stderr


@pytest.mark.parametrize("name", ["Modelfile", "model-f16.gguf", "config.json", "adapter_config.json"])
def test_a_folder_with_another_model_is_refused_at_once(flash, tmp_path, name):
    write_files(tmp_path, {name: "mine"})
    error = flash("models", "export", "run-00000000", "--to", tmp_path, "--gguf", "q8_0", code=1).stderr
    assert "choose a new folder" in error
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_another_export_removes_a_gguf_only_by_force(tmp_path):
    write_files(tmp_path, {"model-q8_0.gguf": "weights", "README.md": "card", "new/README.md": "another"})
    files = {name: tmp_path / name for name in ("model-q8_0.gguf", "README.md")}
    folder = ExportFolder(tmp_path / "out")
    folder.apply(plan_changes(files, folder, False), tmp_path)
    later = {"README.md": tmp_path / "new" / "README.md"}
    with pytest.raises(ConflictError, match="holds a GGUF model"):
        plan_changes(later, ExportFolder(folder.path), False)
    assert plan_changes(later, ExportFolder(folder.path), True).removed == ["model-q8_0.gguf"]


def test_a_failed_conversion_is_told_in_the_converters_words(tmp_path):
    write_files(tmp_path, {"convert.py": "print('Loading', flush=True); exit('Model Ouro is not supported')"})
    tools = llama_cpp.LlamaCpp(converter=tmp_path / "convert.py", quantize=None, server=None)
    with pytest.raises(InputError, match="failed: Model Ouro is not supported"):
        convert(tools, tmp_path / "merged", tmp_path / "out.gguf", "f16", "name")


def test_the_modelfile_says_what_ollama_cannot_do():
    text, warnings = modelfile("m.gguf", renderer_for("qwen3_5_think"), PROMPTING, ["END", '"}'], 8192, False)
    assert 'PARAMETER stop "END"' in text and "PARAMETER num_ctx 8192" in text and ".Tools" not in text
    assert "use llama-server" in warnings[0] and "stop sequence" in warnings[1]
    _, warnings = modelfile("m.gguf", family_renderer("mistral_with_ids"), Prompting(), [], None, False)
    assert "only for a first turn" in warnings[0]


@pytest.fixture(scope="module")
def exported(served, run, tmp_path_factory):
    """By a command of its own, as the fixture `flash` lasts for one test only."""
    folder = write_files(tmp_path_factory.mktemp("gguf"), {"notes.txt": "mine"})
    variables = {"FLASH_API_URL": served.url, "FLASH_API_KEY": "key", "FLASH_LLAMA_CPP": llama_cpp_folder()}
    command = Flash(tmp_path_factory.mktemp("data"), **variables)
    return command.json("models", "export", run, "--to", folder, "--gguf", "q4_k_m")


@pytest.mark.slow
def test_a_quantized_export_passes_its_check_in_llama_cpp(exported):
    import gguf

    folder = Path(exported["path"])
    names = ["Modelfile", "README.md", "flash_export.json", "model-q4_k_m.gguf", "notes.txt"]
    assert sorted(file.name for file in folder.iterdir()) == names
    assert exported["checked"] and exported["llama_cpp"]["same_prompts"] == exported["llama_cpp"]["prompts"] == 5
    fields = gguf.GGUFReader(folder / names[3]).fields
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert str(folder.parent).encode() not in (folder / names[3]).read_bytes()
    card = (folder / "README.md").read_text()
    assert "llama-server --model model-q4_k_m.gguf" in card and "Say" not in card


def test_the_card_of_a_run_on_raw_text_says_how_to_prompt_it(served, run, tmp_path):
    client = Client(served.url, "key")
    made = client.run(run), client.checkpoint(run), tmp_path, True
    assert '"prompt": [3, "TEXT"]' in model_card(*made, Prompting(start_tokens=[3]), "f16")
    assert "raw text" not in model_card(*made, Prompting(), "f16")


@pytest.mark.parametrize(("same", "passes"), [(11, False), (12, True)])
def test_a_file_with_other_answers_is_written_but_is_not_checked(flash, run, tmp_path, monkeypatch, same, passes):
    def convert_and_check(self, adapter, built, prompting):
        write_files(built, {"model-f16.gguf": "weights"})
        return {"gap": 0, "shift": 1, "check": {"cases": 16, "answers": 16, "same_answers": same}}

    monkeypatch.setattr("flash.cli.export.LlamaCpp.find", lambda *_: None)
    monkeypatch.setattr("flash.cli.export.Export._load", convert_and_check)
    done = flash.json("models", "export", run, "--to", tmp_path, "--gguf", "f16")
    assert (done["checked"], done["llama_cpp"]["same_answers"]) == (passes, same)
    card = (tmp_path / "README.md").read_text()
    assert f"{same} of 16 answers" in card and ("fails the check" not in card) == passes
    assert (tmp_path / "model-f16.gguf").read_text() == "weights"


def trained_prompts(renderer, with_tools=True):
    asked = [(messages, []) for messages in TEXT_CHATS] + [(one, [WEATHER]) for one in TOOL_CHATS if with_tools]
    for messages, tools in asked:
        try:
            yield messages, tools, renderer.as_seen(renderer.prompt(with_system(messages, SYSTEM), tools))
        except TemplateRefusedError:
            continue


@pytest.mark.slow
@pytest.mark.parametrize("family", TEMPLATES)
def test_llama_cpp_writes_each_familys_prompts_as_training_did(exported, model, family, tmp_path):
    renderer = renderer_for(family)
    # The tiny model's BOS is another, so the family's own is named.
    bos = f"{{%- set bos_token = {json.dumps(renderer.tokenizer.bos_token or '')} %}}"
    (tmp_path / "template").write_text(bos + llama_cpp_template(renderer, PROMPTING))
    wrapper = tmp_path / "server"
    wrapper.write_text(f'#!/bin/sh\nexec {program("llama-server")} "$@" --chat-template-file {tmp_path}/template')
    wrapper.chmod(0o700)
    tiny = Renderer.load(ModelSource(str(model)))
    with llama_server(wrapper, Path(exported["path"], "model-q4_k_m.gguf"), 512) as server:
        for messages, tools, trained in trained_prompts(renderer):
            assert tiny.as_seen(server.prompt(messages, tools)) == trained


@pytest.mark.slow
def test_ollama_writes_each_familys_prompts_as_training_did(exported, model, tmp_path):
    tiny = Renderer.load(ModelSource(str(model)))
    (tmp_path / "m.gguf").symlink_to(Path(exported["path"], "model-q4_k_m.gguf"))
    with ollama(tmp_path) as server:
        server.create(Path(exported["path"], "Modelfile"))
        assert server.chat(chat("Hi"), [], 1)["prompt_tokens"] == len(tiny.prompt(with_system(chat("Hi"), SYSTEM)))
        for family in TEMPLATES:
            renderer = renderer_for(family)
            text, warnings = modelfile("m.gguf", renderer, PROMPTING, [], None, False)
            assert bool(warnings) == (family in ("qwen3_5_think", "llama3_1")), (family, warnings)
            (tmp_path / "Modelfile").write_text(text)
            server.create(tmp_path / "Modelfile")
            for messages, tools, trained in trained_prompts(renderer, with_tools=not warnings):
                assert server.prompt(messages, tools) == trained, family
