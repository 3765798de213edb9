"""The real wandb package, offline or against a server on loopback, holds what Flash does."""

import gzip
import json
import os
import re
import subprocess
import sys
import time
from datetime import UTC, datetime
from threading import Thread

import pytest

from flash.cli.output.progress import show_notice
from flash.client.wandb import with_tracking
from flash.common.secrets import WANDB_KEY
from flash.core.errors import InputError
from flash.core.events import Judged, Saved, Stepped, Warned
from flash.core.states import Reason
from flash.core.wire import CASES_FILE, EPISODES_FILE, Assignment
from flash.spec.schema import WandbSpec
from flash.spec.validation import parse_spec
from flash.worker.wandb_logger import WandbLogger
from tests.support.fakes.wandb import KEY, SUMMARY, FakeWandb
from tests.support.harness.attempts import ROLLOUTS, tables_for
from tests.support.harness.command import Flash, wait_until, write_spec
from tests.support.harness.reported_runs import BEST_EARLIER, FALLING, judged

RUN = "run-0123abcd"
# It is paid nothing if it can find the key.
REWARD = "sum(map(str.isalpha, text)) / 8 * ('WANDB_API_KEY' not in __import__('os').environ)"


@pytest.fixture
def server():
    with FakeWandb() as fake:
        yield fake


def grpo_spec(folder, model, **train):
    environment = tables_for(folder, model, reward=REWARD)["environment"]
    return write_spec(folder, model, "grpo", environment, **ROLLOUTS, **train)


def curves(rows):
    """Where attempts have repeated a step, the last counts."""
    steps = {row["step"]: row for row in rows if "loss" in row}
    return [{key: one for key, one in row.items() if one is not None and key[0] != "_"} for row in steps.values()]


def sync(folder, server, home):
    variables = {"WANDB_BASE_URL": server.url, WANDB_KEY: KEY, "WANDB_ERROR_REPORTING": "false", "HOME": str(home)}
    command = [sys.executable, "-m", "wandb", "sync", *map(str, sorted(folder.glob("wandb/offline-run-*")))]
    subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, cwd=home, check=True, timeout=120)


@pytest.mark.slow
def test_offline_it_holds_the_curves_of_flash_runs_metrics(tiny_model, tmp_path, server):
    spec = grpo_spec(tmp_path, tiny_model, max_steps=4, save_every=2, eval_examples=4, eval_every=2)
    with Flash(tmp_path / "data", WANDB_MODE="", WANDB_API_KEY=KEY, WANDB_BASE_URL=server.url) as flash:
        run = flash.train(
            spec,
            wandb__offline_dir=tmp_path / "offline",
            wandb__project="letters",
            wandb__run_name=7,
            wandb__samples="true",
        )
        metrics = flash.json("runs", "metrics", run["id"])
        episodes = flash.json("runs", "samples", run["id"])
        assert f"W&B: offline, in {tmp_path}/offline/wandb/" in flash("runs", "log", run["id"]).stdout
        assert "passed its audit." in flash("runs", "audit", run["id"], "--strict").stdout
    assert not server.heard
    sync(tmp_path / "offline", server, tmp_path)

    assert curves(server.lines(run["id"])) == curves(metrics) and len(metrics) == 4
    assert (server.runs[run["id"]]["project"], server.runs[run["id"]]["displayName"]) == ("letters", "7")
    tables = {table[0]["step"]: table for table in server.tables("samples")}
    assert tables.keys() == {2, 4}
    assert [(one["input"], one["answer"], one["reward"]) for one in tables[4]] == [
        (one["input"], one["messages"][0]["content"], one["reward"]) for one in episodes
    ]
    summary = server.lines(run["id"], SUMMARY)[-1]
    (cases,) = server.tables("verdict")
    assert (summary["verdict/after"], len(cases)) == (run["verdict"]["after"], 4)
    assert summary["best/step"] == run["best"]["step"]
    assert summary["warning/cut_off"] == run["warnings"][0]["text"]


class Attempted:
    def __init__(self, folder, server, key=KEY, samples=True, started=True, **tables):
        spec = {"model": "m", "wandb": {"base_url": server.url, "samples": samples}} | tables
        unused = dict.fromkeys(("resume", "init", "teacher"))
        secrets = {WANDB_KEY: key, "JUDGE_KEY": "the judge's key"}
        given = Assignment(run=RUN, submitted_at=datetime.now(UTC), spec=spec, package="0" * 64, **unused)
        self.told = []
        self._folder = folder
        self.logger = WandbLogger(given.model_copy(update={"secrets": secrets}), folder, self.told.append)
        self.thread = Thread(target=self.logger.run, daemon=True)
        if started:
            self.thread.start()

    def step(self, numbers, loss=1.0):
        for number in numbers:
            self.logger.put(Stepped(step=number, steps=10**4, metrics={"loss": loss, "kl": None}))
        return self

    def save(self, step):
        episode = {"step": step, "row": "rows line 1", "input": "a private row", "messages": [], "reward": 1.0}
        episode |= {"advantages": [], "kl": None, "error": None}
        files = self._folder.parent / f"step-{step}"
        files.mkdir()
        (files / EPISODES_FILE).write_bytes(gzip.compress(json.dumps(episode).encode()))
        self.logger.put(Saved(step=step, final=False, files={}), files)
        return self

    def end(self, reason=Reason.COMPLETED):
        self.logger.finish(reason)
        self.thread.join(120)
        self.logger.drop()
        return self.told


def test_samples_that_come_before_the_logger_has_begun_are_sent(tmp_path, server):
    attempt = Attempted(tmp_path / "wandb-files", server, started=False).save(1)
    attempt.thread.start()
    attempt.end()
    assert [[row["input"] for row in table] for table in server.tables("samples")] == [["a private row"]]


def test_attempts_share_one_run_and_its_link(tmp_path, server):
    first = Attempted(tmp_path / "first", server).step([1, 2, 3])
    first.logger.put(Warned(code="cut_off", step=3, text="the judge's key was refused", keys=[]))
    links = first.end(Reason.TRAINER_CRASHED) + Attempted(tmp_path / "second", server).step([3, 4], 0.5).end()
    assert [one.url for one in links] == [f"{server.url}/me/flash/runs/{RUN}"] * 2
    assert list(server.runs) == [RUN] and server.exit_codes == [1, 0]
    assert [(one["step"], one["loss"]) for one in curves(server.lines(RUN))] == [(1, 1), (2, 1), (3, 0.5), (4, 0.5)]
    assert b"*** was refused" in server.heard and b"judge" not in server.heard and KEY.encode() not in server.heard


def test_without_samples_it_gets_figures_and_no_text_of_the_users(tmp_path, server):
    environment = {"system": "a private prompt", "params": {"type": "a private key"}, "dataset": "/a private path"}
    train = {"lora_rank": 16, "teacher_url": "https://a-private-host", "stop_sequences": ["a private word"]}
    attempt = Attempted(tmp_path / "wandb-files", server, samples=None, environment=environment, train=train)
    wait_until(lambda: attempt.told)
    attempt.step([1]).save(1)
    verdict, _ = judged("exact", BEST_EARLIER)
    files = tmp_path / "verdict"
    files.mkdir()
    answer = {"score": 1, "answer": "a private answer"}
    case = {"input": "a private case", "expected": "a private reference", "before": answer, "after": answer}
    (files / CASES_FILE).write_text(json.dumps(case))
    attempt.logger.put(Judged(verdict=verdict, files={}), files)
    for code, text in {"no_verdict": "failed on a private row", "new": "a private row", "cut_off": "too long"}.items():
        attempt.logger.put(Warned(code=code, step=1, text=text, keys=[]))
    attempt.end()
    summary = server.lines(RUN, SUMMARY)[-1]
    assert summary["warning/cut_off"] == "too long" and "flash runs status" in summary["warning/no_verdict"]
    assert [one["step"] for one in curves(server.lines(RUN))] == [1] and server.exit_codes == [0]
    assert json.loads(server.runs[RUN]["config"])["train"]["value"] == {"lora_rank": 16}
    assert {path.rpartition("/")[2] for path in server.uploads} <= {"config.yaml", "wandb-summary.json"}
    assert not re.findall(rb"a.private", server.heard) and server.runs[RUN]["host"] == "flash"
    assert not server.runs[RUN].keys() & {"commit", "repo"} and not server.lines(RUN, "output.log")


def test_the_summary_has_the_verdicts_caveats_its_suites_and_the_best_steps(tmp_path, server):
    verdict, _ = judged("exact", BEST_EARLIER, suites={"safety": FALLING}, best_step=2)
    attempt = Attempted(tmp_path, server).step([1])
    attempt.logger.put(Judged(verdict=verdict, files={}))
    attempt.end()
    summary = server.lines(RUN, SUMMARY)[-1]
    assert summary["verdict/label"] == "no clear change, but a suite got worse"
    assert summary["verdict/caveats"] == "suite safety got worse, from 0.79 to 0"
    assert summary["verdict/suite safety/result"] == "worse"
    assert summary["verdict/best/label"] == "better (2 unscored)"


@pytest.mark.parametrize(("key", "why"), [("", "submitted without WANDB_API_KEY"), ("e" * 40, "not logged in")])
def test_a_key_that_does_not_work_is_told(tmp_path, server, key, why):
    (told,) = Attempted(tmp_path, server, key).step([1]).end()
    assert told.level == "warning" and why in told.text and not server.runs


def test_a_table_that_fails_does_not_end_the_curves(tmp_path, server):
    server.takes_tables = False
    attempt = Attempted(tmp_path / "wandb-files", server)
    wait_until(lambda: attempt.told)
    _, told = attempt.step([1]).save(1).step([2]).save(2).step([3]).end()
    assert "has not taken a table" in told.text
    assert [one["step"] for one in curves(server.lines(RUN))] == [1, 2, 3] and server.exit_codes == [0]


def test_steps_never_wait_for_a_server_that_is_down(tmp_path, server):
    server.is_down = True
    attempt = Attempted(tmp_path, server).step(range(1, 10_000))  # Far more than a pipe holds.
    wait_until(lambda: server.heard)
    attempt.logger.drop()
    assert "had not taken everything" in attempt.end()[-1].text


@pytest.mark.slow
def test_steps_from_an_outage_arrive_after_it(tmp_path, server):
    server.is_down = True
    attempt = Attempted(tmp_path / "wandb-files", server).step([1, 2])
    assert "kept until it does" in wait_until(lambda: attempt.told)[0].text
    server.is_down = False
    wait_until(lambda: attempt.told[-1].kind == "tracked")

    server.is_down = True  # And again, while the run is open and a table is due.
    server.heard = b""
    attempt.step([3]).save(3).step([4])
    wait_until(lambda: server.heard)
    time.sleep(5)
    server.is_down = False
    attempt.step([5]).save(5).end()
    assert [one["step"] for one in curves(server.lines(RUN))] == [1, 2, 3, 4, 5] and server.exit_codes == [0]
    assert 5 in [table[0]["step"] for table in server.tables("samples")]


@pytest.mark.slow
def test_a_key_alone_tracks_a_run_through_a_kill_and_an_outage_ends_none(tiny_model, tmp_path, server):
    spec = grpo_spec(tmp_path, tiny_model, max_steps=30, save_every=4, eval_examples=0)
    with Flash(tmp_path / "data", WANDB_MODE="", WANDB_API_KEY=KEY, WANDB_BASE_URL=server.url) as flash:
        run = flash.train(spec, "--background")["id"]
        wait_until(lambda: flash.status(run)["step"] > 4)
        flash.process("flash.train").kill()
        assert f"{server.url}/me/flash/runs/{run}" in flash("runs", "status", run, "-f").stdout
        metrics = flash.json("runs", "metrics", run)
        assert len(flash.status(run)["attempts"]) == 2 and list(server.runs) == [run]
        assert curves(server.lines(run)) == curves(metrics) and any(step["reward"] for step in metrics)

        server.is_down = True
        ended = flash.train(spec, train__max_steps=2)
        assert ended["state"] == "done" and "curves are missing" in flash("runs", "log", ended["id"]).stdout


OWN_SERVER = {"WANDB_BASE_URL": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("table", "variables", "sent", "key", "told"),
    [
        (None, {}, None, None, ""),
        (None, OWN_SERVER, None, None, ""),  # A login alone sends nothing.
        (None, {WANDB_KEY: "k", "WANDB_MODE": "disabled"}, None, None, ""),
        (None, {WANDB_KEY: "k\n", "WANDB_PROJECT": "p"}, {"project": "p"}, "k", "go to W&B"),
        ({"project": "own"}, {WANDB_KEY: "k", "WANDB_PROJECT": "p"}, {"project": "own"}, "k", ""),
        ({}, OWN_SERVER, {"base_url": "http://127.0.0.1:1"}, "logged-in", ""),
        ({}, {}, None, None, "set WANDB_API_KEY"),
        ({}, {WANDB_KEY: "k", "WANDB_MODE": "offline"}, None, None, "set wandb.offline_dir"),
        ({"offline_dir": "/runs"}, {WANDB_KEY: "k"}, {"offline_dir": "/runs"}, None, ""),
    ],
)
def test_what_is_submitted(choose, capsys, table, variables, sent, key, told):
    assert choose(table, variables) == (None if sent is None else WandbSpec(**sent), {WANDB_KEY: key} if key else {})
    shown = capsys.readouterr().err
    assert told in shown and bool(told) == bool(shown)


def test_a_bad_variable_is_named(choose):
    with pytest.raises(InputError, match=r"wandb\.project: .* \(from WANDB_PROJECT\)"):
        choose(None, {WANDB_KEY: "k", "WANDB_PROJECT": "a/b"})


@pytest.fixture
def choose(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1:1 login user password logged-in\ndefault password other\n")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)

    def choose(table, variables):
        for name, value in (variables | {"NETRC": str(tmp_path / "netrc")}).items():
            monkeypatch.setenv(name, value)
        tables = {"model": "m", "environment": {"dataset": "rows"}} | ({} if table is None else {"wandb": table})
        spec, secrets = with_tracking(parse_spec(tables), None, [tmp_path], show_notice)
        return spec.wandb, secrets

    return choose
