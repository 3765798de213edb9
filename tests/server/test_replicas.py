"""Several replicas on one PostgreSQL: one leads, and requests that race leave a run whole."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from flash.server.reconciler.leader_election import LEASE_SECONDS, Lease
from flash.server.reconciler.loop import Reconciler
from tests.support.harness.control_plane import World, cloud, report, stepped


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path, cloud())


def at_once(*actions):
    with ThreadPoolExecutor(len(actions)) as threads:
        return [future.result() for future in [threads.submit(action) for action in actions]]


def test_the_lease_passes_on_only_when_its_holder_has_stopped(world):
    now = [0.0]
    first = Lease(world.plane, lambda: now[0])
    second = Lease(world.plane, lambda: now[0] + 10**6)

    def after(seconds, *renewing):
        for _ in range(seconds):
            now[0] += 1
            for lease in renewing:
                lease.renew()
            assert not (first.is_held and second.is_held)
        return first.is_held, second.is_held

    assert after(2 * LEASE_SECONDS, first, second) == (True, False)
    assert after(LEASE_SECONDS, second) == (False, True)
    assert after(2, first, second) == (False, True)
    second.give_up()
    assert after(1, first) == (True, False)


def test_reconcilers_that_overlap_rent_once_and_within_the_limit(world):
    acme = world.tenant("acme", max_gpus=3)
    runs = [acme.start() for _ in range(5)]
    for _ in range(4):
        at_once(*(Reconciler(world.plane).tick for _ in range(4)))
    assert sorted(len(acme.get(run)["attempts"]) for run in runs) == [0, 0, 1, 1, 1]
    assert len(world.machines.orders) == 3


def test_a_report_that_reaches_several_replicas_counts_once(world):
    run = world.start()
    worker = world.worker()
    for step in range(1, 6):
        events = stepped(step), {"kind": "log", "text": f"line {step}"}, world.saved(step)
        answers = at_once(*[lambda events=events, step=step: report(worker, *events, first=3 * step - 3)] * 4)
        assert [answer.status_code for answer in answers] == [200] * 4
    assert [world.get(run, "/logs")["logs"].count(f"line {step}") for step in range(1, 6)] == [1] * 5
    assert [[one["step"] for one in world.get(run, part)] for part in ("/metrics", "/checkpoints")] == [
        [1, 2, 3, 4, 5]
    ] * 2
