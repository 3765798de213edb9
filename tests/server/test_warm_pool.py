"""The server keeps a finished machine for its organisation's next run. The test plays the workers."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from flash.common.settings import Settings
from flash.core.machines import Offer
from flash.server.accounts.keys import hash_token
from flash.server.reconciler.loop import Reconciler
from flash.server.scheduler.scheduler import Scheduler
from flash.spec.validation import parse_spec
from tests.support.harness.control_plane import Machines, World, cloud, ended, report
from tests.worker.test_worker import lines


class Finished:
    """A run that is done after 100 s, and the worker that offers to stay."""

    def __init__(self, world, reason="completed", meanwhile=lambda: None, **gpu):
        self.world = world
        self.run = world.start(provider=world.machines.name, **gpu)
        self.old = world.worker()
        self.next = meanwhile()
        world.wait(100, every=20, worker=self.old)
        self.finish(self.old, reason)

    def finish(self, worker, reason="completed"):
        token = secrets.token_hex()
        self.worker = self.world.client(token)
        assert report(worker, ended(reason) | {"next_token_hash": hash_token(token)}).is_success

    def poll(self):
        return self.worker.post("/worker/polls")

    def wait(self, seconds, every=5):
        for _ in range(seconds // every):
            self.world.now += timedelta(seconds=every)
            self.poll()
            self.world.tick()

    @property
    def taker(self):
        return self.worker.get("/worker/assignment").json().get("run")

    @property
    def is_up(self):
        return self.world.machines.orders[0].name in self.world.machines.up


def test_a_queued_run_takes_the_machine_at_once_and_no_minute_is_billed_twice(tmp_path, backend):
    (machines := cloud()).billing_seconds = 60
    world = World(tmp_path, machines)
    world.user.patch("/orgs/default", json={"max_gpus": 1})
    kept = Finished(world, meanwhile=lambda: [world.start(), world.wait(1) or world.start()])
    world.tick()
    assert kept.is_up and kept.taker is None  # Its worker has not yet said that the machine is clear.
    for run in kept.next:
        assert kept.poll().json()["is_ready"] is False
        world.restart()
        world.tick()
        assert kept.poll().json()["is_ready"] and kept.taker == run
        assert report(kept.old).status_code == kept.old.post("/worker/polls").status_code == 401
        world.wait(70, every=35, worker=kept.worker)
        kept.old = kept.worker
        kept.finish(kept.worker)
    assert kept.poll().status_code == 401
    world.wait(10, every=5)
    assert len(machines.orders) == 1 and not machines.up
    # It lived for 241 s.
    assert [world.get(run)["attempts"][0]["seconds"] for run in (kept.run, *kept.next)] == [120, 60, 120]
    usage = world.user.get("/usage").json()
    assert usage["cost_usd"] == pytest.approx(0.3) == world.user.get("/me").json()["org"]["spent_usd"]
    assert f"taken over from {kept.run}" in "\n".join(lines(world, kept.next[0])) and not usage["open_machines"]


def test_it_waits_as_long_as_the_spec_says_at_that_runs_cost(tmp_path):
    world = World(tmp_path, cloud())
    kept = Finished(world, keep_seconds=300)
    assert "Its machine waits up to 5 min for the next run, at this run's cost: at most $0.30" in lines(world, kept.run)
    kept.wait(290, every=10)
    (shown,) = world.user.get("/usage").json()["open_machines"]
    assert kept.is_up and shown["run"] == kept.run and shown["kept_until"] and kept.poll().json()["kept_seconds"] == 10
    kept.wait(10)
    assert not kept.is_up and kept.poll().status_code == 401
    assert world.get(kept.run)["cost_usd"] == pytest.approx(0.4)


@pytest.mark.parametrize("does_poll", [True, False])
@pytest.mark.slow
def test_a_run_waits_a_moment_for_a_machine_that_is_still_being_cleared(tmp_path, does_poll):
    world = World(tmp_path, cloud())
    kept = Finished(world, keep_seconds=300)
    run = world.start()
    world.wait(10, every=5)
    (kept.wait if does_poll else world.wait)(20, every=10)
    assert (kept.taker, len(world.machines.orders)) == ((run, 1) if does_poll else (None, 2))


@pytest.mark.slow
def test_a_later_run_takes_it_with_its_own_caps_and_is_given_no_time_for_a_boot(tmp_path):
    world = World(tmp_path, cloud())
    kept = Finished(world, keep_seconds=300)
    kept.wait(50, every=10)
    run = world.start(keep_seconds=60, max_cost_usd=2)
    world.tick()
    spec = kept.worker.get("/worker/assignment").json()["spec"]
    assert kept.taker == run and parse_spec(spec).gpu.max_cost_usd == 2
    world.wait(320, every=20)
    assert [world.get(kept.run)["cost_usd"], world.get(run)["attempts"][0]["reason"]] == [
        pytest.approx(0.15),
        "worker_lost",
    ]
    assert not kept.is_up


@pytest.mark.parametrize(
    ("gpu", "reason"), [({}, "completed"), ({"keep_seconds": 300}, "bad_input"), ({"keep_seconds": 300}, "cancelled")]
)
def test_it_is_ended_at_once_unless_asked_for_and_done(tmp_path, gpu, reason):
    world = World(tmp_path, cloud())
    kept = Finished(world, reason, **gpu)
    world.tick()
    assert not kept.is_up and kept.poll().status_code == 401


def test_a_worker_that_makes_no_offer_or_offers_its_old_token_is_not_kept(tmp_path):
    world = World(tmp_path, cloud())
    for has_offer in (False, True):
        world.start(keep_seconds=300)
        world.wait(10, every=5)
        worker = world.worker()
        offer = {"next_token_hash": hash_token(worker.headers["Authorization"].split()[1])} if has_offer else {}
        report(worker, ended("completed") | offer)
        world.tick()
        assert not world.machines.up and worker.post("/worker/polls").status_code == 401


def test_another_organisation_and_runs_that_it_does_not_suit_get_machines_of_their_own(tmp_path):
    machines = cloud()
    machines.stock.append(Offer(provider="runpod", gpu="H200", count=1, memory_gib=140, hourly_usd=9))
    world = World(tmp_path, machines, cloud("vast", 9))
    kept = Finished(world, keep_seconds=600)
    runs = [world.start(type="H200"), world.start(provider="vast")]
    runs.append(world.submit(model="Qwen/Qwen3-8B", gpu={"provider": "runpod"}).json()["id"])  # It needs more disk.
    rival = world.tenant("rival")
    theirs = rival.start(provider="runpod")
    kept.wait(30)
    assert {one["state"] for one in [*map(world.get, runs), rival.get(theirs)]} == {"provisioning"}
    assert kept.is_up and kept.taker is None


@pytest.mark.parametrize(
    ("rate", "prefer", "is_taken"), [(3.5, "cost", True), (0.2, "cost", False), (0.2, "time", True)]
)
@pytest.mark.slow
def test_it_is_weighed_against_the_other_providers_also_at_the_limit_of_gpus(tmp_path, rate, prefer, is_taken):
    world = World(tmp_path, cloud(), other := cloud("vast", rate))
    world.user.patch("/orgs/default", json={"max_gpus": 1})
    kept = Finished(world, meanwhile=lambda: world.start(prefer=prefer), keep_seconds=600)
    kept.wait(30)
    assert (kept.taker == kept.next, kept.is_up, not other.up) == (is_taken,) * 3


@pytest.mark.slow
def test_a_free_machine_of_ones_own_comes_first(tmp_path):
    own = Machines("docker", Offer(provider="docker", gpu="H100 SXM", count=1, memory_gib=79.6))
    world = World(tmp_path, cloud(), own)
    kept = Finished(world, keep_seconds=600)
    world.start()
    kept.wait(10)
    assert own.up and kept.taker is None


def test_the_runs_cap_and_the_budget_bound_the_wait(tmp_path):
    world = World(tmp_path, cloud())
    kept = Finished(world, keep_seconds=3600, max_cost_usd=0.6)
    kept.wait(500, every=20)
    assert not kept.is_up and 0.55 < world.get(kept.run)["cost_usd"] <= 0.6
    world.wait(10, every=5)
    world.user.patch("/orgs/default", json={"monthly_budget_usd": 1.4})
    Finished(world, keep_seconds=3600).wait(700, every=20)
    assert not world.machines.up and 1.1 < world.user.get("/usage").json()["cost_usd"] <= 1.4


@pytest.mark.parametrize(
    ("mishap", "why"),
    [
        (lambda world: world.wait(70, every=10), "its worker has fallen silent"),
        (lambda world: world.machines.up.clear(), "it is no longer listed"),
        (lambda world: world.restart(settings=Settings(public_url=None, worker_image="new")), "the server has another"),
        (lambda world: setattr(world, "now", world.now - timedelta(days=1)), "its time is up"),
    ],
    ids=["dead worker", "lost machine", "new image", "clock set back"],
)
@pytest.mark.slow
def test_a_machine_that_no_run_could_use_is_let_go(tmp_path, mishap, why):
    world = World(tmp_path, cloud())
    kept = Finished(world, keep_seconds=3600)
    kept.wait(10)
    mishap(world)
    kept.wait(30, every=10)
    assert not kept.is_up and not world.user.get("/usage").json()["open_machines"]
    assert f"Its machine has left the warm pool: {why}" in lines(world, kept.run)[-1]


@pytest.mark.slow
def test_its_time_is_kept_also_while_placing_and_listing_fail(tmp_path, monkeypatch):
    world = World(tmp_path, cloud())
    kept = Finished(world, keep_seconds=60)
    world.machines.failing_lists = 99
    monkeypatch.setattr(Scheduler, "step", lambda _: 1 / 0)
    for _ in range(2):
        with suppress(ZeroDivisionError):
            kept.wait(30, every=30)
    assert not kept.is_up


@pytest.mark.slow
def test_two_reconcilers_that_overlap_hand_it_to_one_run(tmp_path, backend):
    world = World(tmp_path, cloud())
    world.user.patch("/orgs/default", json={"max_gpus": 1})
    kept = Finished(world, meanwhile=lambda: [world.start(), world.start()])
    kept.poll()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: Reconciler(replace(world.plane)).tick(), range(4)))
    assert sorted(len(world.get(run)["attempts"]) for run in kept.next) == [0, 1] and kept.is_up
