"""The server's rules for runs."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from flash.core.errors import FlashError
from flash.server.db.columns import Base
from flash.server.db.engine import migrate
from tests.support.harness.control_plane import SPEC, World, ended, report, stepped


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


def test_an_empty_database_gets_the_tables(world):
    with world.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_database_from_before_the_first_release_is_refused(world):
    with world.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '0008'")
    with pytest.raises(FlashError, match="revision 0008, from before Flash's first release"):
        migrate(world.engine)


def test_a_database_from_a_later_version_is_refused(world):
    with world.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(FlashError, match="newer Flash"):
        migrate(world.engine)


def test_a_worker_reads_only_its_own_inputs(world):
    world.submit()
    statuses = [world.worker().get(f"/worker/artifacts/{d}").status_code for d in (world.package, world.upload(b"x"))]
    assert statuses == [200, 404]


def test_bad_submissions_say_why(world):
    assert "train.epochs" in world.submit(train={"epochs": 0}).json()["detail"]
    assert "no run `run-00000000`" in world.submit(train={"init_from_adapter": "run-00000000"}).json()["detail"]
    assert "upload it first" in world.user.post("/runs", json={"spec": SPEC, "package": "0" * 64}).json()["detail"]
    assert world.user.put(f"/artifacts/{'0' * 64}", content=b"other").status_code == 422
    assert world.user.get(f"/artifacts/{'0' * 64}").status_code == 404
    assert world.user.get("/runs").json() == []


def test_a_repeated_report_counts_once(world):
    run = world.submit().json()["id"]
    worker = world.worker()
    lines = [{"kind": "log", "text": text} for text in "abc"]
    for first, events in ((0, lines[:2]), (0, lines[:2]), (1, lines[1:])):
        assert report(worker, *events, first=first).status_code == 200
    assert report(worker, first=9).status_code == 409
    assert report(worker, first=0).status_code == 409  # A second worker on the same machine.
    assert world.get(run, "/logs")["logs"] == "a\nb\nc\n"


def test_a_checkpoint_with_a_missing_or_escaping_file_is_not_published(world):
    run = world.submit().json()["id"]
    worker = world.worker()
    assert report(worker, world.saved(1) | {"files": {"weights": "0" * 64}}).status_code == 409
    assert report(worker, world.saved(1) | {"files": {"../weights": world.package}}).status_code == 422
    assert world.get(run, "/checkpoints") == []


def test_a_lost_worker_is_replaced_from_the_checkpoint_and_cannot_come_back(world):
    run = world.submit().json()["id"]
    old = world.worker()
    report(old, stepped(1), world.saved(1), stepped(2), stepped(3))
    world.machines.up.clear()
    new = world.worker()
    assert new.get("/worker/assignment").json()["resume"]["step"] == 1
    assert report(old, stepped(4), first=4).status_code == 401
    report(new, stepped(2, loss=0.5), ended("completed"))
    assert world.get(run, "/metrics") == [{"step": 1, "loss": 1.0}, {"step": 2, "loss": 0.5}]
    assert [attempt["reason"] for attempt in world.get(run)["attempts"]] == ["worker_lost", "completed"]


@pytest.mark.parametrize(("reason", "attempts"), [("bad_input", 1), ("trainer_crashed", 1), ("trainer_killed", 6)])
def test_only_faults_outside_the_run_are_retried_and_only_five_times(world, reason, attempts):
    run = world.submit().json()["id"]
    for _ in range(attempts):
        report(world.worker(), ended(reason))
    world.tick()
    assert [world.get(run)[key] for key in ("state", "reason", "message")] == ["failed", reason, "why"]
    assert not world.machines.up


def test_every_attempt_gets_the_device_that_the_run_was_submitted_with(world):
    world.user.post("/runs", json={"spec": SPEC, "package": world.package, "device": "cuda"})
    for _ in range(2):
        report(world.worker(), ended("trainer_killed"))
        assert world.machines.orders[-1].variables["FLASH_DEVICE"] == "cuda"


def test_a_failed_launch_is_tried_again(world):
    run = world.submit().json()["id"]
    world.machines.launch_errors = [OSError("no stock")]
    world.tick()
    report(world.worker())
    assert world.get(run)["state"] == "running"
    assert "no stock" in world.get(run)["attempts"][0]["message"]


def test_a_worker_of_another_version_gets_no_assignment_and_the_run_says_why(world):
    run = world.submit().json()["id"]
    answer = world.worker().get("/worker/assignment", headers={"User-Agent": "flash/0.1.0"})
    assert answer.status_code == 401
    assert "its worker has Flash 0.1.0" in answer.json()["detail"]
    assert "its worker has Flash 0.1.0" in world.get(run)["attempts"][0]["message"]
    assert world.get(run)["state"] == "queued"


def test_a_machine_stays_open_until_it_is_gone_and_the_next_run_waits(world):
    _, second = (world.submit().json()["id"] for _ in range(2))
    report(world.worker(), ended("completed"))
    world.machines.failing_deletes = 3
    states = []
    for _ in range(4):
        world.tick()
        states.append(world.get(second)["state"])
    assert states == ["queued"] * 3 + ["provisioning"]
    assert [second in name for name in world.machines.up] == [True]


def test_a_resume_waits_for_the_cancelled_attempt_to_save(world):
    world.machines.capacity = 2
    run = world.submit().json()["id"]
    old = world.worker()
    report(old)
    assert world.user.post(f"/runs/{run}/resume").status_code == 409
    assert world.user.post(f"/runs/{run}/cancel").json()["state"] == "cancelled"
    assert world.user.post(f"/runs/{run}/resume").json()["state"] == "queued"
    reply = report(world.worker(), stepped(1)).json()
    assert reply == {"stop": True, "finish_step": False, "pace": 0.3, "limits": None}
    report(old, world.saved(1), ended("cancelled"), first=1)
    assert world.worker().get("/worker/assignment").json()["resume"]["step"] == 1


def test_a_starting_adapter_is_pinned_to_its_step_and_its_model(world):
    parent = world.submit(revision="abc").json()["id"]
    report(world.worker(), world.saved(2), world.saved(4))
    spec = world.submit(train={"init_from_adapter": parent}).json()["spec"]
    assert (spec["train"]["init_from_adapter"], spec["revision"]) == (f"{parent}/step-4", "abc")
    assert "it saved steps 2, 4" in world.submit(train={"init_from_adapter": f"{parent}/step-3"}).json()["detail"]
    assert "an adapter for `org/model`" in world.submit(model="b", train={"init_from_adapter": parent}).json()["detail"]


def test_a_starting_adapter_brings_its_4_bits_unless_the_spec_says_otherwise(world):
    parent = world.submit(train={"quantization": "4bit"}).json()["id"]
    report(world.worker(), world.saved(2))
    for given, expected in (({}, "4bit"), ({"quantization": "none"}, "none")):
        spec = world.submit(train={"init_from_adapter": parent, **given}).json()["spec"]
        assert spec["train"]["quantization"] == expected
        assert world.submit(**spec).json()["spec"]["train"]["quantization"] == expected  # As the CLI sends it.
