"""`flash login`, the commands for accounts, and those for the runs on a shared server."""

import gzip
import json
import os
from datetime import timedelta

import pytest

from flash.cli.commands import runs
from flash.client import Client
from flash.client.login import shared_url
from flash.common.settings import load_settings
from flash.core.checkup import Check
from flash.core.wire import EPISODES_FILE
from flash.server.runs import retention
from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.control_plane import World, ended, report
from tests.support.harness.http_server import Command, ServedWorld
from tests.support.harness.skipped_waits import SkippedWaits

TRAINER = Check(subject="trainer", status="failed", detail="torch is missing")
VERDICT = {"metric": "exact", "before": 0, "after": 0.3, "gain": 0.3, "low": 0.125, "high": 0.5, "cases": 40}


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("FLASH_", "FREESOLO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FLASH_DATA_DIR", str(tmp_path / "user"))
    (tmp_path / "user").mkdir()
    return tmp_path / "user" / "config.json"


@pytest.fixture
def plane(tmp_path, config):
    with ServedWorld(World(tmp_path, shared=True)) as served:
        yield served


@pytest.fixture
def flash(plane, capsys, monkeypatch):
    """Logged in as an operator."""
    command = Command(capsys, monkeypatch)
    command("login", "--api-url", f"{plane.url}/", stdin="key\n")
    return command


def finish(world, *events):
    run = world.submit().json()["id"]
    assert report(world.worker(), *events, ended("completed")).status_code == 200
    return run


def test_a_login_is_checked_kept_private_and_sent_nowhere_else(flash, plane, config, monkeypatch):
    assert config.stat().st_mode & 0o777 == 0o600
    assert Client().me().operator and flash.json("whoami")["key_source"] == str(config)
    assert (load_settings().api_url, load_settings().api_key) == (None, None)  # As a worker or a server reads them.
    stored = config.read_text()
    for options, cause in (
        (["--api-key", "wrong"], "does not accept this key"),
        (["--api-key", "key", "--api-url", f"{plane.url}/v1"], "is not a Flash server"),
        (["--api-key", "key", "--api-url", "plane.example"], "must be the server's address"),
        ([], "no key was given"),
    ):
        assert cause in flash("login", *options, code=1).stderr and config.read_text() == stored

    plane.requests.clear()
    monkeypatch.setenv("FLASH_API_URL", f"{plane.url}/another")
    assert "there is no key for" in flash("runs", "list", code=1).stderr and not plane.requests
    monkeypatch.setenv("FLASH_API_URL", plane.url)
    assert flash.json("runs", "list") == []
    monkeypatch.setenv("FREESOLO_API_KEY", "stale")
    assert "the key from FREESOLO_API_KEY" in flash("whoami", code=1).stderr
    assert "FREESOLO_API_KEY holds another key" in flash("login", "--api-key", "key").stderr
    monkeypatch.delenv("FLASH_API_URL")
    assert flash.json("logout")["logged_out"] and shared_url() is None and "key" not in config.read_text()


@pytest.mark.parametrize("more", [{}, {"api_url": "https://flash.freesolo.example"}])
def test_a_login_to_freesolos_platform_is_neither_followed_nor_lost(flash, plane, config, more):
    theirs = {"api_key": "fslo_theirs", "style": "plain"} | more
    config.write_text(json.dumps(theirs))
    assert shared_url() is None and not flash.json("logout")["logged_out"]
    for _ in range(2):
        flash("login", "--api-url", plane.url, "--api-key", "key")
    assert shared_url() == plane.url
    flash("logout")
    assert json.loads(config.read_text()) == theirs


def test_a_login_that_was_edited_is_read_or_refused_but_never_passed_over(flash, plane, config):
    config.write_text(json.dumps({"api_url": f" {plane.url}/ ", "api_key": "key\n"}), encoding="utf-16")
    assert flash.json("whoami")["url"] == plane.url
    for text, cause in (
        ("", "it is empty"),
        ('{\n"api_url": "https://a.example",\n}', "line "),
        ("[]", "not a JSON object"),
        ('{"api_url": "flash.example.com", "api_key": "key"}', "`api_url` is not a server's address"),
    ):
        config.write_text(text)
        assert f"{config}: " in (error := flash("runs", "list", code=1).stderr) and cause in error
    flash("login", "--api-url", plane.url, "--api-key", "key")
    assert flash.json("logout")["logged_out"] and shared_url() is None


@pytest.mark.usefixtures("own_variables")
def test_an_operator_founds_an_organisation_whose_admin_manages_its_keys(flash, plane, monkeypatch):
    admin = flash("orgs", "create", "acme", "--max-gpus", 4, "--monthly-budget-usd", 100).stdout.strip()
    org = flash.json("orgs", "set", "acme", "--max-gpus", "none")
    assert (org["max_gpus"], org["monthly_budget_usd"]) == (None, 100) and "$100.00" in flash("orgs", "list").stdout
    assert "--max-gpus" in flash("orgs", "set", "acme", "--max-gpus", "many", code=2).stderr

    flash("login", "--api-key", admin)
    assert "operators" in flash("orgs", "list", code=1).stderr
    monkeypatch.setattr("flash.cli.worker_join._usable_gpus", lambda _: [])
    refused = flash("worker", "join", plane.url, "--name", "a", "--allow-no-isolation", code=1)
    assert "an admin key of the server's operators" in refused.stderr
    project = flash.json("projects", "create", "[bold]tickets", "--description", "routing")
    assert flash.json("projects", "list") == [project] and "[bold]tickets" in flash("projects", "list").stdout
    reader = flash.json("keys", "create", "dashboard", "--scope", "read")
    assert reader["id"] in (table := flash("keys", "list").stdout) and reader["key"] not in table
    assert reader["key"] not in flash("keys", "revoke", reader["key"], code=1).stderr

    flash("login", "--api-key", reader["key"])
    assert "acme" in flash("whoami").stdout and "scope `write`" in flash("projects", "create", "a", code=1).stderr
    monkeypatch.setattr("flash.cli.preflight.doctor.check_training", lambda _: ([], [TRAINER]))
    checks = {check["subject"]: check for check in flash.json("doctor")["checks"]}
    assert plane.url in checks["plane"]["detail"] and "the read key `dashboard`" in checks["key"]["detail"]
    assert checks["trainer"]["status"] == "off"
    assert Client(plane.url, admin).revoke_key(reader["id"]).revoked_at
    assert "wrong or revoked" in flash("whoami", code=1).stderr


def test_runs_are_listed_in_part_and_deleted_only_when_meant(flash, plane, monkeypatch):
    monkeypatch.setattr(runs, "TABLE_ROWS", 2)
    done = finish(plane.world)
    queued = [plane.world.submit(project="sums").json()["id"] for _ in range(2)]
    table = flash("runs", "list")
    assert table.stdout.count("run-") == 2 and "newest 2" in table.stderr
    assert flash("runs", "list", "--limit", 3).stderr == ""
    options = [], ["--limit", 1], ["--project", "sums"], ["--state", "done"]
    assert [len(flash.json("runs", "list", *some)) for some in options] == [3, 1, 2, 1]
    assert "cancel it first" in flash("runs", "delete", queued[0], "-y", code=1).stderr
    assert "add -y" in flash("runs", "delete", done, code=1).stderr
    assert flash.json("runs", "delete", done, "-y") == {"id": done, "deleted": True}
    assert {run["id"] for run in flash.json("runs", "list")} == set(queued)


def test_a_gain_is_required_of_the_lower_bound(flash, plane):
    judged = {"kind": "judged", "verdict": VERDICT | {"result": "better", "examples": []}, "files": {}}
    run = finish(plane.world, judged)
    without = finish(plane.world)
    assert "Passed" in flash("runs", "status", run, "-f", "--require-gain", 0.1).stderr
    assert flash.json("runs", "status", run, "-f", "--require-gain", 0.125, code=1)["verdict"]["gain"] == 0.3
    assert "without a verdict" in flash("runs", "status", without, "-f", "--require-gain=-1", code=1).stderr


def test_a_gain_that_cannot_be_judged_is_refused_before_anything_is_sent(flash, plane, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}])
    train = "train", write_spec(tmp_path, tiny_model)
    for options, code, cause in (
        (["--require-gain", "nan"], 2, "finite"),
        (["--require-gain", 0, "--background"], 2, "--background does not wait"),
        (["--require-gain", 0, "--set", "train.eval_examples=0"], 1, "turns that off"),
        (["--require-gain", 0], 1, "fewer than two cases"),
        (["--idempotency-key", "é"], 1, "printable ASCII"),
    ):
        assert cause in flash(*train, *options, code=code).stderr
    assert not plane.seen("POST")


@pytest.mark.parametrize(("command", "route"), [("status", "/logs"), ("log", "/events")])
def test_following_rides_out_minutes_without_a_server(flash, plane, monkeypatch, command, route):
    waits = SkippedWaits(monkeypatch).waits
    run = finish(plane.world, {"kind": "log", "text": "the only line"})
    plane.spoil(route, *[502] * 70)
    shown = flash("runs", command, run, "-f")
    assert (shown.stdout + shown.stderr).count("the only line") == shown.stderr.count("Trying for up to") == 1
    assert sum(waits) > 120
    plane.spoil(route, *[502] * 200)
    assert f"Come back with: flash runs {command} {run} -f" in flash("runs", command, run, "-f", code=1).stderr


def test_a_pruned_checkpoint_still_has_its_episodes_and_is_called_pruned(flash, plane, tmp_path):
    world = plane.world
    run = world.submit().json()["id"]
    worker = world.worker()
    for step in (1, 2):
        saved = world.saved(step, worker)
        episodes = gzip.compress(json.dumps({"step": step}).encode())
        saved["files"][EPISODES_FILE] = world.upload(episodes, worker, "/worker/artifacts")
        report(worker, saved, first=step - 1)
    world.now += timedelta(days=8)
    assert retention.prune(world.plane, 10) == 1
    assert [sample["step"] for sample in flash.json("runs", "samples", run, "--step", 1)] == [1]
    assert "was pruned" in flash("models", "export", f"{run}/step-1", "--to", tmp_path / "out", code=1).stderr
