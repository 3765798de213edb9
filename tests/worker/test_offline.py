"""A worker keeps its caps only while the control plane is away."""

import time

import httpx
import pytest

from flash.core.errors import FlashError
from flash.core.events import LONGEST_OFFLINE_SECONDS, Spent, Stepped
from flash.core.states import Reason
from flash.worker.offline import MachineDeadline, OfflineClient


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("flash.worker.offline.time", type("Time", (), {"monotonic": lambda: now[0]}))
    return now


def reported(limits):
    deadline = MachineDeadline(500)
    client = OfflineClient("http://127.0.0.1:1", "token", 600, deadline)
    answer = httpx.MockTransport(lambda _: httpx.Response(200, json={"stop": False, "limits": limits}))
    client._http = httpx.Client(base_url="http://plane", transport=answer)
    client.report([])
    return client, deadline


def test_fees_and_slow_steps_bring_the_stop_forward(clock):
    client, deadline = reported({"seconds": 3000, "cap": "time_cap", "to_save": 100, "usd": 1, "hourly_usd": 1})
    assert client.patience == LONGEST_OFFLINE_SECONDS
    client.observe(Spent(teacher_usd=0.5))
    clock[0] = 1600
    assert client.cap_to_keep() is None
    client.observe(Stepped(step=1, steps=9, metrics={"seconds": 80}))
    assert client.cap_to_keep() is Reason.COST_CAP and not deadline.is_near(0)
    clock[0] = 1800
    assert deadline.is_near(0)


def test_a_control_plane_that_answers_keeps_the_caps_itself(clock):
    client, _ = reported({"seconds": 50, "cap": "time_cap", "to_save": 100})
    assert client.cap_to_keep() is None
    clock[0] = 11
    assert client.cap_to_keep() is Reason.TIME_CAP


def test_a_deployment_gets_no_limits_and_keeps_its_patience(clock):
    client, deadline = reported(None)
    clock[0] = 10**6
    assert (client.patience, deadline.is_near(0)) == (600, False)


@pytest.mark.timeout(method="thread")
def test_the_deadline_breaks_off_a_call_that_hangs():
    with pytest.raises(FlashError, match="cap is reached"), MachineDeadline(0).enforced():
        time.sleep(30)
