"""Deployments' states, and what machines cost: the page and the terminal agree, and the parts add up."""

import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from flash.core.wire import ADAPTER_FILES
from flash.core.wording import dollars
from tests.support.harness.browser import PHONE, assert_fits
from tests.support.harness.control_plane import cloud, ended, report
from tests.support.harness.reported_runs import ReportedRun

PROBE = "its log-probs are within 0.0001 of the checkpoint's"
NAMES = ["one", "two", "W" * 64]


def deploy(world, names):
    """On one host that has loaded them all. Returns its worker."""
    run = ReportedRun(world)
    config = world.upload(b'{"r": 8}', run.worker, "/worker/artifacts")
    run.send({"kind": "saved", "step": 1, "final": True, "files": dict.fromkeys(ADAPTER_FILES, config)})
    run.send(ended("completed"))
    asked = ({"name": name, "idle_seconds": 100} for name in names)
    ids = [world.user.post(f"/runs/{run.id}/deploy", json=one).json()["id"] for one in asked]
    run.attend()
    report(run.worker)
    assert run.worker.post("/worker/stock", json={"number": 1, "loaded": dict.fromkeys(ids, PROBE)}).is_success
    return run.worker


def tile(page, label):
    return page.locator(".tile", has_text=label)


def test_deployments_have_plain_states_and_shares_that_add_up(dashboard, terminal):
    page = dashboard.page
    world = dashboard.world
    world.machines.stock = cloud("runpod", 1.0).stock
    host = deploy(world, NAMES)
    world.wait(90, every=10, worker=host)
    dashboard.visit("/deployments")
    states = page.locator(".deployed td:nth-child(2)")
    expect(states).to_have_text(["awake"] * 3)
    expect(tile(page, "Serving now")).to_contain_text("$1.00 an hour")
    for shown in (page.locator(".deployed").inner_text(), terminal("models", "deployments").stdout):
        assert sorted(re.findall(r"\$0\.\d\d\b", shown)) == ["$0.33", "$0.33", "$0.34"]
    page.set_viewport_size(PHONE)
    assert_fits(page)

    world.wait(20, every=10, worker=host)
    report(host, ended("cancelled"))
    world.wait(20, every=10)
    expect(states).to_have_text(["asleepIt wakes on a request"] * 3)
    expect(tile(page, "Serving now")).to_contain_text("$0.00 an hour")
    served = world.get(world.user.get("/deployments/one").json()["host"])["cost_usd"]
    expect(tile(page, "Serving this month").locator(".value")).to_have_text(dollars(served))
    assert served > 0.03 and f"{dollars(served)} went on serving" in terminal("usage").stdout
    assert PROBE not in terminal("models", "deployments").stdout

    page.get_by_label("Message").fill("Wake up")
    page.keyboard.press("Enter")
    expect(page.locator(".deployed .badge", has_text="waking")).to_have_count(1)
    assert terminal("models", "deployments").stdout.count(" waking ") == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Wake up")


@pytest.fixture
def far_from_utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "LINT-14")
        time.tzset()
        yield
    time.tzset()


def test_usage_is_labelled_and_equal_to_the_page(dashboard, terminal, far_from_utc):
    page = dashboard.page
    world = dashboard.world
    year = world.now.year + 1
    world.now = datetime(year, 3, 31, 23, 55, tzinfo=UTC)
    world.machines.billing_seconds = 60
    world.user.patch("/orgs/default", json={"monthly_budget_usd": 50})
    run = ReportedRun(world)
    world.wait(500, every=10, worker=run.worker)
    whole = world.get(run.id)["cost_usd"]
    month = terminal.json("usage")["month"]["cost_usd"]
    assert 0.2 < month < whole - 0.2

    shown = terminal("usage").stdout.splitlines()
    assert shown[0] == f"This month (April {year}, UTC): {dollars(month)}, of a budget of $50.00."
    assert shown[1].startswith(f"All time: {dollars(whole)} for")
    since = terminal("usage", "--since", f"{year}-04-01").stdout.splitlines()[1]
    assert since.startswith(f"Since {year}-04-01 00:00 UTC: {dollars(month)} for")
    assert f"{dollars(month)} spent this month" in terminal("whoami").stdout
    dashboard.visit("/")
    expect(tile(page, "Spent this month")).to_contain_text(f"(UTC){dollars(month)}of a budget of $50.00")
