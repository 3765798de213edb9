"""Tokenized rows on their way from `flash train`, through a shared server, to a worker."""

from contextlib import closing

import pytest

from flash.client import Client
from flash.common.workspace import Workspace
from flash.core.wire import ADAPTER_FILES
from flash.data import uploaded_rows
from flash.server.runs import submission
from flash.worker.attempt import fetch_inputs
from tests.server.test_storage import digest_of
from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.control_plane import SPEC, World, ended, report, tar_gz
from tests.support.harness.faulty_server import FaultyServer
from tests.support.harness.http_server import Command, ServedWorld

ROWS = [{"input": f"question {number}", "output": str(number)} for number in range(40)]


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


def submit(world, rows, **options):
    return world.user.post("/runs", json={"spec": SPEC, "package": world.package, "rows": rows}, **options)


def test_the_server_hands_them_unopened_to_their_run_alone_and_deletes_them_with_it(world):
    rows = world.upload(b"no archive")
    run = submit(world, rows, headers={"Idempotency-Key": "once"}).json()["id"]
    assert submit(world, None, headers={"Idempotency-Key": "once"}).json()["id"] == run
    for reason in ("trainer_killed", "bad_input"):
        worker = world.worker()
        assert worker.get("/worker/assignment").json()["rows"] == rows
        assert worker.get(f"/worker/artifacts/{rows}").content == b"no archive"
        report(worker, ended(reason))
        world.wait(3)

    world.submit()
    worker = world.worker()
    assert worker.get("/worker/assignment").json()["rows"] is None
    assert worker.get(f"/worker/artifacts/{rows}").status_code == 404
    assert rows in world.stored()
    assert world.user.delete(f"/runs/{run}").is_success
    world.wait(3)
    assert rows not in world.stored()


@pytest.mark.parametrize("kind", ["missing", "too large", "another organisation's"])
def test_a_run_goes_without_rows_that_it_cannot_have(world, monkeypatch, kind):
    if kind == "too large":
        monkeypatch.setattr(submission, "ROWS_LIMITS", submission.ROWS_LIMITS._replace(packed=3))
    if kind != "missing":
        (world if kind == "too large" else world.tenant("other")).upload(b"rows")
    assert submit(world, digest_of(b"rows")).status_code == 201
    assert world.worker().get("/worker/assignment").json()["rows"] is None


def test_a_worker_goes_on_if_the_store_has_lost_them(world, tmp_path):
    submit(world, world.upload(b"rows"))
    world.plane.artifacts.delete(digest_of(b"rows"))
    workspace = Workspace(tmp_path / "work")
    with closing(FaultyServer(world)) as served, served.client() as client:
        fetch_inputs(client, client.assignment(), workspace)
    assert workspace.package.exists() and not workspace.uploaded_rows.exists()


def test_a_refused_upload_does_not_stop_the_submission(world, tmp_path):
    package = tmp_path / "package"
    package.write_bytes(tar_gz({"train/rows.csv": b"input,output\na,b"}))
    rows = tmp_path / "rows"
    rows.write_bytes(b"rows")
    told = []
    with ServedWorld(world) as plane:
        plane.spoil(f"PUT {digest_of(b'rows')}", 413)
        run = Client(plane.url, "key").submit(SPEC, package, rows=rows, notify=lambda _, text: told.append(text))
    assert run.state == "queued" and "could not be uploaded" in told[0]


@pytest.mark.parametrize(("providers", "is_sent"), [("local", False), ("local,pool", True)])
def test_the_embedded_server_gets_them_only_for_another_machine(
    tmp_path, tiny_model, monkeypatch, capsys, providers, is_sent
):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    monkeypatch.setenv("FLASH_DATA_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("FLASH_PROVIDERS", providers)
    monkeypatch.setattr(uploaded_rows, "FEWEST_TOKENS", 100)
    world = World(tmp_path)
    with ServedWorld(world) as plane:
        monkeypatch.setattr("flash.cli.launch.connect_for", lambda _: Client(plane.url, "key"))
        Command(capsys, monkeypatch)("train", write_spec(tmp_path, tiny_model), "--background")
    assert bool(world.worker().get("/worker/assignment").json()["rows"]) == is_sent


@pytest.mark.slow
def test_a_run_ends_alike_with_them_and_with_unusable_ones(tmp_path, tiny_model, monkeypatch, capsys):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    spec = write_spec(tmp_path, tiny_model, max_steps=2)
    flash = Command(capsys, monkeypatch)
    monkeypatch.setattr(uploaded_rows, "FEWEST_TOKENS", 100)
    outcomes = []
    with closing(FaultyServer(World(tmp_path))) as served:
        world = served.world
        variables = {"API_URL": served.url, "API_KEY": "key", "DEVICE": "cpu", "DATA_DIR": str(tmp_path / "home")}
        for name, value in variables.items():
            monkeypatch.setenv(f"FLASH_{name}", value)
        for number, said in enumerate(["Rows: using the uploaded tokens", "made with another version of Flash"]):
            run = flash.json("train", spec, "--background")["id"]
            served.work(tmp_path / f"worker-{number}").result()
            world.wait(3)
            assert said in world.get(run, "/logs")["logs"] and world.get(run)["state"] == "done"
            weights = world.get(run, "/checkpoints")[-1]["files"][ADAPTER_FILES[1]]
            audit = flash.json("runs", "audit", run)
            checks = [(one["name"], one["status"]) for one in audit["checks"]]
            outcomes.append((weights, world.get(run)["verdict_files"]["cases.jsonl"], checks))
            monkeypatch.setattr(uploaded_rows, "source_digest", lambda: "other")
    assert outcomes[0] == outcomes[1]
