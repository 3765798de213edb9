"""`Client.submit` finds what the command finds, and Vast is used only where it is named."""

import pytest

from flash.client import Client
from flash.common.settings import Settings
from flash.core.errors import InputError
from flash.server.startup.open_plane import open_plane
from tests.support.harness.control_plane import SPEC, World
from tests.support.harness.http_server import ServedWorld
from tests.support.harness.tasks import write_files

JUDGED = """
model = "Qwen/Qwen3-0.6B"
[environment]
id = "./judged"
secrets = ["IN_SHELL", "IN_WORKING_FOLDER", "BESIDE_SPEC", "GIVEN"]
"""


def test_the_client_finds_secrets_and_pushes_the_environment(tmp_path, monkeypatch):
    files = {"spec.toml": JUDGED, "judged/environment.py": "", ".env": "BESIDE_SPEC=c\nIN_SHELL=no\nUNNAMED=no"}
    spec = write_files(tmp_path / "specs", files) / "spec.toml"
    monkeypatch.chdir(write_files(tmp_path / "work", {".env": "IN_WORKING_FOLDER=b\nGIVEN=no\nWANDB_API_KEY=e"}))
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("IN_SHELL", "a")
    world = World(tmp_path)
    with ServedWorld(world) as plane:
        client = Client(plane.url, "key")
        assert client.submit(spec, dry_run=True).state == "dry_run" and client.environments() == []
        run = client.submit(spec, secrets={"GIVEN": "d"})
        assert run.spec["environment"]["id"] == client.environment("judged").pinned
        secrets = world.worker().get("/worker/assignment").json()["secrets"]
        assert secrets == {
            "IN_SHELL": "a",
            "IN_WORKING_FOLDER": "b",
            "BESIDE_SPEC": "c",
            "GIVEN": "d",
            "WANDB_API_KEY": "e",
        }

        (spec.parent / ".env").unlink()
        plane.requests.clear()
        with pytest.raises(InputError, match="no value for BESIDE_SPEC; looked in the shell"):
            client.submit(spec)
        assert not plane.requests


@pytest.mark.parametrize(("named", "defaults"), [(None, ["runpod", "pool"]), ("vast,runpod", ["vast", "runpod"])])
def test_a_key_alone_does_not_make_vast_a_default(tmp_path, monkeypatch, named, defaults):
    monkeypatch.setenv("VAST_API_KEY", "key")
    monkeypatch.setenv("RUNPOD_API_KEY", "key")
    plane = open_plane(Settings(data_dir=tmp_path, providers=named), "", "", shared=True)
    assert plane.default_providers == defaults and "vast" in plane.providers


def test_vast_is_quoted_only_if_it_is_named(tmp_path):
    def quoted(**gpu):
        spec = SPEC | {"model": "Qwen/Qwen3-0.6B", "gpu": gpu}
        quote = world.user.post("/quotes", json={"spec": spec}).json()
        return {one["provider"] for one in [quote, *quote["alternatives"]]}

    world = World(tmp_path)
    assert quoted() <= {"runpod", "lambda"} and quoted(provider="vast") == {"vast"}
