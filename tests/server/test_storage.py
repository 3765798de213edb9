"""Artifacts: in whole or not at all, in parts, and kept for as long as something refers to them."""

import hashlib
import random

import pytest

from flash.core.errors import InputError
from flash.core.wire import EPISODES_FILE
from flash.server.storage.s3 import PART_BYTES
from tests.server.test_scheduler import worker_of
from tests.support.harness.control_plane import SPEC, World, cloud, ended, report, stepped, tar_gz

DAY = 86_400


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


def digest_of(content):
    return hashlib.sha256(content).hexdigest()


def saved(world, worker, step):
    contents = {"weights": f"weights {step}", "config": "alike", EPISODES_FILE: f"episodes {step}"}
    files = {name: world.upload(text.encode(), worker, "/worker/artifacts") for name, text in contents.items()}
    return {"kind": "saved", "step": step, "final": False, "files": files}


def trained(world, steps, ending="completed", **changes):
    run = world.submit(**changes).json()["id"]
    worker = world.worker()
    assert report(worker, *(saved(world, worker, step) for step in steps), stepped(1), ended(ending)).is_success
    world.wait(3)
    return run


def steps_of(world, run):
    return [one["step"] for one in world.get(run, "/checkpoints")]


@pytest.mark.parametrize("size", [0, 5, PART_BYTES, PART_BYTES + 5])
def test_a_file_appears_whole_or_not_at_all(world, size):
    content = random.Random(0).randbytes(size)
    store = world.plane.artifacts

    def cut_off():
        yield content
        raise ConnectionError

    with pytest.raises(InputError, match="do not match"):
        digest = digest_of(content)
        store.write(digest, [content, b"!"])
    with pytest.raises(Exception):  # noqa: B017
        store.write(digest, cut_off())
    assert digest not in world.stored()
    store.write(digest, [content[:3], content[3:]])
    assert (b"".join(store.read(digest)), store.size(digest)) == (content, size)


def test_a_large_file_goes_up_in_parts_and_comes_down_from_any_byte(world):
    parts = [b"one ", b"two ", b"one ", b"three"]
    route = f"/artifacts/{(whole := digest_of(b''.join(parts)))}"
    body = {"parts": [digest_of(part) for part in parts]}
    for part in parts[:3]:
        world.upload(part)
    assert [world.user.get(f"/artifacts/{one}/size").status_code for one in body["parts"]] == [200, 200, 200, 404]
    assert world.user.post(f"{route}/parts", json=body).status_code == 404
    world.upload(parts[3])
    assert "do not match" in world.user.post(f"{route}/parts", json={"parts": body["parts"][::-1]}).json()["detail"]
    assert [world.user.post(f"{route}/parts", json=body).status_code for _ in range(2)] == [204, 204]
    world.wait(3)
    assert world.stored() == {world.package, whole}
    rest = world.user.get(route, headers={"Range": "bytes=8-"})
    assert (rest.status_code, rest.content, rest.headers["content-range"]) == (206, b"one three", "bytes 8-16/17")
    assert world.user.get(route, headers={"Range": "bytes=17-"}).status_code == 416


def test_an_upload_that_no_run_uses_goes_after_a_week(world):
    trained(world, [])
    unused = world.upload(b"unused")
    world.wait(6 * DAY, every=DAY)
    assert world.stored() == {world.package, unused}
    world.wait(2 * DAY, every=DAY)
    assert world.stored() == {world.package}


def test_old_checkpoints_are_pruned_but_for_the_latest_the_named_and_those_in_use(world):
    run = trained(world, [1, 2, 3, 4], train={"max_steps": 4, "save_at_steps": [2, 4]})
    child = trained(world, [], "bad_input", train={"init_from_adapter": f"{run}/step-3"})
    world.wait(6 * DAY, every=DAY)
    assert steps_of(world, run) == [1, 2, 3, 4]
    world.wait(2 * DAY, every=DAY)
    assert steps_of(world, run) == [2, 3, 4]
    assert digest_of(b"weights 1") not in world.stored() >= {digest_of(b"episodes 1"), digest_of(b"alike")}
    assert list(world.get(run, "/checkpoints?pruned=true")[0]["files"]) == [EPISODES_FILE]
    refused = world.submit(train={"init_from_adapter": f"{run}/step-1"}).json()["detail"]
    assert f"was pruned, being old; {run} still has steps 2, 3, 4" in refused
    world.user.delete(f"/runs/{child}")
    world.wait(3)
    assert steps_of(world, run) == [2, 4]
    assert world.user.get(f"/runs/{run}/checkpoints/latest/weights").content == b"weights 4"


def test_deleting_a_run_removes_all_but_its_bill_and_what_others_refer_to(tmp_path, backend):
    world = World(tmp_path, cloud())
    spec = {"model": "Qwen/Qwen3-0.6B", "environment": SPEC["environment"] | {"system": "private words"}}
    run = world.submit(**spec).json()["id"]
    world.wait(5)
    worker = worker_of(world, run)
    report(worker, {"kind": "log", "text": "private words"}, stepped(1), saved(world, worker, 1))
    world.upload(b"never published", worker, "/worker/artifacts")
    assert "cancel it first" in world.user.delete(f"/runs/{run}").json()["detail"]
    report(worker, ended("completed"), first=3)
    child = world.submit(model=spec["model"], train={"init_from_adapter": run}).json()["id"]
    world.user.post(f"/runs/{child}/cancel")
    assert child in world.user.delete(f"/runs/{run}").json()["detail"]
    world.wait(20)
    acme = world.tenant("acme")
    bill = world.user.get("/usage").json()
    shared = acme.upload(b"alike")
    assert [world.user.delete(f"/runs/{one}").status_code for one in (child, run, run)] == [204, 204, 404]
    world.wait(3)
    assert (world.stored(), world.user.get("/runs").json()) == ({acme.package, shared}, [])
    assert world.user.get("/usage").json() == bill and bill["cost_usd"] > 0
    assert "private words" not in world.dump() and "was deleted" in world.get(run, "/logs")["detail"]


def test_a_deleted_environment_frees_its_archive(world):
    archive = world.push(tar_gz({"environment.py": b""})).json()["archive"]
    world.wait(3)
    assert archive in world.stored()
    world.user.delete("/envs/sums")
    world.wait(3)
    assert archive not in world.stored()


def test_on_a_shared_server_a_models_folder_is_uploaded_or_refused(tmp_path, backend):
    world = World(tmp_path, shared=True)

    def submit(model, folders, **train):
        spec = SPEC | {"model": model, "train": train}
        return world.user.post("/runs", json={"spec": spec, "package": world.package, "folders": folders}).json()

    assert submit("/etc/model", {})["code"] == "folder_needed"
    assert "neither an absolute path nor a name on the hub" in submit("../../flash.db", {})["detail"]
    assert "upload it first" in submit("/model", {"/model": {"config.json": "0" * 64}})["detail"]
    config = world.upload(b"{}")
    folders = {"/model": {"config.json": config}}
    assert "not a folder that the spec names" in submit("org/model", folders)["detail"]
    run = submit("/model", folders)["id"]
    worker = world.worker()
    assert worker.get(f"/worker/artifacts/{config}").content == b"{}"
    report(worker, world.saved(1), ended("completed"))
    submit("/model", {}, init_from_adapter=run)
    assert world.worker().get("/worker/assignment").json()["folders"] == folders


def test_a_push_outlasts_the_deletion_of_the_same_files_under_another_name(world, monkeypatch):
    archive = tar_gz({"environment.py": b""})
    world.push(archive, "first")
    store = world.plane.artifacts
    has = store.has

    def has_and_then_loses(digest):
        monkeypatch.setattr(store, "has", has)
        world.user.delete("/envs/first")
        world.wait(3)
        return True

    monkeypatch.setattr(store, "has", has_and_then_loses)
    assert world.push(archive, "second").status_code == 201
    assert world.user.get("/envs/second/package").content == archive


def test_a_run_inherits_the_model_of_the_run_that_it_builds_on_but_not_its_teacher(world):
    def submit(folders, **train):
        spec = SPEC | {"model": "/model", "algorithm": "opd", "train": {"teacher_model": "/teacher", **train}}
        return world.user.post("/runs", json={"spec": spec, "package": world.package, "folders": folders}).json()["id"]

    old, new = ({"config.json": world.upload(content)} for content in (b"old", b"new"))
    first = submit({"/model": old, "/teacher": old})
    worker = world.worker()
    report(worker, world.saved(1), ended("completed"))
    submit({"/model": new, "/teacher": new}, init_from_adapter=first)
    assert world.worker().get("/worker/assignment").json()["folders"] == {"/model": old, "/teacher": new}
