"""An export prompts and stops as training did, and its check fails one that does not."""

import json
import re
import shutil
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.core.errors import InputError
from flash.core.prompting import Prompting
from flash.core.sample import Sample
from flash.core.wire import Checkpoint
from flash.results.model_card import model_card
from flash.serve import export
from flash.serve.export import TrainedBehaviour
from tests.support.harness.checkpoints import add_export_files, write_adapter
from tests.support.models.families import FAMILIES, LOOPED, in_peft, plain_logprobs, write_family
from tests.support.models.templates import WEATHER, chat, template_text
from tests.support.models.tiny import byte_tokenizer, write_model

END_OF_TURN = 1
SAMPLING = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}


def training(stop_sequences=(), **prompting):
    return TrainedBehaviour(
        prompting=Prompting(**prompting), thinking=False, today=date.today(), stop_sequences=stop_sequences
    )


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def stops(model, inputs):
    forced = {"prefix_allowed_tokens_fn": lambda *_: [END_OF_TURN], "max_new_tokens": 5}
    return model.generate(**inputs, **forced).shape[1] == inputs["input_ids"].shape[1] + 1


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its EOS does not end a turn, its template has no tools, and it has a temperature without `do_sample`."""
    tokenizer = byte_tokenizer(template_text("smollm2"), ("<|endoftext|>", "<|im_end|>", "<|im_start|>"))
    folder = write_model(tmp_path_factory.mktemp("base"), tokenizer=tokenizer)
    edit(folder / "generation_config.json", **SAMPLING)
    return folder


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return add_export_files(base, write_adapter(base, tmp_path_factory.mktemp("adapter")), system="Be kind.")


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def test_a_merged_model_has_its_tools_stops_at_a_turns_end_and_does_not_sample(base, adapter, tmp_path):
    export.merge(ModelSource(str(base)), adapter, tmp_path / "out", "float32", training(system="Be kind."))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = tokenizer.apply_chat_template(chat("hi"), [WEATHER], add_generation_prompt=True, return_tensors="pt")
    asked = [{"role": "system", "content": "Be kind."}, *chat("hi")]
    assert inputs["input_ids"][0].tolist() == Renderer.load(ModelSource(str(base))).prompt(asked, [WEATHER])
    assert not stops(AutoModelForCausalLM.from_pretrained(base), inputs)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert stops(model, inputs)
    output = model.generate(**inputs, max_new_tokens=8)
    first = inputs["input_ids"].shape[1]
    assert torch.equal(output[0, first:], model(output).logits[0, first - 1 : -1].argmax(-1))
    model.save_pretrained(tmp_path / "again")


def test_the_model_cards_code_gives_an_adapter_that_stops(base, adapter):
    run = SimpleNamespace(
        model=str(base), algorithm="sft", steps=1, verdict=None, warnings=[], spec={"train": {"lora_rank": 24}}
    )
    known = {"id": "run/step-1", "step": 1, "final": True, "model": str(base), "revision": None, "files": {}}
    checkpoint = Checkpoint(created_at=datetime.now(UTC), **known)
    prompting = Prompting(tools=[WEATHER], tool_parser="hermes")
    card = model_card(run, checkpoint, adapter / "adapter_model.safetensors", False, prompting)
    names = {"PATH": adapter, "BASE": base, "messages": chat("hi"), "tools": [WEATHER]}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("512", "3"), names)
    assert WEATHER["function"]["name"] in names["tokenizer"].decode(names["inputs"]["input_ids"][0])
    assert stops(names["model"], names["inputs"])
    assert names["model"].generation_config.repetition_penalty == 1
    assert "--max-lora-rank 32" in card and "--tool-call-parser hermes" in card


@pytest.mark.parametrize("merged", [False, True])
def test_the_check_fails_an_export_that_does_not_stop_or_has_other_tokens(base, adapter, tmp_path, merged):
    def check(**trained):
        source = ModelSource(str(base))
        wanted = training(system="Be kind.", **trained)
        if merged:
            return export.merge(source, adapter, tmp_path / "out", "float32", wanted)
        return export.check(source, adapter, wanted)

    with pytest.raises(InputError, match="does not stop at '</answer>'"):
        check(stop_sequences=["</answer>"])
    add_export_files(base, adapter, ["</answer>"], system="Be kind.")
    assert "unchecked" not in check(stop_sequences=["</answer>"])
    edit(adapter / "generation_config.json", eos_token_id=0)
    with pytest.raises(InputError, match=re.escape("does not stop at '<|im_end|>'")):
        check()
    (adapter / "chat_template.jinja").write_text(template_text("smollm2"))
    with pytest.raises(InputError, match="where training had 'Be kind"):
        check()


def test_the_check_names_a_control_token_in_the_system_prompt(base, adapter):
    add_export_files(base, adapter, system="End with <|im_end|>.")
    with pytest.raises(InputError, match="spells a control token"):
        export.check(ModelSource(str(base)), adapter, training(system="End with <|im_end|>."))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_the_checks(tmp_path, family):
    model = write_family(tmp_path / "base", family)
    adapter = add_export_files(model, write_adapter(model, tmp_path / "adapter"), system="Be kind.")
    source = ModelSource(str(model))
    trained = training(system="Be kind.")
    assert export.check(source, adapter, trained) == {}
    assert export.merge(source, adapter, tmp_path / "out", "float32", trained)["gap"] < 0.01
    if family in LOOPED:  # Its makers' code, from the export alone.
        name = json.loads((tmp_path / "out" / "config.json").read_text())["auto_map"]["AutoModelForCausalLM"]
        merged = get_class_from_dynamic_module(name, str(tmp_path / "out")).from_pretrained(tmp_path / "out")
        sample = Sample([5, 6, 7, 8], [2, 3], [1.0, 1.0])
        expected = plain_logprobs(in_peft(model, adapter), sample)
        assert plain_logprobs(merged, sample) == pytest.approx(expected, abs=1e-3)
