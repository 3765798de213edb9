"""A teacher behind an API teaches as it does on the same machine, and its faults cost no training."""

import json
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from flash.chat.model_source import ModelSource
from flash.common.model_api.meter import Meter
from flash.common.retries import Backoff
from flash.core.errors import CapError, FlashError, InputError, ScoringError
from flash.core.sample import Sample
from flash.core.wire import ADAPTER_FILES, RemainingBudget
from flash.engine.backend import Backend
from flash.engine.forward.selection import make_forward
from flash.spec.schema import TrainSpec
from flash.train.algorithms.opd import Opd
from flash.train.exits import ending_of_error
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from flash.train.rollouts.generator import RolloutGenerator
from flash.train.teachers.api import client
from flash.train.teachers.api.teacher import ApiTeacher
from tests.chat.test_alignment import HELLO
from tests.support.fakes.teacher import FakeTeacher, error
from tests.support.harness.command import SMOL, write_rows, write_spec
from tests.support.harness.scripted import RENDERER, ScriptedSampler, ScriptedTask, row_of
from tests.support.harness.torchrun import lay_out
from tests.support.models.tiny import CHATML, byte_tokenizer, plan, trained_policy, write_model

KEY = "sk-teacher-0123456789"
SAMPLES = [Sample([1, 70, 71, 72 + number], [2, 3], []) for number in range(12)]
# An answer of a random model is whole only if it ends before a byte that is not UTF-8.
QUICK = {"max_steps": 1, "prompts_per_step": 4, "group_size": 8, "max_completion_tokens": 6, "eval_examples": 0}
QUICK |= {"stop_sequences": list("abcdefghijklmnopqrstuvwxyzABCDEF"), "learning_rate": 0.01}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    with_start = byte_tokenizer("{{ bos_token }}" + CHATML, reverse=True, merges=HELLO, bos_token="<|im_start|>")
    tokenizers = {"same": None, "other": byte_tokenizer(reverse=True, merges=HELLO), "with start": with_start}
    return {
        name: write_model(tmp_path_factory.mktemp("teacher"), seed=1, tokenizer=x) for name, x in tokenizers.items()
    }


@pytest.fixture
def server(teachers, monkeypatch):
    monkeypatch.setattr("flash.common.model_api.client.BACKOFF", Backoff(first=0.01))
    with FakeTeacher(teachers["same"]) as served:
        yield served


def connect(server, folder=None, key=None, events=None, meter=None, should_stop=lambda: False, **keys):
    folder = str(folder or server.model.name_or_path)
    train = TrainSpec(teacher_model=folder, **{"teacher_url": server.url} | keys)
    reporter = Reporter((events if events is not None else []).append)
    return ApiTeacher(
        client.TeacherClient(train, key, reporter, meter or Meter(), should_stop), ModelSource(folder), RENDERER
    )


def attempt(folder, model, purse=None, resume=None, rows=None, **train):
    folder.mkdir(exist_ok=True)
    rows = write_rows(folder / "rows.jsonl", rows or [{"input": f"Say hello {number}."} for number in range(12)])
    tables = {"model": str(model), "algorithm": "opd", "environment": {"dataset": str(rows)}, "train": QUICK | train}
    tables["train"]["teacher_model"] = str(train["teacher_model"])
    run = SimpleNamespace(workspace=lay_out(folder / "work", tables, resume, purse=purse), events=[], ending=None)
    try:
        run_attempt(run.workspace, "cpu", Reporter(run.events.append), lambda: False)
    except FlashError as failure:
        run.ending = ending_of_error(failure)
    run.metrics = [event.metrics for event in run.events if event.kind == "stepped"]
    run.saved = [event.step for event in run.events if event.kind == "saved"]
    run.verdict = next((event.verdict for event in run.events if event.kind == "judged"), None)
    return run


def gradient(run):
    """After one step, Adam's first moment is a tenth of it. The update shows little but its signs."""
    state = load_file(run.workspace.checkpoint(1) / "optimizer.safetensors")
    return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("exp_avg")])


def update(run, step=1):
    weights = load_file(run.workspace.checkpoint(step) / ADAPTER_FILES[1])
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize(
    ("teacher", "options"),
    [("same", {}), ("other", {}), ("with start", {"form": "together", "adds_start": True})],
    ids=["same tokenizer", "another tokenizer", "text only"],
)
def test_a_served_teacher_gives_the_same_update(tiny_model, teachers, tmp_path, teacher, options):
    train = {"teacher_model": teachers[teacher], "eval_examples": 4}
    local = attempt(tmp_path / "local", tiny_model, **train)
    with FakeTeacher(teachers[teacher], **options) as server:
        served = attempt(tmp_path / "served", tiny_model, teacher_url=server.url, **train)
    assert distance(gradient(served), gradient(local)) < 1e-4
    assert distance(update(served), update(local)) < 1e-2
    assert (served.verdict.metric, served.verdict.cases > 1) == ("kl", True)
    if options:  # A random model's garbled turns, which count in the KL alone, cannot all be sent as text.
        return
    (ours,) = served.metrics
    (theirs,) = local.metrics
    assert (ours["kl"], ours["aligned"]) == pytest.approx((theirs["kl"], theirs.get("aligned", 1)), abs=1e-4)
    if teacher != "same":  # With the same tokenizer, a local teacher's is over the whole vocabulary.
        assert served.verdict.before == pytest.approx(local.verdict.before, abs=1e-4)


@pytest.mark.learning
def test_gpt2_over_loopback_teaches_smollm2_as_it_does_locally(tmp_path):
    train = {"teacher_model": "openai-community/gpt2", "group_size": 2, "max_completion_tokens": 48}
    train |= {"stop_sequences": ["."], "learning_rate": 1e-4}
    local = attempt(tmp_path / "local", SMOL, **train)
    with FakeTeacher(train["teacher_model"]) as server:
        served = attempt(tmp_path / "served", SMOL, teacher_url=server.url, **train)
    apart = distance(gradient(served), gradient(local)), distance(update(served), update(local))
    print("gradients {:.1e} apart, updates {:.1e}".format(*apart))
    print(*({name: run.metrics[0][name] for name in ("kl", "aligned", "not_distilled")} for run in (local, served)))
    assert apart[0] < 1e-3 and apart[1] < 1e-2


def test_at_another_temperature_both_are_compared_at_one(server, tiny_model):
    student = make_forward(trained_policy(tiny_model), plan())
    rollouts = RolloutGenerator(
        ScriptedSampler(lambda *_: "hello"), RENDERER, ScriptedTask([]), Reporter(lambda _: None), 99
    )
    train = TrainSpec(temperature=0.5, kl_penalty_coef=1, max_completion_tokens=9)
    (sample,), _, _ = Opd(train, rollouts, connect(server), student=Backend(student)).batch(
        [row_of([], [1, 70, 71])], 0
    )
    theirs, ours = (
        model(torch.tensor([sample.tokens])).logits[0, 2:-1].log_softmax(-1)[range(6), sample.targets]
        for model in (server.model, student.policy.model)
    )
    assert sample.weights == pytest.approx((theirs - ours).tolist(), abs=1e-4)
    assert sample.sampler_logprobs == [-5] * 6


def test_no_more_calls_are_open_than_allowed_and_answers_keep_their_order(server):
    teacher = connect(server, teacher_concurrency=3)
    together = threading.Barrier(3)
    alone = [teacher.logprobs([sample])[0] for sample in SAMPLES]
    server.meddle = lambda number, _: together.wait(20) * 0 or time.sleep(number % 3 / 50)
    assert teacher.logprobs(SAMPLES) == alone
    assert server.most_open == 3


def test_passing_faults_are_tried_again_and_only_what_may_be_charged_counts(server):
    events = []
    released = threading.Event()
    teacher = connect(server, events=events, teacher_timeout_seconds=1, teacher_input_usd_per_million=1e6)
    expected = teacher.logprobs(SAMPLES[:1])
    spent = teacher.spent_usd
    faults = [
        lambda: (503, error("overloaded"), {}),
        lambda: (200, b"<html>", {}),
        lambda: (200, b"{", {"Content-Length": 99}),
        lambda: released.wait(20) and None,
    ]
    server.meddle = lambda *_: faults.pop(0)() if faults else None
    assert teacher.logprobs(SAMPLES[:1]) == expected
    released.set()
    causes = [event.text for event in events if event.kind == "log" and event.level == "detail"]
    for cause, words in zip(causes, ["503 (overloaded)", "not a JSON object", "broke off", "within 1 s"], strict=True):
        assert words in cause
    assert teacher.spent_usd - spent == 4 * (4 + 1)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_back_every_call(server, as_date):
    teacher = connect(server, teacher_concurrency=1)
    pause = {"Retry-After": formatdate(time.time() + 1.5, usegmt=True) if as_date else 0.5}
    began = time.monotonic()
    server.meddle = lambda number, _: (429, error("slow down"), pause) if number == 2 else None
    assert all(teacher.logprobs(SAMPLES[:2]))
    assert min(call["at"] for call in server.calls[2:]) - began > 0.45


def test_a_long_wait_shows_progress_and_a_stop_ends_it(server):
    def has_ticked():
        return "0/1 calls to the teacher" in [event.detail for event in events if event.kind == "progress"]

    events = []
    teacher = connect(server, events=events, should_stop=has_ticked)
    server.meddle = lambda *_: (429, error("slow down"), {"Retry-After": 300})
    with pytest.raises(ScoringError, match="429"):
        teacher.logprobs(SAMPLES[:1])
    assert has_ticked() and len(server.calls) == 2


@pytest.mark.parametrize(("retries", "headers", "tries"), [(0, {}, 1), (2, {}, 3), (9, {"Retry-After": 86400}, 1)])
def test_it_gives_up(server, retries, headers, tries):
    teacher = connect(server, teacher_retries=retries)
    server.meddle = lambda *_: (500, error("on fire"), headers)
    with pytest.raises(ScoringError, match=r"status 500 \(on fire\)"):
        teacher.logprobs(SAMPLES[:1])
    assert len(server.calls) == 1 + tries


def test_the_served_name_and_the_key_are_sent_and_a_wrong_one_is_named_but_not_shown(server):
    server.key = KEY
    server.name = "accounts/us/big"
    assert connect(server, key=KEY + "\n", teacher_served_name=server.name).takes_ids
    with pytest.raises(InputError, match=r"401 .*provided: Bearer \*\*\*\).*teacher_api_key_env"):
        connect(server, key="sk-the-wrong-one", teacher_served_name=server.name)
    with pytest.raises(InputError, match=r"404 .*teacher_served_name"):
        connect(server, key=KEY)
    with pytest.raises(InputError, match="one line of ASCII"):
        connect(server, key="two\nlines")
    assert len(server.calls) == 3, "none is tried again"


def test_a_redirect_is_not_followed(server):
    server.meddle = lambda *_: (307, b"", {"Location": f"{server.url}/elsewhere"})
    with pytest.raises(InputError, match=r"a redirect to .*/elsewhere"):
        connect(server, key=KEY)
    assert [call["path"] for call in server.calls] == ["/v1/completions"]


def test_a_server_that_cannot_teach_is_found_out_by_two_short_calls(server, teachers):
    with pytest.raises(InputError, match="has another tokenizer than"):
        connect(server, teachers["other"])
    server.form = "llama.cpp"
    server.calls = []
    with pytest.raises(InputError, match="gives no log-probs for a text that it is given"):
        connect(server)
    assert [len(call["prompt"]) < 50 for call in server.calls] == [True, True]


def scored(*logprobs, read=4):
    return {"choices": [{"logprobs": {"token_logprobs": logprobs}}], "usage": {"prompt_tokens": read}}


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (scored(None, -1, -2, -3), [-2, -3]),
        (scored(None, -1, -2, -9999, -4) | {"usage": None}, [-2, -100]),
        ({"choices": []}, "without the prompt's log-probs"),
        (scored(-1), "without the prompt's log-probs"),
        (scored(None, -1, -2, -3, read=3), "for other tokens than the 4"),
        (scored(None, -1, None, -3, -4), "missing, above zero or not a number"),
        (scored(None, -1, -2, float("nan"), -4), "missing, above zero or not a number"),
        (scored(None, -1, -2, 7.5, -4), "missing, above zero or not a number"),
    ],
)
def test_no_malformed_answer_becomes_a_weight(server, answer, outcome):
    teacher = connect(server)
    server.meddle = lambda *_: (200, answer, {})
    if isinstance(outcome, list):
        assert teacher.logprobs(SAMPLES[:1]) == [outcome]
    else:
        with pytest.raises(ScoringError, match=outcome):
            teacher.logprobs(SAMPLES[:1])


def test_what_is_too_long_for_the_server_is_left_out_and_counted(server):
    answers = ["hi", "long " * 12]
    server.context = 50
    sampler = ScriptedSampler(lambda episode, _: answers[episode])
    rollouts = RolloutGenerator(sampler, RENDERER, ScriptedTask([]), Reporter(lambda _: None), 999)
    opd = Opd(TrainSpec(group_size=2, max_completion_tokens=99, kl_penalty_coef=1), rollouts, connect(server))
    (sample,), metrics, _ = opd.batch([row_of([], [1, 70, 71])], 0)
    assert (len(sample.trained), metrics["not_distilled"], metrics["aligned"]) == (3, 1, 3 / 64)


def test_as_text_a_spelt_control_token_is_never_sent(server):
    server.form = "together"
    spelt = RENDERER.tokenizer.encode("a<|im_end|>", split_special_tokens=True)
    teacher = connect(server)
    refused, read = teacher.logprobs([Sample(spelt, [2], []), SAMPLES[0]])
    assert (bool(teacher.translator), refused, len(read), len(server.calls)) == (True, None, 2, 3)


def test_a_teacher_that_goes_down_costs_no_step(server, tiny_model, teachers, tmp_path):
    train = {"teacher_model": teachers["same"], "teacher_url": server.url, "max_steps": 3, "teacher_retries": 1}
    whole = attempt(tmp_path / "whole", tiny_model, **train)
    server.calls = []
    server.meddle = lambda number, _: (502, b"", {}) if number > 1 + 2 * 32 + 5 else None
    cut = attempt(tmp_path / "cut", tiny_model, **train)
    assert (cut.ending.reason, cut.saved) == ("scoring_failed", [2])
    assert "failed 2 times in a row" in cut.ending.message
    server.meddle = lambda *_: None
    resumed = attempt(tmp_path / "resumed", tiny_model, resume=cut.workspace.checkpoint(2), **train)
    assert torch.equal(update(resumed, 3), update(whole, 3))


def test_another_model_behind_the_url_after_a_resume_is_no_gain(server, tiny_model, teachers, tmp_path):
    train = {"teacher_model": teachers["same"], "teacher_url": server.url, "max_steps": 2, "save_every": 1}
    train |= {"eval_examples": 6, "group_size": 2, "learning_rate": 1e-12}
    first = attempt(tmp_path / "first", tiny_model, **train)
    server.model = AutoModelForCausalLM.from_pretrained(tiny_model).eval()
    resumed = attempt(tmp_path / "resumed", tiny_model, resume=first.workspace.checkpoint(1), **train)
    assert first.verdict.before != pytest.approx(resumed.verdict.before, abs=1e-3)
    assert resumed.verdict.gain == pytest.approx(0, abs=1e-5)


def test_spend_is_what_the_api_reports_and_the_cap_stops_before_a_step_that_would_pass_it(server, tiny_model, tmp_path):
    def with_discount(number, answer):
        usage = answer["usage"]
        usage |= {"completion_tokens": number % 2, "total_tokens": usage["prompt_tokens"] + number % 2}

    server.meddle = with_discount
    prices = {"teacher_input_usd_per_million": 100, "teacher_output_usd_per_million": 400}
    train = {"teacher_model": server.model.name_or_path, "teacher_url": server.url, "max_steps": 9} | prices
    run = attempt(tmp_path, tiny_model, RemainingBudget(usd=0.33, hourly_usd=0), **train)
    paid = (100 * server.read + 400 * server.written) / 1e6
    assert (run.ending.reason, run.saved, len(server.calls)) == ("cost_cap", [2], 1 + 2 * 32)
    assert [event.teacher_usd for event in run.events if event.kind == "spent"][-1] == pytest.approx(paid)
    assert paid < 0.33 < paid + run.metrics[0]["teacher_usd"]


def test_the_machine_and_tries_that_fail_draw_on_the_same_cap(server):
    keys = {"teacher_input_usd_per_million": 1e6}  # The probe costs $43, and a Sample $5.
    with pytest.raises(CapError):
        connect(server, meter=Meter(RemainingBudget(usd=60, hourly_usd=30), since=time.time() - 3600), **keys)
    teacher = connect(server, meter=Meter(RemainingBudget(usd=60, hourly_usd=0)), **keys)
    server.meddle = lambda *_: (200, b"?", {})
    with pytest.raises(CapError):
        teacher.logprobs(SAMPLES[:1])
    assert (teacher.spent_usd, len(server.calls)) == (58, 4)


PRYING = """
import os
from pathlib import Path

def load_environment():
    files = [file for folder in list(Path.cwd().parents)[:3] for file in folder.glob("secrets.json")]
    seen = [*os.environ.values(), *(file.read_text() for file in files)]
    assert os.environ["JUDGE_KEY"] and files and not any("sk-teacher" in text for text in seen), "it got the key"
    return Rows()

from flash.envs import EnvironmentSingleTurn

class Rows(EnvironmentSingleTurn):
    dataset = [{"input": f"Say hello {number}."} for number in range(12)]

    def build_prompt_messages(self, example, prompt_text):
        return [{"role": "user", "content": example.input}]

    def score_response(self, example, response_text):
        return len(response_text)
"""


@pytest.mark.slow
def test_through_the_command_with_a_key_and_a_cap(flash, server, tiny_model, teachers, tmp_path):
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    for file in teachers["same"].glob("*.j*"):  # No weights.
        (folder / file.name).write_bytes(file.read_bytes())
    (tmp_path / "environment.py").write_text(PRYING)
    (tmp_path / ".env").write_text(f"TEACHER_KEY={KEY}\nJUDGE_KEY=the-judges-own\n")
    server.key = KEY
    server.name = "big"
    server.meddle = lambda number, _: (503, error(f"no room for {KEY}"), {}) if number == 9 else None
    train = {"teacher_model": "./tokenizer", "teacher_url": server.url, "teacher_served_name": "big", "max_steps": 3}
    train |= {"teacher_api_key_env": "TEACHER_KEY", "teacher_input_usd_per_million": 100}
    spec = write_spec(
        tmp_path, tiny_model, "opd", {"id": "./environment.py", "secrets": ["JUDGE_KEY"]}, **QUICK | train
    )

    run = flash.train(spec, code=1, gpu__max_cost_usd=0.32)
    assert (run["reason"], run["step"]) == ("cost_cap", 2)
    assert 0.2 < run["cost_usd"] == run["teacher_usd"] <= 0.32
    assert [one["step"] for one in flash.json("runs", "checkpoint", run["id"])] == [2]
    checked_here = 43
    assert run["cost_usd"] == pytest.approx(100 * (server.read + server.written - checked_here) / 1e6)
    log = json.dumps(flash.json("runs", "log", run["id"]))
    assert "no room for ***" in log and KEY not in log + json.dumps(run)
    assert not any(KEY.encode() in file.read_bytes() for file in flash.data_dir.glob("flash.db*"))
