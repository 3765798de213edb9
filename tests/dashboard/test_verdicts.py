"""Verdicts, their caveats and their cases."""

import re

from playwright.sync_api import expect

from tests.support.harness.browser import assert_only_text, chart, tab
from tests.support.harness.control_plane import ended
from tests.support.harness.reported_runs import (
    BEST_EARLIER,
    FALLING,
    JUDGE_DOWN,
    MARKUP,
    MISHAPS,
    RISING,
    ReportedRun,
    episode,
)


def test_caveats_stand_beside_the_result_in_every_view(dashboard):
    page = dashboard.page
    fallen = ReportedRun(dashboard.world).finish("exact", RISING, suites={MARKUP: FALLING, "style": JUDGE_DOWN})
    unscored = ReportedRun(dashboard.world).finish("exact", JUDGE_DOWN)
    labels = {fallen: "better, but a suite got worse", unscored: "better (12 unscored)"}
    caveats = {fallen: f"{MARKUP} got worse, from 0.79 to 0", unscored: "12 after could not be scored"}
    page.set_viewport_size({"width": 360, "height": 700})
    for run, label in labels.items():
        views = {
            "/": ".runs .result",
            f"/runs/{run.id}": ".tile a",
            f"/runs/{run.id}/verdict": ".verdict h2",
            f"/compare?runs={run.id}": "td .badge",
        }
        for place, selector in views.items():
            dashboard.visit(place)
            result = page.locator(selector, has_text=label)
            expect(result).to_have_class(re.compile("warn" if run is fallen else "good"))
            if place != "/":
                expect(page.locator(".caveats")).to_contain_text(caveats[run])
            assert_only_text(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, place
    dashboard.visit(f"/runs/{fallen.id}/verdict")
    page.get_by_role("button", name="Suite style: better (12 unscored)").click()
    expect(page.locator(".verdict .caveats")).to_contain_text(caveats[unscored])


def test_cases_and_episodes_say_what_befell_them_and_a_missing_verdict_why(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world).step([{"reward": 0.5, "reward_crashes": 3}])
    run.save(1, [episode(1, 1, 0, error="ValueError"), episode(1, 1, None, error="timed out")]).finish("exact", MISHAPS)
    dashboard.visit(f"/runs/{run.id}")
    expect(chart(page, "Scorer crashes")).to_be_visible()
    tab(page, "Rollouts")
    expect(page.locator(".episode")).to_contain_text(["Crashed the scorer: ValueError", "Unscored: timed out"])
    expect(page.locator(".episode header").first).to_contain_text("reward 0")
    tab(page, "Verdict")
    kinds = page.get_by_role("group", name="Cases")
    expect(kinds).to_have_text("Better 40Worse 1Same 0Unscored 1Unfinished 1Crashed 1")
    for kind, words in {
        "Unscored": "the judge is down",
        "Unfinished": "at Flash's limit",
        "Crashed": "ValueError",
    }.items():
        kinds.get_by_role("button", name=kind).click()
        expect(page.locator(".case")).to_contain_text(words)
    assert_only_text(page)

    warned = {
        "kind": "warned",
        "code": "no_verdict",
        "step": 1,
        "text": "the environment ran out of memory",
        "keys": [],
    }
    without = ReportedRun(dashboard.world).send(warned, ended("completed"))
    for view in ("", "/verdict"):
        dashboard.visit(f"/runs/{without.id}{view}")
        expect(page.locator(".empty" if view else ".notice")).to_contain_text("The environment ran out of memory.")


def test_the_best_checkpoint_has_a_verdict_and_cases_of_its_own(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world).save_adapter(2, best=True).finish("exact", BEST_EARLIER, best_step=2)
    dashboard.visit(f"/runs/{run.id}")
    page.get_by_role("link", name="Better (2 unscored)").click()
    expect(page.locator(".verdict h2")).to_have_text("Better (2 unscored)")
    expect(page.get_by_role("group", name="Cases")).to_have_text("Better 30Worse 0Same 0Unscored 2")
    page.get_by_role("button", name="Last step").click()
    expect(page.locator(".verdict h2")).to_have_text("No clear change")
    expect(page.get_by_role("group", name="Cases")).to_have_text("Better 0Worse 0Same 32")
