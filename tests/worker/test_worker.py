"""A real worker against a real server that is away, full or refusing, with a trainer that the test plays."""

import gzip
import json
import queue
import re
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest

from flash.chat.model_source import ModelSource
from flash.common.workspace import Workspace
from flash.core.errors import InputError, RefusedError, UnavailableError
from flash.core.events import MOST_JSON_BYTES, Ended, Judged, Log, Progress, ReportReply, Saved, Stepped
from flash.core.ids import file_digest
from flash.core.states import Reason
from flash.core.verdict import Case, Outcome
from flash.results.paired_test import paired_test
from flash.train.exits import ending_of_error
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from flash.worker import attempt, outbox
from flash.worker.outbox import Outbox
from flash.worker.trainer_process import TrainerProcess
from tests.support.harness.command import wait_until, write_rows
from tests.support.harness.control_plane import SPEC, World, tar_gz
from tests.support.harness.faulty_server import FaultyServer
from tests.support.harness.torchrun import lay_out

SECRET = "hunter2-and-more"
COMPLETED = Ended(reason=Reason.COMPLETED)


class Trainer:
    dies = True

    def __init__(self, workspace, emit):
        self.workspace = workspace
        self.emit = emit
        self.killed = threading.Event()

    def is_over(self):
        return self.killed.is_set() and self.dies

    def kill(self):
        self.killed.set()

    def step(self, number, save=False):
        self.emit(Stepped(step=number, steps=9, metrics={"loss": 1.0}))
        if save:
            folder = self.workspace.checkpoint(number)
            folder.mkdir()
            (folder / "weights").write_bytes(bytes([number]) * 2**20)
            self.emit(Saved(step=number, final=False, files={"weights": file_digest(folder / "weights")}))


@pytest.fixture
def served(tmp_path):
    with closing(FaultyServer(World(tmp_path))) as server:
        yield server


@pytest.fixture
def start(served, tmp_path, monkeypatch):
    def start(**options):
        trainers = queue.SimpleQueue()
        world = served.world

        def make(workspace, secrets, emit, serves):
            trainer = Trainer(workspace, emit)
            trainers.put(trainer)
            return trainer

        monkeypatch.setattr(attempt, "TrainerProcess", make)
        spec = SPEC | {"environment": {"id": "/code/environment.py", "secrets": ["JUDGE_KEY"]}}
        body = {"spec": spec, "package": world.upload(tar_gz({"code/environment.py": b""}))}
        answer = world.user.post("/runs", json=body | {"runtime_secrets": {"JUDGE_KEY": SECRET}})
        assert answer.status_code == 201, answer.text
        work = served.work(tmp_path / "work", **options)
        return answer.json()["id"], work, trainers.get(timeout=60)

    return start


def steps(world, run, part):
    return [one["step"] for one in world.get(run, part)]


def lines(world, run):
    found = []
    offset = 0
    while (page := world.get(run, f"/logs?offset={offset}"))["lines"]:
        found = found + [line["text"] for line in page["lines"]]
        offset = page["offset"]
    return found


def test_events_outlast_an_outage_and_lost_answers_and_arrive_once_and_in_order(served, start):
    run, work, trainer = start()
    served.gate = lambda _: 503
    for step in range(1, 10):
        for line in range(300):
            trainer.emit(Log(level="output" if line % 2 else "info", text=f"line {step} {line}"))
        trainer.step(step, save=step % 3 == 0)
    wait_until(lambda: {("POST", 503), ("PUT", 503)} <= set(served.requests))
    fates = {"POST": ["lose", None] * 3, "PUT": ["lose"]}
    served.gate = lambda method: fates[method].pop(0) if fates[method] else None
    wait_until(lambda: steps(served.world, run, "/checkpoints") == [3, 6, 9] and not fates["POST"])
    trainer.emit(COMPLETED)
    work.result()
    assert served.world.get(run)["state"] == "done" and steps(served.world, run, "/metrics") == list(range(1, 10))
    told = [line for line in lines(served.world, run) if line.startswith("line")]
    assert told == [f"line {step} {line}" for step in range(1, 10) for line in range(300)]
    assert not trainer.workspace.checkpoints()


def test_a_full_store_holds_up_checkpoints_alone_until_there_is_room(served, start):
    run, work, trainer = start()
    served.gate = lambda method: 507 if method == "PUT" else None
    for step in (1, 2, 3):
        trainer.step(step, save=True)
    trainer.emit(COMPLETED)
    wait_until(lambda: steps(served.world, run, "/metrics") == [1, 2, 3] and ("PUT", 507) in served.requests)
    assert (served.world.get(run)["state"], steps(served.world, run, "/checkpoints")) == ("running", [])
    served.gate = lambda _: None
    work.result()
    assert (served.world.get(run)["state"], steps(served.world, run, "/checkpoints")) == ("done", [1, 2, 3])


def test_a_store_that_stays_full_fails_the_run_and_says_why(served, start):
    run, work, trainer = start(patience=0.2)
    served.gate = lambda method: 507 if method == "PUT" else None
    trainer.step(1, save=True)
    work.result()
    ended = served.world.get(run)
    assert (ended["reason"], ended["message"]) == ("upload_failed", "step-1 could not be stored: the gate says storage")
    assert trainer.killed.is_set() and steps(served.world, run, "/checkpoints") == []


def test_a_stall_is_seen_during_an_upload_and_a_trainer_that_outlives_its_kill_is_left(served, start, monkeypatch):
    """As when it is stuck in the driver, or a process that it forked holds its pipe."""
    monkeypatch.setattr(attempt, "KILL_SECONDS", 0.5)
    monkeypatch.setattr(Trainer, "dies", False)
    served.gate = lambda method: 507 if method == "PUT" else None
    run, work, trainer = start(stall_seconds=2)
    trainer.step(1, save=True)
    assert trainer.killed.wait(60)
    served.gate = lambda _: None
    work.result()
    assert (served.world.get(run)["attempts"][0]["reason"], steps(served.world, run, "/checkpoints")) == (
        "stalled",
        [1],
    )


def test_a_download_that_grows_is_progress_and_one_that_hangs_is_a_stall(served, start, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("flash.worker.downloads.LOOK_SECONDS", 0.1)
    blobs = tmp_path / "hub/models--org--model/blobs"
    blobs.mkdir(parents=True)
    run, work, trainer = start(stall_seconds=2)
    with (blobs / "weights.1234.incomplete").open("wb", buffering=0) as file:
        for _ in range(30):
            file.write(b"w" * 2**16)
            assert not trainer.killed.wait(0.1)
    assert wait_until(lambda: served.world.get(run)["progress"])["detail"].startswith("downloaded ")
    work.result()
    assert served.world.get(run)["attempts"][0]["reason"] == "stalled"


def test_a_refused_worker_kills_its_trainer_even_in_the_middle_of_an_upload(served, start):
    run, work, trainer = start()
    served.gate = lambda method: 507 if method == "PUT" else None
    trainer.step(1, save=True)
    wait_until(lambda: ("PUT", 507) in served.requests)
    served.world.machines.up.clear()
    served.world.tick()
    assert isinstance(work.exception(30), RefusedError) and trainer.killed.is_set()
    assert not trainer.workspace.secrets.exists() and steps(served.world, run, "/checkpoints") == []


def test_a_worker_gives_up_on_a_control_plane_that_stays_away(served, start):
    _, work, trainer = start(patience=0.2)
    served.gate = lambda _: 503
    assert isinstance(work.exception(60), UnavailableError) and trainer.killed.is_set()


def test_a_cancel_does_not_wait_for_a_download(served, tmp_path):
    served.gate = lambda method: 503 if method == "GET" else None
    run = served.world.submit().json()["id"]
    work = served.work(tmp_path / "work", patience=600)
    wait_until(lambda: served.world.get(run)["state"] == "running")
    served.world.user.post(f"/runs/{run}/cancel")
    work.result(60)
    served.gate = lambda _: None
    assert served.world.get(run)["attempts"][0]["reason"] == "cancelled"


def test_a_disk_that_fills_with_the_inputs_is_named_and_the_run_is_tried_again(served, tmp_path):
    run = served.world.submit().json()["id"]
    (tmp_path / "work").mkdir()
    Workspace(tmp_path / "work").assignment.symlink_to("/dev/full")
    served.work(tmp_path / "work").result()
    queued = served.world.get(run)
    assert (queued["state"], queued["attempts"][0]["reason"]) == ("queued", "disk_full")
    assert "ran out of space while the run's files were fetched" in queued["attempts"][0]["message"]


def test_a_full_disk_is_not_taken_for_a_bad_model():
    class Hub:
        def from_pretrained(*_, **__):
            Path("/dev/full").write_bytes(b"weights")

    with pytest.raises(InputError) as error:
        ModelSource("org/model").load(Hub)
    assert ending_of_error(error.value).reason is Reason.DISK_FULL
    assert ending_of_error(InputError("row 3: No space left on device (os error 28)")).reason is Reason.BAD_INPUT


def test_a_save_waits_while_earlier_checkpoints_crowd_the_disk(tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(4)])
    spec = {"model": str(tiny_model), "environment": {"dataset": str(rows)}, "train": {"max_steps": 1}}
    workspace = lay_out(tmp_path / "work", spec)
    earlier = workspace.checkpoint(0)
    earlier.mkdir()
    with (earlier / "weights").open("wb") as sparse:
        sparse.truncate(2 * shutil.disk_usage(tmp_path).free)

    def hear(event):
        if isinstance(event, Log) and "training waits" in event.text:
            assert workspace.checkpoints() == [earlier]
            shutil.rmtree(earlier)

    assert run_attempt(workspace, "cpu", Reporter(hear), lambda: False) is Reason.COMPLETED
    assert workspace.checkpoints() == [workspace.checkpoint(1)]


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("message", "times", "examples"),
    [({"content": SECRET}, 1, 2), ({"content": "\x01" * 60_000}, 20, 0), (nested(70), 1, 0)],
)
def test_any_verdict_gets_through_without_secrets(served, start, message, times, examples):
    run, work, trainer = start()
    outcome = Outcome(score=1, answer="a", messages=[message] * times)
    verdict = paired_test("reward", [Case(input="q", expected=None, before=outcome, after=outcome)] * 2)
    trainer.workspace.verdict.mkdir()
    trainer.emit(Judged(verdict=verdict.model_copy(update={"suites": [verdict]}), files={}))
    trainer.emit(COMPLETED)
    work.result()
    stored = served.world.get(run)["verdict"]
    assert (stored["cases"], len(stored["examples"]), len(stored["suites"])) == (2, examples, 1)
    assert SECRET not in served.world.dump()


class Recorder:
    """Stands for the server where the reports themselves are what is looked at."""

    def __init__(self, pace=0):
        self.reports = []
        self._pace = pace

    def report(self, events):
        self.reports.append(events)
        return ReportReply(stop=False, pace=self._pace)

    @property
    def events(self):
        return [json.loads(event) for report in self.reports for event in report]


def test_a_flood_costs_old_output_alone_and_every_report_is_within_the_limits():
    server = Recorder()
    box = Outbox(server)
    flood = 6000
    box.secrets = [SECRET]
    for number in range(flood):
        box.put(Log(level="output", text=f"{number} {SECRET} {'x' * 4000}"))
        box.put(Progress(phase=f"phase {SECRET}", done=number))
        box.put(Stepped(step=number, steps=flood, metrics={}))
    box.put(Stepped(step=flood, steps=flood, metrics={f"{number:050000}": 1 for number in range(200)}))
    for _ in range(30):
        box.put(Log(text="\x01" * 10**5))
    box.put(Ended(reason=Reason.TRAINER_CRASHED, message=SECRET))
    box.put(Log(text="too late"))
    box.deliver()

    assert all(len(report) <= 1000 and len(b",".join(report)) < MOST_JSON_BYTES - 100 for report in server.reports)
    notice, *events = server.events
    dropped = int(re.match(r"([\d,]+) lines of output dropped", notice["text"])[1].replace(",", ""))
    output = [event["text"] for event in events if event.get("level") == "output"]
    assert [int(text.split()[0]) for text in output] == list(range(dropped, flood))
    assert outbox.MAX_OUTPUT_BYTES / 2 < sum(map(len, output)) < outbox.MAX_OUTPUT_BYTES
    assert [event["step"] for event in events if event["kind"] == "stepped"] == list(range(flood + 1))
    assert [event["done"] for event in events if event["kind"] == "progress"] == [flood - 1]
    assert sum(event.get("level") == "info" for event in events) == 30
    assert events[-1]["kind"] == "ended" and SECRET not in str(events)


def test_progress_waits_for_the_pace_and_a_log_line_or_a_new_phase_does_not(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_INTERVAL_SECONDS", 10**6)
    server = Recorder(pace=10**6)
    box = Outbox(server)
    delivering = threading.Thread(target=box.deliver, daemon=True)
    delivering.start()
    wait_until(lambda: server.reports)
    box.put(Progress(phase="training"))
    delivering.join(3 * outbox.MIN_INTERVAL_SECONDS)
    box.put(Log(text="news"))
    wait_until(lambda: server.events)
    box.put(Progress(phase="judging"))
    wait_until(lambda: len(server.events) == 3)
    box.put(COMPLETED)
    delivering.join(60)
    kinds = [[json.loads(event)["kind"] for event in report] for report in server.reports]
    assert kinds == [[], ["progress", "log"], ["progress"], ["ended"]]


def test_output_without_line_breaks_is_not_held(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nprint('x' * 10**7)\nprint('next')\nos._exit(0)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    events = []
    wait_until(TrainerProcess(Workspace(tmp_path), {}, events.append).is_over)
    wait_until(lambda: len(events) > 1)
    assert [event.text for event in events] == ["x" * 4000, "next"]


LEAKY = """
import os
from flash.envs import EnvironmentMultiTurn, EnvironmentStepResult

class Leaky(EnvironmentMultiTurn):
    dataset = [{"input": f"{number} {os.environ['JUDGE_KEY']}"} for number in range(8)]

    def start_episode(self, example, prompt_text):
        return [{"role": "user", "content": example.input}]

    def max_episode_turns(self, example):
        return 2

    def step_episode(self, example, messages, assistant_response):
        return EnvironmentStepResult(done=False, messages=[{"role": "user", "content": os.environ["JUDGE_KEY"]}])

    def score_episode(self, example, episode):
        print(os.environ["JUDGE_KEY"])
        return len(episode.messages[-1]["content"]) % 3

def load_environment():
    return Leaky()
"""


def test_no_file_of_a_real_trainer_holds_a_secret(served, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DEVICE", "cpu")
    world = served.world
    train = {"max_steps": 1, "prompts_per_step": 2, "group_size": 2, "max_completion_tokens": 3, "eval_examples": 2}
    environment = {"id": "/code/environment.py", "secrets": ["JUDGE_KEY"]}
    body = {"spec": {"model": str(tiny_model), "algorithm": "grpo", "environment": environment, "train": train}}
    body |= {"package": world.upload(tar_gz({"code/environment.py": LEAKY.encode()}))}
    run = world.user.post("/runs", json=body | {"runtime_secrets": {"JUDGE_KEY": SECRET}}).json()["id"]
    served.work(tmp_path / "work").result()
    assert world.get(run)["state"] == "done", lines(world, run)
    digests = world.get(run, "/checkpoints")[0]["files"] | world.get(run)["verdict_files"]
    files = {name: world.user.get(f"/artifacts/{digest}").content for name, digest in digests.items()}
    files["episodes.jsonl.gz"] = gzip.decompress(files["episodes.jsonl.gz"])
    assert not any(SECRET.encode() in content for content in files.values()) and SECRET not in world.dump()
    assert all(b'"***"' in files[name] for name in ("episodes.jsonl.gz", "cases.jsonl", "state.json"))
