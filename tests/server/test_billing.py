"""The ledger, the caps and `flash usage`."""

from dataclasses import replace
from datetime import timedelta, timezone

import httpx
import pytest

from flash.providers.base import Machine, ProviderError
from flash.providers.lambda_cloud import Lambda
from flash.providers.runpod import RunPod
from flash.providers.vast import Vast
from tests.support.harness.command import wait_until, write_rows, write_spec
from tests.support.harness.control_plane import World, cloud, ended, report, stepped

pytestmark = pytest.mark.usefixtures("backend")


def set_rate(provider, hourly_usd):
    for name, order in provider.up.items():
        provider.up[name] = replace(order, offer=order.offer.model_copy(update={"hourly_usd": hourly_usd}))


def test_every_attempt_is_billed_at_the_listed_rate_in_whole_units(tmp_path):
    provider = cloud("lambda", 3)
    world = World(tmp_path, provider)
    provider.billing_seconds = 60
    run = world.start()
    began = world.now
    worker = world.worker()
    set_rate(provider, 3.6)  # Not what was offered.
    world.wait(90, every=10, worker=worker)
    set_rate(provider, 7.2)
    world.wait(40, every=10, worker=worker)
    report(worker, ended("trainer_killed"))
    world.tick()
    world.wait(10, every=10)
    first, second = world.get(run)["attempts"]
    bill = [first[key] for key in ("provider", "gpu", "count", "hourly_usd", "seconds", "cost_usd")]
    assert bill == ["lambda", "H100 SXM", 1, 7.2, 180, pytest.approx(100 * 0.001 + 80 * 0.002)]

    world.wait(10, every=10)
    usage = world.user.get("/usage").json()
    totals = {"machines": 2, "seconds": 240, "cost_usd": pytest.approx(0.26 + 0.05)}
    assert usage["by_gpu"] == [{"provider": "lambda", "gpu": "H100 SXM", "count": 1, **totals}]
    assert (usage["by_run"], world.get(run)["cost_usd"]) == ([{"run": run, **totals}], totals["cost_usd"])
    assert [(one["run"], one["hourly_usd"]) for one in usage["open_machines"]] == [(run, second["hourly_usd"])]
    for seconds, usd in ((50, 0.26), (135, 0.05), (1000, 0)):
        since = (began + timedelta(seconds=seconds)).isoformat()
        assert world.user.get("/usage", params={"since": since}).json()["cost_usd"] == pytest.approx(usd)


def test_a_machine_that_listings_leave_out_is_billed_for_as_long_as_its_worker_reports(tmp_path):
    provider = cloud()
    world = World(tmp_path, provider)
    run = world.start()
    worker = world.worker()
    world.wait(10, every=10, worker=worker)
    provider.up.clear()
    world.wait(90, every=30, worker=worker)
    assert [world.get(run)["attempts"][0][key] for key in ("state", "seconds")] == ["running", 100]


@pytest.mark.parametrize(
    ("client", "listing"),
    [
        (RunPod, {"pods": [{"id": "1", "name": "NAME", "status": "RUNNING", "disk": 40}]}),
        (Lambda, {"data": [{"id": "1", "name": "NAME", "status": "active"}]}),
        (Vast, {"instances": [{"id": 1, "label": "NAME", "actual_status": "running"}], "next_token": None}),
    ],
)
def test_a_machine_that_is_listed_without_a_price_keeps_its_last_rate(tmp_path, client, listing):
    provider = cloud(client.name)
    world = World(tmp_path, provider)
    run = world.start()
    world.tick()
    text = httpx.Response(200, json=listing).text.replace("NAME", provider.orders[0].name)
    listed = client("key", provider.url, httpx.MockTransport(lambda _: httpx.Response(200, text=text))).machines()
    provider.machines = lambda: listed
    world.wait(100, every=20)
    assert world.get(run)["cost_usd"] == pytest.approx(0.1)


def test_a_creation_time_may_be_in_any_zone(tmp_path):
    provider = cloud()
    world = World(tmp_path, provider)
    run = world.start()
    created_at = (world.now + timedelta(seconds=1)).astimezone(timezone(timedelta(hours=-7)))
    provider.machines = lambda: [Machine(name, name, "running", 3.6, created_at) for name in provider.up]
    world.tick()
    world.wait(40, every=20)
    assert world.get(run)["attempts"][0]["seconds"] == 39


def train_until_stopped(world, step_seconds, heeds=True):
    """Plays a worker, from its boot until the server has ended its machine. Returns its last step."""
    worker = world.worker()
    step = 0
    events = 0
    while True:
        for _ in range(step_seconds // 20):
            world.wait(20, every=20)
            if not world.machines.up:
                return step
            orders = report(worker, first=events).json()
        step += 1
        sent = [stepped(step) | {"metrics": {"seconds": step_seconds}}]
        sent += [world.saved(step, worker), ended("cancelled")] if orders.get("stop") and heeds else []
        report(worker, *sent, first=events)
        events += len(sent)


@pytest.mark.parametrize(
    ("gpu", "step_seconds", "reason", "cap"),
    [({"max_cost_usd": 1.0}, 40, "cost_cap", "$1.00"), ({"max_wall_seconds": 1000}, 200, "time_cap", "16.7 min")],
)
def test_a_cap_stops_the_run_in_time_to_save_and_a_resume_starts_afresh(tmp_path, gpu, step_seconds, reason, cap):
    world = World(tmp_path, cloud())
    run = world.start(**gpu)
    step = train_until_stopped(world, step_seconds)
    stopped = world.get(run)
    assert (stopped["state"], stopped["reason"]) == ("failed", reason)
    assert 0.6 < stopped["cost_usd"] <= 1.0
    assert f"its cap of {cap}" in stopped["message"] and f"checkpoint of step {step}" in stopped["message"]

    assert world.user.post(f"/runs/{run}/resume", json={"max_cost_usd": -1}).status_code == 422
    world.user.post(f"/runs/{run}/resume", json={"max_cost_usd": 0.8})
    assert "a fresh allowance of $0.80" in world.get(run, "/logs")["logs"]
    world.wait(10, every=10)
    worker = world.worker()
    world.wait(500, every=25, worker=worker)
    assert worker.get("/worker/assignment").json()["resume"]["step"] == step
    assert report(worker).json()["stop"] is False


def test_a_worker_that_ignores_the_stop_loses_its_machine_within_the_cap(tmp_path):
    provider = cloud("lambda")
    world = World(tmp_path, provider)
    provider.billing_seconds = 60
    run = world.start(max_cost_usd=0.59)
    train_until_stopped(world, 40, heeds=False)
    assert (world.get(run)["reason"], world.get(run)["cost_usd"]) == ("cost_cap", pytest.approx(0.54))


def test_slow_searches_for_a_queue_do_not_delay_the_end_of_a_machine(tmp_path):
    provider = cloud()
    world = World(tmp_path, provider)
    world.start()
    worker = world.worker()
    world.wait(10, every=5, worker=worker)
    for count in (1, 2, 4, 8):
        world.start(count=count)
    still_up = []

    def time_out(wanted):
        still_up.append(len(provider.up))
        report(worker, ended("completed"))
        world.now += timedelta(seconds=30)
        raise ProviderError("timed out")

    provider.offers = time_out
    world.tick()
    assert still_up == [1, 0, 0, 0]


def test_a_cancelled_worker_that_reports_but_never_ends_loses_its_machine(tmp_path):
    provider = cloud()
    world = World(tmp_path, provider)
    run = world.start()
    worker = world.worker()
    report(worker)
    world.user.post(f"/runs/{run}/cancel")
    world.user.post(f"/runs/{run}/resume")  # From here on no cap applies to the first attempt.
    world.wait(960, every=30, worker=worker)
    assert provider.orders[0].name not in provider.up
    assert world.get(run)["attempts"][0]["reason"] == "cancelled"


def test_nothing_is_rented_for_a_cap_that_cannot_cover_the_start(tmp_path):
    provider = cloud()
    world = World(tmp_path, provider)
    # The second outlasts the start, but its worker would be asked to stop during it.
    for cap in ({"max_cost_usd": 0.01}, {"max_wall_seconds": 360}):
        refusal = world.submit(model="Qwen/Qwen3-0.6B", gpu=cap)
        assert refusal.status_code == 422 and "starting up, one step and saving take" in refusal.json()["detail"]
    run = world.start(max_wall_seconds=600)
    worker = world.worker()
    world.wait(400, every=20, worker=worker)
    report(worker, ended("trainer_killed"))
    world.wait(20, every=5)
    assert (world.get(run)["reason"], len(provider.orders)) == ("time_cap", 1)


def test_a_run_whose_cap_covers_nothing_in_stock_says_so_while_it_waits(tmp_path):
    world = World(tmp_path, cloud("runpod", 36))
    run = world.start(max_cost_usd=1)
    world.wait(3)
    assert "what is in stock costs too much: its cap of $1.00" in world.get(run)["waiting"]


@pytest.mark.slow
def test_a_real_worker_saves_within_its_time_cap_and_the_run_is_resumed(flash, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(4)])
    spec = write_spec(tmp_path, tiny_model, batch_size=2, epochs=10**6, save_every=10**9, eval_examples=0)
    run = flash.train(spec, code=1, gpu__max_wall_seconds=60)
    assert run["reason"] == "time_cap"
    assert [one["step"] for one in flash.json("runs", "checkpoint", run["id"])] == [run["step"]]
    (used,) = [one for one in flash.json("usage", "--since", "2020-01-01")["by_run"] if one["run"] == run["id"]]
    assert used["seconds"] <= 60  # The ledger's figure, which the server enforces.
    assert f"flash runs resume {run['id']} [--max-wall-seconds N]" in flash("runs", "status", run["id"]).stdout
    assert "--max-wall-seconds: " in flash("runs", "resume", run["id"], "--max-wall-seconds", 5, code=1).stderr
    assert "is not a date" in flash("usage", "--since", "May", code=1).stderr
    resumed = flash("runs", "resume", run["id"], "--max-wall-seconds", 600, "--background")
    assert "a fresh allowance of 10 min of machine time" in resumed.stderr
    assert run["id"] in flash("usage").stdout
    wait_until(lambda: flash.status(run["id"])["step"] > run["step"])
    assert flash.json("runs", "cancel", run["id"])["attempts"][1]["from_step"] == run["step"]
