"""A real worker on a fake cloud's machine, with a server that is away, refuses it, or never terminates it."""

import json
import socket
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from flash.common.workspace import Workspace
from flash.providers.base import DeclinedError, LaunchRequest, OfferQuery
from flash.providers.self_termination import take_rental
from tests.support.fakes.cloud_host import IMAGE, Host
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.command import wait_until

IMPATIENT = [sys.executable, "-P", "-c", "from flash.worker.__main__ import main; main(patience=0.2, grace=0.2)"]
each_cloud = pytest.mark.parametrize("fake", [FakeRunPod, FakeVast], ids=lambda fake: fake.name)


class Plane(BaseHTTPRequestHandler):
    """Takes reports, or refuses them. It has no assignment to give."""

    def do_POST(self):
        self.server.events += json.loads(self.rfile.read(int(self.headers["Content-Length"])))["events"]
        self.reply(self.server.status, {"stop": False, "detail": "this token has expired"})

    def do_GET(self):
        self.reply(404, {"detail": "no assignment", "code": "not_found"})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def plane():
    with ThreadingHTTPServer(("127.0.0.1", 0), Plane) as server:
        server.events = []
        server.status = 200
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def rent(cloud, provider, port=0):
    cloud.ssh_keys = ["mine"]
    provider.ssh_key = "mine"
    variables = {"FLASH_API_URL": f"http://127.0.0.1:{port}", "FLASH_WORKER_TOKEN": "worker-token"}
    provider.launch(
        LaunchRequest("ours", provider.offers(OfferQuery([1]))[0], 40, variables, IMAGE, ["flash-worker-start"])
    )
    return cloud.named("ours")


@contextmanager
def worker(fake, folder, port, **options):
    with Host(fake(time), folder, **options) as host:
        host.worker = IMPATIENT
        host.cloud.make_foreign("theirs")
        yield host, rent(host.cloud, host.provider(), port)
        assert host.cloud.named("theirs").gone_at is None


@each_cloud
def test_a_worker_whose_server_is_away_ends_its_machine(fake, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        with worker(fake, tmp_path, closed.getsockname()[1]) as (_, machine):
            wait_until(lambda: machine.gone_at)
    assert machine.starts == 1


def test_a_worker_whose_token_is_refused_ends_its_machine(tmp_path, plane):
    plane.status = 401
    with worker(FakeRunPod, tmp_path, plane.server_port) as (_, machine):
        wait_until(lambda: machine.gone_at)
    assert machine.starts == 1


def test_a_worker_that_is_started_again_ends_its_machine_and_reports_nothing(tmp_path, plane):
    with Host(FakeRunPod(time), tmp_path) as host:
        host.worker = ["sh", "-c", f'touch "$0/{Workspace(tmp_path).assignment.name}"']  # It dies after its download.
        machine = rent(host.cloud, host.provider(), plane.server_port)
        wait_until(lambda: machine.id in host.processes or machine.starts > 1)
        host.worker = IMPATIENT
        wait_until(lambda: machine.gone_at)
    assert machine.starts > 1 and plane.events == []


@pytest.mark.parametrize(
    ("driver", "message"),
    [("570.148.08", "driver is 570.148.08, and the worker's CUDA 13.0 needs 580"), ("580.65.06", "no assignment")],
)
def test_the_driver_is_checked_and_a_finished_worker_ends_its_machine(driver, message, tmp_path, plane):
    with worker(FakeVast, tmp_path, plane.server_port, driver=driver, FLASH_DEVICE="cuda") as (_, machine):
        wait_until(lambda: machine.gone_at)
    (ended,) = plane.events
    assert ended["reason"] == "launch_failed" and message in ended["message"]


def test_on_lambda_a_broken_driver_is_reported_and_the_machine_cannot_end_itself(tmp_path, plane):
    with worker(FakeLambda, tmp_path, plane.server_port, FLASH_DEVICE="cuda", CUDA_VISIBLE_DEVICES="") as (
        host,
        machine,
    ):
        wait_until(lambda: machine.starts and not machine.working)
    assert [event["message"] for event in plane.events] == ["the machine's container has no NVIDIA GPU"]
    assert machine.gone_at is None and not host.cloud.calls["terminate"]


def booted(cloud):
    machine = rent(cloud, cloud.provider())
    cloud.clock.sleep(60)
    cloud.tick()
    return machine, take_rental(dict(machine.variables)), (cloud.transport, cloud.clock.time, cloud.clock.sleep)


@each_cloud
def test_ending_outlasts_an_outage_of_the_cloud(fake):
    cloud = fake()
    machine, rental, wiring = booted(cloud)
    cloud.inject("failing_delete", times=9)
    rental.end(*wiring)
    assert machine.gone_at and machine.own_key not in repr(rental)


def test_a_pod_that_may_not_delete_itself_stops_itself():
    cloud = FakeRunPod()
    machine, rental, wiring = booted(cloud)
    cloud.own_key_may = ()
    with pytest.raises(DeclinedError):
        rental.end(*wiring)
    cloud.own_key_may = ("stop",)
    rental.end(*wiring)
    assert [(one.state, one.hourly_usd) for one in cloud.provider().machines()] == [("failed", machine.volume_usd)]
    assert not machine.working


def test_a_pod_that_may_not_stop_itself_keeps_its_cap():
    cloud = FakeRunPod()
    machine, rental, wiring = booted(cloud)
    cloud.own_key_may = ("terminate",)
    rental.end(*wiring, keep_disk=True)
    assert machine.gone_at


def test_a_users_own_pod_is_no_rental_and_its_keys_are_withheld_all_the_same():
    variables = {"RUNPOD_POD_ID": "pod", "RUNPOD_API_KEY": "key", "CONTAINER_ID": "1", "CONTAINER_API_KEY": "key"}
    assert take_rental(variables) is None and "key" not in variables.values()
