"""The cost that the page shows of a real run on a fake cloud is that cloud's bill."""

import pytest
from playwright.sync_api import expect

from flash.core.wording import dollars
from tests.providers.test_clouds_end_to_end import MODEL, UNSEEN_SECONDS, flash, hosts, hub
from tests.support.harness.browser import chart, tab, watched_page
from tests.support.harness.command import wait_until, write_rows, write_spec

__all__ = ["flash", "hosts", "hub"]  # Fixtures.


@pytest.mark.slow
def test_a_rented_machine_shows_its_rate_while_it_runs_and_its_bill_afterwards(browser, flash, hosts, tmp_path):
    cloud = hosts["runpod"].cloud
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(16)])
    spec = write_spec(tmp_path, MODEL, epochs=10**5, batch_size=8, save_every=10**9, eval_examples=0)
    run = flash.train(spec, "--background", gpu__provider="runpod")["id"]
    plane = flash.json("server", "status")
    with watched_page(browser, plane["url"], plane["api_key"]) as page:
        page.goto(f"{plane['url']}/dashboard/#key={plane['api_key']}&to=/runs/{run}")
        expect(chart(page, "Loss")).to_be_visible(timeout=180_000)
        rate = flash.status(run)["attempts"][0]["hourly_usd"]
        cost = page.locator(".tile", has_text="Cost")
        expect(cost).to_contain_text(f"{dollars(rate)} an hour")
        flash("runs", "cancel", run)
        wait_until(lambda: not flash.json("usage")["open_machines"])

        spent = flash.status(run)["cost_usd"]
        assert 0 < spent == pytest.approx(cloud.bill(), abs=UNSEEN_SECONDS["runpod"] * rate / 3600)
        expect(cost.locator(".value")).to_have_text(dollars(spent))
        expect(cost).not_to_contain_text("an hour")
        tab(page, "Details")
        expect(page.get_by_role("region", name="Attempts")).to_contain_text(dollars(spent))
        page.get_by_role("link", name="Runs", exact=True).click()
        expect(page.locator(".tile .value")).to_have_text([dollars(spent), "$0.00 an hour", "0"])
