"""`flash-server` from its first start to its shutdown."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from flash.common.settings import Settings
from flash.core.errors import FlashError
from flash.server.startup.open_plane import open_plane
from tests.support.harness.command import wait_until
from tests.support.harness.control_plane import SPEC, World
from tests.support.harness.replica import Replica
from tests.support.harness.storage_backends import SECRET_KEY

KEY = r"flash_[\w-]{43}"


def test_the_first_key_is_printed_once_and_a_shutdown_is_clean(tmp_path, backend):
    with Replica(tmp_path, **backend.variables(tmp_path)) as server:
        (key,) = re.findall(KEY, server.output)
        user = server.client(key)
        package = World(tmp_path).package
        refused = user.post("/runs", json={"spec": SPEC | {"gpu": {"provider": "local"}}, "package": package})
        assert "FLASH_HOST_PROVIDERS" in refused.json()["detail"]
        run = user.post("/runs", json={"spec": SPEC, "package": package}).json()["id"]
        wait_until(lambda: user.get(f"/runs/{run}").json()["waiting"])
        with user.stream("GET", f"/runs/{run}/events") as stream:
            server.process.terminate()
            assert "Waiting for a machine" in stream.read().decode()
        assert server.process.wait() == 0
        logged = [json.loads(line) for line in server.output.splitlines() if key not in line]
        request = next(line for line in logged if line.get("status") == 201)
        assert (request["path"], request["org"], logged[-1]["message"]) == ("/v1/runs", "default", "stopped")

        server.start().wait()
        command = [sys.executable, "-m", "flash.server.main", "--new-admin-key"]
        another = subprocess.run(command, env=server.variables, capture_output=True, text=True).stdout.strip()
        assert [server.client(one).get("/me").json()["operator"] for one in (key, another)] == [True, True]
        assert re.findall(KEY, server.output) == [key]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FLASH_DATABASE_URL": "postgresql://a:hunter2@127.0.0.1:1/b"}, "needs FLASH_SECRET_KEY"),
        (
            {"FLASH_DATABASE_URL": "postgresql://a:hunter2@127.0.0.1:1/b", "FLASH_SECRET_KEY": SECRET_KEY},
            "cannot connect",
        ),
        ({"FLASH_DATABASE_URL": "mysql://a:hunter2@127.0.0.1/b", "FLASH_SECRET_KEY": SECRET_KEY}, "must look like"),
        ({"FLASH_SECRET_KEY": "hunter2"}, "needs 32 characters"),
        ({"FLASH_ARTIFACTS_URL": "/data"}, "must look like s3://"),
    ],
)
def test_a_wrong_setting_is_named_and_no_password_is_shown(tmp_path, variables, cause):
    with pytest.raises(FlashError, match=cause) as error:
        given = {name.removeprefix("FLASH_").lower(): value for name, value in variables.items()}
        open_plane(Settings(data_dir=tmp_path, **given), "", "", shared=True)
    assert "hunter2" not in str(error.value)


def test_a_stored_key_gains_nothing_from_being_in_the_servers_environment(tmp_path):
    world = World(tmp_path)
    issued = world.user.post("/keys", json={"name": "ci", "scope": "read"}).json()
    reader = World(tmp_path).client(issued["key"])
    reader.app.state.plane = replace(world.plane, api_key=issued["key"])
    assert reader.get("/me").json()["scope"] == "read"
    world.user.delete(f"/keys/{issued['id']}")
    assert reader.get("/me").status_code == 401


@pytest.mark.parametrize(("cloud_key", "defaults"), [("", ["pool", "local"]), ("key", ["runpod", "pool"])])
def test_a_host_provider_is_a_default_only_where_nothing_can_be_rented(tmp_path, monkeypatch, cloud_key, defaults):
    monkeypatch.setenv("RUNPOD_API_KEY", cloud_key)
    plane = open_plane(Settings(data_dir=tmp_path, host_providers="local"), "", "", shared=True)
    assert (plane.default_providers, "local" in plane.providers) == (defaults, True)
