"""What the server does for machines that it dials, and for workers that go on without it."""

import pytest
from sqlalchemy import select

from flash.common.settings import Settings
from flash.core.errors import InputError
from flash.core.events import PATIENCE_SECONDS
from flash.providers.base import END_BY_VARIABLE, DeclinedError, OfferQuery
from flash.server.db.tables.runs import MachineRow
from flash.server.placement.forwarding import keep_forwards
from flash.server.startup.open_plane import open_plane
from flash.spec.validation import parse_spec
from tests.support.fakes.forwards import FakeForwards
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.control_plane import ended, report, stepped
from tests.support.harness.rented import Rented, Renting


@pytest.mark.parametrize("fake", [FakeRunPod, FakeLambda, FakeVast])
def test_with_no_public_url_a_machine_is_dialled_with_keys_that_end_with_it(tmp_path, fake):
    rented = Rented(tmp_path, fake)
    assert rented.is_up and rented.machine.variables["FLASH_API_URL"] == "http://127.0.0.1:7433"
    assert "PRIVATE KEY" not in rented.world.dump()
    forwards = FakeForwards(rented.world.plane.clock)
    rented.world.restart(forwards=forwards)
    rented.wait(20)
    assert forwards.dial(rented.machine)
    report(rented.worker, ended("bad_input"))
    rented.wait(80)
    with rented.world.plane.reads.begin() as session:
        assert (session.scalars(select(MachineRow.ssh_client_key)).all(), forwards.targets()) == ([None], {})


def test_with_a_public_url_no_port_is_opened(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, "https://plane.example.com")
    assert not rented.machine.public_ssh and not any("SSHD" in name for name in rented.machine.variables)


def test_a_cut_forward_is_waited_for_longer_than_a_silent_worker(tmp_path):
    rented = Rented(tmp_path, FakeRunPod)
    rented.forwards.dial(rented.machine, is_cut=True)
    rented.wait(1700)
    assert rented.status["attempts"][0]["reason"] is None
    rented.wait(140)
    assert "could not be reached by SSH" in rented.status["attempts"][0]["message"]


@pytest.mark.parametrize("fake", [FakeRunPod, FakeLambda])
def test_a_network_that_blocks_ssh_costs_two_machines_and_is_named(tmp_path, fake):
    rented = Renting(tmp_path, fake, max_cost_usd=20)
    while not rented.status["ended_at"]:
        rented.wait(200)
        for machine in rented.cloud.alive():
            rented.forwards.dial(machine, is_cut=True)
            if fake is FakeRunPod and rented.clock.time() - machine.created_at > PATIENCE_SECONDS:
                rented.cloud.destroy(machine)
    assert (rented.status["reason"], len(rented.cloud.machines)) == ("unreachable", 2)
    assert "could never be reached by SSH" in rented.status["message"] and "PUBLIC_URL" in rented.status["message"]


def test_a_forward_outlasts_a_listing_that_leaves_its_machine_out(tmp_path):
    rented = Rented(tmp_path, FakeRunPod)
    keep_forwards(rented.world.plane, "runpod", listed=[])
    assert rented.forwards.dial(rented.machine)


@pytest.mark.parametrize("how", ["cancelled", "leased"])
def test_a_run_that_nobody_awaits_does_not_go_on_to_its_cap_without_the_server(tmp_path, how):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=5)
    assert rented.limits["seconds"] > 3600
    if how == "cancelled":
        rented.world.user.post(f"/runs/{rented.run}/cancel")
    else:
        rented.renew_lease()
    asked = {"first": 0, "events": [], "wants_limits": how == "leased"}
    limits = rented.worker.post("/worker/reports", json=asked).json()["limits"]
    assert (limits["seconds"], limits["may_park"]) == (600, False)


def test_a_leased_runs_machine_may_take_as_long_to_boot_as_any(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=5, is_leased=True)
    assert int(rented.machine.variables[END_BY_VARIABLE]) - rented.clock.time() > 3600


def test_a_server_without_the_clouds_key_says_so_and_gives_no_machine_up(tmp_path):
    rented = Rented(tmp_path, FakeRunPod)
    rented.world.restart(providers={}, forwards=FakeForwards(rented.world.plane.clock))
    rented.wait(2400)
    assert rented.status["state"] == "running" and "cannot be watched or ended" in rented.status["machine_problem"]


def test_a_server_without_a_network_gives_no_machine_up(tmp_path):
    rented = Rented(tmp_path, FakeRunPod)
    rented.forwards.dial(rented.machine, is_cut=True)
    rented.cloud.faults["unreachable"] = 1
    rented.wait(2400)
    rented.cloud.faults.clear()
    rented.wait(320)
    assert rented.forwards.dial(rented.machine) and report(rented.worker, stepped(1)).is_success
    rented.wait(340)
    assert rented.status["attempts"][0]["message"] == "its worker stopped reporting"


def test_a_machine_that_ended_itself_overnight_is_charged_until_then(tmp_path):
    rented = Rented(tmp_path, FakeRunPod, max_cost_usd=0.5)
    rented.sleep(rented.limits["seconds"])
    rented.cloud.destroy(rented.machine)
    rented.sleep(8 * 3600)
    rented.wait(100)
    assert rented.status["attempts"][0]["cost_usd"] == pytest.approx(rented.cloud.cost(rented.machine), abs=0.005)


@pytest.mark.parametrize("hands_over", [True, False])
def test_a_machine_that_outlived_its_cap_may_hand_over_for_a_while(tmp_path, hands_over):
    rented = Rented(tmp_path, FakeLambda, max_cost_usd=2)
    rented.sleep(8 * 3600)
    rented.wait(60)
    assert report(rented.worker, stepped(1)).json()["stop"]
    if hands_over:
        report(rented.worker, ended("completed"), first=1)
    rented.wait(80 if hands_over else 660)
    assert (rented.status["reason"], rented.cloud.alive()) == ("completed" if hands_over else "cost_cap", [])


def test_a_shared_server_logs_in_only_where_its_operator_says(tmp_path):
    assert "ssh" not in open_plane(Settings(data_dir=tmp_path, ssh_config=None), "", "", shared=True).providers
    (tmp_path / "config").write_text("Host lab *.example # other\n")
    plane = open_plane(Settings(data_dir=tmp_path, ssh_config=tmp_path / "config"), "", "", shared=True)
    plane.providers["ssh"]._ask_each = None  # Whatever goes wrong, nothing is dialled.
    with pytest.raises(DeclinedError, match=r"has no Host a\.example, other"):
        plane.providers["ssh"].offers(OfferQuery([1], hosts=("lab", "other", "a.example")))


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        ({}, "is needed for the provider `ssh`"),
        ({"hosts": ["-oProxyCommand=x"]}, "gpu.hosts"),
        ({"hosts": ["root@lab"]}, "a user or a port goes in"),
        ({"hosts": "../a"}, "gpu"),
    ],
)
def test_hosts_are_needed_and_are_plain_names(gpu, cause):
    with pytest.raises(InputError, match=cause):
        parse_spec({"model": "a/b", "environment": {"dataset": "rows.csv"}, "gpu": {"provider": "ssh"} | gpu})
