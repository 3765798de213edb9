"""A deployment's host is a job of the kind `serving`, with a spec of its own."""

import json
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from flash.server.db.engine import migrate, open_postgres, open_sqlite
from flash.spec.jobs import ServingSpec
from tests.support.harness.control_plane import World, cloud, ended, report, stepped

HOST_SPEC = {"model": "org/model", "max_lora_rank": 64, "gpu": {"max_wall_seconds": 10**9}}


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, cloud())


def deploy(world):
    """Returns the ids of a finished run and of its deployment's host."""
    run = world.submit().json()["id"]
    worker = world.worker()
    contents = {"adapter_config.json": json.dumps({"r": 48}).encode(), "adapter_model.safetensors": b"weights"}
    files = {name: world.upload(content, worker, "/worker/artifacts") for name, content in contents.items()}
    report(worker, stepped(1), {"kind": "saved", "step": 1, "final": True, "files": files}, ended("completed"))
    world.wait(30, every=5)
    return run, world.user.post(f"/runs/{run}/deploy").json()["host"]


def test_a_host_has_its_own_kind_and_spec_and_no_package(world):
    run, host = deploy(world)
    assert [(one["id"], one["kind"]) for one in world.user.get("/runs").json()] == [(run, "training")]
    for job in (world.get(host), world.worker().get("/worker/assignment").json()):
        assert (job["kind"], job["spec"], job["package"]) == ("serving", HOST_SPEC, None)


def test_the_current_usage_is_the_month_and_the_open_machines_of_the_whole_bill(world):
    _, host = deploy(world)
    world.wait(10, worker=world.worker())
    whole = world.user.get("/usage").json()
    assert world.user.get("/usage/current").json() == {key: whole[key] for key in ("month", "open_machines")}
    assert [(one["run"], one["serves"]) for one in whole["open_machines"]] == [(host, True)]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_hosts_of_revision_0009_become_serving_jobs(tmp_path, request, database):
    if database == "sqlite":
        engine = open_sqlite(tmp_path / "flash.db")
    else:
        postgres = request.getfixturevalue("postgres")
        engine = open_postgres(postgres.url(postgres.create()))
    migrate(engine, "0009")
    now = datetime.now(UTC)
    sft = {"model": "org/model", "algorithm": "sft", "environment": {"dataset": "none"}, "train": {"lora_rank": 64}}
    sft["gpu"] = HOST_SPEC["gpu"]
    run = {"spec": sft, "package": "digest", "state": "done", "retries": 0, "step": 0, "verdict_files": {}}
    deployment = {"id": "dep", "org": "default", "name": "bot", "run_id": "trained", "step": 1, "state": "ready"}
    deployment |= {"base": "base", "host_spec": sft, "providers": [], "idle_seconds": 0, "placed": False}
    deployment |= {"requests": 0, "prompt_tokens": 0, "completion_tokens": 0, "created_at": now, "used_at": now}
    with engine.begin() as connection:
        runs, deployments = (
            sa.Table(name, sa.MetaData(), autoload_with=connection) for name in ("runs", "deployments")
        )
        insert = runs.insert().values(**run, created_at=now)
        connection.execute(insert.values(id="trained"))
        connection.execute(insert.values(id="host", serves="base"))
        connection.execute(insert.values(id="deleted", serves="base", spec={}, deleted_at=now))
        connection.execute(deployments.insert().values(deployment))

    migrate(engine)
    with engine.begin() as connection:
        jobs = connection.execute(sa.select(runs.c.id, sa.column("kind"), runs.c.spec, runs.c.package)).all()
        host_spec = connection.scalar(sa.select(deployments.c.host_spec))
    engine.dispose()
    assert {job.id: job[1:] for job in jobs} == {
        "trained": ("training", sft, "digest"),
        "host": ("serving", HOST_SPEC, ""),
        "deleted": ("serving", {}, ""),
    }
    assert ServingSpec.model_validate(host_spec) == ServingSpec.model_validate(HOST_SPEC)
