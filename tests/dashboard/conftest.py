from types import SimpleNamespace

import pytest

from tests.support.harness.browser import chromium, watched_page
from tests.support.harness.control_plane import World, cloud
from tests.support.harness.http_server import Command, ServedWorld
from tests.support.harness.reported_runs import MARKUP


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def dashboard(browser, tmp_path):
    world = World(tmp_path, cloud(), shared=True)
    key = world.user.post("/keys", json={"name": MARKUP, "scope": "write"}).json()
    with ServedWorld(world) as served, watched_page(browser, served.url, key["key"]) as page:

        def visit(place):
            page.goto(f"{served.url}/dashboard/#key={key['key']}&to={place}")

        yield SimpleNamespace(world=world, served=served, page=page, key=key, visit=visit)


@pytest.fixture
def terminal(dashboard, capsys, monkeypatch, tmp_path):
    """The command, on the dashboard's server."""
    monkeypatch.setenv("FLASH_DATA_DIR", str(tmp_path / "user"))
    monkeypatch.setenv("FLASH_API_URL", dashboard.served.url)
    monkeypatch.setenv("FLASH_API_KEY", dashboard.key["key"])
    return Command(capsys, monkeypatch)
