import pytest

from tests.support.harness.http_server import Command, ServedWorld


@pytest.fixture
def world_command(world, tmp_path, capsys, monkeypatch):
    """The command, in this process, against the `world` of the test's module."""
    with ServedWorld(world) as served:
        for name, value in {"API_URL": served.url, "API_KEY": "key", "DATA_DIR": str(tmp_path / "user")}.items():
            monkeypatch.setenv(f"FLASH_{name}", value)
        yield Command(capsys, monkeypatch)
