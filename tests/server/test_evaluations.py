"""An evaluation is a job like a run: quoted, placed, listed, billed and deleted."""

import pytest

from tests.support.harness.control_plane import World, cloud, ended, report

SMALL = "Qwen/Qwen3-0.6B"
API = {"model": "m@https://api.example.com/v1", "api_key_env": "KEY"}
PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 8}
SPEC = {"model": SMALL, "environment": {"dataset": "rows.csv", "reward": "exact"}}
SCORE = {"score": 0.5, "low": 0.4, "high": 0.6, "unscored": 0, "crashed": 0, "cut_off": 0, "cost_usd": None}
SCORE |= {"seconds": 1800, "latency_seconds": 0.2, "input_tokens": 9, "output_tokens": 9}


def submit(world, *models, **changes):
    body = {"spec": SPEC | changes | {"models": list(models)}, "package": world.package}
    return world.user.post("/evaluations", json=body | {"runtime_secrets": {"KEY": "sk-hush"}})


def evaluated(*caveats, **checks):
    models = [SCORE | {"model": name, "source": name, "is_api": "@" in name} for name in (SMALL, API["model"])]
    pair = {"a": SMALL, "b": API["model"], "gain": 0.25, "low": 0.1, "high": 0.4, "result": "better"} | checks
    found = {"metric": "exact", "cases": 60, "models": models, "pairs": [pair], "caveats": caveats}
    return {"kind": "evaluated", "evaluation": found, "files": {}}


def test_it_is_placed_listed_billed_and_deleted(tmp_path):
    world = World(tmp_path, cloud())
    trained = world.start()
    worker = world.worker()
    saved = world.saved(1, worker)
    report(worker, saved, ended("completed"))
    world.wait(10)
    teacher = {"algorithm": "opd", "train": {"teacher_model": "Qwen/Qwen3-32B"}}  # It is not loaded.
    job = submit(world, {"model": trained}, API | PRICES, **teacher).json()["id"]
    worker = world.worker()
    assignment = worker.get("/worker/assignment").json()
    assert [one["id"] for one in assignment["adapters"]] == [f"{trained}/step-1"] and assignment["purse"]["usd"] > 1
    assert worker.get(f"/worker/artifacts/{saved['files']['weights']}").is_success
    assert world.user.delete(f"/runs/{trained}").status_code == 409

    assert report(worker, evaluated("it said sk-hush"), ended("completed")).is_success
    listed = world.user.get("/runs").json()[0]
    assert (listed["id"], listed["kind"], listed["algorithm"], listed["state"]) == (job, "evaluation", "eval", "done")
    hourly = listed["attempts"][0]["hourly_usd"]
    assert [one["cost_usd"] for one in listed["evaluation"]["models"]] == [hourly / 2, None]
    assert "sk-hush" not in world.dump()
    world.wait(10)
    assert world.user.delete(f"/runs/{job}").is_success and "it said" not in world.dump()


def test_its_quote_has_the_largest_model_and_the_apis_fee_but_no_training(tmp_path):
    world = World(tmp_path, cloud())

    def quote(*models):
        return world.user.post("/quotes", json={"spec": SPEC | {"models": list(models)}, "kind": "evaluation"}).json()

    one = quote({"model": SMALL})
    more = quote({"model": SMALL}, {"model": "Qwen/Qwen3-4B"}, API | PRICES)
    assert one["steps"] == one["parts"]["training"]["usd"] == 0 < one["parts"]["evaluation"]["usd"]
    assert more["memory_gib"] > one["memory_gib"] and more["parts"]["api"]["usd"] > 0
    assert more["total_usd"] == pytest.approx(sum(part["usd"] for part in more["parts"].values()))
    assert any("has no prices" in warning for warning in quote(API)["warnings"])


def test_it_cannot_name_another_organisations_checkpoint(tmp_path):
    world = World(tmp_path, cloud(), shared=True)
    trained = world.start()
    worker = world.worker()
    report(worker, world.saved(1, worker))
    answer = submit(world.tenant("rival"), {"model": trained}, API)
    assert answer.status_code == 422 and "there is no run" in answer.text


def test_its_quote_and_its_cap_have_the_judges_fee_for_each_model(tmp_path):
    world = World(tmp_path, cloud())
    judge = {"url": "https://judge.example.com/v1", "model": "wise", "rubric": "Be right."} | PRICES
    spec = SPEC | {"algorithm": "grpo", "environment": {"dataset": "rows.csv", "reward": "judge", "judge": judge}}

    def quote(*models):
        return world.user.post("/quotes", json={"spec": spec | {"models": list(models)}, "kind": "evaluation"}).json()

    one = quote({"model": SMALL})
    three = quote({"model": SMALL}, API, API | {"label": "again"})
    assert three["parts"]["judge_api"]["usd"] == pytest.approx(3 * one["parts"]["judge_api"]["usd"])
    assert three["total_usd"] == pytest.approx(sum(part["usd"] for part in three["parts"].values()))
    assert any(line.startswith("the judge reads") for line in three["assumptions"])
    priced = quote({"model": SMALL}, API | PRICES, API | {"label": "again"})
    assert priced["caps"]["max_cost_usd"] > three["caps"]["max_cost_usd"] > one["caps"]["max_cost_usd"]
