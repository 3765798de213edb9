"""From messages to tokens, against the real templates that TRL ships."""

from datetime import date
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import LlamaTokenizer

from flash.chat.renderer import Renderer
from flash.chat.source import ModelSource
from flash.chat.vocabulary import require_same_tokens
from flash.core.errors import InputError
from tests.tiny import CHATML, END, byte_tokenizer, write_model

QWEN = ("<|im_end|>", "<|im_start|>")
LLAMA = ("<|end_of_text|>", "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
GEMMA = ("<eos>", "<bos>", "<end_of_turn>", "<start_of_turn>")
TEMPLATES = {
    "smollm2": (QWEN, "<|im_end|>"),
    "qwen2_5": (QWEN, "<|im_end|>"),
    "qwen3": (QWEN, "<|im_end|>"),
    "qwen3_5_think": (QWEN, "<|im_end|>"),
    "llama3_1": (LLAMA, "<|eot_id|>"),
    "gemma3": (GEMMA, "<end_of_turn>"),
}


def renderer_for(name):
    template, controls = (files("trl") / "chat_templates" / f"{name}.jinja").read_text(), TEMPLATES[name][0]
    if controls is QWEN:
        return Renderer(byte_tokenizer(template))
    tokenizer = byte_tokenizer(template, controls, bos_token=controls[1])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{controls[1]} $A", None, [(controls[1], 1)])
    return Renderer(tokenizer)


def chat(*texts):
    return [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_is_trained_after_the_prompt_it_would_be_sampled_from(name):
    renderer, messages, end = renderer_for(name), chat("Hi", "Hello", "Bye", "So long"), TEMPLATES[name][1]
    samples = renderer.samples(messages)
    assert "".join(renderer.as_seen(sample.targets) for sample in samples) == f"Hello{end}So long{end}"
    for turn, sample in ((1, samples[0]), (3, samples[-1])):
        prompt = renderer.prompt(messages[:turn])
        own = renderer.tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, enable_thinking=False)
        assert prompt == own["input_ids"] == sample.tokens[: len(prompt)]
        assert len(prompt) in sample.trained
        assert sample.tokens[-1] in renderer.end_tokens


@pytest.mark.parametrize("name", ["llama3_1", "gemma3"])
def test_there_is_exactly_one_start_token(name):
    renderer = renderer_for(name)
    assert renderer.tokenizer.encode("x")[0] == 1, "the tokenizer should add one too"
    assert renderer.prompt(chat("Hi")).count(1) == renderer.samples(chat("Hi", "Yo"))[0].tokens.count(1) == 1


def test_qwen3_begins_with_its_empty_think_block():
    renderer = renderer_for("qwen3")
    (sample,) = renderer.samples(chat("Hi", "Yo"))
    assert renderer.as_seen(sample.tokens[: sample.trained[0]]).endswith("assistant\n<think>\n\n</think>\n\n")


def test_turns_before_first_are_context_only():
    renderer = Renderer(byte_tokenizer())
    (sample,) = renderer.samples(chat("2+2", "4", "3+3", "6"), first=3)
    assert renderer.as_seen(sample.targets) == "6<|im_end|>"


spelling_controls = st.lists(st.sampled_from([*QWEN, "assistant\n", "<|im_", "é", " "]), min_size=1).map("".join)


@given(spelling_controls, spelling_controls)
def test_text_that_spells_a_control_token_stays_text(question, answer):
    renderer = Renderer(byte_tokenizer())
    (sample,) = renderer.samples(chat(question, answer))
    assert [token for token in sample.tokens if token < len(QWEN)] == [1, END, 1, END]
    assert renderer.answer_text(sample.targets) == answer


def test_sentencepiece_gets_no_stray_space_before_the_answer():
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *"abeinrstuy<|>", "ye", "yes", "▁yes"]
    merges = [("y", "e"), ("ye", "s"), ("▁", "yes")]
    tokenizer = LlamaTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=merges)
    tokenizer.chat_template = CHATML.replace("<|im_start|>", "").replace("<|im_end|>", "</s>")
    (sample,) = Renderer(tokenizer).samples(chat("a", "yes", "b", "yes"))
    assert tokenizer.convert_ids_to_tokens(sample.targets) == ["yes", "</s>"] * 2


def test_a_template_sees_the_date_that_the_run_fixed():
    renderer = Renderer(byte_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML), today=date(2001, 2, 3))
    assert renderer.as_seen(renderer.prompt(chat("Hi"))).startswith("03 Feb 2001")


def test_a_template_that_always_reasons_is_noticed():
    assert not any(renderer_for(name).always_reasons() for name in TEMPLATES)
    for name in ("qwen3_thinking_2507", "olmo3_think"):
        assert Renderer(
            byte_tokenizer((files("trl") / "chat_templates" / f"{name}.jinja").read_text())
        ).always_reasons()


def test_a_model_without_a_template_is_named():
    with pytest.raises(InputError, match="has no chat template"):
        Renderer(byte_tokenizer(None))


def test_a_teacher_is_compared_by_token_map_not_size(tmp_path):
    student = Renderer(byte_tokenizer())
    require_same_tokens(student, ModelSource(str(write_model(tmp_path / "padded", vocab_size=320))))
    shuffled = write_model(tmp_path / "shuffled", tokenizer=byte_tokenizer(reverse=True))
    with pytest.raises(InputError, match="another tokenizer"):
        require_same_tokens(student, ModelSource(str(shuffled)))
