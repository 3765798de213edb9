"""The dashboard in Chromium: with a real run, and with staged ones for what is rare."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.browser import chromium, watched_page
from tests.command import write_spec
from tests.plane import World, cloud, ended, tar_gz
from tests.served import Served
from tests.staged import BEST_EARLIER, FALLING, JUDGE_DOWN, MARKUP, MISHAPS, RISING, Staged, episode

SCRIPT = "m <script>alert(1)</script>"
ANSWERS = [SCRIPT, "<b>no</b>", "<i>no</i>"]  # Untrained, the tiny model prefers a "<" to an "m".
# It scores the held-out cases and six steps, and then waits for the test.
ENVIRONMENT = """
import itertools, pathlib, time
from flash.envs import EnvironmentSingleTurn

class Tags(EnvironmentSingleTurn):
    dataset = [{{"input": f"<i>row {{number}}</i>"}} for number in range(80)]
    scored = itertools.count()

    def score_response(self, example, response_text):
        if next(self.scored) >= 12 + 6 * 16:
            while not pathlib.Path({gate!r}).exists():
                time.sleep(0.05)
        return float("script" in response_text)

def load_environment():
    return Tags()
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def stage(browser, tmp_path):
    world = World(tmp_path, cloud(), shared=True)
    key = world.user.post("/keys", json={"name": MARKUP, "scope": "write"}).json()
    with Served(world) as served, watched_page(browser, served.url, key["key"]) as page:

        def visit(place):
            page.goto(f"{served.url}/dashboard/#key={key['key']}&to={place}")

        yield SimpleNamespace(world=world, served=served, page=page, key=key, visit=visit)


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator(".tabs [aria-current]")).to_have_text(name)


def assert_only_text(page):
    assert page.locator("body :is(script, b:text-is('no'), i:not(.swatch), img:not([src='icon.svg']))").count() == 0


def test_it_follows_a_real_run_to_its_verdict_and_chats_with_it(browser, flash, tiny_model, tmp_path):
    (tmp_path / "tags.py").write_text(ENVIRONMENT.format(gate=str(gate := tmp_path / "go on")))
    settings = {"max_steps": 16, "prompts_per_step": 2, "save_every": 4, "learning_rate": 3e-3, "eval_examples": 12}
    settings |= {"max_completion_tokens": 32, "structured_outputs": {"choice": ANSWERS}}
    environment = {"id": "tags.py", "system": "Pick.", "timeout_seconds": 300}
    spec = write_spec(tmp_path, tiny_model, "grpo", environment, **settings)
    run = flash.train(spec, "--background", "--force")["id"]
    plane = flash.json("server", "status")
    with watched_page(browser, plane["url"], plane["api_key"]) as page:
        page.goto(flash.json("dashboard", "--link")["url"])
        page.get_by_role("link", name=run).click()
        assert page.url == f"{plane['url']}/dashboard/#/runs/{run}"
        expect(chart(page, "Reward").locator("output")).to_contain_text("step 6")
        expect(page.locator("h1 + .badge")).to_have_text("running")

        tab(page, "Rollouts")
        expect(page.get_by_label("Step", exact=True)).to_have_value("4")
        page.get_by_label("Step", exact=True).fill("1")
        page.keyboard.press("Enter")
        sampled = flash.json("runs", "samples", run, "--step", 1)
        row = max(sampled, key=lambda one: one["reward"])["row"]
        stored = [one for one in sampled if one["row"] == row]
        page.get_by_role("group", name="Groups").get_by_role("button", name=stored[0]["input"]).click()
        mean = sum(one["reward"] for one in stored) / 8
        assert 0 < mean < 1 and [one["advantages"] for one in stored] == [[one["reward"] - mean] for one in stored]
        best = page.locator(".episode").first
        expect(best.locator("header")).to_contain_text(f"reward 1advantage +{1 - mean:.3g}")
        expect(best.locator(".text")).to_have_text(SCRIPT)
        assert page.locator(".episode").count() == 8
        assert_only_text(page)

        tab(page, "Verdict")
        expect(page.get_by_text("No verdict yet")).to_be_visible()
        gate.touch()
        expect(page.locator(".verdict h2")).to_have_text("Better")
        expect(page.locator(".case .sides .text").nth(1)).to_have_text(SCRIPT)
        better = flash.json("runs", "samples", run, "--cases", "better")
        expect(page.get_by_role("button", pressed=True)).to_have_text(f"Better {len(better)}")
        assert_only_text(page)
        tab(page, "Log")
        expect(page.locator(".log")).to_contain_text("Run done")
        tab(page, "Details")
        expect(page.get_by_role("region", name="Checkpoints")).to_contain_text(f"{run}/step-16 final")

        flash("models", "deploy", run)
        page.get_by_role("link", name="Deployments").click()
        expect(page.get_by_label("System prompt")).to_have_value("Pick.")
        page.get_by_label("Message").fill(better[0]["input"])
        page.keyboard.press("Enter")
        expect(page.locator(".transcript .text")).to_have_text([better[0]["input"], SCRIPT])
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert_only_text(page)
        flash("models", "undeploy", run)
        expect(page.get_by_text("Nothing is deployed")).to_be_visible()
    assert plane["api_key"] not in (flash.data_dir / "server.log").read_text()


def test_signing_in_a_second_tab_an_outage_and_a_revoked_key(stage):
    page = stage.page
    page.goto(stage.served.url)
    for key in ("wrong", stage.key["key"]):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text("The plane refused the key" if key == "wrong" else "No runs yet")).to_be_visible()
    (second := page.context.new_page()).goto(f"{stage.served.url}/dashboard/#/runs/run-00000000")
    expect(second.get_by_role("alert")).to_contain_text("There is no run run-00000000")
    second.close()

    run = Staged(stage.world)
    stage.visit(f"/runs/{run.id}")
    expect(page.get_by_text("No steps yet")).to_be_visible()
    stage.served.spoil(f"GET /v1/runs/{run.id}", 502)
    expect(page.get_by_role("status").first).to_contain_text("keeps trying")
    run.step([{"reward": 0.5}])
    expect(chart(page, "Reward")).to_be_visible()
    expect(page.locator("#outage")).to_be_empty()
    stage.world.user.delete(f"/keys/{stage.key['id']}")
    expect(page.get_by_text("The plane refused the key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_live_curves_keep_a_spike_as_they_thin_and_forget_what_a_lost_attempt_took(stage):
    page, run = stage.page, Staged(stage.world, "sft")
    run.step({"loss": 99 if step == 3 else 1} for step in range(1, 401)).save(400, [])
    stage.visit(f"/runs/{run.id}")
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
    expect(page.get_by_text(f"flash runs resume {run.id}")).to_be_visible()


def test_a_long_run_opens_as_a_sketch_and_then_shows_its_spike(stage):
    page, run, held = stage.page, Staged(stage.world, "sft"), []
    run.step([{"loss": 1}, {"loss": 97}]).step([{"loss": 2}], first=16_000).finish("loss", [(2, 1), (3, 1)])
    page.route(re.compile(r"/curves$"), lambda route: held.append(route))
    with page.expect_request(re.compile(r"/curves$")):
        stage.visit(f"/runs/{run.id}")
    expect(page.get_by_text("This is one step in 32")).to_be_visible()
    expect(chart(page, "Loss").locator("output")).to_have_text("2step 16,000")
    held[0].continue_()
    expect(page.get_by_text("Each point is the mean of 32 steps")).to_be_visible()
    chart(page, "Loss").get_by_role("img").press("Home")
    expect(chart(page, "Loss").locator("output")).to_have_text("491 to 97 from step 1")


def test_every_view_keeps_text_as_text_and_fits_a_phone(stage):
    page, call = stage.page, {"function": {"name": MARKUP, "arguments": {"word": "x" * 300}}}
    turns = [{"role": "assistant", "content": "", "reasoning_content": MARKUP, "tool_calls": [call]}]
    turns += [{"role": "tool", "content": MARKUP}]
    one = Staged(stage.world, project=MARKUP, stop_sequences=[MARKUP]).step([{"reward": 0, MARKUP: 1}, {"reward": 1}])
    one.save(2, [episode(2, 1, 1, messages=turns), episode(2, 1, 0), episode(2, 1, None, error=MARKUP)])
    warned = {"kind": "warned", "code": "no_signal", "step": 2, "text": MARKUP, "keys": ["train.group_size"]}
    one.send(warned, {"kind": "tracked", "url": (tracked := f"{stage.served.url}/wandb")})
    one.finish("loss", [(2, 1), (2, 3), (3, 1)])
    two = Staged(stage.world).step([{"reward": 0.5}]).send({"kind": "ended", "reason": "bad_input", "message": MARKUP})
    page.set_viewport_size({"width": 360, "height": 700})
    stage.visit("/")
    for run in (one, two):
        page.get_by_label(f"Compare {run.id}").press("Space")
    page.get_by_role("button", name="Compare 2 runs").click()
    expect(page.locator(".legend span")).to_have_text([f"{one.id}1", f"{two.id}0.5"])
    expect(page.get_by_role("region", name="Differences")).to_contain_text("train.stop_sequences")

    stage.visit(f"/runs/{one.id}")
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
        stage.visit(place)
        expect(page.locator("main")).to_contain_text(words)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert_only_text(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, place

    light = page.evaluate(ground := "getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Switch to the dark theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Switch to the light theme")).to_be_visible()
    assert page.evaluate(ground) != light
    page.get_by_role("button", name="Switch to the light theme").click()
    page.emulate_media(color_scheme="dark")
    expect(page.get_by_role("button", name="Switch to the light theme")).to_be_visible()


def test_caveats_stand_beside_the_result_in_every_view(stage):
    page = stage.page
    fallen = Staged(stage.world).finish("exact", RISING, suites={MARKUP: FALLING, "style": JUDGE_DOWN})
    unscored = Staged(stage.world).finish("exact", JUDGE_DOWN)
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
            stage.visit(place)
            result = page.locator(selector, has_text=label)
            expect(result).to_have_class(re.compile("warn" if run is fallen else "good"))
            if place != "/":
                expect(page.locator(".caveats")).to_contain_text(caveats[run])
            assert_only_text(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, place
    stage.visit(f"/runs/{fallen.id}/verdict")
    page.get_by_role("button", name="Suite style: better (12 unscored)").click()
    expect(page.locator(".verdict .caveats")).to_contain_text(caveats[unscored])


def test_cases_and_episodes_say_what_befell_them_and_a_missing_verdict_why(stage):
    page = stage.page
    run = Staged(stage.world).step([{"reward": 0.5, "reward_crashes": 3}])
    run.save(1, [episode(1, 1, 0, error="ValueError"), episode(1, 1, None, error="timed out")]).finish("exact", MISHAPS)
    stage.visit(f"/runs/{run.id}")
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
    without = Staged(stage.world).send(warned, ended("completed"))
    for view in ("", "/verdict"):
        stage.visit(f"/runs/{without.id}{view}")
        expect(page.locator(".empty" if view else ".notice")).to_contain_text("The environment ran out of memory.")


def test_the_best_checkpoint_has_a_verdict_and_cases_of_its_own(stage):
    page = stage.page
    run = Staged(stage.world).save_adapter(2, best=True).finish("exact", BEST_EARLIER, best_step=2)
    stage.visit(f"/runs/{run.id}")
    page.get_by_role("link", name="Better (2 unscored)").click()
    expect(page.locator(".verdict h2")).to_have_text("Better (2 unscored)")
    expect(page.get_by_role("group", name="Cases")).to_have_text("Better 30Worse 0Same 0Unscored 2")
    page.get_by_role("button", name="Last step").click()
    expect(page.locator(".verdict h2")).to_have_text("No clear change")
    expect(page.get_by_role("group", name="Cases")).to_have_text("Better 0Worse 0Same 32")


def test_compare_ranks_only_runs_with_the_same_cases(stage):
    page, world = stage.page, stage.world
    weak = Staged(world).finish("exact", [(0, 0)] * 40)
    strong = Staged(world).finish("exact", RISING)
    world.package = world.upload(tar_gz({"train/rows.csv": b"input,output\nother,rows"}))
    changed = Staged(world).finish("exact", RISING, rows="other")
    stage.visit(f"/compare?runs={weak.id},{strong.id},{changed.id}")
    pairs = page.get_by_role("region", name="Pairs").locator("tbody tr")
    expect(pairs).to_have_text([re.compile(rf"{strong.id}{weak.id}exact, 40 cases\+1 better")])
    expect(page.locator(".notice")).to_contain_text("do not rank their runs")
    expect(page.get_by_role("region", name="Differences")).to_contain_text("data and code")
    page.get_by_label(f"Remove {changed.id}").click()
    expect(page.get_by_text("Nowhere")).to_be_visible()
    expect(page.locator(".notice")).to_have_count(0)
