"""A run's curves and headline figures."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.harness.browser import chart
from tests.support.harness.control_plane import ended
from tests.support.harness.reported_runs import ReportedRun


def test_live_curves_keep_a_spike_as_they_thin_and_forget_what_a_lost_attempt_took(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world, "sft")
    run.step({"loss": 99 if step == 3 else 1} for step in range(1, 401)).save(400, [])
    dashboard.visit(f"/runs/{run.id}")
    loss = chart(page, "Loss")
    reading = loss.locator("output")
    expect(reading).to_have_text("1step 400")
    expect(page.get_by_text(re.compile(r"% of the \$[\d.]+ quote"))).to_be_visible()
    run.step([{"loss": 2}] * 201, first=401)
    expect(reading).to_have_text("2step 601")
    run.step([{"loss": 4}], first=602)
    expect(reading).to_have_text("3mean of 2 steps")
    assert len(loss.locator("polyline").get_attribute("points").split()) == 301
    loss.get_by_role("img").press("Home")
    page.keyboard.press("ArrowRight")
    expect(reading).to_have_text("501 to 99 from step 3")
    page.keyboard.press("Tab")
    run.send(ended("interrupted")).attend()
    run.step([{"loss": 7}] * 204, first=401)
    expect(reading).to_have_text("7step 604")
    loss.get_by_role("img").press("Shift+ArrowLeft")
    expect(reading).to_have_text("7step 584")

    page.get_by_role("button", name="Cancel run").press("Enter")
    page.get_by_role("button", name="Cancel the run").press("Enter")
    expect(page.locator("h1 + .badge")).to_have_text("cancelled")


def test_a_long_run_opens_as_a_sketch_and_then_shows_its_spike(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world, "sft")
    held = []
    run.step([{"loss": 1}, {"loss": 97}]).step([{"loss": 2}], first=16_000).finish("loss", [(2, 1), (3, 1)])
    page.route(re.compile(r"/curves$"), lambda route: held.append(route))
    with page.expect_request(re.compile(r"/curves$")):
        dashboard.visit(f"/runs/{run.id}")
    expect(page.get_by_text("This is one step in 32")).to_be_visible()
    expect(chart(page, "Loss").locator("output")).to_have_text("2step 16,000")
    held[0].continue_()
    expect(page.get_by_text("Each point is the mean of 32 steps")).to_be_visible()
    chart(page, "Loss").get_by_role("img").press("Home")
    expect(chart(page, "Loss").locator("output")).to_have_text("491 to 97 from step 1")


@pytest.mark.parametrize(("metric", "direction"), [("loss", "lower"), ("exact", "higher")])
def test_the_held_out_curve_starts_before_training_and_is_named_with_its_direction(
    dashboard, terminal, metric, direction
):
    page = dashboard.page
    run = ReportedRun(dashboard.world, "sft").step([{"loss": 3}, {"loss": 9, "held_out": 9}])
    dashboard.visit(f"/runs/{run.id}")
    expect(chart(page, "Held-out score")).to_be_visible()
    # The checkpoint that tells the start is uploaded after its step is reported.
    best = {"step": 2, "metric": metric, "score": 9, "start": 2, "cases": 9}
    run.send(dashboard.world.saved(2, run.worker) | {"best": best})
    held_out = chart(page, f"Held-out {metric}")
    expect(held_out).to_contain_text(f"{direction.title()} is better")
    run.step([{"loss": 9}, {"loss": 9, "held_out": 9}], first=3)
    expect(held_out.locator("output")).to_have_text("9step 4")
    assert len(held_out.locator("polyline").get_attribute("points").split()) == 3
    held_out.get_by_role("img").press("Home")
    expect(held_out.locator("output")).to_have_text("2step 0")

    dashboard.visit(f"/compare?runs={run.id}%26metric=held_out")
    expect(page.locator(".chart.large")).to_contain_text(f"Held-out {metric}{direction.title()} is better")
    name = f"held-out {metric} ({direction} is better)"
    assert name in terminal("runs", "status", run.id).stdout
    assert name in terminal("runs", "compare", run.id, "--metric", "held_out").stdout
    assert terminal("runs", "metrics", run.id).stdout.splitlines()[2].split() == ["0", "-", "2"]


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_step_that_a_lost_attempt_took_is_not_shown_as_the_latest(dashboard, terminal, is_saved):
    run = ReportedRun(dashboard.world, "sft").step([{"loss": 1.25}])
    if is_saved:
        run.save(1, [])
    run.step([{"loss": 77.5}], first=2).send(ended("interrupted")).attend()
    dashboard.visit(f"/runs/{run.id}")
    expect(dashboard.page.locator(".tile", has_text="Loss")).to_contain_text("1.25" if is_saved else "No step yet")
    expect(dashboard.page.locator("main")).not_to_contain_text("77.5")
    shown = terminal("runs", "status", run.id).stdout
    assert "77.5" not in shown and ("loss 1.25" in shown) == is_saved
