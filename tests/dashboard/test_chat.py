"""The chat box, with deployments that really serve."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from flash.core.prompting import PROMPTING_FILE, Prompting
from flash.serve.engines.base import Token
from tests.serve.test_serving import CALL, FUNCTION, write_talker
from tests.support.harness.browser import watched_page
from tests.support.harness.checkpoints import write_adapter
from tests.support.harness.deployment import HELLO, Site, saying

TOOL = {"type": "function", "function": FUNCTION}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    model = write_talker(tmp_path_factory.mktemp("talker"))
    adapter = write_adapter(model, tmp_path_factory.mktemp("adapter"))
    with Site(tmp_path_factory.mktemp("site"), model) as site:
        environments = ({"dataset": "rows.csv", "system": system} for system in ("Be old.", "Be new."))
        site.old, site.new = (site.trained(adapter, environment=one) for one in environments)
        (adapter / PROMPTING_FILE).write_text(Prompting(system="From the rows.", tools=[TOOL]).model_dump_json())
        site.with_tools = site.trained(adapter, environment={"dataset": "rows.csv", "system": "From the spec."})
        site.deploy(site.old, name="another")
        yield site


@pytest.fixture
def chat(browser, site):
    """With `bot`, whose answers begin with "A" and then wait for `go_on`."""
    key = site.world.user.post("/keys", json={"name": "chat"}).json()["key"]
    go_on = threading.Event()

    async def halting(generation):
        yield [Token(token) for token in site.renderer.tokenizer.encode("A", add_special_tokens=False)]
        while not go_on.is_set():
            await asyncio.sleep(0.02)
        async for tokens in saying(site.renderer, "men")(generation):
            yield tokens

    def move_to(run):
        site.backend.script = None  # The probe needs the model itself.
        assert site.deploy(run, name="bot").state == "ready"
        site.backend.script = halting

    move_to(site.old)
    with watched_page(browser, site.url, key) as page:
        page.goto(f"{site.url}/dashboard/#key={key}&to=/deployments?chat=bot")

        def send(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")

        def last_prompt():
            return site.renderer.tokenizer.decode(site.backend.asked[-1].prompt.tokens)

        texts = page.locator(".transcript .text")
        yield SimpleNamespace(page=page, send=send, go_on=go_on, texts=texts, last_prompt=last_prompt, move_to=move_to)
    go_on.set()


def test_a_conversation_outlasts_its_deployment_and_no_other_takes_its_place(site, chat):
    page = chat.page
    chat.send("Hi")
    expect(chat.texts).to_have_text(["Hi", "A"])
    site.world.user.delete("/deployments/bot")
    expect(page.get_by_text("bot is no longer deployed")).to_be_visible()
    chat.go_on.set()
    expect(chat.texts).to_have_text(["Hi", "Amen"])
    page.get_by_role("button", name="Chat", exact=True).click()
    expect(page.get_by_role("heading", name="Chat with another")).to_be_visible()
    page.get_by_role("button", name="bot").click()
    expect(chat.texts).to_have_text(["Hi", "Amen"])
    page.reload()
    expect(page.get_by_text("bot is not deployed")).to_be_visible()
    expect(page.locator(".chat")).to_have_count(0)


def test_a_moved_name_brings_its_system_prompt_unless_the_user_wrote_one(site, chat):
    page = chat.page
    chat.go_on.set()
    chat.send("Hi")
    expect(chat.texts).to_have_text(["Hi", "Amen"])
    assert "Be old." in chat.last_prompt()
    chat.move_to(site.new)
    expect(page.get_by_text(f"bot has moved to {site.new}/step-1")).to_be_visible()
    page.get_by_role("button", name="Clear").click()
    chat.send("Again")
    expect(chat.texts).to_have_text(["Again", "Amen"])
    assert "Be new." in chat.last_prompt() and "Be old." not in chat.last_prompt()

    page.get_by_label("System prompt").fill("Be mine.")
    chat.move_to(site.old)
    chat.send("Once more")
    expect(chat.texts).to_have_text(["Again", "Amen", "Once more", "Amen"])
    assert "Be mine." in chat.last_prompt()


def test_it_has_the_system_prompt_and_the_tools_of_training(site, chat):
    chat.move_to(site.with_tools)
    site.backend.script = saying(site.renderer, CALL)
    chat.send("Hello")
    expect(chat.texts.last).to_contain_text("forecast")
    wanted = site.renderer.prompt([{"role": "system", "content": "From the rows."}, *HELLO], [TOOL])
    assert chat.last_prompt() == site.renderer.tokenizer.decode(wanted)
    expect(chat.page.get_by_role("button", name="Stop")).to_be_hidden()
    chat.send("And then?")
    expect(chat.page.locator(".transcript .call")).to_have_count(2)
    assert '"days": 2' in chat.last_prompt()


def test_a_question_that_fails_while_the_next_is_typed_can_be_sent_again(chat):
    page = chat.page
    held = []
    page.route("**/chat/completions", lambda route: route.continue_() if held else held.append(route))
    with page.expect_request("**/chat/completions"):
        chat.send("First")
    page.get_by_label("Message").fill("Second")
    held[0].abort()
    expect(page.locator(".transcript")).to_contain_text("not answered")
    chat.go_on.set()
    page.get_by_role("button", name="Send again").click()
    expect(chat.texts).to_have_text(["First", "Amen"])
    expect(page.get_by_label("Message")).to_have_value("Second")
    assert chat.last_prompt().count("First") == 1


def test_a_double_click_sends_once_and_stop_works_whatever_the_settings_hold(site, chat):
    page = chat.page
    page.get_by_label("Message").fill("Hi")
    before = len(site.backend.asked)
    page.get_by_role("button", name="Send").dblclick()
    expect(chat.texts).to_have_text(["Hi", "A"])
    expect(page.locator(".transcript")).not_to_contain_text("stopped")
    assert len(site.backend.asked) == before + 1
    page.get_by_label("Most tokens").fill("")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".transcript")).to_contain_text("stopped")
    site.until(lambda: not site.backend.open)
