"""What the clouds do that their listings do not show: refusals, slow hosts, old drivers and the true bill."""

from datetime import UTC, datetime

import httpx
import pytest

from flash.core.states import Reason
from tests.support.fakes.cloud import DAY, Clock
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.control_plane import World, ended, report

HOUR = 3600


class Rental:
    """A server and a fake cloud on one clock, which starts ten minutes before midnight."""

    def __init__(self, folder, fake):
        self.clock = Clock(20_000 * DAY - 600.0)
        self.cloud = fake(self.clock)
        provider = self.cloud.provider()
        provider.url = "http://127.0.0.1"
        self.world = World(folder, provider, clock=lambda: datetime.fromtimestamp(self.clock.time(), UTC))

    def wait(self, seconds, every=10, worker=None):
        for _ in range(seconds // every):
            self.clock.sleep(every)
            if worker:
                report(worker)
            self.world.tick()

    def start(self, **gpu):
        run = self.world.start(**gpu)
        self.wait(70)
        return run

    def worker(self):
        (machine,) = self.cloud.alive()
        return self.world.client(machine.variables["FLASH_WORKER_TOKEN"])

    def train(self, seconds):
        """A run that is done, and whose machine is gone."""
        run = self.start()
        worker = self.worker()
        self.wait(seconds, every=100, worker=worker)
        report(worker, ended(Reason.BAD_INPUT))
        self.wait(30)
        assert not self.cloud.alive()
        return run


@pytest.mark.parametrize("refusal", [(400, "not enough free GPUs"), (403, "this pool is not open to you")])
def test_after_runpods_400_or_403_the_next_offer_is_taken(tmp_path, refusal):
    rental = Rental(tmp_path, FakeRunPod)
    rental.cloud.refusals["NVIDIA GeForce RTX 4090"] = refusal
    run = rental.start()
    assert [one["gpu"] for one in rental.world.get(run)["attempts"]] == ["L40S"]


def test_a_run_that_runpod_refuses_everywhere_says_in_what_words(tmp_path):
    rental = Rental(tmp_path, FakeRunPod)
    rental.cloud.refusals = dict.fromkeys(rental.cloud.cards, (403, "the key is read-only"))
    run = rental.start(type="RTX 4090")
    assert "the key is read-only" in rental.world.get(run)["waiting"]


@pytest.mark.parametrize("flaw", [{}, {"inet_down": 210.0}, {"inet_down_cost": 0.05}, {"inet_up_cost": 5.0}], ids=str)
def test_vasts_cheapest_host_loses_by_a_slow_or_dear_link_and_hosts_under_the_floors_always(tmp_path, flaw):
    rental = Rental(tmp_path, FakeVast)
    rental.cloud.changes[100] = flaw
    rental.start()
    assert [machine.extra["host"] for machine in rental.cloud.machines] == [101 if flaw else 100]


def test_lambda_is_asked_for_an_image_whose_driver_is_new_enough(tmp_path):
    rental = Rental(tmp_path, FakeLambda)
    rental.start()
    assert [machine.request["image"] for machine in rental.cloud.machines] == [{"family": "lambda-stack-24-04"}]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("fake", [FakeRunPod, FakeVast])
def test_the_ledger_comes_to_what_the_cloud_has_billed(tmp_path, fake):
    rental = Rental(tmp_path, fake)
    cloud = rental.cloud
    world = rental.world
    cloud.page_size = 1
    cloud.make_foreign("theirs").gone_at = rental.clock.time() + 5
    cloud.tick()
    runs = [rental.train(900), rental.train(100)]  # The first over midnight.
    dearer, cheaper = cloud.machines[1:]
    dearer.fees_usd = 0.5
    cheaper.fees_usd = -0.015
    bills = [cloud.cost(one) + one.fees_usd for one in (dearer, cheaper)]
    estimated = world.get(runs[1])["cost_usd"]
    rental.wait(HOUR, every=HOUR)
    assert cloud.calls["billing"] == 0

    rental.wait(2 * HOUR, every=HOUR)  # A lower figure may be a bill that is not whole yet.
    assert [world.get(run)["cost_usd"] for run in runs] == pytest.approx([bills[0], estimated])
    assert f"{fake.name} has billed $0.6" in world.get(runs[0], "/logs")["logs"]

    rental.wait(DAY, every=DAY)
    assert [world.get(run)["cost_usd"] for run in runs] == pytest.approx(bills)
    usage = world.user.get("/usage").json()
    assert [usage["cost_usd"], usage["reconciled_usd"], usage["month"]["cost_usd"]] == pytest.approx([sum(bills)] * 3)
    calls = cloud.calls["billing"]
    rental.wait(DAY, every=DAY)
    assert cloud.calls["billing"] == calls


def test_a_bill_that_is_refused_or_lacks_the_machine_changes_nothing(tmp_path):
    rental = Rental(tmp_path, FakeRunPod)
    run = rental.train(100)
    before = rental.world.get(run)["attempts"]
    for answer in (httpx.Response(403, json={"detail": "no scope"}), httpx.Response(200, json={"records": []})):
        rental.cloud.billing = lambda _, answer=answer: answer
        rental.wait(2 * DAY, every=2 * DAY)
        assert rental.world.get(run)["attempts"] == before
    assert rental.cloud.calls["billing"] == 2 and before[0]["cost_usd"] and not before[0]["is_reconciled"]
