"""Caps that the user leaves unset follow the quote."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import update

from flash.cli.output.quote import show_quote
from flash.cli.preflight.cost import show_cloud_price
from flash.core.machines import CPU, Offer
from flash.plan.caps import DAY, HOUR, CapBasis, cap_basis, quoted_caps
from flash.plan.catalog import catalog_shape
from flash.plan.estimate import estimated_profile
from flash.plan.gpus import GPUS, listed_offers
from flash.plan.quote import about_unkept_caps, make_quote
from flash.providers.base import NoCapacityError
from flash.server.db.tables.runs import RunRow
from flash.spec.schema import GpuSpec
from flash.spec.validation import parse_spec
from tests.server.test_billing import set_rate
from tests.support.harness.control_plane import SPEC, Machines, World, cloud, ended, report, stepped

MODEL = "Qwen/Qwen3-0.6B"
LONG = {"max_steps": 1_200_000}
TEACHER = {"teacher_model": "Qwen/Qwen3-32B", "teacher_url": "http://127.0.0.1/v1"}
PRICED = TEACHER | {"teacher_input_usd_per_million": 10}
BASIS = CapBasis(margin_seconds=2 * HOUR, teacher_usd=0)
STEP_SECONDS = 600


def job(train=None, **gpu):
    """A spec, and a profile as the CLI counts one."""
    train = train or {}
    algorithm = "opd" if "teacher_url" in train else "sft"
    spec = parse_spec(SPEC | {"model": MODEL, "algorithm": algorithm, "train": train, "gpu": gpu})
    profile = estimated_profile(spec, catalog_shape(MODEL), None)
    return spec, profile.model_copy(update={"estimated": None})


def body(train=None, **gpu):
    spec, profile = job(train, **gpu)
    return {"spec": spec.to_tables(), "profile": profile.model_dump()}


def start(world, train=None, **gpu):
    response = world.user.post("/runs", json=body(train, **gpu) | {"package": world.package})
    assert response.status_code == 201, response.text
    return response.json()["id"]


def start_stored(world, train=None, **gpu):
    """A run as it was stored while the default was a day."""
    run = start(world, train, **gpu)
    with world.plane.sessions.begin() as session:
        session.execute(update(RunRow).where(RunRow.id == run).values(allowance={}))
    return run


def limits(world, run):
    caps = world.get(run)["caps"]
    return caps["max_cost_usd"], caps["max_wall_seconds"]


def train_for(world, hours, ending, step_seconds=STEP_SECONDS):
    """Plays a worker, which saves and ends after that long or when it is asked to stop. Returns its last step."""
    worker = world.worker()
    resumed = worker.get("/worker/assignment").json()["resume"]
    step = resumed["step"] if resumed else 0
    sent = 0
    for _ in range(round(hours * HOUR / step_seconds)):
        world.now += timedelta(seconds=step_seconds)
        step += 1
        orders = report(worker, stepped(step) | {"metrics": {"seconds": step_seconds}}, first=sent).json()
        sent += 1
        if orders["stop"]:
            ending = "cancelled"
            break
        world.tick()
    assert report(worker, world.saved(step, worker), ended(ending), first=sent).is_success
    world.tick()
    return step


def card(gpu, hourly_usd):
    return Offer(provider="runpod", gpu=gpu, count=1, memory_gib=GPUS[gpu].memory_gib, hourly_usd=hourly_usd)


@pytest.mark.usefixtures("backend")
def test_a_run_that_is_quoted_at_over_a_day_finishes_though_it_is_slower_than_quoted(tmp_path):
    world = World(tmp_path, Machines("runpod", *listed_offers("runpod")))
    quote = world.user.post("/quotes", json=body(LONG, type="H100 SXM")).json()
    assert quote["seconds"] > DAY and not quote["outlasts_time_cap"]
    assert quote["warnings"] == about_unkept_caps(["runpod"])
    run = start(world, LONG, type="H100 SXM")
    assert limits(world, run) == (None, None)
    train_for(world, 1.6 * quote["seconds"] / HOUR, "completed", step_seconds=HOUR)
    shown = world.get(run)
    assert (shown["state"], shown["caps"]) == ("done", quote["caps"])
    assert world.user.get("/runs").json()[0]["caps"] == quote["caps"]
    assert f"Caps: ${quote['caps']['max_cost_usd']:,.2f} (default) and" in world.get(run, "/logs")["logs"]


def test_a_runaway_is_stopped_by_the_default_dollar_cap_with_a_checkpoint_and_is_resumed(tmp_path):
    world = World(tmp_path, cloud())
    run = start(world)
    step = train_for(world, 24, "completed")
    stopped = world.get(run)
    cap = stopped["caps"]["max_cost_usd"]
    assert (stopped["state"], stopped["reason"]) == ("failed", "cost_cap")
    assert 0.8 * cap < stopped["cost_usd"] <= cap < 10
    assert f"its cap of ${cap:.2f} (the default for gpu.max_cost_usd)" in stopped["message"]
    assert f"checkpoint of step {step}" in stopped["message"]

    world.user.post(f"/runs/{run}/resume")
    assert "its next machine gets the default caps" in world.get(run, "/logs")["logs"]
    world.wait(10, every=10)
    assert train_for(world, 24, "completed") > 1.8 * step
    assert world.get(run)["reason"] == "cost_cap"

    world.user.post(f"/runs/{run}/resume", json={"max_wall_seconds": 10 * HOUR})
    world.wait(10, every=10)
    train_for(world, 9, "completed", step_seconds=1800)
    assert world.get(run)["state"] == "done"
    assert limits(world, run) == (54, 10 * HOUR)


def test_the_quote_and_the_dry_run_show_both_caps_and_which_is_a_default(capsys):
    spec, profile = job(provider="runpod", max_cost_usd=5)
    quote = make_quote(spec, profile, listed_offers("runpod"))
    line = f"Caps: $5.00 and {round(quote.caps.max_wall_seconds / HOUR, 1):g} h of machine time (default)"
    assert (quote.caps.cost_is_default, quote.caps.time_is_default) == (False, True)
    show_quote(quote, spec, json=False)
    assert line in capsys.readouterr().out
    assert show_cloud_price(spec, profile) == quote.caps
    assert line in capsys.readouterr().err
    assert show_cloud_price(*job(provider="local")) is None


@pytest.mark.parametrize(
    ("hourly_usd", "seconds", "expected"),
    [(330 / 37, 37 * HOUR, (1007.84, 169.5 * HOUR)), (3, 600, (7.5, 3.75 * HOUR)), (2, None, (72, DAY))],
)
def test_the_defaults_are_those_in_the_docs(hourly_usd, seconds, expected):
    caps = quoted_caps(GpuSpec(), BASIS, hourly_usd, seconds)
    assert (caps.max_cost_usd, caps.max_wall_seconds) == expected


@given(
    hourly_usd=st.floats(0.05, 100),
    seconds=st.none() | st.floats(1, 10**7),
    usd=st.floats(0.01, 10**6),
    wall=st.floats(60, 10**9),
)
def test_a_default_never_undercuts_the_cap_that_is_set(hourly_usd, seconds, usd, wall):
    caps = quoted_caps(GpuSpec(max_cost_usd=usd), BASIS, hourly_usd, seconds)
    assert caps.max_cost_usd == usd < caps.max_wall_seconds * hourly_usd / HOUR
    caps = quoted_caps(GpuSpec(max_wall_seconds=wall), BASIS, hourly_usd, seconds)
    assert caps.max_wall_seconds == wall < caps.max_cost_usd / hourly_usd * HOUR


@pytest.mark.parametrize(
    ("gpu", "hourly_usd", "reason"),
    [({"max_wall_seconds": 5 * HOUR}, 36, "time_cap"), ({"max_cost_usd": 10}, 0.9, "cost_cap"), ({}, 9, "cost_cap")],
)
def test_a_change_of_price_moves_a_default_only_out_of_the_way_of_a_cap_that_is_set(tmp_path, gpu, hourly_usd, reason):
    provider = cloud()
    world = World(tmp_path, provider)
    run = start(world, **gpu)
    world.wait(10, every=10, worker=world.worker())
    before = limits(world, run)
    set_rate(provider, hourly_usd)
    train_for(world, 24, "completed")
    assert world.get(run)["reason"] == reason
    assert (limits(world, run) == before) == (not gpu)


def test_what_the_quote_leaves_out_gets_a_day():
    spec, profile = job()
    coded = parse_spec(spec.to_tables() | {"environment": {"id": "sums"}})
    guessed_tokens = profile.model_copy(update={"estimated": "its tokens are guessed"})
    uncounted = estimated_profile(spec, profile.model, None)
    assert cap_basis(spec, profile) == cap_basis(spec, guessed_tokens) == BASIS
    assert cap_basis(coded, profile) == cap_basis(spec, uncounted) == cap_basis(spec, None) == (DAY, 0)


def test_a_run_that_cannot_be_quoted_has_a_day_and_a_free_machine_no_cap(tmp_path):
    world = World(tmp_path, cloud(), Machines())
    paid = world.submit(gpu={"provider": "runpod"}).json()["id"]
    own = start(world, provider="local")
    world.wait(1.25 * DAY, every=DAY / 4)
    assert (world.get(own)["state"], limits(world, own)) == ("provisioning", (None, None))
    assert "its cap of 24 h (the default for gpu.max_wall_seconds)" in world.get(paid)["message"]


def test_a_priced_teacher_is_capped_on_a_free_machine_too(tmp_path):
    world = World(tmp_path)
    run = start(world, PRICED)
    worker = world.worker()
    quote = make_quote(*job(PRICED), world.machines.stock)
    cap = round(3 * quote.parts["teacher_api"].usd + 1, 2)
    assert (quote.gpu, quote.caps.max_cost_usd, limits(world, run)) == (CPU, cap, (cap, None))
    assert worker.get("/worker/assignment").json()["purse"] == {"usd": cap, "hourly_usd": 0}
    report(worker, ended("cost_cap"))
    assert f"its cap of ${cap:.2f} (the default for gpu.max_cost_usd): why" in world.get(run)["message"]
    assert make_quote(*job(TEACHER), world.machines.stock).caps.max_cost_usd is None
    assert cap_basis(job(PRICED)[0], None).teacher_usd == 100


def test_a_retry_on_a_dearer_offer_raises_the_default_and_one_on_a_cheaper_keeps_it(tmp_path):
    provider = cloud("runpod", 0.1)
    world = World(tmp_path, provider)
    run = start(world)
    caps = []
    for next_rate in (30, 1, 1):
        world.wait(20, every=5)
        provider.stock = cloud("runpod", next_rate).stock
        train_for(world, 0.5, "trainer_killed")
        caps.append(limits(world, run)[0])
    assert [one["hourly_usd"] for one in world.get(run)["attempts"][:3]] == [0.1, 30, 1]
    assert caps[0] < 1 and 60 < caps[1] == caps[2]


def test_an_offer_that_was_taken_leaves_no_cap_behind(tmp_path):
    provider = cloud("runpod", 30)
    world = World(tmp_path, provider)
    provider.launch_errors = [NoCapacityError("taken")]
    run = start(world)
    world.tick()
    provider.stock = cloud("runpod", 1).stock
    world.wait(30, every=5)
    assert [order.offer.hourly_usd for order in provider.orders] == [30, 1]
    assert limits(world, run)[0] < 3


def test_lost_machines_count_against_the_default_but_never_strand_the_run(tmp_path):
    world = World(tmp_path, cloud())
    run = start(world)
    train_for(world, 2, "trainer_killed")
    first = limits(world, run)[0]
    world.wait(20, every=5)
    shown = world.get(run)
    assert first < shown["caps"]["max_cost_usd"] == pytest.approx(shown["attempts"][0]["cost_usd"] + 3.6, abs=0.01)
    train_for(world, 2, "completed")
    assert world.get(run)["reason"] == "cost_cap"


def test_the_cheapest_offer_is_taken_however_long_it_needs_unless_the_run_was_stored_with_a_day(tmp_path):
    provider = Machines("runpod", card("RTX 4090", 0.1), card("H100 SXM", 3))
    world = World(tmp_path, provider)
    provider.capacity = 2
    steps = {"max_steps": 300_000}
    new = start(world, steps)
    stored = start_stored(world, steps)
    world.wait(10, every=5)
    assert world.get(new)["attempts"][0]["quoted_seconds"] > DAY > world.get(stored)["attempts"][0]["quoted_seconds"]


def test_a_stored_run_keeps_its_day_and_no_dollar_cap_also_when_resumed(tmp_path):
    world = World(tmp_path, cloud())
    run = start_stored(world)
    train_for(world, 30, "completed", step_seconds=HOUR)
    assert limits(world, run) == (None, DAY)
    assert "its cap of 24 h (the default for gpu.max_wall_seconds)" in world.get(run)["message"]
    assert world.get(run)["cost_usd"] > 20 * 3.6
    world.user.post(f"/runs/{run}/resume", json={"max_cost_usd": 500})
    world.wait(20, every=5)
    assert limits(world, run) == (500, DAY)


def test_a_default_leaves_room_for_the_wait_of_a_kept_machine():
    plain = quoted_caps(GpuSpec(), BASIS, 3, 600)
    kept = quoted_caps(GpuSpec(keep_seconds=HOUR), BASIS, 3, 600)
    assert kept.max_cost_usd == plain.max_cost_usd + 3


def test_a_budget_below_the_default_cap_admits_the_run_and_stops_it_first(tmp_path):
    world = World(tmp_path, cloud())
    world.now = world.now.replace(day=10)
    acme = world.tenant("acme", monthly_budget_usd=5)
    run = start(acme)
    train_for(world, 24, "completed")
    shown = acme.get(run)
    assert shown["reason"] == "over_budget"
    assert shown["cost_usd"] <= 5 < shown["caps"]["max_cost_usd"]
