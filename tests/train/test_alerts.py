"""Each warning is raised by a run that is built to deserve it, and `RUN/best` is chosen apart from the verdict."""

import random
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.core.errors import InputError
from flash.data.prepare import choose_rows
from flash.plan.schedule import held_out_passes
from flash.spec.validation import parse_spec
from flash.train.callbacks.alerts import Alerts
from flash.train.checkpoints.state import AlertState, TrainerState, read_state
from flash.train.reporter import Reporter
from flash.train.trainer import StepResult
from tests.support.harness.attempts import Played, audited, play, tables_for, told, with_own_weights
from tests.support.harness.command import write_rows
from tests.support.harness.control_plane import World, ended, report
from tests.support.harness.scripted import RENDERER
from tests.support.harness.tasks import load_task, make_spec

# Every answer ends in time.
WHOLE = {"structured_outputs": {"regex": "[ab]{4}"}, "save_every": 100}
SHARE_OF_A = "text.count('a') / 4"


def warned(run):
    return {event.code: event for event in run.of("warned")}


def data_of(spec, scratch, seen=frozenset()):
    with closing(load_task(spec, scratch)) as task:
        return choose_rows(spec, task, RENDERER, set(seen))


def inputs(rows):
    return {row.example.input for row in rows}


def test_a_run_that_learns_at_its_pace_gets_no_warning(tiny_model, tmp_path):
    run = play(tmp_path, tiny_model, reward=SHARE_OF_A, max_steps=12, learning_rate=2e-3, eval_examples=4, **WHOLE)
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] and not warned(run)


def test_equal_rewards_are_warned_of_once_across_attempts(tiny_model, tmp_path):
    run = play(tmp_path, tiny_model, reward="0.0", max_steps=12, stop_at=6, **WHOLE)
    (alert,) = run.of("warned")
    assert (alert.code, alert.step, alert.keys[0]) == ("no_signal", 10, "train.group_size")
    assert alert.text.startswith("in 100% of the groups in steps 1 to 10 all answers got the same reward")


def test_answers_that_are_cut_off(tiny_model, tmp_path):
    (alert,) = play(tmp_path, tiny_model, max_steps=2).of("warned")
    assert alert.code == "cut_off" and "Raise train.max_completion_tokens from 8" in alert.text


def test_entropy_that_collapses(tiny_model, tmp_path):
    alerts = warned(play(tmp_path, tiny_model, reward=SHARE_OF_A, max_steps=26, learning_rate=0.03, **WHOLE))
    assert alerts.keys() == {"entropy_collapse", "no_signal"}
    assert "Lower train.learning_rate" in alerts["entropy_collapse"].text
    assert "may have mastered these rows" in alerts["no_signal"].text


def test_a_sampler_that_is_left_behind(tiny_model, tmp_path, monkeypatch):
    with_own_weights(monkeypatch, range(100))
    (alert,) = play(tmp_path, tiny_model, reward=SHARE_OF_A, learning_rate=0.03, **WHOLE).of("warned")
    assert (alert.code, alert.step) == ("sampler_drift", 4)


def test_a_loss_that_is_not_finite_is_not_applied(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("flash.train.algorithms.grpo.advantages", lambda rewards: [1e300] * len(rewards))
    run = play(tmp_path, tiny_model, max_steps=2, **WHOLE)
    assert [(one.code, one.step) for one in run.of("warned")] == [("not_finite", 1), ("not_finite", 2)]
    assert "learning: the adapter of step-2 still has its initial weights" in told(
        audited(run.root, tiny_model), "failed"
    )


@pytest.mark.parametrize("eval_every", [{"eval_every": 4}, {}])
def test_a_held_out_score_that_falls_while_the_reward_climbs(tiny_model, tmp_path, eval_every):
    settings = {"max_steps": 12, "learning_rate": 0.005, "eval_examples": 12, **eval_every, **WHOLE}
    trained = inputs(data_of(parse_spec(tables_for(tmp_path, tiny_model, **settings)), tmp_path).rows)
    reward = f"text.count('a') * (1 if example.input in {trained} else -1) + len(example.input) / 100"
    alert = warned(play(tmp_path, tiny_model, reward=reward, **settings))["held_out_falling"]
    assert "while the training reward climbed" in alert.text
    assert ("train.eval_every" in alert.keys) != bool(eval_every)


@pytest.fixture(scope="module")
def overfitted(tiny_model, tmp_path_factory):
    """Its answers are random, so beyond their form there is nothing to learn but the rows themselves."""
    folder = tmp_path_factory.mktemp("overfitted")
    chance = random.Random(0)
    settings = {"max_steps": 62, "batch_size": 8, "learning_rate": 0.01, "eval_examples": 8, "eval_every": 10}
    tables = tables_for(folder, tiny_model, "sft", None, max_examples=8, save_every=100, **settings)
    rows = [{"input": f"item {number}", "output": "".join(chance.choices("abcd", k=6))} for number in range(80)]
    write_rows(folder / "rows.jsonl", rows)
    return Played(folder, tables, stop_at=35)


def test_the_best_checkpoint_is_kept_across_attempts(overfitted):
    scores = {step["step"]: step["held_out"] for step in overfitted.metrics if "held_out" in step}
    assert list(scores) == [10, 20, 30, 40, 50, 60, 62]
    best = [saved.best for saved in overfitted.of("saved") if saved.best][-1]
    assert best.step == min(scores, key=scores.get) < 35
    assert (best.metric, best.score, best.cases) == ("loss", scores[best.step], 8) and best.beats_the_start
    assert read_state(overfitted.root / "step-62").standing.best == best
    verdict = overfitted.of("judged")[0].verdict
    assert verdict.best.step == best.step and verdict.best.after < verdict.after
    assert "while the training loss fell" in warned(overfitted)["held_out_falling"].text
    assert "Take RUN/best" in warned(overfitted)["held_out_falling"].text


def test_a_checkpoint_from_before_the_watch_opens():
    assert TrainerState.model_validate_json('{"format": 1, "step": 3, "before": {}}').standing.best is None


@pytest.mark.parametrize("own_file", [False, True])
def test_the_choosing_cases_are_apart_and_leave_the_verdicts_as_they_were(tmp_path, own_file):
    rows = [{"input": f"item {number % 150}", "output": "x"} for number in range(200)]
    files = {"dataset": write_rows(tmp_path / "rows.jsonl", rows)}
    if own_file:
        files["eval_dataset"] = write_rows(
            tmp_path / "eval.jsonl", rows[:80] + [{"input": x, "output": "x"} for x in "abc"]
        )
    plain, data = (data_of(make_spec(train=train, **files), tmp_path) for train in ({}, {"eval_every": 5}))
    assert len(data.choosing) == 20 and inputs(data.held_out) == inputs(plain.held_out)
    assert not inputs(data.choosing) & inputs([*data.rows, *data.held_out])

    later = data_of(make_spec(train={"eval_every": 5}, **files), tmp_path, {row.example.key for row in plain.rows})
    assert len(later.choosing) == 20 and any("trained on by a run that this one" in one for one in later.warnings)


def test_too_few_rows_to_choose_with(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "x"} for number in range(12)])
    with pytest.raises(InputError, match=r"train\.eval_every .* at least 20"):
        data_of(make_spec(train={"eval_every": 5}, dataset=rows), tmp_path)


def test_the_plane_keeps_the_first_warning_of_each_kind_and_the_best_checkpoint(tmp_path):
    world = World(tmp_path)
    run = world.submit().json()["id"]
    worker = world.worker()
    assert "has no checkpoint" in world.get(run, "/checkpoints/best/weights")["detail"]
    alerts = [{"code": "not_finite", "step": step, "text": "take RUN/best", "keys": []} for step in (1, 2)]
    assert report(worker, *({"kind": "warned"} | one for one in alerts), world.saved(1)).is_success
    assert world.get(run)["warnings"] == [alerts[0] | {"text": f"take {run}/best"}]
    assert world.get(run, "/logs")["logs"].count(f"take {run}/best") == 2
    assert "train.eval_every was unset" in world.get(run, "/checkpoints/best/weights")["detail"]
    assert report(worker, {"kind": "tracked", "url": "javascript:alert(1)"}, first=3).status_code in (400, 422)

    best = {"metric": "exact", "score": 0.5, "start": 0.25, "cases": 8}
    saves = [world.saved(step) | ({"best": best | {"step": step}} if step in (2, 4) else {}) for step in range(2, 7)]
    assert report(worker, *saves, ended("completed"), first=3).is_success
    world.wait(60 * 86_400, every=10 * 86_400)
    assert world.get(run)["best"] == best | {"step": 4}
    assert [(one["step"], one["best"]) for one in world.get(run, "/checkpoints")] == [(4, True), (6, False)]
    assert world.user.get(f"/runs/{run}/checkpoints/best/weights").content == bytes([4])
    later = world.submit(train={"init_from_adapter": f"{run}/best"}).json()
    assert later["spec"]["train"]["init_from_adapter"] == f"{run}/step-4"


def test_a_quote_counts_the_scoring():
    train = make_spec(train={"eval_every": 10}, dataset="rows").train
    assert held_out_passes(train, rows=10_000, cases=400, steps=95, from_step=0) == 2 + 11 / 2
    assert held_out_passes(train, rows=10_000, cases=400, steps=95, from_step=80) == 1 + 2 / 2


def test_a_run_that_began_from_an_adapter_is_not_told_to_begin_from_one():
    spec = make_spec("grpo", train={"init_from_adapter": "run-0123abcd"}, dataset="rows", reward="exact")
    events = []
    alerts = Alerts(spec, 1, Reporter(events.append), AlertState())
    alerts.on_step_end(StepResult(1, 8, {"reward": 1, "groups_without_signal": 8}, [None] * 64, None))
    (warning,) = events
    assert "harder rows" in warning.text and "init_from_adapter" not in warning.text


NUMBERS = st.none() | st.floats(-1e300, 1e300)


@given(st.lists(st.dictionaries(st.sampled_from(["reward", "entropy", "sampler_gap"]), NUMBERS), max_size=30))
def test_no_figures_can_end_a_run(steps):
    events = []
    spec = make_spec("grpo", dataset="rows", reward="exact")
    state = AlertState()
    alerts = Alerts(spec, len(steps), Reporter(events.append), state)
    for number, metrics in enumerate(steps, 1):
        alerts.on_step_end(StepResult(number, 4, metrics | {"groups_without_signal": 4}, [None] * 8, None))
    assert len({event.code for event in events}) == len(events)
    assert AlertState.model_validate_json(state.model_dump_json()) == state
