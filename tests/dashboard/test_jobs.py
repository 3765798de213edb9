"""Evaluations, predictions and sweeps, on the page and in the terminal."""

from playwright.sync_api import expect

from tests.server import test_predictions as predictions
from tests.server import test_sweeps as sweeps
from tests.server.test_evaluations import API, SMALL, evaluated, submit
from tests.support.harness.browser import assert_only_text, chart
from tests.support.harness.control_plane import ended, report, stepped
from tests.support.harness.reported_runs import MARKUP


def test_an_evaluation_shows_its_progress_and_then_its_models_and_pairs(dashboard):
    world = dashboard.world
    page = dashboard.page
    job = submit(world, {"model": SMALL}, API).json()["id"]
    worker = world.worker()
    report(worker, {"kind": "progress", "phase": "scoring it", "done": 20, "total": 60})
    dashboard.visit(f"/runs/{job}")
    expect(page.locator(".tile").first).to_contain_text("20 of 60")
    checks = {"label": "better, but guessing does as well", "caveats": [MARKUP], "regressions": [MARKUP]}
    report(worker, evaluated(MARKUP, **checks), ended("completed"), first=1)
    expect(page.get_by_role("region", name="Models").locator("tbody tr").last).to_contain_text("0.2 sunknown")
    expect(page.get_by_role("region", name="Pairs")).to_contain_text("+0.25+0.1 to +0.4better, but guessing")
    expect(page.get_by_role("region", name="Pairs").locator(".caveats .bad")).to_have_count(1)
    assert_only_text(page)
    page.get_by_role("link", name="Runs").first.click()
    expect(page.get_by_role("region", name="Runs")).to_contain_text("exact 0.5 · 0.5")


def test_a_prediction_shows_its_stored_rows(dashboard):
    job = predictions.submit(dashboard.world).json()["id"]
    worker = dashboard.world.worker()
    report(worker, predictions.predicted(dashboard.world, worker, 0))
    dashboard.visit(f"/runs/{job}")
    expect(dashboard.page.locator(".tile").nth(1)).to_contain_text("4 of 81 with no prediction")
    dashboard.page.get_by_role("link", name="Runs").first.click()
    expect(dashboard.page.get_by_role("region", name="Runs")).to_contain_text("4 of 8 rows")


def test_a_sweep_shows_its_trials_together(dashboard):
    page = dashboard.page
    job = sweeps.submit(dashboard.world).json()
    loser, leader = job["sweep"]["trials"]
    worker = dashboard.world.worker()
    dashboard.visit(f"/runs/{job['id']}")
    rows = page.get_by_role("region", name="Trials").locator("tbody tr")
    expect(rows).to_have_count(2)
    steps = [sweeps.of_trial(loser, stepped(1, loss=7)), sweeps.of_trial(leader, stepped(1, loss=5))]
    report(worker, *steps, sweeps.ranked(loser, leader, best=leader["run"]), ended("completed"))
    expect(rows).to_have_text([f"{loser['run']}0.000121stopped early", f"{leader['run']}0.00111best"])
    for title, (first, second) in {"Validation loss": (2, 1), "Loss": (7, 5)}.items():
        legend = chart(page, title).locator(".legend span")
        expect(legend).to_have_text([f"learning_rate=0.0001{first}", f"learning_rate=0.001{second}"])
    page.get_by_role("link", name=loser["run"]).click()
    expect(page.locator(".notice")).to_contain_text("stopped it after step 1")
    expect(page.locator(".tile").last).to_contain_text(f"A trial of{job['id']}")
