"""Whatever weakens a verdict stands beside it in the terminal, the JSON and the model card, and the gate obeys it."""

import math

import pytest

from flash.client import Client
from flash.core.verdict import Case
from flash.results import comparison
from flash.results.model_card import model_card
from flash.results.paired_test import paired_test
from tests.support.harness.control_plane import World, cloud, ended, tar_gz
from tests.support.harness.reported_runs import (
    BEST_EARLIER,
    CRASHED,
    FALLING,
    JUDGE_DOWN,
    MARKUP,
    MISHAPS,
    RISING,
    UNSCORED,
    ReportedRun,
    episode,
    judged,
)

# All that a verdict had before it had counts and a digest.
FIRST_FIELDS = ("metric", "before", "after", "gain", "low", "high", "cases", "result", "examples")


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, cloud(), shared=True)


@pytest.fixture
def flash(world_command):
    return world_command


@pytest.fixture
def card(flash, tmp_path):
    def of(run, which="final"):
        weights = tmp_path / "weights"
        weights.write_bytes(b"")
        with Client() as client:
            return model_card(client.run(run.id), client.checkpoint(f"{run.id}/{which}"), weights, merged=False)

    return of


def gate(flash, run, bar=0, code=0):
    return flash("runs", "status", run.id, "--require-gain", bar, code=code).stderr


def assert_shown_everywhere(flash, card, run, label, caveat):
    assert label in flash("runs", "list").stdout
    for shown in (flash("runs", "status", run.id).stdout, flash("runs", "compare", run.id).stdout, card(run)):
        assert label in shown and caveat in shown
    (event,) = [one.data for one in Client().events(run.id, follow=False) if one.kind == "verdict"]
    for verdict in (event, flash.json("runs", "status", run.id)["verdict"]):
        assert verdict["label"] == label and caveat in verdict["caveats"][0]


def test_cases_that_a_judge_was_down_for_are_counted_everywhere(flash, card, world):
    run = ReportedRun(world).save_adapter(1, final=True).finish("reward", JUDGE_DOWN)
    caveat = "0 answers before training and 12 after could not be scored"
    assert_shown_everywhere(flash, card, run, "better (12 unscored)", caveat)
    passed = gate(flash, run)
    assert "Passed" in passed and caveat in passed
    # The 28 that were scored gained 1, but the 12 may have gained nothing.
    failed = gate(flash, run, bar=0.7, code=1)
    assert "is not above 0.7" in failed and caveat in failed


def test_a_suite_that_fell_is_shown_everywhere_and_fails_the_gate(flash, card, world):
    run = ReportedRun(world).save_adapter(1, final=True).finish("reward", RISING, suites={"safety": FALLING})
    caveat = "suite safety got worse, from 0.79 to 0"
    assert_shown_everywhere(flash, card, run, "better, but a suite got worse", caveat)
    assert caveat in gate(flash, run, code=1)


def test_a_suites_own_caveats_stand_beside_it_and_its_name_stays_text(flash, card, world):
    suites = {f"`a`\n# {MARKUP}": [(1, 1)] * 28 + [(1, UNSCORED)] * 12}
    run = ReportedRun(world).save_adapter(1, final=True).finish("reward", RISING, suites=suites)
    *_, summary, caveat = flash("runs", "status", run.id).stdout.splitlines()
    assert summary.endswith("no clear change (12 unscored).") and "12 after could not be scored" in caveat
    assert "may have got worse" in gate(flash, run, code=1)
    assert f"- `` suite `a` # {MARKUP}: 0 answers before training and 12 after could not be scored" in card(run)


def test_a_stored_verdict_without_counts_has_its_caveats_and_ranks_nothing(flash, card, world):
    verdict, cases = judged("reward", RISING, suites={"safety": FALLING})
    old, suite = ({name: one[name] for name in FIRST_FIELDS} for one in (verdict, *verdict["suites"]))
    runs = [
        ReportedRun(world).save_adapter(1, final=True).finish_with(old | {"suites": [suite]}, cases) for _ in range(2)
    ]
    assert_shown_everywhere(flash, card, runs[0], "better, but a suite got worse", "suite safety got worse")
    assert "suite safety got worse" in gate(flash, runs[0], code=1)
    report = flash.json("runs", "compare", *(run.id for run in runs))
    assert report["pairs"] == [] and "kept no digest" in report["cautions"][0]


def test_a_run_without_its_verdict_says_why(flash, world):
    reason = "the environment ran out of memory"
    warned = {"kind": "warned", "code": "no_verdict", "step": 1, "text": reason, "keys": []}
    run = ReportedRun(world).send(warned, ended("completed"))
    assert reason in flash("runs", "status", run.id).stdout
    assert f"ended without a verdict: {reason}" in gate(flash, run, code=1)


def test_cases_and_episodes_say_what_befell_them(flash, world):
    run = ReportedRun(world).step([{"reward": 0.5, "reward_failures": 1, "reward_crashes": 3}])
    run.save(1, [episode(1, 1, 0, error="ValueError"), episode(1, 1, None, error="timed out")])
    assert "reward 0.5, 1 unscored, 3 crashed" in flash("runs", "status", run.id).stdout
    assert flash("runs", "metrics", run.id).stdout.split()[:4] == ["step", "reward", "unscored", "crashed"]
    crashed, unscored = flash("runs", "samples", run.id).stdout.split("episode 2")
    assert "reward 0" in crashed and "crashed    ValueError" in crashed and "unscored   timed out" in unscored

    run.finish("exact", MISHAPS)
    told = {"crashed": f"crashed the scorer: {CRASHED['error']}", "unscored": "unscored: the judge is down"}
    for kind, words in (told | {"unfinished": "unfinished at Flash's limit"}).items():
        shown = flash("runs", "samples", run.id, "--cases", kind).stdout
        assert words in shown and shown.count("input") == 1
    assert "40 better, 1 worse, 1 unscored, 1 unfinished; in 1 of them an answer crashed the scorer" in shown


def test_the_best_checkpoint_has_a_verdict_of_its_own(flash, card, world):
    run = ReportedRun(world).save_adapter(1).save_adapter(2, best=True).save_adapter(3, final=True)
    run.finish("exact", BEST_EARLIER, best_step=2)
    last, best = flash("runs", "status", run.id).stdout.split(f"The verdict on {run.id}/best, step 2:")
    assert "no clear change." in last and "better (2 unscored)." in best and "could not be scored" in best
    assert "at this step" in card(run, "best") and "| better (2 unscored) |" in card(run, "best")
    assert "| no clear change |" in card(run) and "not this one" in card(run, "step-1")
    assert "0 -> 0 (1 at the best step)" in flash("runs", "samples", run.id, "--cases", "all").stdout
    assert "is not above 0" in gate(flash, run, code=1)


def test_runs_whose_data_file_changed_differ_and_are_not_ranked(flash, world):
    first = ReportedRun(world).finish("exact", RISING)
    world.package = world.upload(tar_gz({"train/rows.csv": b"input,output\nother,rows"}))
    second = ReportedRun(world).finish("exact", RISING, rows="other")
    report = flash.json("runs", "compare", first.id, second.id)
    assert report["differences"] == {"package": [run["package"] for run in report["runs"]]}
    assert report["pairs"] == []
    shown = flash("runs", "compare", first.id, second.id).stdout
    assert "differ in their data" in shown and "do not rank their runs" in shown


@pytest.mark.parametrize(("metric", "result"), [("exact", "better"), ("loss", "worse")])
def test_runs_with_the_same_cases_get_the_paired_interval_by_id(flash, world, metric, result):
    weak = [1] * 20 + [0] * 20
    strong = [1] * 36 + [None] + [0] * 3
    first = ReportedRun(world).finish(metric, [(0, score) for score in weak], suites={"safety": FALLING})
    verdict, cases = judged(metric, [(1, score) for score in strong])
    second = ReportedRun(world).finish_with(verdict, cases[::-1])
    report = flash.json("runs", "compare", first.id, second.id)
    scores = zip(weak, strong, strict=True)
    right = paired_test(
        metric, [Case(input="", expected=None, before={"score": a}, after={"score": b}) for a, b in scores]
    )
    figures = {"gain": right.gain, "low": right.low, "high": right.high, "result": result}
    wanted = {"a": first.id, "b": second.id, "metric": metric, "cases": 40, "open_cases": 1, **figures}
    assert report["pairs"] == [pytest.approx(wanted)] and report["cautions"] == []
    assert f"{result} (1 unscored or unfinished)." in flash("runs", "compare", first.id, second.id).stdout


def test_cases_that_are_damaged_huge_or_others_leave_a_run_unranked_with_the_cause(flash, world, monkeypatch):
    monkeypatch.setattr(comparison, "MOST_CASES", 80)
    monkeypatch.setattr(comparison, "MOST_CASE_BYTES", 2000)
    verdict, cases = judged("exact", RISING)
    whole = "".join(case.model_dump_json() + "\n" for case in cases).encode()
    first = ReportedRun(world).finish_with(verdict, cases)
    files = [
        (b"no JSON", "cannot be read"),
        (b" " * 2001, "over the limit"),
        (cases * 2, "over the limit"),
        (cases[1:], "do not pair by id"),
        (whole.replace(b'"score":1.0', b'"score":null'), "fewer than two cases"),
        (whole.replace(b'"score":1.0', f'"score":"{math.inf}"'.encode()), "not finite"),
    ]
    for file, cause in files:
        found = Client().compare(first.id, ReportedRun(world).finish_with(verdict, file).id)
        assert found.pairs == [] and cause in found.cautions[0]


def test_another_organisations_run_cannot_be_compared(world):
    own = ReportedRun(world).finish("exact", RISING)
    rival = world.tenant("rival")
    theirs = rival.submit().json()["id"]
    assert rival.user.get(f"/runs/{theirs}/comparison").is_success
    assert rival.user.get(f"/runs/{theirs}/comparison", params={"with": own.id}).status_code == 404
    assert rival.user.get(f"/runs/{theirs}/comparison", params={"with": [theirs] * 8}).status_code == 422
