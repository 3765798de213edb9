"""The dashboard's Rollouts view in Chromium, and a reward's parts in its other views."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.harness.browser import watched_page
from tests.support.harness.control_plane import World, cloud, ended
from tests.support.harness.http_server import ServedWorld
from tests.support.harness.reported_runs import MARKUP, ReportedRun, episode, judged

PROMPT = [{"role": "system", "content": f"Be brief. {MARKUP}"}, {"role": "user", "content": "Say question 1"}]
# The lines that an element's text takes.
LINES = """(element) => {
  const range = new Range();
  range.selectNodeContents(element);
  return new Set([...range.getClientRects()].map((box) => Math.round(box.bottom))).size;
}"""


@pytest.fixture
def dashboard(browser, tmp_path):
    world = World(tmp_path, cloud(), shared=True)
    key = world.user.post("/keys", json={"name": "page", "scope": "read"}).json()["key"]
    with ServedWorld(world) as served, watched_page(browser, served.url, key) as page:
        page.goto(f"{served.url}/dashboard/#key={key}")
        expect(page.get_by_text("No runs yet")).to_be_visible()

        def visit(run, place="/rollouts"):
            page.goto(f"{served.url}/dashboard/#/runs/{run.id}{place}")

        yield SimpleNamespace(world=world, page=page, visit=visit)


def assert_fits_and_is_only_text(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.locator("main :is(script, img)").count() == 0


def test_parts_reasons_prompts_and_references_are_shown_as_text_and_each_part_has_a_chart(dashboard):
    page = dashboard.page
    explained = {"parts": {MARKUP: 0.25, "n" * 64: None}, "reason": f"because {MARKUP}"}
    own = [{"role": "user", "content": "Another opening"}]
    run = ReportedRun(dashboard.world).step(
        [{"loss": 1, "reward": 1, f"reward/{MARKUP}": 0.25, "reward/never_Paid": 0}]
    )
    run.save(1, [episode(1, 1, 1, prompt=PROMPT, expected="forty", **explained), episode(1, 1, 0, prompt=own)])
    verdict, cases = judged("reward", [(0, {"score": 1, **explained})] * 2)
    run.finish_with(verdict, [case.model_copy(update={"prompt": PROMPT}) for case in cases])
    page.set_viewport_size({"width": 360, "height": 700})

    dashboard.visit(run)
    expect(page.locator(".asked .text")).to_have_text([*(one["content"] for one in PROMPT), "forty"])
    expect(page.locator(".episode .reward-parts > div")).to_have_text([f"{MARKUP}0.25", "n" * 64 + "\N{EN DASH}"])
    expect(page.get_by_label("Episode 1").get_by_text(explained["reason"])).to_be_visible()
    page.get_by_text("Its own prompt").click()
    expect(page.get_by_label("Episode 2").get_by_text("Another opening")).to_be_visible()
    assert_fits_and_is_only_text(page)

    dashboard.visit(run, "/verdict")
    case = page.locator(".case").first
    expect(case.locator(".reward-details")).to_contain_text(explained["reason"])
    case.get_by_text("Prompt", exact=True).click()
    expect(case.get_by_text("Say question 1")).to_be_visible()
    assert_fits_and_is_only_text(page)

    dashboard.visit(run, "")
    expect(page.locator("figure h3")).to_have_text(["Reward", f"reward/{MARKUP}", "reward/never_Paid", "Loss"])
    assert_fits_and_is_only_text(page)


@pytest.mark.parametrize("stored", [0, 2])
def test_a_step_that_is_not_stored_yet_appears_when_it_is(dashboard, stored):
    page = dashboard.page
    run = ReportedRun(dashboard.world).step([{"reward": 1}] * 2)
    if stored:
        run.save(stored, [episode(stored, 1, 1)])
    dashboard.visit(run, "/rollouts?step=3")
    expect(page.get_by_text("Step 3 is not stored yet" if stored else "No rollouts yet")).to_be_visible()
    run.step([{"reward": 1}] * 2, first=3).save(4, [episode(3, 1, 1, "third"), episode(4, 1, 1, "fourth")])
    expect(page.locator(".episode .text")).to_have_text("third")


def test_a_step_that_will_never_be_stored_is_not_promised(dashboard):
    page = dashboard.page
    run = (
        ReportedRun(dashboard.world).step([{"reward": 1}]).save(1, [episode(1, 1, 1, "first")]).send(ended("bad_input"))
    )
    dashboard.visit(run, "/rollouts?step=3")
    expect(page.locator(".empty")).to_contain_text("only up to step 1")
    page.get_by_role("button", name="Show the latest").click()
    expect(page.locator(".episode .text")).to_have_text("first")
    assert "step=3" not in page.url


def test_reasoning_and_tool_calls_are_in_view_and_a_long_prompt_shows_its_end(dashboard):
    page = dashboard.page
    call = {"function": {"name": "track", "arguments": {"order": 17}}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "I should look it up.", "tool_calls": [call]}
    prompt = [{"role": "user", "content": f"line {number}"} for number in range(20)]
    dashboard.visit(ReportedRun(dashboard.world).save(1, [episode(1, 1, 1, messages=[turn], prompt=prompt)]))
    for words in ("I should look it up.", 'track({"order":17})', "line 19", "16 earlier messages"):
        expect(page.get_by_text(words)).to_be_visible()
    expect(page.get_by_text("line 0")).to_be_hidden()


def test_a_group_that_all_crashed_says_so(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world).save(1, [episode(1, 1, 0, error="ValueError", advantages=[0])] * 2)
    dashboard.visit(run)
    expect(page.locator(".browser .notice")).to_have_text("No signal: every answer crashed the scorer")
    expect(page.locator("main")).not_to_contain_text("alike")


def test_opd_episodes_are_sorted_by_their_distance_from_the_teacher(dashboard):
    page = dashboard.page
    cut_off = {"turns": [{"tokens": [1], "cut_off": True}]}
    entries = [episode(1, 1, None, kl=2.0), episode(1, 1, None), episode(1, 1, None, kl=-0.5)]
    entries += [episode(1, 1, None, kl=1.5), episode(1, 2, 1, kl=3.0, **cut_off)]
    dashboard.visit(ReportedRun(dashboard.world, "opd", teacher_model="Qwen/Qwen3-4B").save(1, entries))
    expect(page.locator(".episode header .muted")).to_have_text(["#3", "#4", "#1", "#2"])
    expect(page.locator(".groups small")).to_have_text(["KL 1", "KL 3 · reward 1 · no signal"])
    page.get_by_role("button", name="question 2").click()
    expect(page.locator(".episode")).to_contain_text("cut off, so not distilled")


@pytest.mark.parametrize("width", [1280, 360])
def test_per_turn_credit_breaks_no_word_and_hides_no_number(dashboard, width):
    page = dashboard.page
    turns = {"messages": [{"role": "assistant", "content": "yes"}] * 2, "turn_rewards": [-0.00123, 0.456]}
    turns |= {"turns": [{"tokens": [7] * 100, "cut_off": True}] * 2, "advantages": [-0.00123, 0.456]}
    run = ReportedRun(dashboard.world).save(1, [episode(1, 1, 1, **turns)] * 8)
    page.set_viewport_size({"width": width, "height": 900})
    dashboard.visit(run)
    card = page.get_by_label("Episode 1")
    expect(card).to_contain_text("advantage +0.456")
    assert [one.evaluate(LINES) for one in card.locator(".speaker > :first-child, .turn-notes > *").all()] == [1] * 10
    assert card.evaluate("(GPU) => card.scrollWidth <= card.clientWidth")
