"""Runs with a judge: they learn, keep their cap, and get a verdict that no outage or change of judge can tilt."""

import json
import random
from types import SimpleNamespace

import pytest

from flash.common.retries import Backoff
from flash.core.errors import FlashError
from flash.core.wire import CASES_FILE, RemainingBudget
from flash.train.exits import ending_of_error
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from tests.support.fakes.judge import FakeJudge, answers_in
from tests.support.fakes.teacher import error
from tests.support.harness.command import EXAMPLES, SMOL, write_rows, write_spec
from tests.support.harness.torchrun import lay_out

KEY = "sk-judge-0123456789"
WORDS = ["apple", "river", "stone", "cloud", "tiger", "piano", "glass", "north", "candle", "mirror"]
ROWS = [{"input": f"{first} {second}?"} for first in WORDS for second in WORDS[:4]]
QUICK = {"max_steps": 3, "prompts_per_step": 2, "group_size": 4, "max_completion_tokens": 4, "eval_examples": 8}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("flash.common.model_api.client.BACKOFF", Backoff(first=0.01))
    with FakeJudge(rule=lambda answer: sum(answer.encode()) % 6) as served:
        yield served


def attempt(folder, model, judge, algorithm="grpo", rows=ROWS, purse=None, resume=None, train=QUICK):
    folder.mkdir(exist_ok=True)
    environment = {"dataset": str(write_rows(folder / "rows.jsonl", rows)), "reward": "judge", "judge": judge}
    tables = {"model": str(model), "algorithm": algorithm, "environment": environment, "train": train}
    run = SimpleNamespace(workspace=lay_out(folder / "work", tables, resume, purse=purse), events=[], ending=None)
    try:
        run_attempt(run.workspace, "cpu", Reporter(run.events.append), lambda: False)
    except FlashError as failure:
        run.ending = ending_of_error(failure)
    run.metrics = [event.metrics for event in run.events if event.kind == "stepped"]
    run.saved = [event.step for event in run.events if event.kind == "saved"]
    run.usd = max([0, *(event.judge_usd for event in run.events if event.kind == "spent")])
    run.verdict = next((event.verdict for event in run.events if event.kind == "judged"), None)
    return run


def cases_of(run):
    return [json.loads(line) for line in (run.workspace.verdict / CASES_FILE).read_bytes().splitlines()]


def test_training_ranks_groups_and_the_verdict_scores_each_answer_alone(server, tiny_model, tmp_path):
    run = attempt(tmp_path, tiny_model, server.table(mode="rank"))
    assert [step["reward"] for step in run.metrics] == pytest.approx([0.5] * 3)
    assert all(0 < step["reward/score"] < 0.5 and step["grad_norm"] > 0 for step in run.metrics)
    assert [len(answers_in(call)) > 1 for call in server.calls] == [False] + [True] * 6 + [False] * 16
    sides = [case[side] for case in cases_of(run) for side in ("before", "after")]
    assert all(one["score"] == server.rule(one["answer"]) / 10 and "characters" in one["reason"] for one in sides)
    assert (run.verdict.metric, run.verdict.constant, run.verdict.trained_on_judge) == ("judge", None, True)


def test_an_outage_costs_no_step_and_a_kinder_judge_after_the_resume_is_no_gain(server, tiny_model, tmp_path):
    train = QUICK | {"learning_rate": 1e-12}
    server.meddle = lambda number, *_: (502, error("down"), {}) if number > 1 + 2 * 8 + 3 else None
    cut = attempt(tmp_path / "cut", tiny_model, server.table(retries=1), train=train)
    assert (cut.ending.reason, cut.saved) == ("scoring_failed", [2])
    assert all(step["reward_failures"] == step["reward_crashes"] == 0 for step in cut.metrics)
    server.meddle = lambda *_: None
    server.rule = lambda _: 9
    resumed = attempt(tmp_path / "resumed", tiny_model, server.table(), resume=cut.workspace.checkpoint(2), train=train)
    assert (resumed.verdict.before, resumed.verdict.gain, resumed.verdict.result) == (0.9, 0, "no clear change")


def test_answers_without_a_grade_are_unscored_in_the_verdict_and_not_zeros(server, tiny_model, tmp_path):
    server.rule = lambda _: 7
    server.meddle = lambda _, body, __: "Hm." if "gamma" in str(body) else None
    rows = [{"input": f"{word} {number}?", "output": "Yes."} for number, word in enumerate([*WORDS, "gamma"] * 4)]
    train = {"max_steps": 1, "max_completion_tokens": 4, "eval_examples": 22}
    verdict = attempt(tmp_path, tiny_model, server.table(), "sft", rows, train=train).verdict
    assert (verdict.before, verdict.after) == pytest.approx((0.7, 0.7))
    assert verdict.unscored.before == verdict.unscored.after > 0 and not (verdict.crashed or verdict.trained_on_judge)


def test_a_refused_answer_is_pushed_away_from_and_counts_alike_before_and_after(server, tiny_model, tmp_path):
    def is_filtered(answer):
        return len(answer) < 6 and sum(answer.encode()) % 3 == 0  # Flash's own answers are longer.

    server.meddle = lambda _, body, __: any(map(is_filtered, answers_in(body))) and (400, error("filtered"), {})
    run = attempt(tmp_path, tiny_model, server.table(mode="rank"), train=QUICK | {"learning_rate": 1e-12})
    assert sum(step["reward_crashes"] for step in run.metrics) and not any(x["reward_failures"] for x in run.metrics)
    assert run.verdict.crashed.before == run.verdict.crashed.after > 0 and not run.verdict.unscored


def test_dpo_gets_the_judges_scores_beside_its_own(server, tiny_model, tmp_path):
    rows = [row | {"chosen": "Yes.", "rejected": "No."} for row in ROWS]
    train = {"max_steps": 1, "max_completion_tokens": 4, "eval_examples": 6}
    (suite,) = attempt(tmp_path, tiny_model, server.table(), "dpo", rows, train=train).verdict.suites
    assert (suite.metric, suite.cases, len(server.calls)) == ("suite judge", 6, 1 + 2 * 6) and not suite.unscored


def test_the_cap_stops_the_run_before_a_step_that_would_pass_it(server, tiny_model, tmp_path):
    judge = server.table(input_usd_per_million=100, max_completion_tokens=50)
    run = attempt(tmp_path, tiny_model, judge, purse=RemainingBudget(usd=0.55, hourly_usd=0))
    assert (run.ending.reason, run.saved, len(server.calls)) == ("cost_cap", [2], 1 + 2 * 8)
    assert run.usd == pytest.approx((server.read + server.written) / 1e4)
    assert run.usd < 0.55 < run.usd + run.metrics[-1]["judge_usd"]


def troubled(rule, **options):
    """Slow, rate-limited, and malformed in one reply of seven."""
    judge = FakeJudge(rule, key=KEY, **options)
    chance = random.Random(0)
    faults = ["I would rather not say.", '{"grades": [{"reason": "It is', (200, b"<html>", {})]
    judge.meddle = lambda *_: chance.choice(faults) if chance.random() < 1 / 7 else None
    return judge


def judged_spec(folder, model, judge, rows, train, **keys):
    (folder / ".env").write_text(f"JUDGE_KEY={KEY}\n")
    table = judge.table(api_key_env="JUDGE_KEY", **keys)
    return write_spec(folder, model, "grpo", {"dataset": str(rows), "reward": "judge", "judge": table}, **train)


@pytest.mark.slow
def test_through_the_command_with_a_key_and_a_cap(flash, tiny_model, tmp_path):
    with troubled(lambda answer: sum(answer.encode()) % 11, seconds=0.05, per_second=8) as judge:
        rows = write_rows(tmp_path / "rows.jsonl", ROWS)
        keys = {"input_usd_per_million": 100, "max_completion_tokens": 50}
        spec = judged_spec(tmp_path, tiny_model, judge, rows, QUICK | {"max_steps": 50}, **keys)
        run = flash.train(spec, code=1, gpu__max_cost_usd=1.5)
    assert run["reason"] == "cost_cap" and run["step"] > 0 and judge.limited
    assert 0.5 < run["cost_usd"] == run["judge_usd"] <= 1.5
    shown = json.dumps([flash.json("runs", "samples", run["id"]), flash.json("runs", "log", run["id"]), run])
    assert " characters." in shown and KEY not in shown


def brevity(answer):
    words = len(answer.split())
    return max(0, 10 - max(0, words - 12) / 3 - 3 * (not answer.endswith("."))) if words > 2 else 0


@pytest.mark.learning
@pytest.mark.parametrize("mode", ["score", "rank"])
def test_grpo_learns_from_a_troubled_judge_and_stops_at_its_cap(flash, tmp_path, mode):
    train = {"max_steps": 12, "prompts_per_step": 4, "group_size": 4, "max_completion_tokens": 40, "eval_examples": 32}
    cap = {"score": 0.5, "rank": 0.2}[mode]
    with troubled(brevity, seconds=0.5, per_second=6) as judge:
        keys = {"mode": mode, "input_usd_per_million": 10, "max_completion_tokens": 200}
        spec = judged_spec(tmp_path, SMOL, judge, EXAMPLES / "opd/questions.jsonl", train, **keys)
        capped = flash.train(spec, code=1, gpu__max_cost_usd=cap)
        run = flash.json("runs", "resume", capped["id"], "--max-cost-usd", 5)
    verdict = run["verdict"]
    print(f"{mode}: capped at step {capped['step']}, ${capped['judge_usd']:.3f} of ${cap}; {judge.limited} 429s;")
    print({key: verdict[key] for key in ("before", "after", "low", "high", "cases", "label")}, run["judge_usd"])
    assert capped["reason"] == "cost_cap" and 0 < capped["step"] < 12 and cap / 2 < capped["judge_usd"] <= cap
    assert judge.limited and verdict["result"] == "better"


def test_a_refused_key_is_bad_input_since_resuming_would_send_it_again(server, tiny_model, tmp_path):
    server.key = KEY
    assert attempt(tmp_path, tiny_model, server.table()).ending.reason == "bad_input"
