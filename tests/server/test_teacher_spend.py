"""A teacher's API in the spec, the quote and the server's caps. Nothing here calls one."""

import pytest

from flash.core.errors import InputError
from flash.core.profile import RowStatistics
from flash.plan.catalog import catalog_shape
from flash.plan.estimate import estimated_profile
from flash.plan.gpus import listed_offers
from flash.plan.quote import make_quote
from flash.spec.validation import parse_spec
from tests.support.harness.control_plane import SPEC, World, cloud, ended, report

MODEL = "Qwen/Qwen3-0.6B"
KEY = "sk-teacher-0123456789"
API = {"teacher_model": "Qwen/Qwen3-32B", "teacher_url": "http://127.0.0.1/v1"}


def tables(gpu=None, algorithm="opd", **train):
    return SPEC | {"model": MODEL, "algorithm": algorithm, "train": API | train, "gpu": gpu or {}}


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ({"teacher_url": "http://me:hunter2@127.0.0.1/v1"}, "may have no credentials"),
        ({"teacher_url": "http://127.0.0.1/v1?k=hunter2"}, "may have no credentials"),
        ({"teacher_url": ["hunter2"]}, "should be a string"),
        ({"teacher_url": "127.0.0.1:8000"}, "should be the base URL"),
        ({"teacher_url": "http://127.0.0.1:port/v1"}, "should be the base URL"),
        ({"teacher_url": "http://127.0.0.1/v1/chat/completions"}, "Flash adds /completions"),
        ({"teacher_api_key_env": "sk-hunter2"}, "not a variable's name"),
        ({"teacher_api_key_env": "RUNPOD_API_KEY"}, "reserved for the platform"),
        ({"teacher_model": None}, "teacher_model: is required"),
        ({"teacher_url": None, "teacher_retries": 0}, "teacher_retries: is ignored without `teacher_url`"),
        ({"teacher_output_usd_per_million": 1}, "teacher_input_usd_per_million: is required"),
        ({"teacher_input_usd_per_million": -1}, "greater than or equal to 0"),
        ({"algorithm": "sft"}, "teacher_url: sft ignores this key"),
    ],
)
def test_bad_keys_are_refused_without_showing_a_secret(train, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        parse_spec(tables(**train))
    assert "hunter2" not in str(refusal.value)


def quote(gpu=None, **train):
    spec = parse_spec(tables({"provider": "runpod"} | (gpu or {}), max_completion_tokens=300, group_size=1, **train))
    profile = estimated_profile(spec, catalog_shape(MODEL), None if spec.train.teacher_url else catalog_shape(MODEL))
    counted = {
        "rows": RowStatistics(count=1000, tokens=200, longest=200),
        "cases": RowStatistics(count=50, tokens=100, longest=100),
    }
    return make_quote(spec, profile.model_copy(update=counted), listed_offers("runpod"))


def test_the_quote_has_the_apis_fee_and_no_memory_for_it():
    free = quote(teacher_input_usd_per_million=0)
    paid = quote(teacher_input_usd_per_million=2, teacher_output_usd_per_million=10)
    fee = (2 * (1000 * 500 + 2 * 50 * 400) + 10 * 1100) / 1e6
    assert paid.parts["teacher_api"].usd == pytest.approx(fee)
    assert paid.total_usd == pytest.approx(free.total_usd + fee) == sum(part.usd for part in paid.parts.values())
    assert paid.alternatives[0].total_usd == pytest.approx(free.alternatives[0].total_usd + fee)
    one_card = {"type": "H100"}
    assert quote(one_card, teacher_url=None).memory_gib - quote(one_card).memory_gib > 1
    assert quote(teacher_concurrency=1).parts["teacher"].seconds == 8 * free.parts["teacher"].seconds == 1000


def test_the_quote_warns_of_a_fee_beyond_the_cap_and_of_no_price():
    cap = {"max_cost_usd": 20}
    assert not any("max_cost_usd" in line for line in quote(cap, teacher_input_usd_per_million=0).warnings)
    assert any("beyond gpu.max_cost_usd" in line for line in quote(cap, teacher_input_usd_per_million=50).warnings)
    assert any("counts as free" in line for line in quote(cap).warnings)


def submit(world, secrets=None, **options):
    body = {"spec": tables(**options), "package": world.package, "runtime_secrets": secrets}
    return world.user.post("/runs", json=body)


def spent(usd):
    return {"kind": "spent", "teacher_usd": usd}


def test_spend_counts_across_attempts_in_the_cost_and_the_cap_but_not_in_the_ledger(tmp_path):
    world = World(tmp_path, cloud())  # A tenth of a cent a second.
    run = submit(world, gpu={"max_cost_usd": 5}).json()["id"]
    worker = world.worker()
    assert worker.get("/worker/assignment").json()["purse"] == {"usd": pytest.approx(4.86, abs=0.01), "hourly_usd": 3.6}
    report(worker, spent(1), spent(3), ended("trainer_killed"))
    world.wait(60, every=5)
    worker = world.worker()
    assert 1.75 < worker.get("/worker/assignment").json()["purse"]["usd"] < 1.86
    assert not report(worker).json()["stop"]
    report(worker, spent(1.86))
    world.wait(1)
    assert report(worker, first=1).json()["stop"]
    report(worker, ended("cancelled"), first=1)
    shown = world.get(run)
    machines = world.user.get("/usage").json()["cost_usd"]
    assert (shown["reason"], [one["teacher_usd"] for one in shown["attempts"]]) == ("cost_cap", [3, 1.86])
    assert machines < 0.1 and shown["cost_usd"] == pytest.approx(4.86 + machines)


def test_the_key_is_required_sealed_and_masked(tmp_path):
    world = World(tmp_path)
    assert "no value for TEACHER_KEY" in submit(world, teacher_api_key_env="TEACHER_KEY").text
    run = submit(world, {"TEACHER_KEY": KEY}, teacher_api_key_env="TEACHER_KEY").json()["id"]
    worker = world.worker()
    assert worker.get("/worker/assignment").json()["secrets"] == {"TEACHER_KEY": KEY}
    report(worker, {"kind": "log", "text": f"it is {KEY}"})
    assert "it is ***" in world.get(run, "/logs")["logs"]
    assert KEY not in world.dump()


def test_no_machine_is_rented_for_a_teacher_that_it_could_not_reach(tmp_path):
    (far := cloud()).url = ""  # So it is no stand-in on this machine.
    assert "teacher_url: a machine at runpod could not reach a loopback address" in submit(World(tmp_path, far)).text
