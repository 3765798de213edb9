"""What a busy server does for many runs at once comes out as it would for each alone."""

from dataclasses import replace

from sqlalchemy import update

from flash.server.db.tables.runs import RunRow
from flash.server.reconciler import deadlines
from tests.support.harness.control_plane import World, cloud, ended, report, stepped


def test_a_list_shows_each_run_as_its_status_does(tmp_path, backend):
    world = World(tmp_path, cloud())
    retried = world.start()
    report(world.worker(), stepped(1), ended("trainer_killed"))
    world.wait(60, every=10)
    ((name, order),) = world.machines.up.items()
    world.machines.up[name] = replace(order, offer=order.offer.model_copy(update={"hourly_usd": 9}))  # A second charge.
    world.wait(60, every=10)
    queued = world.start()
    listed = world.user.get("/runs").json()
    assert listed == [world.get(queued), world.get(retried)]
    assert [[attempt["cost_usd"] > 0 for attempt in run["attempts"]] for run in listed] == [[], [True, True]]


def test_a_fault_in_one_run_spares_those_that_are_checked_with_it(tmp_path, backend, monkeypatch, caplog):
    monkeypatch.setattr(deadlines, "AT_ONCE", 2)
    world = World(tmp_path, cloud())
    broken, *others = (world.start() for _ in range(3))
    world.wait(40, every=4)
    for order in world.machines.up.values():
        report(world.client(order.variables["FLASH_WORKER_TOKEN"]))
    with world.plane.sessions.begin() as session:
        session.execute(update(RunRow).where(RunRow.id == broken).values(allowance={"max_cost_usd": "much"}))
    world.wait(330, every=30)
    assert [world.get(run)["attempts"][0]["reason"] for run in others] == ["worker_lost"] * 2
    assert f"reconciling {broken} failed" in caplog.text
