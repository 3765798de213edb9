"""A teacher with another tokenizer is compared with the student on stretches of the same text."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from flash.chat.alignment import TokenBytes, align
from flash.chat.model_source import ModelSource
from flash.chat.teacher_tokens import Translator, translator_for
from flash.core.errors import InputError
from flash.engine.backend import Backend
from flash.engine.forward.selection import make_forward
from flash.engine.model.policy import Policy
from flash.spec.schema import TrainSpec
from flash.train.algorithms.opd import Opd
from flash.train.teachers.base import LocalTeacher
from tests.support.harness.scripted import RENDERER, scripted_stage
from tests.support.models.tiny import CHATML, END, byte_tokenizer, plan, write_model
from tests.train.test_pitfalls_loss import CONVERSATION

QUESTION = [{"role": "user", "content": "Say it."}]
HELLO = [("h", "e"), ("l", "l"), ("ll", "o")]


def sentencepiece():
    """Spaces are marked, a text opens with one, and what it has no piece for falls back to bytes."""
    merges = [("▁", "h"), ("e", "l"), ("é", "é")]
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁helé", *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def normalising():
    tokenizer = byte_tokenizer(merges=HELLO, reverse=True)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


TOKENIZERS = {
    "merging": lambda: byte_tokenizer(merges=[*HELLO, ("Ċ", "Ċ")], reverse=True),
    "sentencepiece": sentencepiece,
    "normalising": normalising,
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def translating(request, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("teacher"), tokenizer=(tokenizer := TOKENIZERS[request.param]()))
    return request.param, tokenizer, Translator(RENDERER, ModelSource(str(folder)))


texts = st.lists(
    st.text(max_size=4) | st.sampled_from(["hello", " hel", "\n", "éé", "e\u0301", "🙂", "</s>", "<|im_end|>"])
)


@given(texts.map("".join).filter(bool))
def test_aligned_stretches_cover_the_same_bytes_on_both_sides(translating, text):
    name, tokenizer, translator = translating
    sampled = RENDERER.tokenizer.encode(text, split_special_tokens=True)
    tokens, first, stretches, _ = translator.translate(QUESTION, (), sampled)
    ours = TokenBytes(RENDERER.tokenizer)(sampled)
    theirs = TokenBytes(tokenizer)(tokens[first:])
    assert b"".join(ours) == text.encode()
    assert not set(tokens[first:]) & set(tokenizer.all_special_ids), "a spelt control token stays text"
    for own, other in stretches:
        assert b"".join(ours[own]) == b"".join(theirs[other]) != b""
    assert all(a.stop <= c.start and b.stop <= d.start for (a, b), (c, d) in pairwise(stretches))
    if name != "normalising" and text[0] != "\n" and not set(text) & set("▁\ufdd0"):
        assert sum(own.stop - own.start for own, _ in stretches) == len(sampled)
        assert tokenizer.decode(tokens[first:]) == text


def test_stretches_are_the_shortest_and_skip_what_differs():
    def spans(ours, theirs, skipped=0):
        ours = ours.split(b"|")
        theirs = theirs.split(b"|")
        return [b"".join(ours[own]) for own, _ in align(ours, theirs, skipped)]

    assert spans(b"a|bc|d|ef", b"ab|c|d|e|f") == [b"abc", b"d", b"ef"]
    assert spans(b"a|b|c", b"_a|b|c", skipped=1) == [b"b", b"c"]
    assert spans(b"a|b|XX|c|d", b"a|bY|c|d") == [b"a", b"c", b"d"]


@pytest.mark.parametrize("template", [CHATML, None], ids=["template", "transcript"])
def test_each_token_gets_the_lead_of_its_stretch(tmp_path, template):
    tokenizer = byte_tokenizer(template, merges=HELLO, reverse=True)
    source = ModelSource(str(write_model(tmp_path / "teacher", tokenizer=tokenizer)))
    teacher = Policy.load(source, "cpu")
    train = TrainSpec(kl_penalty_coef=0.5, max_completion_tokens=20)
    with scripted_stage(tmp_path, CONVERSATION) as stage:
        opd = Opd(
            train,
            stage.rollouts(lambda *_: "hello"),
            LocalTeacher(Backend(make_forward(teacher, plan())), translator_for(RENDERER, source)),
        )
        (sample,), metrics, (episode,) = opd.batch(stage.data.rows, 0)

    expected = []
    total = 0
    for place in [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]:
        before = episode.messages[:place]
        text = "".join(f"{m['role'].capitalize()}:\n{m['content']}\n\n" for m in before) + "Assistant:\n"
        text = tokenizer.apply_chat_template(before, tokenize=False, add_generation_prompt=True) if template else text
        tokens = torch.tensor([*tokenizer.encode(text + "hello"), END])
        he, llo, end = teacher.model(tokens[None]).logits[0, -4:-1].log_softmax(-1)[range(3), tokens[-3:]].tolist()
        leads = he + 2 * 5, llo + 3 * 5, end + 5 if template else 0  # The script gives each token -5.
        expected = [*expected, *[leads[0]] * 2, *[leads[1]] * 3, leads[2]]
        total = total + sum(leads)
    assert sample.weights == pytest.approx([0.5 * lead for lead in expected], abs=1e-4)
    assert metrics["aligned"] == pytest.approx(1 if template else 5 / 6)
    assert metrics["kl"] == pytest.approx(-total / (18 if template else 15), abs=1e-4)


def test_a_turn_beyond_the_teachers_context_is_not_distilled(tmp_path):
    folder = write_model(
        tmp_path / "teacher", "gpt2", tokenizer=byte_tokenizer(reverse=True), max_position_embeddings=40
    )
    source = ModelSource(str(folder))
    teacher = Policy.load(source, "cpu")
    translator = Translator(RENDERER, source)
    with scripted_stage(tmp_path, CONVERSATION) as stage:
        opd = Opd(
            TrainSpec(max_completion_tokens=20),
            stage.rollouts(lambda *_: "hello"),
            LocalTeacher(Backend(make_forward(teacher, plan())), translator),
        )
        _, metrics, _ = opd.batch(stage.data.rows, 0)
    assert (metrics["not_distilled"], metrics["aligned"]) == (2, pytest.approx(1 / 3))


def test_the_same_tokens_need_no_translator_and_whole_words_cannot_have_one(tiny_model, tmp_path):
    assert translator_for(RENDERER, ModelSource(str(tiny_model))) is None
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))
    with pytest.raises(InputError, match="neither byte-level nor SentencePiece"):
        translator_for(RENDERER, ModelSource(str(write_model(tmp_path, tokenizer=words))))
