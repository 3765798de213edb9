"""What each earlier schema's own code stored opens whole. tests/schemas/record.py makes the records."""

import base64
import gzip
import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import flash
from flash.common.settings import Settings
from flash.server.api.app import create_app
from flash.server.reconciler.loop import Reconciler
from flash.server.startup import open_plane
from tests.support.harness.control_plane import Machines, World, cloud, ended, report, stepped
from tests.support.paths import ROOT

MIGRATIONS = sorted((Path(flash.__file__).parent / "server/db/migrations/versions").glob("0*.py"))
DAY = 86_400


class Upgraded(World):
    """A data folder as it was left, opened as the embedded server opens it."""

    def __init__(self, folder, record):
        with closing(sqlite3.connect(folder / "flash.db")) as database:
            database.execute("PRAGMA journal_mode=WAL")
            database.executescript("\n".join(record.sql))
        for name, content in record.files.items():
            (file := folder / "artifacts" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(base64.b64decode(content))
        self.folder, self.now = folder, datetime.fromisoformat(record.now) if record.now else datetime.now(UTC)
        self.machines = cloud() if record.now else Machines()
        settings = Settings(data_dir=folder, public_url=None)
        if record.secret_key:  # From then on secrets were encrypted.
            (folder / "secret.key").write_text(record.secret_key)
        plane = open_plane.open_plane(settings, "http://plane", "key", shared=False)
        stand_ins = {"providers": {self.machines.name: self.machines}, "transport": httpx.MockTransport(self._answer)}
        self.plane = replace(plane, clock=lambda: self.now, hf_token=None, **stand_ins)
        self.app, self.tick = create_app(self.plane), Reconciler(self.plane).tick
        self.user = self.client("key")


@pytest.fixture(params=[file.name[:4] for file in MIGRATIONS[:-1]])
def record(request):
    packed = (ROOT / "tests/schemas" / f"{request.param}.json.gz").read_bytes()
    return SimpleNamespace(**{"secret_key": None} | json.loads(gzip.decompress(packed)))


@pytest.fixture
def world(tmp_path, record, monkeypatch):
    monkeypatch.setattr(open_plane, "configure_all", lambda _: ({}, {}))
    return Upgraded(tmp_path, record)


def as_far_as(new, old):
    """The new answer without the fields that have been added since."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: as_far_as(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [*map(as_far_as, new, old)]
    return new


def assert_has_every_file(world, record):
    for name, content in record.files.items():
        assert world.user.get(f"/artifacts/{Path(name).name}").content == base64.b64decode(content)


def test_it_answers_as_before_and_has_every_file(world, record):
    assert {run["id"]: run["state"] for run in record.answers["/runs"]} == {v: k for k, v in record.runs.items()}
    for route, answer in record.answers.items():
        assert as_far_as(world.user.get(route).json(), answer) == answer, route
    assert_has_every_file(world, record)
    assert len(world.user.get("/runs?project=café").json()) == len(record.runs) - 1
    spent = record.answers.get("/usage", {}).get("cost_usd", 0)
    assert world.user.get("/me").json()["org"]["spent_usd"] == pytest.approx(spent)
    assert world.tenant("acme").user.get("/runs").json() == []


def test_its_secrets_are_no_longer_in_the_clear(world, record):
    secrets = [*record.secrets.values(), *filter(None, [record.hf_token])]
    if token := record.tokens.get("member"):
        (start,) = world.client(token).post("/pool/polls", json={"number": 1, "workers": []}).json()["start"]
        secrets.append(start["variables"]["FLASH_WORKER_TOKEN"])
        assert world.client(secrets[-1]).get("/worker/assignment").json()["run"] == record.runs["provisioning"]
    before, after = "".join(record.sql), b"".join(file.read_bytes() for file in world.folder.glob("flash.db*"))
    assert [secret.replace("'", "''") in before for secret in secrets] == [not record.secret_key] * len(secrets)
    assert b"plain:" not in after and not [secret for secret in secrets if secret.encode() in after]


def test_its_runs_go_on(world, record):
    runs = SimpleNamespace(**record.runs)
    assert report(world.client(record.tokens["worker"]), stepped(2), ended("completed"), first=3).is_success
    assert [one["step"] for one in world.get(runs.running, "/metrics")] == [1, 2]
    assert runs.failed in world.user.delete(f"/runs/{runs.done}").json()["detail"]
    world.wait(30, every=5)
    assert (given := world.worker().get("/worker/assignment").json())["run"] == runs.queued
    assert given["secrets"] == record.secrets
    assert report(world.worker(), ended("completed")).is_success

    assert world.user.post(f"/runs/{runs.failed}/resume").is_success
    world.wait(30, every=5)
    given = (worker := world.worker()).get("/worker/assignment").json()
    assert (given["secrets"], given["hf_token"]) == (record.secrets, record.hf_token)
    weights = [worker.get(f"/worker/artifacts/{given[key]['files']['weights']}").text for key in ("resume", "init")]
    assert weights == [f"{runs.failed} at 2", f"{runs.done} at 2"]
    assert report(worker, world.saved(3, worker), ended("completed")).is_success
    assert {world.get(run)["state"] for run in (runs.running, runs.queued, runs.failed)} == {"done"}


def test_weeks_of_cleaning_take_nothing_but_what_a_deleted_run_had_alone(world, record):
    world.wait(28 * DAY, every=2 * DAY)
    assert_has_every_file(world, record)
    for route, answer in record.answers.items():
        if route.endswith("/checkpoints"):
            assert as_far_as(world.user.get(route).json(), answer) == answer
    before, run = world.stored(), record.runs["cancelled"]
    assert world.user.delete(f"/runs/{run}").is_success
    world.wait(3)
    assert before - world.stored() == {record.answers[f"/runs/{run}/checkpoints"][0]["files"]["weights"]}
