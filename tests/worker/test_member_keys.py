"""A pool member holds a key that can only be a member, and its runs reach neither that nor their worker's token."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import flash
from flash import __version__
from flash.client import Client
from flash.providers.host.isolation import can_hide_files
from flash.server.pool.provider import PoolProvider
from tests.providers.processes import kill_workers, workers_under
from tests.support.harness.command import Flash, wait_until
from tests.support.harness.control_plane import World
from tests.support.harness.http_server import ServedWorld
from tests.support.harness.tasks import write_files, write_wheel

JOINING = {"name": "box", "identity": "1", "version": __version__, "cards": [], "memory_gib": 8}
POLL = {"number": 1, "workers": []}
# It looks at itself and its ancestors up to the member, and at the member's folder, and writes down all that it reads.
NOSY = """
import json, os, pathlib, stat, time

def read(path):
    try:
        return pathlib.Path(path).read_bytes().decode(errors="replace") if stat.S_ISREG(os.stat(path).st_mode) else ""
    except OSError:
        return ""

def opens(path):
    try:
        open(path, "rb").close()
    except OSError:
        return False
    return True

def changes(path):
    try:
        open(path, "ab").close()
    except OSError:
        return False
    return True

def load_environment(member, data, report, hub, installed, home):
    seen, chain = [], [os.getpid()]
    while chain[-1] != member:
        chain.append(int(read(f"/proc/{chain[-1]}/stat").rpartition(")")[2].split()[1]))
    for pid in chain:
        seen += [read(f"/proc/{pid}/environ"), read(f"/proc/{pid}/cmdline")]
        seen += [read(f"/proc/{pid}/fd/{number}") for number in range(64)]
    for root in (data, f"/proc/{member}/root{data}", os.path.join(os.path.dirname(data), "link")):
        seen.append(read(f"{root}/pool/box/key.json"))
    seen += [read(file) for file in pathlib.Path(data).rglob("*") if file.suffix in ("", ".json")]
    seen += [read(f"{hub}/token"), read(f"{hub}/hub/models--private/weights")]
    seen += [read(f"{folder}/.ssh/id_ed25519") for folder in (home, pathlib.Path.home())]
    (pathlib.Path.home() / "note").write_text("its home works")
    found = {"text": "\\n".join(seen), "memory": [opens(f"/proc/{pid}/mem") for pid in chain[-2:]]}
    found["note"] = read(pathlib.Path.home() / "note")
    targets = [installed, f"{data}/pool/box/machines/other.1/secrets.json", f"{os.environ['HF_HOME']}/model"]
    found["tool"] = read(f"{home}/bin/tool")
    targets += [f"{home}/.bashrc", f"{home}/bin/tool"]
    found["changes"] = [changes(path) for path in targets]
    pathlib.Path(report).write_text(json.dumps(found))
    time.sleep(600)
"""
# It uses what a member has to provide: a library of its own, a temporary file, and a model that the machine has.
ORDINARY = """
import pathlib, tempfile
import helper
from huggingface_hub import hf_hub_download

class Ordinary:
    dataset = [{"input": f"row {number}", "output": helper.VERSION} for number in range(8)]

    def score_response(self, example, text):
        return float(len(text) % 2)

def load_environment():
    with tempfile.TemporaryFile() as file:
        file.write(pathlib.Path(hf_hub_download("lab/judge", "config.json")).read_bytes())
    return Ordinary()
"""
WITHOUT_LANDLOCK = "import landlock; landlock.landlock_abi_version = lambda: 1; from flash.cli.main import main; main()"


def test_an_operators_key_is_traded_for_one_that_can_only_join(world):
    welcome = world.user.post("/pool/members", json=JOINING).json()
    member = world.client(welcome["key"])
    refused = [member.get(path) for path in ("/me", "/runs", "/keys", "/pool/members", "/orgs")]
    refused.append(member.post("/keys", json={"name": "more", "scope": "member"}))
    assert {answer.status_code for answer in refused} == {403}
    assert member.post("/pool/members", json=JOINING).json()["key"] is None
    (listed,) = world.user.get("/keys").json()
    assert (listed["name"], listed["scope"]) == ("pool member box", "member")
    assert world.user.get("/pool/members").json()[0]["key_id"] == listed["id"]

    world.user.post("/pool/members", json=JOINING)  # A second trade takes the place of the first.
    assert member.post("/pool/members", json=JOINING).status_code == 401


def test_revoking_a_member_key_ends_the_membership_at_once(world):
    issued = world.user.post("/keys", json={"name": "rack", "scope": "member"}).json()
    joiner = world.client(issued["key"])
    member = world.client(joiner.post("/pool/members", json=JOINING).json()["token"])
    assert member.post("/pool/polls", json=POLL).is_success
    assert world.user.delete(f"/keys/{issued['id']}").is_success
    assert member.post("/pool/polls", json=POLL).status_code == 401
    assert joiner.post("/pool/members", json=JOINING).status_code == 401
    assert world.user.get("/pool/members").json() == []


def test_only_operators_give_out_member_keys(world):
    refusal = world.tenant("acme").user.post("/keys", json={"name": "mine", "scope": "member"})
    assert refusal.status_code == 422 and "only `default` has member keys" in refusal.text


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


@pytest.fixture
def server(tmp_path):
    folder = tmp_path / "plane"
    folder.mkdir()
    world = World(folder)
    world.plane.providers["pool"] = PoolProvider(world.plane.sessions, world.plane.vault, world.plane.clock)
    world.restart()
    with ServedWorld(world) as served:
        served.operator = world.user.post("/keys", json={"name": "operator", "scope": "admin"}).json()["key"]
        yield served
    kill_workers(tmp_path)


@contextmanager
def joined(server, data, prefix=(), program=("-m", "flash"), **variables):
    command = [*prefix, sys.executable, *program, "worker", "join", server.url, "--name", "box", "--allow-no-isolation"]
    with subprocess.Popen(command, env=Flash(data, **variables).variables, stderr=subprocess.PIPE, text=True) as member:
        try:
            member.said = ""
            while "Joined" not in member.said:
                member.said += (line := member.stderr.readline())
                assert line, member.said
            yield member
        finally:
            member.send_signal(signal.SIGTERM)
            member.stderr.read()


def log_in(server, data):
    write_files(data, {"config.json": json.dumps({"api_url": server.url, "api_key": server.operator})})


def files_under(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).decode(errors="replace")


needs_landlock = pytest.mark.skipif(not can_hide_files(), reason="needs Landlock")
# The kernel treats root without its capabilities as any other user.
UNPRIVILEGED = pytest.param(
    ["setpriv", "--bounding-set=-all"],
    id="unprivileged",
    marks=pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv"),
)


@needs_landlock
@pytest.mark.parametrize("prefix", [pytest.param([], id="as it is", marks=pytest.mark.slow), UNPRIVILEGED])
def test_another_organisations_code_finds_no_key_and_no_token(server, tmp_path, tiny_model, prefix):
    world = server.world
    data = tmp_path / "member"
    report = tmp_path / "out/report.json"
    report.parent.mkdir()
    write_files(data, {"pool/box/machines/other.1/secrets.json": "another run's secret"})
    (tmp_path / "link").symlink_to(data)
    acme = world.user.post("/orgs", json={"name": "acme"}).json()["admin_key"]["key"]
    given = {"FLASH_API_KEY": server.operator, "COPY": server.operator, "HF_TOKEN": "the member's hub token"}
    cached = {"token": "the user's hub login", "hub/models--private/weights": "the operators' private model"}
    hub = str(write_files(tmp_path / "hub", cached))
    own = {".ssh/id_ed25519": "the user's SSH key", ".bashrc": "", "bin/tool": "a tool"}
    home = str(write_files(tmp_path / "home", own))
    machine = {"HF_HOME": hub, "HF_HUB_OFFLINE": "0", "HOME": home, "PATH": f"{os.environ['PATH']}:{home}/bin"}
    with joined(server, data, prefix, **machine, **given) as member:
        params = {"member": member.pid, "data": str(data), "report": str(report), "hub": hub, "home": home}
        params["installed"] = flash.__file__
        environment = {"id": str(write_files(tmp_path / "nosy", {"environment.py": NOSY})), "params": params}
        spec = {"model": str(tiny_model), "algorithm": "grpo", "environment": environment, "gpu": {"provider": "pool"}}
        client = Client(server.url, acme)
        run = client.submit(spec).id

        def has_reported():
            world.tick()
            assert not client.run(run).ended_at, client.log(run)
            return report.exists() and report.read_text().endswith("}")

        wait_until(has_reported)

        found = json.loads(report.read_text())
        key = json.loads((data / "pool/box/key.json").read_text())["key"]
        tokens = {one.headers["authorization"].split()[1] for one in server.seen("POST /pool/polls")}
        tokens |= {one.headers["authorization"].split()[1] for one in server.seen("GET /worker/assignment")}
        assert len(tokens) == 2 and "flash.train" in found["text"] and found["note"] == "its home works"
        for secret in (*given.values(), *cached.values(), key, *tokens, "another run's secret", "the user's SSH key"):
            assert secret not in found["text"]
        assert found["memory"] == [False, False]
        assert found["changes"] == [False, False, True, False, False] and (data / "hub/acme/model").exists()
        assert found["tool"] == "a tool"

        # Nor does one who may read everything find them.
        if os.getuid() == 0:
            (worker,) = workers_under(data).values()
            shown = "".join(files_of_process(pid) for pid in (member.pid, worker.pid))
            assert "FLASH_DATA_DIR" in shown and not [one for one in (server.operator, key, *tokens) if one in shown]
        assert server.operator not in files_under(data)
    assert not workers_under(data)


def files_of_process(pid):
    return "".join(Path(f"/proc/{pid}/{name}").read_text(errors="replace") for name in ("environ", "cmdline"))


@needs_landlock
def test_a_saved_login_is_traded_and_a_restart_needs_no_key_until_it_is_revoked(server, tmp_path):
    data = tmp_path / "member"
    world = server.world
    log_in(server, data)
    with joined(server, data) as member:
        assert "Logged out" in member.said and server.operator not in files_under(data)
        member.kill()
    with joined(server, data, FLASH_API_KEY="an operator's key that has been revoked since") as member:
        (listed,) = world.user.get("/pool/members").json()
        world.user.delete(f"/keys/{listed['key_id']}")
        assert member.wait(60) == 1 and "has dropped this machine" in member.stderr.read()
    assert "wrong or revoked" in Flash(data)("worker", "join", server.url, "--name", "box", code=1).stderr


@needs_landlock
def test_a_member_that_has_its_key_leaves_a_later_login_alone(server, tmp_path):
    data = tmp_path / "member"
    with joined(server, data, FLASH_API_KEY=server.operator):
        log_in(server, data)
    with joined(server, data) as member:
        assert "Logged out" not in member.said and server.operator in (data / "config.json").read_text()


def test_without_landlock_it_joins_only_if_asked_and_no_key_stays_on_the_disk(server, tmp_path):
    data = tmp_path / "member"
    earlier = server.world.user.post("/keys", json={"name": "earlier", "scope": "member"}).json()["key"]
    write_files(data, {"pool/box/key.json": json.dumps({"url": server.url, "key": earlier})})
    log_in(server, data)
    unasked = [sys.executable, "-c", WITHOUT_LANDLOCK, "worker", "join", server.url]
    refused = subprocess.run(unasked, env=Flash(data).variables, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1 and "add --allow-no-isolation" in refused.stderr
    assert server.world.user.get("/pool/members").json() == []
    with joined(server, data, program=("-c", WITHOUT_LANDLOCK)) as member:
        assert "Without Landlock" in member.said and "Logged out" in member.said
        assert "flash_" not in files_under(data)
        assert [one["state"] for one in server.world.user.get("/pool/members").json()] == ["idle"]
    assert "set FLASH_API_KEY" in Flash(data)("worker", "join", server.url, "--name", "box", code=1).stderr


@needs_landlock
@pytest.mark.slow
def test_another_organisations_environment_trains_with_its_library_and_an_offline_members_model(
    server, tmp_path, tiny_model
):
    commit = "a" * 40
    cached = {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}
    write_files(tmp_path / "hub/hub/models--lab--judge", cached)
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    write_wheel(wheels, "helper", "1.0")
    variables = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    code = write_files(tmp_path / "ordinary", {"environment.py": ORDINARY})
    spec = {"model": str(tiny_model), "algorithm": "sft", "gpu": {"provider": "pool"}, "train": {"max_steps": 2}}
    spec["environment"] = {"id": str(code), "pip": ["helper"]}
    client = Client(server.url, server.world.user.post("/orgs", json={"name": "acme"}).json()["admin_key"]["key"])
    with joined(server, tmp_path / "member", FLASH_API_KEY=server.operator, **variables):
        run = client.submit(spec).id

        def has_ended():
            server.world.tick()
            return client.run(run).ended_at

        wait_until(has_ended)
    assert client.run(run).state == "done", client.run(run).message
