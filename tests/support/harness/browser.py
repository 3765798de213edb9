"""Headless Chromium, and a page on which any error, refused script or request to another host fails the test."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_AS_USERS_HAVE_IT = ["--disable-back-forward-cache"]
_SPILLING = """[...document.querySelectorAll("td, .notice, .tile, .choices, #top nav, .row")]
    .filter((box) => box.scrollWidth > box.clientWidth + 1 && box.clientWidth)
    .map((box) => box.textContent)"""
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=40_000)  # A run has to start, on cores that other tests share.


@contextmanager
def chromium():
    """From PATH, or Playwright's own. Its absence skips the test, except in CI."""
    with sync_playwright() as playwright:
        program = next(filter(None, map(shutil.which, _NAMES)), playwright.chromium.executable_path)
        if not Path(program).exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium: run `make tools`")
        with playwright.chromium.launch(executable_path=program, ignore_default_args=_AS_USERS_HAVE_IT) as browser:
            yield browser


@contextmanager
def watched_page(browser, plane_url, key, **options):
    faults = []

    def note_request(request):
        sent = urlsplit(request.url)._replace(fragment="").geturl()
        if not sent.startswith(f"{plane_url}/") or key in sent:
            faults.append(f"asked for {sent}")

    def note_message(message):
        # Chromium also reports each refusal by the server, which the page deals with.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 900}, **options) as context:
        context.set_default_timeout(40_000)
        context.on("request", note_request)
        context.on("console", note_message)
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("dialog", lambda dialog: (faults.append("a script ran"), dialog.dismiss()))
        yield context.new_page()
    assert faults == []


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator(".tabs [aria-current]")).to_have_text(name)


def assert_only_text(page):
    assert page.locator("body :is(script, b:text-is('no'), i:not(.swatch), img:not([src='icon.svg']))").count() == 0


def assert_fits(page):
    """The page does not scroll sideways, and no text of a table runs into another cell or out of its card."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.evaluate(_SPILLING) == []
