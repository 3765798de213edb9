"""The dashboard as a team has it: behind nginx with TLS, on two replicas, with a real run and a real deployment."""

import re
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from tests.providers.processes import kill_workers
from tests.support.harness.browser import chart, watched_page
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.nginx import Nginx
from tests.support.harness.replica import Replica

pytestmark = pytest.mark.slow
PATIENCE_MS = 180_000


@pytest.fixture
def team(servers, tmp_path):
    """The proxy, its replicas, the first key, and the command, with one machine in the pool."""
    with ExitStack() as stack:
        proxy = stack.enter_context(closing(Nginx(tmp_path / "nginx")))
        variables = servers.variables(tmp_path) | {"FLASH_PUBLIC_URL": proxy.url}
        replicas = [stack.enter_context(Replica(tmp_path, name, **variables)) for name in ("first", "second")]
        proxy.start(replicas)
        (key,) = re.findall(r"flash_[\w-]{43}", "".join(replica.output for replica in replicas))
        access = {"FLASH_API_KEY": key, "SSL_CERT_FILE": str(proxy.certificate), "HF_HUB_OFFLINE": "1"}
        member = Flash(tmp_path / "member", **access).start("worker", "join", proxy.url, "--allow-no-isolation")
        stack.callback(kill_workers, tmp_path / "member")
        stack.callback(member.communicate)
        stack.callback(member.terminate)
        yield proxy, replicas, key, Flash(tmp_path / "user", FLASH_API_URL=proxy.url, **access)


def assert_steps_go_on(page):
    steps = page.locator(".tile .value").first
    expect(steps).not_to_have_text(steps.text_content(), timeout=PATIENCE_MS)
    expect(page.locator("#outage")).to_be_empty()


def restart(replica):
    """nginx passes a replica over for 2 s after it has failed, so this waits for the page's next request there."""
    logged = len(replica.start().wait().output)
    wait_until(lambda: '"path": "/v1/deployments' in replica.output[logged:])


def assert_answers(page, question):
    before = page.locator(".transcript [data-role=assistant]").count()
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    expect(page.locator(".transcript [data-role=assistant]")).to_have_count(before + 1, timeout=PATIENCE_MS)
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    expect(page.locator(".chat .notice")).to_have_count(0)


def test_signing_in_following_resuming_and_chatting_go_on_when_a_replica_stops(browser, team, tiny_model, tmp_path):
    proxy, replicas, key, flash = team
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(4)])
    spec = write_spec(tmp_path, tiny_model, batch_size=2, epochs=10**5, save_every=10**9, eval_examples=0)
    run = flash.train(spec, "--background")["id"]
    with watched_page(browser, proxy.url, key, ignore_https_errors=True) as page:
        page.goto(proxy.url)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_role("link", name=run).click()
        expect(chart(page, "Loss")).to_be_visible(timeout=PATIENCE_MS)
        assert all(f'"path": "/v1/runs/{run}' in replica.output for replica in replicas)
        replicas[0].kill()
        assert_steps_go_on(page)
        replicas[0].start().wait()

        page.get_by_role("button", name="Cancel run").click()
        page.get_by_role("button", name="Cancel the run").click()
        expect(page.get_by_text("It can go on from its checkpoint")).to_be_visible(timeout=PATIENCE_MS)
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("h1 + .badge")).to_have_text("running", timeout=PATIENCE_MS)
        assert_steps_go_on(page)
        flash("runs", "cancel", run)

        flash("models", "deploy", run, "--name", "bot")
        page.get_by_role("link", name="Deployments").click()
        expect(page.locator(".chat .command code")).to_have_text(f"{proxy.url}/v1/serve")
        page.get_by_label("Most tokens").fill("4")
        assert_answers(page, "With both")
        # One of the two holds the link to the machine.
        for replica in replicas:
            replica.process.terminate()
            replica.process.wait()
            assert_answers(page, "With one")
            restart(replica)

        for replica in replicas:
            replica.kill()
        expect(page.locator("#outage")).to_contain_text("The server is away")
        replicas[1].start().wait()
        expect(page.locator("#outage")).to_be_empty()
        assert_answers(page, "After an outage")

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()
        page.evaluate("history.back()")
        page.wait_for_url(f"**/runs/{run}")
        expect(page.get_by_label("API key")).to_be_visible()
    assert key not in (tmp_path / "nginx/access.log").read_text()
