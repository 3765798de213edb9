"""A machine that has stopped itself while the server was away is started again, and hands over."""

import pytest

from flash.core.events import PATIENCE_SECONDS
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.control_plane import ended, stepped
from tests.support.harness.rented import Rented

each_cloud = pytest.mark.parametrize("fake", [FakeRunPod, FakeVast], ids=lambda fake: fake.name)
HOUR = 3600


def hand_over(rented, after, *events):
    assert rented.forwards.dial(rented.machine)
    answer = rented.worker.post("/worker/reports", json={"first": 0, "events": events, "parked_after": after})
    assert answer.is_success
    rented.wait(80)


@each_cloud
def test_a_run_that_finished_overnight_is_done_and_charged_what_the_cloud_bills(tmp_path, fake):
    rented = Rented(tmp_path, fake, max_cost_usd=2)
    rented.park_after(900)
    rented.sleep(9 * HOUR)
    rented.wait(160)
    hand_over(rented, 900, stepped(1), ended("completed") | {"next_token_hash": "0" * 64})
    assert (rented.status["state"], len(rented.status["attempts"]), rented.cloud.alive()) == ("done", 1, [])
    assert rented.cloud.bill() <= rented.status["cost_usd"] < rented.cloud.bill() + 0.02 < 0.4
    assert "stopped itself" in rented.log and "stopping the run" not in rented.log


@each_cloud
def test_a_cap_leaves_room_for_a_day_of_the_disk_and_the_hand_over(tmp_path, fake):
    rented = Rented(tmp_path, fake, max_cost_usd=2)
    rented.park_after(rented.limits["seconds"])
    rented.sleep(24 * HOUR)
    rented.wait(340)
    hand_over(rented, rented.limits["seconds"], ended("cost_cap"))
    assert rented.status["reason"] == "cost_cap" and 1.5 < rented.cloud.bill() <= rented.status["cost_usd"] <= 2


def test_near_its_cap_a_run_is_not_stopped_for_that_room_by_a_moments_outage(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=2)
    rented.sleep(rented.limits["seconds"] + 100)
    asked = {"first": 0, "events": [], "wants_limits": True}
    assert rented.worker.post("/worker/reports", json=asked).json()["limits"]["seconds"] == pytest.approx(300)


@each_cloud
@pytest.mark.parametrize("then", ["freed", "cancelled"])
def test_a_machine_whose_gpu_is_taken_is_waited_for_until_the_user_gives_it_up(tmp_path, fake, then):
    rented = Rented(tmp_path, fake, max_cost_usd=2)
    rented.park_after(900)
    rented.machine.is_gpu_taken = True
    rented.wait(2400)
    assert rented.status["state"] == "running" and rented.log.count(f"`flash runs cancel {rented.run}` gives up") == 1
    if then == "freed":
        rented.machine.is_gpu_taken = False
        rented.wait(400)
        hand_over(rented, 900, ended("completed"))
    else:
        rented.world.user.post(f"/runs/{rented.run}/cancel")
        rented.wait(80)
    assert (rented.status["state"], rented.cloud.alive()) == ("done" if then == "freed" else "cancelled", [])


def test_a_machine_that_starts_and_never_reports_is_given_up(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=2)
    rented.park_after(900)
    rented.wait(3800)
    assert "did not hand over in" in rented.status["attempts"][0]["message"] and rented.machine.gone_at


def test_a_pod_that_stops_while_its_worker_is_heard_is_replaced_at_once(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=2)
    rented.cloud.halt(rented.machine, "EXITED")
    rented.wait(80)
    assert rented.status["attempts"][0]["reason"] == "interrupted" and rented.machine.gone_at


def test_a_spot_machine_that_was_outbid_meanwhile_holds_its_run_up_for_half_an_hour(tmp_path):
    rented = Rented(tmp_path, FakeVast, spot=True, max_cost_usd=2)
    rented.cloud.interrupt(rented.machine)
    rented.sleep(PATIENCE_SECONDS)
    rented.wait(1960)
    assert "did not start within 30 min" in rented.status["attempts"][0]["message"] and rented.machine.gone_at


def test_a_report_that_was_on_its_way_all_night_does_not_hide_that_the_machine_has_parked(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=5)
    rented.park_after(900)
    rented.sleep(2 * HOUR)
    rented.worker.post("/worker/reports", json={"first": 0, "events": []}).raise_for_status()
    rented.wait(160)
    hand_over(rented, 900, ended("completed"))
    assert rented.status["state"] == "done" and rented.status["cost_usd"] == pytest.approx(
        rented.cloud.bill(), abs=0.02
    )


@each_cloud
def test_a_second_sleep_in_the_hand_over_is_charged_as_a_stop(tmp_path, fake):
    rented = Rented(tmp_path, fake, max_cost_usd=2)
    for _ in range(2):
        rented.park_after(PATIENCE_SECONDS + 60)
        rented.sleep(9 * HOUR)
        rented.wait(160)
    hand_over(rented, PATIENCE_SECONDS + 60, ended("completed"))
    assert rented.status["state"] == "done" and rented.machine.starts == 3
    assert rented.cloud.bill() <= rented.status["cost_usd"] < rented.cloud.bill() + 0.06


def test_a_laptop_that_wakes_for_moments_starts_nothing(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=1)
    rented.park_after(900)
    for _ in range(12):
        rented.sleep(HOUR)
        rented.wait(40)
    assert (rented.status["state"], rented.machine.starts, rented.machine.status) == ("running", 1, "EXITED")


def test_a_server_that_wakes_just_at_the_cap_waits_for_a_listing(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_wall_seconds=HOUR)
    rented.park_after(900)
    rented.sleep(rented.limits["seconds"] - 910)
    rented.wait(160)
    hand_over(rented, 900, ended("completed"))
    assert rented.status["state"] == "done"
