"""What users wrote stays text, every view fits a phone, and Back returns to the same place."""

from playwright.sync_api import expect

from tests.support.harness.browser import PHONE, assert_fits, assert_only_text
from tests.support.harness.reported_runs import FALLING, MARKUP, RISING, ReportedRun, episode


def test_every_view_keeps_text_as_text_and_fits_a_phone(dashboard):
    page = dashboard.page
    call = {"function": {"name": MARKUP, "arguments": {"word": "x" * 300}}}
    turns = [{"role": "assistant", "content": "", "reasoning_content": MARKUP, "tool_calls": [call]}]
    turns += [{"role": "tool", "content": MARKUP}]
    one = ReportedRun(dashboard.world, project=MARKUP, stop_sequences=[MARKUP]).step(
        [{"reward": 0, MARKUP: 1}, {"reward": 1}]
    )
    one.save(2, [episode(2, 1, 1, messages=turns), episode(2, 1, 0), episode(2, 1, None, error=MARKUP)])
    warned = {"kind": "warned", "code": "no_signal", "step": 2, "text": MARKUP, "keys": ["train.group_size"]}
    tracked = f"{dashboard.served.url}/wandb"
    one.send(warned, {"kind": "tracked", "url": tracked})
    one.finish("loss", [(2, 1), (2, 3), (3, 1)])
    two = (
        ReportedRun(dashboard.world)
        .step([{"reward": 0.5}])
        .send({"kind": "ended", "reason": "bad_input", "message": MARKUP})
    )
    page.set_viewport_size({"width": 360, "height": 700})
    dashboard.visit("/")
    for run in (one, two):
        page.get_by_label(f"Compare {run.id}").press("Space")
    page.get_by_role("button", name="Compare 2 runs").click()
    expect(page.locator(".legend span")).to_have_text([f"{one.id}1", f"{two.id}0.5"])
    expect(page.get_by_role("region", name="Differences")).to_contain_text("train.stop_sequences")

    dashboard.visit(f"/runs/{one.id}")
    expect(page.get_by_role("link", name="W&B")).to_have_attribute("href", tracked)

    views = {
        "/": "2 of 5,000 steps",
        f"/runs/{one.id}": "Most groups have no signal at step 2",
        f"/runs/{one.id}/rollouts": "advantage -0.5",  # From the rewards, as for a run that stored none.
        f"/runs/{one.id}/verdict": "Better 2Worse 1Same 0",
        f"/runs/{one.id}/log": "warning: <script>",
        f"/runs/{one.id}/details": "1 \N{MULTIPLICATION SIGN} H100 SXM",
        f"/runs/{two.id}": "Bad input",
    }
    for place, words in views.items():
        dashboard.visit(place)
        expect(page.locator("main")).to_contain_text(words)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert_only_text(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, place

    ground = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(ground)
    page.get_by_role("button", name="Switch to the dark theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Switch to the light theme")).to_be_visible()
    assert page.evaluate(ground) != light
    page.get_by_role("button", name="Switch to the light theme").click()
    page.emulate_media(color_scheme="dark")
    expect(page.get_by_role("button", name="Switch to the light theme")).to_be_visible()


def test_long_names_run_into_nothing_on_a_phone(dashboard):
    page = dashboard.page
    long = "W" * 60
    run = ReportedRun(dashboard.world, project=long).step([{"reward": 1, long: 1}])
    run.finish("exact", RISING, suites={long: FALLING})
    failed = ReportedRun(dashboard.world, project=long).send(
        {"kind": "ended", "reason": "trainer_crashed", "message": long}
    )
    page.set_viewport_size(PHONE)
    views = {
        "/": ".runs",
        f"/runs/{run.id}": ".chart",
        f"/runs/{run.id}/verdict": ".case",
        f"/runs/{failed.id}/details": ".spec",
        f"/compare?runs={run.id},{failed.id}": ".legend",
    }
    for place, selector in views.items():
        dashboard.visit(place)
        expect(page.locator(selector).first).to_be_visible()
        assert_fits(page)


def test_the_log_is_shown_without_codes_for_a_terminal(dashboard, terminal):
    printed = "\x1b[1;31mred\x1b[0m \x1b]8;;file:///a\x1b\\link\x1b]8;;\x07\x1b[2K\x1b(B [31m"
    run = ReportedRun(dashboard.world).send({"kind": "log", "level": "output", "text": printed})
    dashboard.visit(f"/runs/{run.id}/log")
    expect(dashboard.page.locator(".log span").last).to_have_text("red link [31m")
    assert terminal("runs", "log", run.id).stdout.endswith(" red link [31m\n")


def test_back_to_runs_finds_the_ticks_the_older_runs_and_the_place(dashboard):
    page = dashboard.page
    for _ in range(55):
        dashboard.world.start()
    dashboard.visit("/")
    page.get_by_role("button", name="Show older runs").click()
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(55)
    rows.nth(52).get_by_role("checkbox").check()
    place = page.evaluate("scrollY")
    rows.nth(52).get_by_role("link").click()
    expect(page.locator(".tabs")).to_be_visible()
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(rows.nth(52).get_by_role("checkbox")).to_be_checked()
    assert page.evaluate("scrollY") == place > 1000
    page.get_by_role("button", name="Untick all").click()
    expect(page.get_by_role("button", name="Tick runs to compare")).to_be_visible()
