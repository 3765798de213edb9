"""A sweep has the machine and the bill, and its trials are runs that follow it."""

from flash.client import Client
from tests.support.harness.command import write_rows
from tests.support.harness.control_plane import SPEC, World, cloud, ended, report, stepped
from tests.support.harness.http_server import ServedWorld

GRID = {"train.learning_rate": [1e-4, 1e-3]}


def submit(world, over=GRID):
    spec = SPEC | {"model": "Qwen/Qwen3-0.6B", "over": over}
    return world.user.post("/sweeps", json={"spec": spec, "package": world.package})


def of_trial(trial, event):
    return {"kind": "trial", "run": trial["run"], "event": event}


def ranked(loser, leader, best=None):
    """After the first rung."""
    loser = loser | {"score": 2.0, "scores": [{"step": 1, "score": 2.0}], "stopped_at": 1}
    leader = leader | {"score": 1.0, "scores": [{"step": 1, "score": 1.0}]}
    return {"kind": "ranked", "sweep": {"trials": [loser, leader], "metric": "loss", "steps": 3, "best": best}}


def test_a_lost_machine_and_a_cancel_lose_nothing_that_was_saved(backend, tmp_path):
    world = World(tmp_path, cloud())
    job = submit(world).json()
    sweep = job["id"]
    loser, leader = trials = job["sweep"]["trials"]
    assert [world.get(one["run"])["spec"]["train"]["learning_rate"] for one in trials] == [1e-4, 1e-3]

    def states():
        return [world.get(one["run"])["state"] for one in trials]

    worker = world.worker()  # It is the only machine.
    saved = world.saved(1, worker)  # Both have the same file.
    first_rung = [of_trial(one, event) for one in trials for event in (stepped(1), saved)]
    assert report(worker, *first_rung, ranked(loser, leader), of_trial(leader, stepped(2))).is_success
    assert (world.get(sweep)["step"], states()) == (3, ["cancelled", "running"])
    assert report(worker, ended("interrupted"), first=6).is_success
    world.wait(60, every=5)

    worker = world.worker()
    assignment = worker.get("/worker/assignment").json()
    assert [one["score"] for one in assignment["sweep"]["trials"]] == [2.0, 1.0]
    assert {one["resume"]["id"] for one in assignment["trials"]} == {f"{one['run']}/step-1" for one in trials}
    assert worker.get(f"/worker/artifacts/{saved['files']['weights']}").is_success
    assert [one["step"] for one in world.get(leader["run"], "/metrics")] == [1]

    for action in ("cancel", "resume"):
        assert f"{action} the sweep" in world.user.post(f"/runs/{leader['run']}/{action}").json()["detail"]
    assert world.user.delete(f"/runs/{loser['run']}").status_code == 409
    assert world.user.post(f"/runs/{sweep}/cancel").is_success
    assert states() == ["cancelled", "cancelled"]
    assert world.user.post(f"/runs/{sweep}/resume").is_success
    assert states() == ["cancelled", "queued"]
    report(worker, ended("cancelled"))
    world.wait(60, every=5)

    worker = world.worker()
    last = [of_trial(leader, stepped(2)), of_trial(leader, world.saved(2, worker) | {"final": True})]
    assert report(worker, *last, ranked(loser, leader, best=leader["run"]), ended("completed")).is_success
    done = world.get(sweep)
    assert (done["sweep"]["best"], states()) == (leader["run"], ["cancelled", "done"])
    assert done["cost_usd"] > 0 == world.get(leader["run"])["cost_usd"]
    refusal = world.user.get(f"/runs/{sweep}/checkpoints/latest/weights").json()["detail"]
    assert f"name its winner, {leader['run']}" in refusal

    # The winner outlives its sweep and the losers.
    for run in (loser["run"], sweep):
        assert world.user.delete(f"/runs/{run}").status_code == 204
    world.wait(3600, every=1800)
    assert world.user.get(f"/runs/{leader['run']}/checkpoints/step-1/weights").content == bytes([1])
    assert world.user.get(f"/artifacts/{world.package}").is_success


def test_a_worker_reports_only_on_its_own_trials(tmp_path):
    world = World(tmp_path, cloud())
    loser, leader = submit(world).json()["sweep"]["trials"]
    worker = world.worker()
    other = {"run": world.start(), "values": {}}
    for event in (of_trial(other, stepped(1)), ranked(other, leader), ranked(loser, leader, best=other["run"])):
        assert report(worker, event).status_code == 409
    assert world.get(other["run"])["step"] == 0


def test_the_python_client_submits_one_and_a_repeat_adds_no_trials(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}])
    spec = {"model": "Qwen/Qwen3-0.6B", "environment": {"dataset": str(rows)}}
    with ServedWorld(World(tmp_path, cloud())) as served:
        client = Client(served.url, "key")
        first, again = (client.sweep(spec, {"train.lora_rank": (4, 8)}, idempotency_key="k") for _ in range(2))
        assert (again.repeated, again.sweep, len(client.runs())) == (True, first.sweep, 3)
        assert [client.run(one.run).spec["train"]["lora_alpha"] for one in first.sweep.trials] == [8, 16]


def test_a_bad_grid_starts_nothing(tmp_path):
    world = World(tmp_path, cloud())
    for over in (None, [], {"model": ["a", "b"]}, {"train.learning_rate": 1e-4}, {"train.lora_rank": [4, {}]}):
        answer = submit(world, over)
        assert answer.status_code == 422 and "over" in answer.json()["detail"]
    assert world.user.get("/runs").json() == []
