"""A run that failed or was cancelled: its cause, the next step, and the Resume button."""

from playwright.sync_api import expect

from tests.support.harness.browser import PHONE, assert_fits, watched_page
from tests.support.harness.command import write_spec
from tests.support.harness.control_plane import ended
from tests.support.harness.reported_runs import ReportedRun

BROKEN_REWARD = """
import json
from flash.envs import EnvironmentSingleTurn

class Parsed(EnvironmentSingleTurn):
    dataset = [{"input": f"row {number}"} for number in range(20)]

    def score_response(self, example, response_text):
        return json.loads("not " + response_text)

def load_environment():
    return Parsed()
"""
JUDGE_IS_DOWN = """scoring failed for 8 of the last 8 answers. The latest:
Traceback (most recent call last):
  File "judged.py", line 7, in score_response
    return ask(response_text)
httpx.ConnectError: refused"""


def resume_button(page):
    return page.get_by_role("button", name="Resume", exact=True)


def test_a_reward_that_fails_in_a_library_shows_its_cause_first_and_no_resume(browser, flash, tiny_model, tmp_path):
    (tmp_path / "parsed.py").write_text(BROKEN_REWARD)
    spec = write_spec(tmp_path, tiny_model, "grpo", {"id": "parsed.py"}, max_completion_tokens=2, eval_examples=0)
    run = flash.train(spec, "--force", code=1)["id"]
    cause = "parsed.py line 9: json.decoder.JSONDecodeError: Expecting value"
    shown = flash("runs", "status", run).stdout
    assert shown.splitlines()[1].startswith(f"scoring_failed: {cause}")
    assert "Mend the reward" in shown and "resume" not in shown
    plane = flash.json("server", "status")
    with watched_page(browser, plane["url"], plane["api_key"]) as page:
        page.set_viewport_size(PHONE)
        page.goto(f"{plane['url']}/dashboard/#key={plane['api_key']}&to=/runs/{run}")
        expect(page.get_by_text(cause)).to_be_in_viewport()
        expect(page.get_by_text("Mend the reward")).to_be_in_viewport()
        expect(page.locator("main")).not_to_contain_text("resume", ignore_case=True)
        page.get_by_text("The whole error").click()
        expect(page.locator(".traceback")).to_contain_text("raw_decode")
        assert_fits(page)


def test_resume_is_offered_only_where_it_can_work(dashboard, terminal):
    page = dashboard.page
    bug = JUDGE_IS_DOWN.replace("httpx.ConnectError", "KeyError")
    endings = [
        ("scoring_failed", JUDGE_IS_DOWN, True, "It can go on from its checkpoint of step 1. Steps up to 2 are"),
        ("scoring_failed", bug, False, "train.init_from_adapter="),
        ("bad_input", "row 3 is empty", False, "start a new run"),
        ("trainer_crashed", "RuntimeError: CUDA error", True, "checkpoint of step 1"),
        ("completed", "", False, "done"),
    ]
    for reason, message, is_offered, words in endings:
        run = ReportedRun(dashboard.world).step([{"reward": 0}]).save(1, []).step([{"reward": 0}], first=2)
        run.send({"kind": "ended", "reason": reason, "message": message})
        dashboard.visit(f"/runs/{run.id}")
        expect(page.locator("h1")).to_have_text(run.id)
        expect(page.locator("main")).to_contain_text(words)
        assert resume_button(page).count() == is_offered
        shown = terminal("runs", "status", run.id).stdout
        assert words in shown and ("Go on:" in shown) == is_offered
        assert dashboard.world.user.get("/runs").json()[0]["recovery"] == dashboard.world.get(run.id)["recovery"]


def test_a_run_that_is_cancelled_before_its_first_step_resumes_from_the_beginning_and_only_once(dashboard, terminal):
    page = dashboard.page
    run = dashboard.world.start()
    dashboard.visit(f"/runs/{run}")
    page.get_by_role("button", name="Cancel run").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("It has taken no step yet")
    page.get_by_role("button", name="Cancel the run").click()
    advice = "It has no checkpoint, so resuming starts it from the beginning."
    expect(page.locator(".notice")).to_contain_text(advice)
    assert advice in terminal("runs", "status", run).stdout
    resume_button(page).dblclick()
    expect(page.locator("h1 + .badge")).to_have_text("queued")
    expect(page.locator(".notice")).to_have_count(0)
    assert len(dashboard.served.seen(f"POST /v1/runs/{run}/resume")) == 1


def test_a_refused_resume_says_why_and_a_read_key_has_no_button(dashboard):
    page = dashboard.page
    run = ReportedRun(dashboard.world).send(ended("trainer_crashed"))
    reader = dashboard.world.user.post("/keys", json={"name": "looks", "scope": "read"}).json()["key"]
    page.goto(f"{dashboard.served.url}/dashboard/#key={reader}&to=/runs/{run.id}")
    expect(page.get_by_text(f"flash runs resume {run.id}")).to_be_visible()
    assert resume_button(page).count() == 0

    def finish_it_first(route):
        dashboard.world.user.post(f"/runs/{run.id}/resume")
        run.attend()
        run.send(ended("completed"))
        route.continue_()

    dashboard.visit(f"/runs/{run.id}")
    page.route("**/resume", finish_it_first)
    resume_button(page).click()
    expect(page.locator("h1 + .badge")).to_have_text("done")
    expect(page.get_by_role("alert")).to_contain_text(f"The run was not resumed{run.id} is done")


def test_a_run_over_its_budget_can_be_resumed_once_there_is_more(dashboard):
    page = dashboard.page
    world = dashboard.world
    world.user.patch("/orgs/default", json={"monthly_budget_usd": 0.7})
    run = ReportedRun(world)
    world.wait(700, every=10, worker=run.worker)
    assert world.get(run.id)["reason"] == "over_budget"
    dashboard.visit(f"/runs/{run.id}")
    expect(page.get_by_text("once the monthly budget is raised")).to_be_visible()
    assert resume_button(page).count() == 0
    world.user.patch("/orgs/default", json={"monthly_budget_usd": 100})
    page.reload()
    resume_button(page).click()
    expect(page.locator("h1 + .badge")).to_have_text("queued")
