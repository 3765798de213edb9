"""Curves, rollouts and the end of the log: from the server, and in a terminal."""

import gzip
import os
from statistics import fmean

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.client import Client
from flash.results.curves import MOST_CURVES, Stretch, downsample, stride_for
from flash.server.api.routers import progress
from flash.server.api.routers.dashboard import FOLDER
from tests.support.harness.command import wait_until
from tests.support.harness.control_plane import World, cloud, ended
from tests.support.harness.reported_runs import MARKUP, ReportedRun, episode


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, cloud())


@pytest.fixture
def flash(world_command):
    return world_command


@given(st.integers(0, 10**9), st.integers(1, 2000))
def test_the_stride_is_the_least_power_of_two_that_is_enough(steps, points):
    stride = stride_for(steps, points)
    assert stride.bit_count() == 1 and steps <= stride * points and (stride == 1 or steps > stride // 2 * points)


def test_a_worker_that_keeps_renaming_its_metrics_gets_no_endless_answer():
    assert len(downsample(Stretch([step], [{f"m{step}": 1}]) for step in range(1, 999))) == MOST_CURVES


def test_thinned_curves_keep_spikes_and_rare_metrics_and_can_be_read_on(tmp_path, backend):
    losses = [{317: 90.0, 318: -5.0, 600: None}.get(step, 1 + step % 3) for step in range(1, 1002)]
    steps = [{"loss": loss, **({"held_out": 0.5} if step == 450 else {})} for step, loss in enumerate(losses, 1)]
    world = World(tmp_path, cloud())
    run = ReportedRun(world).step(steps)
    whole = world.get(run.id, "/curves?points=100")
    loss = whole["curves"]["loss"]
    stretches = [[*filter(None, losses[at : at + 16])] for at in range(0, 1001, 16)]
    assert (whole["stride"], whole["attempt"], loss["steps"]) == (16, 1, [*range(16, 1001, 16), 1001])
    assert (loss["low"], loss["high"]) == ([*map(min, stretches)], [*map(max, stretches)])
    assert loss["mean"] == pytest.approx([*map(fmean, stretches)])
    assert whole["curves"]["held_out"] == {"steps": [450], "mean": [0.5], "low": [0.5], "high": [0.5]}
    sketch = world.get(run.id, "/curves?points=100&sketch=true")["curves"]
    ends = [losses[step - 1] for step in loss["steps"]]
    assert sketch == {"loss": {"steps": loss["steps"], "mean": ends, "low": ends, "high": ends}}
    rest = world.get(run.id, "/curves?points=100&after=990")
    assert (rest["after"], rest["curves"]) == (976, {"loss": {name: values[-2:] for name, values in loss.items()}})
    assert world.get(run.id, "/curves?points=2000")["curves"]["loss"]["mean"] == [*filter(None, losses)]


def test_rollouts_come_in_groups_from_the_checkpoint_that_holds_their_step(tmp_path, backend):
    world = World(tmp_path, cloud())
    run = ReportedRun(world)
    assert world.get(run.id, "/rollouts") == {"step": 0, "last_step": 0, "groups": []}
    run.save(2, [episode(step, row, row / 10) for step in (1, 2) for row in (5, 5, step)])
    run.save(12, [episode(3, 9, 1), episode(12, 9, None, "half a pair: \ud83d", error="timed out")])
    run.send(world.saved(13, run.worker))
    groups = world.get(run.id, "/rollouts?step=2")["groups"]
    assert [(group["input"], len(group["episodes"])) for group in groups] == [("question 5", 2), ("question 2", 1)]
    assert groups[0]["episodes"][0]["turns"] == [{"tokens": 2, "cut_off": False}]
    last = world.get(run.id, "/rollouts")
    assert (last["step"], last["groups"][0]["episodes"][0]["messages"][0]["content"]) == (12, "half a pair: ?")
    assert "only up to step 12" in world.get(run.id, "/rollouts?step=13")["detail"]


def test_episodes_that_are_damaged_or_huge_are_refused_with_the_cause(world, monkeypatch):
    monkeypatch.setattr(progress, "MOST_STEP_BYTES", 2000)
    run = ReportedRun(world)
    whole = gzip.compress(b'{"step": 3, "reward": 1}\n')
    files = [b"no gzip", gzip.compress(b"[]"), whole[:-9], [episode(4, 1, "high")], [episode(5, 1, 1)] * 20]
    for step, file in enumerate(files, 1):
        answer = run.save(step, file).world.user.get(f"/runs/{run.id}/rollouts")
        assert answer.status_code == 409 and ("too large" if step == 5 else "cannot be read") in answer.text


def test_the_end_of_a_log_and_the_quote_of_an_attempt(world):
    lines = [{"kind": "log", "level": "detail" if n % 5 else "warning", "text": f"line {n}"} for n in range(12)]
    run = ReportedRun(world).send(*lines).step([{"loss": 1}])
    page = world.get(run.id, "/logs?last=2")
    assert page["logs"] == "line 10\nline 11\n"
    assert world.get(run.id, f"/logs?last=2&offset={page['offset']}")["lines"] == []
    assert world.get(run.id, "/logs?last=2&brief=true")["logs"] == "line 5\nline 10\n"
    (attempt,) = world.get(run.id)["attempts"]
    assert attempt["quoted_usd"] == pytest.approx(attempt["quoted_seconds"] * 3.6 / 3600) and attempt["quoted_usd"] > 0
    assert world.user.get("/runs").json()[0]["attempts"] == [attempt]


def test_the_pages_files_need_no_key_allow_no_other_host_and_are_all_that_is_served(world):
    anyone = world.client("")
    page = anyone.get("http://plane/")
    assert (str(page.url), page.headers["content-type"]) == ("http://plane/dashboard/", "text/html; charset=utf-8")
    sources = {word for rule in page.headers["content-security-policy"].split(";") for word in rule.split()[1:]}
    assert sources == {"'none'", "'self'", "'script'"}
    for file in FOLDER.rglob("*.js"):
        answer = anyone.get(f"{page.url}{file.relative_to(FOLDER)}")
        assert answer.content == file.read_bytes()
    assert anyone.get(answer.url, headers={"If-None-Match": answer.headers["etag"]}).status_code == 304
    assert anyone.get(f"{page.url}%2e%2e/app.py").status_code == 404


def test_compare_shows_results_differences_and_one_chart(flash, world):
    rising = ReportedRun(world, learning_rate=1e-4).step({"reward": step / 40} for step in range(41))
    rising.finish("exact", [(0, 1)] * 9)
    flat = ReportedRun(world, learning_rate=1e-6).step([{"reward": 0.25, "loss": 2}] * 20).send(ended("bad_input"))
    report = flash.json("runs", "compare", rising.id, flat.id)
    assert (report["differences"], report["metric"]) == ({"train.learning_rate": [1e-4, 1e-6]}, "reward")
    assert [curve["steps"][-1] for curve in report["curves"]] == [41, 20]
    shown = flash("runs", "compare", rising.id, flat.id).stdout
    rows = [line.partition("|")[2] for line in shown.splitlines() if "|" in line]
    assert "better" in shown and rows[0].strip(" 1") == "" and rows[-1].startswith("1")
    assert [at for at, row in enumerate(rows) if "2" in row] == [9] and "*" in rows[9]
    assert flash.json("runs", "compare", rising.id, flat.id, "--metric", "loss")["curves"][0] is None
    assert "they have loss, reward" in flash("runs", "compare", flat.id, "--metric", "kl", code=1).stderr
    assert "0.25 |1111" in flash("runs", "compare", flat.id).stdout


def test_samples_shows_groups_with_advantages_and_the_cases_that_changed(flash, world):
    first = [episode(1, 1, 1, "\x1b[2J[bold]", advantages=[0.5]), episode(1, 1, 0, advantages=[-0.5, 0.25])]
    run = ReportedRun(world).save(1, [*first, *[episode(1, 2, 1, advantages=[0])] * 2])
    shown = flash("runs", "samples", run.id).stdout
    assert "reward 1, advantage +0.5" in shown and "-0.5 then +0.25" in shown and "\\x1b[2J[bold]" in shown
    assert "group 2 of 2, rows.csv:2: no signal" in shown and shown.count("no signal") == 1
    unstored = {"prompt": None, "expected": None, "reason": None, "parts": {}}
    assert flash.json("runs", "samples", run.id, "--group", 1) == [one | unstored for one in first]
    assert "has 2 groups" in flash("runs", "samples", run.id, "--group", 3, code=1).stderr
    assert "no verdict yet" in flash("runs", "samples", run.id, "--cases", "all", code=1).stderr
    run.finish("loss", [(2, 1), (2, 3), (5, 1), (1, 1), (1, None)])
    better = flash.json("runs", "samples", run.id, "--cases", "better")
    assert [(case["input"], case["gain"]) for case in better] == [("case 2", 4), ("case 0", 1)]
    shown = flash("runs", "samples", run.id, "--cases", "worse").stdout
    assert "worse: loss 2 -> 3" in shown and MARKUP in shown and "2 better, 1 worse, 1 same, 1 unscored" in shown
    assert Client().rollouts(run.id).groups[0].episodes[1].advantages == [-0.5, 0.25]


def test_the_dashboards_key_is_on_no_command_line_and_is_printed_only_on_request(flash, world, monkeypatch):
    run = ReportedRun(world).id
    page = f"{os.environ['FLASH_API_URL']}/dashboard/"
    answers = []

    def browse(address):
        answers.extend([address, httpx.get(f"{address}x", trust_env=False), httpx.get(address, trust_env=False)])
        return True

    monkeypatch.setattr("webbrowser.open", browse)
    monkeypatch.setenv("DISPLAY", ":0")
    assert flash.json("dashboard", run) == {"url": f"{page}#/runs/{run}", "opened": True}
    address, guessed, redirect = wait_until(lambda: answers)
    assert "key=" not in address and guessed.status_code == 404
    assert redirect.headers["location"] == f"{page}#key=key&to=%2Fruns%2F{run}"
    assert flash("dashboard", "--link").stdout == f"{page}#key=key&to=%2F\n"
    monkeypatch.setattr("webbrowser.open", lambda _: False)
    told = flash("dashboard")
    assert told.stdout == f"The dashboard is at {page}\n" and "--link" in told.stderr
    assert "there is no run" in flash("dashboard", "run-00000000", code=1).stderr
