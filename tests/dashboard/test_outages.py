"""The page says when the server hangs or is down, and recovers by itself."""

from playwright.sync_api import expect

from tests.support.harness.browser import chart
from tests.support.harness.reported_runs import ReportedRun


def test_a_server_that_hangs_is_told_and_its_dead_connection_given_up(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world)
    held = []
    dashboard.visit(f"/runs/{run.id}")
    expect(page.get_by_text("No steps yet")).to_be_visible()
    page.route(f"**/v1/runs/{run.id}", lambda route: route.continue_() if held else held.append(route))
    expect(page.locator("#outage")).to_contain_text("slow to answer")
    run.step([{"reward": 0.5}])
    expect(chart(page, "Reward")).to_be_visible()
    expect(page.locator("#outage")).to_be_empty()
    held[0].abort()


def test_a_link_that_is_followed_during_an_outage_opens_afterwards(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world)
    dashboard.visit("/")
    expect(page.get_by_role("link", name=run.id)).to_be_visible()
    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_role("link", name=run.id).click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.unroute("**/v1/**")
    expect(page.get_by_text("No steps yet")).to_be_visible()
    expect(page.get_by_text("does not answer")).to_have_count(0)


def test_a_cancel_during_an_outage_takes_effect_afterwards(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world)
    dashboard.visit(f"/runs/{run.id}")
    page.get_by_role("button", name="Cancel run").click()
    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_role("button", name="Cancel the run").click()
    expect(page.get_by_role("alert")).to_contain_text("The run is not cancelled yet")
    page.unroute("**/v1/**")
    expect(page.locator("h1 + .badge")).to_have_text("cancelled")
    expect(page.get_by_text("does not answer")).to_have_count(0)
