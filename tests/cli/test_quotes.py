"""Quotes, through the command and through the API."""

import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.core.machines import CLOUDS
from flash.plan.gpus import listed_offers
from tests.plan.test_planner import job, runs
from tests.support.harness.command import Flash, write_rows, write_spec
from tests.support.harness.control_plane import Machines, World

ROWS = [{"input": f"What is {n} and {n} together?", "output": f"It is {2 * n}."} for n in range(200)]


@pytest.fixture
def cut_off(tmp_path):
    """The command with an empty cache, and a hub that must not be called."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        write_rows(tmp_path / "rows.jsonl", ROWS)
        yield Flash(
            tmp_path / "data", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path / "hf"), HF_HUB_CACHE=str(tmp_path / "hf")
        )
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_catalog_model_is_quoted_with_no_network_and_no_plane(cut_off, tmp_path):
    spec = write_spec(tmp_path, "Qwen/Qwen3-4B", "opd", teacher_model="Qwen/Qwen3-8B")
    quote = cut_off.train(spec, "--cost")
    assert quote == cut_off.train(spec, "--cost")
    assert (quote["steps"], quote["count"], quote["estimated"]) == (23, 1, True)
    assert list(quote["parts"]) == ["setup", "training", "evaluation", "teacher"]
    assert all(part["usd"] > 0 for part in quote["parts"].values())
    assert sum(part["usd"] for part in quote["parts"].values()) == pytest.approx(quote["total_usd"])
    assert quote["total_usd"] == pytest.approx(quote["hourly_usd"] * quote["seconds"] / 3600)
    assert all(other["total_usd"] >= quote["total_usd"] and other["seconds"] for other in quote["alternatives"])
    assert not (cut_off.data_dir / "flash.db").exists()

    shown = cut_off("train", spec, "--cost", "--gpus=3", "--set=gpu.type=5090", "--set=gpu.max_wall_seconds=60")
    assert "(default) and 60 s of machine time\n" in shown.stdout
    assert "2 x RTX 5090" in shown.stdout and "rounded down to 2" in shown.stdout
    for caveat in ("tokens are guessed", "would outlast", "has not yet run on real ones", "names no provider"):
        assert caveat in shown.stderr
    assert "with --gpus 2" in cut_off("train", spec, "--cost", "--set=gpu.type=5090", code=1).stderr


@pytest.mark.slow
def test_any_other_model_is_quoted_from_its_config_and_its_real_tokens(cut_off, tmp_path, tiny_model):
    spec = write_spec(tmp_path, tiny_model)
    quote = cut_off.train(spec, "--cost")
    checked = cut_off.train(spec, "--dry-run")
    assert not quote["estimated"] and quote["steps"] == checked["steps"]
    assert f"180 rows of {checked['tokens'] / 180:.0f} tokens" in quote["assumptions"][0]
    write_rows(tmp_path / "rows.jsonl", ROWS[:100])  # The kept profile must not outlive its data.
    assert cut_off.train(spec, "--cost")["assumptions"][0].startswith("90 rows")


def test_the_catalog_and_the_gpus_are_listed(cut_off):
    models = {model["id"]: model for model in cut_off.json("models", "list")}
    small = models["Qwen/Qwen3-0.6B"]
    large = models["Qwen/Qwen3-32B"]
    assert large["weights_gib"] < large["memory_gib"]["sft"] < large["memory_gib"]["grpo"] < large["memory_gib"]["opd"]
    assert large["disk_gb"] - small["disk_gb"] > 64
    (h100,) = (gpu for gpu in cut_off.json("gpus") if gpu["name"] == "H100 SXM")
    assert {"provider": "lambda", "count": 8, "hourly_usd": 36.72} in h100["offers"]


def test_the_api_says_when_it_has_to_estimate(tmp_path):
    world = World(tmp_path)
    (spec, profile) = job(gpu={"provider": "runpod"})
    body = {"spec": spec.to_tables()}
    guessed = world.user.post("/quotes", json=body).json()
    counted = world.user.post("/quotes", json=body | {"profile": profile.model_dump() | {"estimated": None}}).json()
    assert (guessed["provider"], guessed["estimated"], counted["estimated"]) == ("runpod", True, False)
    assert any("not configured" in warning for warning in guessed["warnings"])
    folder = world.user.post("/quotes", json={"spec": spec.to_tables() | {"model": str(tmp_path)}})
    assert (folder.status_code, "config.json" in folder.text) == (422, True)
    assert world.client("wrong").post("/quotes", json=body).status_code == 401


def test_the_api_refuses_a_profile_that_cannot_be_the_specs_and_survives_huge_counts(tmp_path):
    world = World(tmp_path)
    (spec, profile) = job(algorithm="opd", gpu={"provider": "runpod"})
    for change in ({"teacher": None}, {"rows": {}}):
        refused = world.user.post("/quotes", json={"spec": spec.to_tables(), "profile": profile.model_dump() | change})
        assert (refused.status_code, f"profile.{next(iter(change))}" in refused.text) == (422, True)
    tables = spec.to_tables()
    tables["train"] |= {"max_examples": 10**400, "eval_examples": 10**400}
    quote = world.user.post("/quotes", json={"spec": tables}).json()
    assert quote["caps"]["max_wall_seconds"] > quote["seconds"] > 10**6


@pytest.mark.slow
@settings(max_examples=8)
@given(run=runs, count=st.integers(1, 8), prefer=st.sampled_from(["cost", "time"]))
def test_whatever_is_quoted_is_what_gets_placed(tmp_path_factory, run, count, prefer):
    clouds = [Machines(cloud, *listed_offers(cloud)) for cloud in CLOUDS]
    for cloud in clouds:
        cloud.capacity = 8
    world = World(tmp_path_factory.mktemp("plane"), *clouds)
    body = {"spec": job(gpu={"count": count, "prefer": prefer}, **run)[0].to_tables()}
    quoted = world.user.post("/quotes", json=body)
    submitted = world.submit(**body["spec"])
    if quoted.status_code == 422:
        assert submitted.json() == quoted.json()
        return
    world.wait(3)
    (attempt,) = world.get(submitted.json()["id"])["attempts"]
    keys = ("provider", "gpu", "count", "hourly_usd")
    assert [attempt[key] for key in keys] == [quoted.json()[key] for key in keys]
