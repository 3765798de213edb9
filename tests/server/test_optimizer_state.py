"""Only the checkpoint that a run would resume from keeps its optimizer state."""

from contextlib import closing

import pytest

from flash.common.workspace import Workspace
from flash.core.wire import OPTIMIZER_FILE
from flash.worker.attempt import fetch_inputs
from tests.server.test_storage import digest_of
from tests.support.harness.control_plane import World, ended, report
from tests.support.harness.faulty_server import FaultyServer


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


def saved(world, worker, step, optimizer=None, **more):
    contents = {"weights": f"weights {step}", OPTIMIZER_FILE: optimizer or f"moments {step}"}
    files = {name: world.upload(text.encode(), worker, "/worker/artifacts") for name, text in contents.items()}
    return {"kind": "saved", "step": step, "final": False, "files": files, **more}


def with_optimizer(world, run):
    return [one["step"] for one in world.get(run, "/checkpoints") if OPTIMIZER_FILE in one["files"]]


def test_the_latest_checkpoint_keeps_it_until_the_run_is_done(world):
    run = world.submit(train={"max_steps": 9, "save_at_steps": [1, 9]}).json()["id"]
    worker = world.worker()
    report(worker, *(saved(world, worker, step) for step in (1, 2, 3)))
    saved(world, worker, 4)  # Uploaded, and never published.
    report(worker, ended("trainer_killed"), first=3)
    world.wait(3)
    assert with_optimizer(world, run) == [3]
    assert not world.stored() & {digest_of(b"moments 1"), digest_of(b"moments 2")}

    worker = world.worker()
    digest = worker.get("/worker/assignment").json()["resume"]["files"][OPTIMIZER_FILE]
    assert worker.get(f"/worker/artifacts/{digest}").content == b"moments 3"
    report(worker, saved(world, worker, 9), ended("completed"))
    world.wait(3)
    assert with_optimizer(world, run) == []
    assert not world.stored() & {digest, digest_of(b"moments 9")}
    for step in (1, 2, 3, 9):
        assert world.user.get(f"/runs/{run}/checkpoints/step-{step}/weights").text == f"weights {step}"


def test_a_state_that_did_not_change_between_two_saves_stays(world):
    run = world.submit().json()["id"]
    worker = world.worker()
    for step in (1, 2):
        report(worker, saved(world, worker, step, optimizer="alike"), first=step - 1)
    report(worker, ended("scoring_failed"), first=2)
    world.wait(3)
    assert with_optimizer(world, run) == [2] and digest_of(b"alike") in world.stored()


def test_a_run_resumes_from_a_backup_that_missed_the_state(tmp_path):
    world = World(tmp_path)
    world.submit()
    worker = world.worker()
    report(worker, saved(world, worker, 1), ended("trainer_killed"))
    world.plane.artifacts.delete(digest_of(b"moments 1"))
    world.wait(3)
    with closing(FaultyServer(world)) as served, served.client() as client:
        fetch_inputs(client, client.assignment(), workspace := Workspace(tmp_path / "work"))
    assert [file.name for file in workspace.resume.iterdir()] == ["weights"]
