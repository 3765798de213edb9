"""A model and a teacher that were uploaded from paths which the worker's machine does not have."""

import json
from contextlib import closing

import pytest

from tests.support.harness.control_plane import World, tar_gz
from tests.support.harness.faulty_server import FaultyServer
from tests.support.models.tiny import write_model

MODEL = "/home/someone/my model"
TEACHER = "/home/someone/teacher"


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DEVICE", "cpu")
    with closing(FaultyServer(World(tmp_path))) as plane:
        yield plane


def submit(world, folders, algorithm, **train):
    rows = "".join(json.dumps({"input": f"item {number}", "output": "ok"}) + "\n" for number in range(4))
    spec = {"model": MODEL, "algorithm": algorithm, "environment": {"dataset": "rows.jsonl"}}
    uploaded = {
        path: {file.name: world.upload(file.read_bytes()) for file in folder.iterdir()}
        for path, folder in folders.items()
    }
    body = {"spec": spec | {"train": {"eval_examples": 0, **train}}, "folders": uploaded}
    answer = world.user.post(
        "/runs", json=body | {"package": world.upload(tar_gz({"train/rows.jsonl": rows.encode()}))}
    )
    assert answer.status_code == 201, answer.text
    return answer.json()["id"]


@pytest.mark.slow
def test_they_are_read_from_the_workers_copies_and_named_as_the_user_named_them(served, tiny_model, tmp_path):
    world = served.world
    teacher = write_model(tmp_path / "teacher", seed=1)
    options = {"teacher_model": TEACHER, "max_completion_tokens": 4, "max_steps": 1}
    first = submit(world, {MODEL: tiny_model, TEACHER: teacher}, "opd", **options)
    served.work(tmp_path / "first").result()
    assert world.get(first)["state"] == "done", world.get(first, "/logs")["logs"]
    (checkpoint,) = world.get(first, "/checkpoints")
    config = world.user.get(f"/artifacts/{checkpoint['files']['adapter_config.json']}").json()
    assert config["base_model_name_or_path"] == checkpoint["model"] == MODEL

    # The student comes with the earlier run. This teacher has lost its config.
    (teacher / "config.json").unlink()
    second = submit(world, {"/other": teacher}, "opd", init_from_adapter=first, teacher_model="/other")
    served.work(tmp_path / "second").result()
    run = world.get(second)
    assert run["reason"] == "bad_input" and "the model `/other` cannot be loaded" in run["message"]
    assert "models/model_" not in run["message"] + world.get(second, "/logs")["logs"]
