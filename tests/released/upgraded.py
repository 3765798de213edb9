"""Opens what the released commit stored, with today's code."""

import base64
import gzip
import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import httpx

from flash.common.settings import Settings
from flash.server.api.app import create_app
from flash.server.reconciler.loop import Reconciler
from flash.server.startup.open_plane import open_plane
from tests.support.harness.control_plane import World, cloud

FIXTURES = Path(__file__).parent / "fixtures"


def read_fixture(name):
    return SimpleNamespace(**json.loads(gzip.decompress((FIXTURES / f"{name}.json.gz").read_bytes())))


class Upgraded(World):
    """A server on stored state. Its clock stands at `now`, and its only provider is a fake cloud."""

    def __init__(self, folder, now, key="key", **settings):
        self.folder = folder
        self.now = datetime.fromisoformat(now)
        self.machines = cloud()
        settings = Settings(data_dir=folder, public_url=None, **settings)
        self.plane = replace(
            open_plane(settings, "http://plane", key, shared=bool(settings.database_url)),
            clock=lambda: self.now,
            hf_token=None,
            providers={self.machines.name: self.machines},
            transport=httpx.MockTransport(self._answer),
        )
        self.app = create_app(self.plane)
        self.tick = Reconciler(self.plane).tick
        self.user = self.client(key)


def upgraded_in_flight(folder, record):
    """From the fixture `in_flight`, opened as the embedded server opens a data folder."""
    with closing(sqlite3.connect(folder / "flash.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.executescript("\n".join(record.sql))
    for name, content in record.files.items():
        file = folder / "artifacts" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(base64.b64decode(content))
    (folder / "secret.key").write_text(record.secret_key)
    return Upgraded(folder, record.now)


def changes(new, old, place=""):
    """Each field of an old answer that the new one lacks or has otherwise. The new one may have more fields."""
    if isinstance(new, dict) and isinstance(old, dict):
        for key in old:
            yield from changes(new.get(key, "(gone)"), old[key], f"{place} {key}")
    elif isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        for number, pair in enumerate(zip(new, old, strict=True)):
            yield from changes(*pair, f"{place} {number}")
    elif new != old:
        yield f"{place}: {old!r} is now {new!r}"
