"""`flash train --cancel-on-exit`, and the lease behind it."""

import signal

import pytest

from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.control_plane import SPEC, Machines, World
from tests.support.harness.http_server import ServedWorld


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def submit(world, **more):
    return world.user.post("/runs", json={"spec": SPEC, "package": world.package, **more}).json()["id"]


@pytest.mark.usefixtures("backend")
def test_a_run_is_cancelled_when_its_follower_goes_silent_and_only_then(world):
    leased = submit(world, lease=True)
    other = submit(world)
    worker = world.worker()
    for _ in range(2):
        world.wait(100, every=25, worker=worker)
        assert world.user.post(f"/runs/{leased}/lease").json()["state"] == "running"
    world.wait(125, every=25, worker=worker)
    assert [world.get(run)["state"] for run in (leased, other)] == ["cancelled", "queued"]
    assert "its follower has been silent" in world.get(leased, "/logs")["logs"]

    world.user.post(f"/runs/{leased}/lease")  # Too late, and it must not bind the resumed run.
    world.user.post(f"/runs/{leased}/resume")
    world.wait(150, every=25)
    assert world.get(leased)["state"] != "cancelled"


def test_the_time_in_which_the_server_was_away_does_not_count(world):
    world.machines.capacity = 0
    run = submit(world, lease=True)
    world.wait(3600, every=3600)
    world.wait(100, every=25)
    assert world.get(run)["state"] == "queued"
    world.wait(25, every=25)
    assert world.get(run)["state"] == "cancelled"


@pytest.mark.network
def test_the_command_cancels_as_it_is_ended_and_a_repeat_resumes(tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "b"} for number in range(200)])
    command = ["train", write_spec(tmp_path, tiny_model), "--cancel-on-exit", "--idempotency-key=job-1"]
    world = World(tmp_path, Machines())
    with ServedWorld(world) as served:
        flash = Flash(tmp_path / "user", FLASH_API_URL=served.url, FLASH_API_KEY="key")
        for ending, status in ((signal.SIGTERM, 143), (signal.SIGINT, 130)):
            process = flash.start(*command)
            assert any("waiting for a machine" in line for line in process.stderr)
            process.send_signal(ending)
            told = process.stderr.read()
            assert process.wait() == status and "Cancelled" in told and "keeps running" not in told
            assert wait_until(lambda: [run["state"] for run in world.user.get("/runs").json()]) == ["cancelled"]
        assert "--cancel-on-exit needs" in flash(*command, "--background", code=2).stderr
        sweep = ["sweep", *command[1:3], "--over=train.learning_rate=1e-4,1e-3"]
        process = flash.start(*sweep)
        assert any("waiting for a machine" in line for line in process.stderr)
        process.terminate()
        assert process.wait() == 143 and {run["state"] for run in world.user.get("/runs").json()} == {"cancelled"}
