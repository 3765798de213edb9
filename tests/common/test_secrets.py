"""Secrets: found on the user's machine, kept apart on the server, and hidden in logs."""

import json

import pytest

from flash.common.redaction import masked_record
from flash.common.secrets import find_secrets, mask
from flash.common.workspace import Workspace
from flash.core.errors import FlashError, InputError
from flash.core.verdict import Outcome
from flash.server.startup.key_rotation import reencrypt
from flash.server.storage.encryption import Vault
from tests.support.harness.control_plane import SPEC, World, cloud, ended, report, tar_gz
from tests.support.harness.storage_backends import SECRET_KEY
from tests.support.harness.tasks import write_files

VALUE = "open-sesame-123"


def test_the_shell_comes_first_then_each_folders_files(tmp_path, monkeypatch):
    files = {
        "work/.env.local": "S1=no\nS2=local\nS3=",
        "work/.env": "S2=no\nexport S3='a ${S1} # b'",
        "spec/.env/a": "",
    }
    write_files(tmp_path, files)
    (tmp_path / "spec/.env.local").write_bytes("S4=é\r\nS3=no\r\n".encode("utf-16"))
    monkeypatch.setenv("S1", "shell")
    monkeypatch.setenv("S2", "")
    folders = [tmp_path / "work", tmp_path / "spec"]
    assert list(find_secrets(["S1", "S2", "S3", "S4"], folders).values()) == ["shell", "local", "a ${S1} # b", "é"]
    with pytest.raises(InputError, match=r"no value for S5; looked in the shell, .*work/\.env\.local, .*spec/\.env$"):
        find_secrets(["S1", "S5"], folders)


def test_masking_covers_quoted_forms_and_single_lines():
    key = "-----BEGIN\nc2VjcmV0IGtleQ==\n}"
    text = f"abc abcdef {key!r} {json.dumps('pä/ss')} p%C3%A4%2Fss c2VjcmV0IGtleQ== }}"
    assert mask(text, ["abc", "abcdef", key, "pä/ss", ""]) == "*** *** '***' \"***\" *** *** }"
    assert mask("KEY abc", {"KEY": "abc"}) == "KEY ***"


def test_a_placeholder_does_not_change_a_stored_answer():
    outcome = Outcome(score=1, answer=f"the latest {VALUE}")
    assert masked_record(outcome, ["test", VALUE]).answer == "the latest ***"


def test_a_workspace_keeps_them_from_other_users(tmp_path):
    workspace = Workspace(tmp_path)
    assert workspace.read_secrets() == {}
    workspace.write_secrets({"A": "é\n"})
    assert (workspace.read_secrets(), workspace.secrets.stat().st_mode & 0o777) == ({"A": "é\n"}, 0o600)


def test_they_reach_only_the_worker_and_are_erased_when_the_run_is_done(tmp_path):
    world = World(tmp_path)
    world.push(tar_gz({"environment.py": b""}))

    def submit(secrets):
        spec = {"model": "m", "environment": {"id": "sums", "secrets": ["JUDGE"]}}
        return world.user.post("/runs", json={"spec": spec, "runtime_secrets": secrets})

    for wrong in (
        None,
        {"JUDGE": ""},
        {"JUDGE": VALUE, VALUE: "a"},
        {"JUDGE": [VALUE]},
        {"JUDGE": f"{VALUE}\0"},
        VALUE,
    ):
        response = submit(wrong)
        assert (response.status_code, "runtime_secrets" in response.text, VALUE in response.text) == (422, True, False)
    accepted = submit({"JUDGE": VALUE})
    run = accepted.json()["id"]
    assert VALUE not in accepted.text + world.user.get("/runs").text + str(world.get(run))
    for ending in ("bad_input", "completed"):
        world.user.post(f"/runs/{run}/resume")
        assert world.worker().get("/worker/assignment").json()["secrets"] == {"JUDGE": VALUE}
        report(world.worker(), ended(ending))
    world.engine.dispose()
    assert all(VALUE.encode() not in file.read_bytes() for file in tmp_path.glob("flash.db*"))
    assert (tmp_path / "flash.db").stat().st_mode & 0o777 == 0o600


def with_a_secret(world):
    spec = SPEC | {"environment": {"id": "/env", "secrets": ["JUDGE"]}, "gpu": {"provider": "runpod"}}
    body = {"spec": spec, "package": world.upload(tar_gz({"code/environment.py": b""})), "hf_token": "hf_own_token"}
    return world.user.post("/runs", json=body | {"runtime_secrets": {"JUDGE": VALUE}}).json()["id"]


def test_they_are_encrypted_at_rest_and_masked_whatever_the_worker_sends(tmp_path, backend):
    world = World(tmp_path, cloud())
    run = with_a_secret(world)
    worker = world.worker()
    told = f"it is {VALUE} and hf_own_token"
    outcome = {"score": 1, "answer": told, "messages": [{"role": "tool", "content": told}]}
    case = {"input": told, "expected": None, "before": outcome, "after": outcome}
    verdict = dict.fromkeys(["before", "after", "gain", "low", "high", "cases"], 2) | {
        "metric": "m",
        "result": "better",
    }
    judged = {"kind": "judged", "verdict": verdict | {"examples": [case]}, "files": {}}
    report(worker, {"kind": "log", "text": told}, {"kind": "progress", "phase": "training", "detail": told}, judged)
    assert world.get(run)["progress"]["detail"] == "it is *** and ***"
    report(worker, ended("bad_input") | {"message": told}, first=3)
    assert world.get(run)["message"] == world.get(run)["verdict"]["examples"][0]["input"] == "it is *** and ***"
    assert "hf_own_token" not in world.dump() and repr(VALUE)[1:-1] not in world.dump()


def test_a_key_can_be_replaced_and_a_wrong_one_is_refused(tmp_path, backend):
    world = World(tmp_path, cloud())
    reencrypt(world.plane, strict=True)
    run = with_a_secret(world)
    with pytest.raises(FlashError, match="not the key"):
        reencrypt(World(tmp_path, vault=Vault(["new"])).plane, strict=True)
    reencrypt(World(tmp_path, vault=Vault(["new", SECRET_KEY])).plane, strict=True)
    world = World(tmp_path, cloud(), vault=Vault(["new"]))
    reencrypt(world.plane, strict=True)
    worker = world.worker()
    assert worker.get("/worker/assignment").json()["secrets"] == {"JUDGE": VALUE}
    report(worker, ended("trainer_killed"))
    lost = cloud()
    world = World(tmp_path, lost, vault=Vault(["third"]))
    reencrypt(world.plane, strict=False)
    world.wait(240, every=10)
    assert ("a key that the server no longer has" in world.get(run)["message"], lost.orders) == (True, [])
