"""Organisations, keys and projects; each organisation's budget, its GPUs and its turn."""

from datetime import UTC, datetime

import pytest

from tests.server.test_billing import train_until_stopped
from tests.server.test_scheduler import gpus, worker_of
from tests.support.harness.control_plane import Machines, World, cloud, ended, report, tar_gz

pytestmark = pytest.mark.usefixtures("backend")


def test_a_key_is_shown_once_stored_hashed_scoped_and_revocable(tmp_path):
    world = World(tmp_path)
    acme = world.tenant("acme")
    issued = acme.user.post("/keys", json={"name": "ci", "scope": "read"}).json()
    reader = world.client(issued["key"])
    me = reader.get("/me").json()
    assert (me["org"]["name"], me["key_id"], me["scope"], me["operator"]) == ("acme", issued["id"], "read", False)
    assert issued["key"] not in world.dump() + acme.user.get("/keys").text
    assert reader.post("/projects", json={"name": "a"}).json()["code"] == "forbidden"
    assert world.tenant("other").user.delete(f"/keys/{issued['id']}").status_code == 404
    assert acme.user.delete(f"/keys/{issued['id']}").json()["revoked_at"]
    assert reader.get("/me").json()["code"] == "unauthorized"


def test_an_organisation_cannot_lock_itself_out_or_raise_its_own_limits(tmp_path):
    world = World(tmp_path)
    acme = world.tenant("acme", max_gpus=1, monthly_budget_usd=5)
    (first,) = acme.user.get("/keys").json()
    assert "last admin key" in acme.user.delete(f"/keys/{first['id']}").json()["detail"]
    assert acme.user.patch("/orgs/acme", json={"max_gpus": 8}).status_code == 403
    assert acme.user.post("/keys", json={"name": "in", "scope": "admin", "org": "default"}).status_code == 403
    changed = world.user.patch("/orgs/acme", json={"max_gpus": None}).json()
    assert (changed["max_gpus"], changed["monthly_budget_usd"]) == (None, 5)
    assert world.user.post("/orgs", json={"name": "acme"}).status_code == 409
    assert world.user.delete(f"/keys/{first['id']}").is_success
    assert world.user.post("/keys", json={"name": "new", "org": "acme"}).json()["org"] == "acme"


def test_nothing_of_another_organisation_can_be_named(tmp_path):
    world = World(tmp_path)
    acme = world.tenant("acme")
    other = world.tenant("other")
    run = acme.submit().json()["id"]
    worker = world.worker()
    saved = acme.saved(1)
    report(worker, saved, ended("completed"))
    acme.push(tar_gz({"environment.py": b"# acme's"}))
    for stranger in (other, world):
        assert [stranger.user.get(route).json() for route in ("/runs", "/envs")] == [[], []]
        assert stranger.user.get("/usage").json()["machines"] == 0
        assert "there is no run" in stranger.submit(train={"init_from_adapter": run}).json()["detail"]
        assert "no environment" in stranger.submit(environment={"id": "sums"}).json()["detail"]
        assert stranger.user.get(f"/artifacts/{acme.package}").status_code == 404
        assert stranger.user.post(f"/artifacts/{'0' * 64}/parts", json={"parts": [acme.package]}).status_code == 404
    other.package = acme.package
    assert "upload it first" in other.submit().json()["detail"]
    other.package = other.upload(tar_gz({"train/rows.csv": b""}))
    other.submit()
    assert "not uploaded" in report(world.worker(), saved).json()["detail"]


def test_the_servers_hub_token_is_lent_to_the_operators_alone(tmp_path):
    world = World(tmp_path, cloud(), hf_token="hf_the_planes")
    runs = [world.start(), world.tenant("acme").start()]
    world.wait(8)
    tokens = [worker_of(world, run).get("/worker/assignment").json()["hf_token"] for run in runs]
    assert tokens == ["hf_the_planes", None]


def test_a_project_is_named_by_id_or_by_name_and_made_on_first_use(tmp_path):
    world = World(tmp_path)
    made = world.user.post("/projects", json={"name": "tickets", "description": "routing"}).json()
    runs = [world.submit(project=label).json() for label in ("tickets", made["id"], "sums")]
    assert [run["project"] for run in runs] == ["tickets", "tickets", "sums"]
    assert [one["name"] for one in world.user.get("/projects").json()] == ["sums", "tickets"]
    listed = world.user.get("/runs", params={"project": made["id"]}).json()
    assert {run["id"] for run in listed} == {run["id"] for run in runs[:2]}
    assert world.tenant("acme").user.get("/projects").json() == []


def test_an_organisation_never_has_more_gpus_than_its_limit(tmp_path):
    runpod = cloud("runpod")
    vast = cloud("vast")
    world = World(tmp_path, runpod, vast)
    acme = world.tenant("acme", max_gpus=2)
    runs = [acme.start(provider=name) for name in ("runpod", "vast", "runpod", "vast")]
    world.wait(20)
    assert (len(runpod.up) + len(vast.up), acme.user.get("/me").json()["org"]["gpus_in_use"]) == (2, 2)
    assert acme.get(runs[2])["waiting"] == "`acme` may use 2 GPUs at once, and has 2 in use"
    report(worker_of(world, runs[0]), ended("completed"))
    world.wait(20)
    assert (len(runpod.up) + len(vast.up), len(runpod.orders) + len(vast.orders)) == (2, 3)


def test_a_run_takes_fewer_gpus_to_stay_within_the_limit_or_is_refused(tmp_path):
    pool = Machines("pool", *gpus("pool", 1, 2, 4))
    world = World(tmp_path, pool)
    pool.capacity = 8
    acme = world.tenant("acme", max_gpus=2)
    acme.start(count=4, prefer="time")
    world.wait(2)
    assert [order.offer.count for order in pool.orders] == [2]
    refused = acme.submit(
        model="Qwen/Qwen3-32B", algorithm="opd", train={"teacher_model": "Qwen/Qwen3-32B"}, gpu={"count": 4}
    )
    assert refused.json()["detail"] == "this run needs 4 GPUs, and `acme` may use 2 at once"


def test_organisations_take_turns_whoever_queued_first(tmp_path):
    world = World(tmp_path)
    owners = {}
    for name, count in (("flood", 4), ("second", 2), ("third", 1)):
        tenant = world.tenant(name)
        for _ in range(count):
            world.now += datetime.resolution
            owners[tenant.submit().json()["id"]] = name
    for _ in owners:
        world.wait(1)
        report(world.worker(), ended("completed"))
    served = [next(name for run, name in owners.items() if run in order.name) for order in world.machines.orders]
    assert served == ["flood", "second", "third", "flood", "second", "flood", "flood"]


def test_a_budget_stops_a_run_with_a_checkpoint_and_holds_until_the_next_month(tmp_path):
    provider = cloud()
    world = World(tmp_path, provider, now=datetime(2031, 12, 30, tzinfo=UTC))
    acme = world.tenant("acme", monthly_budget_usd=1)
    run = acme.start()
    world.wait(100, every=10)
    later = acme.start()
    world.wait(5)
    assert "of its monthly budget of $1.00" in acme.get(later)["waiting"]
    train_until_stopped(world, step_seconds=20)
    world.wait(20)
    assert [acme.get(one)["reason"] for one in (run, later)] == ["over_budget"] * 2
    assert "monthly budget; it can be resumed from the checkpoint" in acme.get(run)["message"]
    spent = acme.user.get("/me").json()["org"]["spent_usd"]
    assert (0.8 < spent < 1, spent, provider.up) == (True, pytest.approx(acme.get(run)["cost_usd"]), {})
    assert acme.submit(model="Qwen/Qwen3-0.6B", gpu={"type": "H100 SXM"}).status_code == 402
    world.now = datetime(2032, 1, 1, tzinfo=UTC)
    acme.user.post(f"/runs/{run}/resume")
    world.wait(5)
    assert acme.get(run)["state"] == "provisioning"


def test_a_lowered_budget_ends_paid_machines_and_leaves_free_ones(tmp_path):
    runpod = cloud()
    local = Machines()
    world = World(tmp_path, runpod, local)
    acme = world.tenant("acme")
    acme.start(provider="runpod"), acme.start(provider="local")
    world.wait(5)
    world.user.patch("/orgs/acme", json={"monthly_budget_usd": 0})
    world.wait(15)
    assert (len(runpod.up), len(local.up)) == (0, 1)
