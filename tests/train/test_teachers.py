"""What a teacher is shown and asked: images, and no token that a grammar forced."""

from dataclasses import replace

import pytest
import torch

from flash.chat.model_source import ModelSource
from flash.chat.teacher_tokens import translator_for
from flash.core.sample import Sample
from flash.engine.backend import Backend
from flash.engine.forward.selection import make_forward
from flash.engine.model.policy import Policy
from flash.spec.schema import TrainSpec
from flash.train.algorithms.opd import Opd
from flash.train.reporter import Reporter
from flash.train.rollouts.generator import RolloutGenerator
from flash.train.teachers.base import LocalTeacher
from flash.train.teachers.scoring import without_forced
from tests.chat.test_alignment import HELLO, QUESTION
from tests.support.fakes.teacher import FakeTeacher
from tests.support.harness.scripted import RENDERER, ScriptedSampler, ScriptedTask, row_of
from tests.support.models.tiny import END, VOCABULARY, byte_tokenizer, plan, write_model
from tests.support.models.vision import data_uri, png, write_vision_model
from tests.train.test_teacher_api import attempt

ANY = b"\xff" * (4 * -(-VOCABULARY // 32))


def only(token):
    return (1 << token).to_bytes(len(ANY), "little")


class Constrained(ScriptedSampler):
    """Of "hello" and the end token, only the second l and the end were chosen."""

    def step(self):
        return {key: self._forced(completion) for key, completion in super().step().items()}

    def _forced(self, completion):
        chosen = [at in (3, 5) for at in range(6)]
        allowed = [ANY if free else only(token) for free, token in zip(chosen, completion.tokens, strict=True)]
        return replace(completion, allowed=allowed, logprobs=[-5.0 * free for free in chosen])


@pytest.mark.parametrize("by_text", [False, True])
def test_forced_tokens_get_no_weight_and_do_not_count_in_the_kl(tmp_path, by_text):
    tokenizer = byte_tokenizer(merges=HELLO, reverse=True) if by_text else byte_tokenizer()
    source = ModelSource(str(write_model(tmp_path, tokenizer=tokenizer)))
    teacher = Policy.load(source, "cpu")
    train = TrainSpec(kl_penalty_coef=1, max_completion_tokens=20)
    rollouts = RolloutGenerator(
        Constrained(lambda *_: "hello"), RENDERER, ScriptedTask([]), Reporter(lambda _: None), 99
    )
    opd = Opd(train, rollouts, LocalTeacher(Backend(make_forward(teacher, plan())), translator_for(RENDERER, source)))
    (sample,), metrics, _ = opd.batch([row_of(QUESTION, RENDERER.prompt(QUESTION))], 0)

    text = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True) + "hello"
    tokens = torch.tensor([*tokenizer.encode(text), END])
    theirs = teacher.model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()
    leads = theirs[-2 if by_text else -3] + 5, theirs[-1] + 5  # By text, that l lies in the stretch "llo".
    assert sample.weights == pytest.approx([0, 0, 0, leads[0], 0, leads[1]], abs=1e-4)
    assert (metrics["kl"], metrics.get("aligned", 1)) == pytest.approx((-sum(leads) / 2, 1), abs=1e-4)


def test_the_verdicts_kl_is_over_the_chosen_tokens():
    mixed = Sample([1, 2, 3, 4], [1, 2, 3], [1.0] * 3, allowed=[only(2), ANY, only(4)])
    plain = Sample([1, 2], [1], [1.0])
    forced = Sample([1, 2], [1], [1.0], allowed=[only(2)])
    assert without_forced([mixed, forced, plain]) == [replace(mixed, trained=[2], weights=[1.0], allowed=[ANY]), plain]


def with_images(folder, student, **train):
    rows = [{"input": f"Colour {number}?", "image": data_uri(png(seed=number))} for number in range(4)]
    return attempt(folder, student, rows=rows, **train)


def test_a_teacher_gets_images_in_its_own_tokens_or_is_refused(tiny_model, tmp_path):
    student = write_vision_model(tmp_path / "student", "qwen3_vl")
    finer = write_vision_model(
        tmp_path / "finer", "qwen3_vl", processor={"size": {"shortest_edge": 1024, "longest_edge": 4096}}
    )
    (itself,), (other,) = (
        with_images(tmp_path / f"by {teacher.name}", student, teacher_model=teacher).metrics
        for teacher in (student, finer)
    )
    assert "aligned" not in itself and abs(itself["kl"]) < 1e-4
    assert other["aligned"] > 0 and other["grad_norm"] > 0

    blind = with_images(tmp_path / "blind", student, teacher_model=tiny_model)
    with FakeTeacher(tiny_model) as server:
        served = with_images(tmp_path / "served", student, teacher_model=tiny_model, teacher_url=server.url)
    assert "cannot be shown them" in blind.ending.message
    assert ("/completions takes none" in served.ending.message, server.calls) == (True, [])
