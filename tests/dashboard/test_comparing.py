"""Several runs on one page."""

import re

from playwright.sync_api import expect

from tests.support.harness.control_plane import tar_gz
from tests.support.harness.reported_runs import RISING, ReportedRun


def test_compare_ranks_only_runs_with_the_same_cases(dashboard):
    page = dashboard.page
    world = dashboard.world
    weak = ReportedRun(world).finish("exact", [(0, 0)] * 40)
    strong = ReportedRun(world).finish("exact", RISING)
    world.package = world.upload(tar_gz({"train/rows.csv": b"input,output\nother,rows"}))
    changed = ReportedRun(world).finish("exact", RISING, rows="other")
    dashboard.visit(f"/compare?runs={weak.id},{strong.id},{changed.id}")
    pairs = page.get_by_role("region", name="Pairs").locator("tbody tr")
    expect(pairs).to_have_text([re.compile(rf"{strong.id}{weak.id}exact, 40 cases\+1 better")])
    expect(page.locator(".notice")).to_contain_text("do not rank their runs")
    expect(page.get_by_role("region", name="Differences")).to_contain_text("data and code")
    page.get_by_label(f"Remove {changed.id}").click()
    expect(page.get_by_text("Nowhere")).to_be_visible()
    expect(page.locator(".notice")).to_have_count(0)


def test_a_deleted_run_leaves_the_others_compared(dashboard):
    page = dashboard.page
    runs = [ReportedRun(dashboard.world).step([{"reward": at}]).finish("exact", RISING).id for at in range(4)]
    dashboard.visit(f"/compare?runs={','.join(runs)}")
    results = page.get_by_role("region", name="Results").locator("tbody tr")
    expect(results).to_have_count(4)
    assert dashboard.world.user.delete(f"/runs/{runs[0]}").is_success
    for look in (lambda: page.get_by_label("Metric").select_option("reward"), page.reload):
        look()
        expect(results).to_contain_text(runs[1:])
        expect(page.locator(".notice")).to_contain_text(f"{runs[0]} was deleted")
        expect(page.get_by_role("region", name="Pairs").locator("tbody tr")).to_have_count(3)
        expect(page.locator(".legend span")).to_have_count(3)
