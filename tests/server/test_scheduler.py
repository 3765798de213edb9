"""How a run gets a machine, loses it and gets another."""

import threading
from dataclasses import replace
from datetime import timedelta

import pytest

from flash.core.machines import CPU, Offer
from flash.providers.base import DeclinedError, Machine, NoCapacityError, OfferQuery, ProviderError
from flash.server.reconciler.loop import Reconciler
from flash.server.scheduler.provider_proxy import ProviderProxy
from flash.server.scheduler.scheduler import Scheduler
from tests.support.harness.command import wait_until
from tests.support.harness.control_plane import SPEC, Machines, World, cloud, ended, report, stepped

pytestmark = pytest.mark.usefixtures("backend")


def gpus(provider, *counts, gpu="H100 SXM", memory_gib=79.6):
    return [Offer(provider=provider, gpu=gpu, count=count, memory_gib=memory_gib) for count in counts]


def rates(provider):
    return [order.offer.hourly_usd for order in provider.orders]


def worker_of(world, run):
    (order,) = [order for one in world.plane.providers.values() for name, order in one.up.items() if run in name]
    return world.client(order.variables["FLASH_WORKER_TOKEN"])


def test_an_unconfigured_provider_and_a_run_that_fits_nothing_are_refused(tmp_path):
    world = World(tmp_path, cloud(), unconfigured={"vast": "VAST_API_KEY is not set"})
    refusals = [world.submit(gpu={"provider": "vast"}), world.submit(model="Qwen/Qwen3-32B", gpu={"type": "RTX 4090"})]
    assert [response.status_code for response in refusals] == [422, 422]
    assert "`vast` is not configured on this server: VAST_API_KEY is not set" in refusals[0].json()["detail"]
    assert "It would fit" in refusals[1].json()["detail"]
    assert (world.user.get("/runs").json(), world.machines.calls) == ([], {})


def test_a_cloud_that_no_run_names_is_never_called_and_one_in_use_is_called_politely(tmp_path):
    world = World(tmp_path, Machines(), runpod := cloud(), default_providers=["local"])
    world.start()
    world.wait(1200, every=100)
    assert not runpod.calls
    run = world.start(provider="runpod")
    world.wait(5)
    runpod.calls.clear()
    world.wait(30, worker=worker_of(world, run))
    assert runpod.calls == {"list": 3}
    report(worker_of(world, run), ended("completed"))
    world.wait(5)
    runpod.calls.clear()
    world.wait(1200, every=100)
    assert runpod.calls == {"list": 2}


@pytest.mark.parametrize(
    ("provider", "has_gpus", "device", "expected"),
    [
        ("local", True, "cpu", (CPU, "cpu")),
        ("local", True, None, ("H100 SXM", "cuda")),
        ("local", False, None, (CPU, "cpu")),
        ("local", False, "cuda", (CPU, "cuda")),
        ("docker", True, "cpu", ("H100 SXM", "cuda")),
        ("docker", False, "cuda", (CPU, "cpu")),
    ],
)
def test_the_submitted_device_is_for_this_machine_alone(tmp_path, provider, has_gpus, device, expected):
    world = World(tmp_path, Machines(provider, *Machines(provider).stock, *gpus(provider, *[1] * has_gpus)))
    world.user.post("/runs", json={"spec": SPEC, "package": world.package, "device": device})
    world.tick()
    assert [(one.offer.gpu, one.variables["FLASH_DEVICE"]) for one in world.machines.orders] == [expected]


def test_a_run_that_could_rent_or_has_had_a_gpu_waits_rather_than_take_a_pools_cpu(tmp_path):
    pool = Machines("pool")
    runpod = cloud()
    world = World(tmp_path, pool, runpod)
    laptop = pool.stock
    runpod.stock = []
    could_rent = world.start()
    world.wait(5)
    assert "runpod: nothing that fits is in stock" in world.get(could_rent)["waiting"]
    world.user.post(f"/runs/{could_rent}/cancel")

    pool.stock = gpus("pool", 1)
    had_gpu = world.start(provider="pool")
    world.wait(5)
    pool.stock = laptop
    report(worker_of(world, had_gpu), ended("trainer_killed"))
    world.wait(60, every=5)
    assert (world.get(had_gpu)["state"], [order.offer.gpu for order in pool.orders]) == ("queued", ["H100 SXM"])
    world.start(provider="pool")
    world.wait(5)
    assert pool.orders[-1].offer.gpu == CPU


def test_a_type_that_only_an_own_machine_has_does_not_keep_a_cloud_from_offering_the_other(tmp_path):
    pool = Machines("pool", *gpus("pool", 1, gpu="Odd GPU"))
    runpod = cloud()
    world = World(tmp_path, pool, runpod)
    pool.capacity = 0
    world.start(type=["Odd GPU", "H100 SXM"])
    world.wait(5)
    assert [order.offer.gpu for order in runpod.orders] == ["H100 SXM"]


def test_no_capacity_moves_on_then_waits_visibly_and_uses_no_attempt(tmp_path):
    runpod = cloud("runpod", 2, 4)
    vast = cloud("vast", 3)
    world = World(tmp_path, runpod, vast)
    runpod.launch_errors = [NoCapacityError("forbidden")] * 99
    vast.launch_errors = [NoCapacityError("gone")] * 99
    run = world.start()
    world.wait(8)
    assert (rates(runpod), rates(vast)) == ([2, 4], [3])
    world.wait(900, every=20)
    refused = "its offers were taken or refused"
    assert world.get(run)["waiting"] == f"runpod: {refused} (forbidden); vast: {refused} (gone)"
    assert (world.get(run)["attempts"], world.get(run, "/logs")["logs"].count("Waiting")) == ([], 1)
    assert 6 < len(vast.orders) < 20
    vast.launch_errors = []
    world.wait(150, every=10)
    assert [(one["number"], one["provider"]) for one in world.get(run)["attempts"]] == [(1, "vast")]


def test_a_declined_run_tries_the_other_providers_and_else_fails_in_their_words(tmp_path):
    runpod = cloud("runpod", 2)
    vast = cloud("vast", 3)
    world = World(tmp_path, runpod, vast)
    runpod.launch_errors = [DeclinedError("RunPod: no credit")] * 2
    first = world.start()
    world.wait(5)
    assert world.get(first)["attempts"][0]["provider"] == "vast"

    def decline(order):
        Reconciler.tick(others)
        raise DeclinedError("Vast: bad key")

    # RunPod's thread goes on while Vast's launch is under way, and must not forget its own answer.
    others = world.tick.__self__
    vast.launch = decline
    second = world.start()
    world.wait(10)
    assert [world.get(second)[key] for key in ("state", "reason")] == ["failed", "no_machine"]
    assert world.get(second)["message"] == "runpod: RunPod: no credit; vast: Vast: bad key"


def test_a_lost_reply_and_three_failing_deletes_never_lead_to_a_second_machine(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    run = world.start()
    runpod.lost_replies = 1
    world.tick()
    runpod.failing_lists = 10
    world.wait(400, every=10)
    report(worker_of(world, run), ended("trainer_killed"))
    runpod.failing_deletes = 3
    while runpod.failing_deletes:
        world.wait(1)
        assert len(runpod.orders) == len(world.user.get("/usage").json()["open_machines"]) == 1
    assert "not yet confirmed gone (runpod has not ended it: try later)" in world.get(run)["waiting"]
    world.wait(20)
    assert list(runpod.up) == [runpod.orders[1].name]


def test_after_an_unclear_launch_only_listings_free_the_run(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    run = world.start()
    runpod.launch_errors = [ProviderError("timed out")]
    world.tick()
    runpod.failing_lists = 10**6
    world.wait(1000, every=25)
    runpod.failing_lists = 0
    world.wait(170, every=10)
    assert len(runpod.orders) == 1
    world.wait(60, every=10)
    assert [(one["reason"], one["cost_usd"] > 0) for one in world.get(run)["attempts"]] == [
        ("launch_failed", False),
        (None, True),
    ]


def test_a_sweep_ends_this_servers_orphans_and_nobody_elses(tmp_path):
    (tmp_path / "other").mkdir()
    runpod = cloud()
    world = World(tmp_path, runpod)
    other = World(tmp_path / "other", runpod)
    other.start()
    other.tick()
    (theirs,) = runpod.up.values()
    runpod.up |= {"notebook": theirs, f"{world.plane.machine_prefix}run-00000000-1-0000": theirs}
    world.tick()
    assert list(runpod.up) == [theirs.name, "notebook"]


def test_a_machine_that_never_boots_is_replaced_on_another_host(tmp_path):
    vast = cloud("vast", 1, 2, host="host")
    world = World(tmp_path, vast)
    run = world.start()
    world.wait(1750, every=25)
    assert rates(vast) == [1]
    world.wait(150, every=25)
    assert (rates(vast), len(vast.up)) == ([1, 2], 1)
    assert world.get(run)["attempts"][0]["message"] == "its worker did not report within 30 min"


def test_interruptions_after_progress_use_up_no_retries(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    run = world.start()
    for step in range(1, 9):
        report(world.worker(), stepped(step), world.saved(step))
        runpod.up.clear()
        world.wait(250, every=50)
    assert [(one["from_step"], one["reason"]) for one in world.get(run)["attempts"]] == [
        *((step, "interrupted") for step in range(8)),
        (8, None),
    ]


def test_a_run_that_is_cancelled_before_its_worker_boots_loses_its_machine_at_once(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    run = world.start()
    world.tick()
    world.user.post(f"/runs/{run}/cancel")
    world.wait(4)
    assert (len(runpod.orders), runpod.up, world.get(run)["attempts"][0]["reason"]) == (1, {}, "cancelled")


def test_running_out_of_memory_shrinks_the_plan_until_nothing_is_left(tmp_path):
    world = World(tmp_path, Machines("local", *gpus("local", 1)))
    run = world.start()
    shrinks = []
    while world.get(run)["state"] != "failed":
        worker = world.worker()
        shrinks.append(worker.get("/worker/assignment").json()["shrink"])
        report(worker, ended("out_of_memory"))
        world.tick()
    assert len(shrinks) > 1 and shrinks == list(range(len(shrinks)))
    assert world.get(run)["reason"] == "out_of_memory"
    assert "has run out of memory with the leanest plan" in world.get(run)["message"]
    world.wait(1)
    world.user.post(f"/runs/{run}/resume")
    assert world.worker().get("/worker/assignment").json()["shrink"] == 0


def test_small_runs_pass_a_large_one_only_for_a_while(tmp_path):
    local = Machines("local", *gpus("local", 1, 2, gpu="L40S", memory_gib=45))
    world = World(tmp_path, local)
    local.capacity = 2
    first = world.start()
    large = world.submit(model="Qwen/Qwen3-32B", gpu={"count": 2}).json()["id"]
    second = world.start()
    world.wait(3)
    assert [world.get(run)["state"] for run in (large, second)] == ["queued", "provisioning"]
    report(worker_of(world, second), ended("completed"))
    world.wait(620, every=20, worker=worker_of(world, first))
    third = world.start()
    world.wait(3)
    assert world.get(third)["waiting"] == "local: an earlier run is waiting for its GPUs"
    report(worker_of(world, first), ended("completed"))
    world.wait(3)
    assert worker_of(world, large).get("/worker/assignment").json()["cards"] == 2


def test_an_empty_pool_makes_a_run_wait_and_holds_up_no_other(tmp_path):
    pool = Machines("pool")
    world = World(tmp_path, pool, Machines())
    stock = pool.stock
    pool.stock = []
    waiting = world.start(provider="pool")
    other = world.start(provider="local")
    world.tick()
    assert (world.get(waiting)["waiting"], world.get(other)["state"]) == ("pool: it has no machine", "provisioning")
    pool.stock = stock
    world.tick()
    assert (world.get(waiting)["waiting"], world.get(waiting)["state"]) == (None, "provisioning")


def test_a_provider_that_hangs_holds_up_no_other(tmp_path):
    world = World(tmp_path, cloud("vast", 1), cloud("runpod", 2), Machines())
    stop = threading.Event()
    world.machines.offers = lambda wanted: stop.wait() and []
    either = world.start(providers=["vast", "runpod"])
    local = world.start(provider="local")
    Reconciler(world.plane).start(stop)
    world.tick = lambda: None
    try:
        wait_until(lambda: world.wait(1) or (world.get(either)["attempts"] and world.get(local)["attempts"]))
    finally:
        stop.set()
    assert world.get(either)["attempts"][0]["provider"] == "runpod"


def test_a_launch_that_waits_behind_a_hanging_listing_goes_to_another_provider(tmp_path):
    vast = cloud("vast", 1)
    runpod = cloud("runpod", 2)
    world = World(tmp_path, vast, runpod)
    proxies = {one.name: ProviderProxy(one, world.plane.clock, threading.Event()) for one in (vast, runpod)}
    scheduler = Scheduler(world.plane, proxies)

    def tick():
        scheduler.step()
        proxies["runpod"].call_next(timeout=0)

    world.tick = tick
    run = world.start()
    world.tick()
    assert proxies["vast"].call_next(timeout=0)  # It answers the search, and then nothing for a minute.
    world.wait(60, every=5)
    assert [attempt["provider"] for attempt in world.get(run)["attempts"]] == ["runpod"]
    while proxies["vast"].call_next(timeout=0):
        pass
    assert (len(runpod.orders), vast.orders) == (1, [])


def test_a_run_is_told_why_it_waits_also_if_its_providers_answer_in_turns(tmp_path):
    local = Machines()
    pool = Machines("pool")
    world = World(tmp_path, local, pool)
    local.capacity = pool.capacity = 0
    proxies = {one.name: ProviderProxy(one, world.plane.clock, threading.Event()) for one in (local, pool)}
    scheduler = Scheduler(world.plane, proxies)
    run = world.start()
    for name in ["local", "pool"] * 2:
        scheduler.step()
        proxies[name].call_next(timeout=0)
    assert world.get(run)["waiting"] == "local: all that fits is busy; pool: all that fits is busy"


def test_a_run_that_one_provider_has_refused_keeps_its_place_at_another(tmp_path):
    runpod = cloud("runpod", 2)
    pool = Machines("pool", *gpus("pool", 1))
    world = World(tmp_path, pool, runpod)
    runpod.launch_errors = [NoCapacityError()] * 99
    pool.capacity = 0
    earlier = world.start()
    world.wait(2)
    later = world.start(provider="pool")
    world.wait(2)
    assert runpod.orders
    pool.capacity = 1
    world.wait(2)
    assert [world.get(run)["state"] for run in (earlier, later)] == ["provisioning", "queued"]


def test_a_run_whose_launches_are_refused_holds_up_no_other(tmp_path):
    world = World(tmp_path, local := Machines())
    local.launch_errors = [NoCapacityError()]
    refused = world.start()
    world.now += timedelta(seconds=1)
    other = world.start()
    world.wait(3)
    assert [world.get(run)["state"] for run in (refused, other)] == ["queued", "provisioning"]


def test_a_run_whose_launch_never_began_keeps_its_place(tmp_path):
    world = World(tmp_path, local := Machines())
    proxy = ProviderProxy(local, world.plane.clock, threading.Event())
    scheduler = Scheduler(world.plane, {"local": proxy})
    world.tick = scheduler.step
    earlier = world.start()
    world.wait(1)
    later = world.start()
    assert proxy.call_next(timeout=0)  # It answers the search, and then nothing for a minute.
    world.wait(60, every=5)
    for _ in range(3):
        while proxy.call_next(timeout=0):
            pass
        scheduler.step()
    assert [world.get(run)["state"] for run in (earlier, later)] == ["provisioning", "queued"]


def test_offers_from_before_a_launch_are_not_used_after_it(tmp_path):
    world = World(tmp_path, local := Machines())
    proxy = ProviderProxy(local, world.plane.clock, threading.Event())
    query = OfferQuery((1,))
    proxy.offers(query)
    assert proxy.call_next(timeout=0)
    proxy.clear_cache()
    proxy.update_cache()
    assert proxy.offers(query) is None


def test_runs_that_ask_for_the_same_share_one_search(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    runpod.stock = []
    for _ in range(5):
        world.start()
    world.wait(5)
    assert runpod.calls["offers"] == 1


def test_a_server_that_was_started_without_the_key_says_what_it_cannot_end(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    placed = world.start()
    queued = world.start()
    world.tick()
    world.restart(providers={}, unconfigured={"runpod": "RUNPOD_API_KEY is not set"})
    world.wait(3)
    (machine,) = world.user.get("/usage").json()["open_machines"]
    assert "RUNPOD_API_KEY is not set" in machine["problem"]
    assert world.get(placed, "/logs")["logs"].count("cannot be watched or ended") == 1
    assert "RUNPOD_API_KEY is not set" in world.get(queued)["waiting"]
    assert len(runpod.up) == 1


def test_two_machines_of_one_name_are_both_ended_and_both_billed(tmp_path):
    runpod = cloud()
    world = World(tmp_path, runpod)
    run = world.start()
    world.tick()
    alive = [Machine(runpod.orders[0].name, id, "running", 3.6) for id in "ab"]
    runpod.machines = lambda: [replace(one) for one in alive]
    runpod.terminate = lambda machine: alive.remove(next(one for one in alive if one.id == machine.id))
    world.wait(10, every=5)
    assert alive == []
    assert [world.get(run)["attempts"][0][key] for key in ("reason", "seconds")] == ["launch_failed", 20]


def test_senseless_figures_from_one_worker_stop_nobodys_deadlines(tmp_path, caplog):
    world = World(tmp_path, cloud())
    runs = [world.start() for _ in range(3)]
    world.wait(10)
    for run, seconds in zip(runs, (10**400, 1e299, -1e299), strict=True):
        assert report(worker_of(world, run), stepped(1) | {"metrics": {"seconds": seconds}}).is_success
    world.wait(320, every=20)
    assert [world.get(run)["attempts"][0]["state"] for run in runs] == ["ended"] * 3
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_worker_cannot_save_a_file_of_its_organisation_that_it_did_not_upload(tmp_path):
    world = World(tmp_path)
    world.submit()
    saved = {"kind": "saved", "step": 1, "final": False, "files": {"weights": world.upload(b"another run's")}}
    assert "not uploaded" in report(world.worker(), saved).json()["detail"]
