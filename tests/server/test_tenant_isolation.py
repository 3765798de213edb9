"""What one organisation sends does not stall or break the server for the others."""

import random
import string

import anyio
import httpx
import pytest

from flash.core.events import LONGEST_TEXT
from flash.server.api import concurrency_limit
from flash.server.api.routers import events
from flash.server.artifacts import references
from flash.spec.validation import MOST_PROBLEMS
from tests.support.harness.control_plane import SPEC, World, report, tar_gz
from tests.support.harness.populated_server import digest_of
from tests.support.harness.storage_backends import sqlite_only


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path, shared=True)


def at_once(owner):
    """Its requests share an event loop and threads, as a server's do."""
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(owner.app), base_url="http://plane/v1", headers=owner.user.headers
    )


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


@sqlite_only
def test_slow_uploads_leave_the_threads_to_others(world):
    acme = world.tenant("acme")
    begun = []
    statuses = []

    async def main():
        anyio.to_thread.current_default_thread_limiter().total_tokens = concurrency_limit.AT_ONCE
        go_on = anyio.Event()

        async def slowly():
            begun.append(1)
            await go_on.wait()
            yield b"slow"

        async def upload():
            statuses.append((await at_once(acme).put(f"/artifacts/{digest_of(b'slow')}", content=slowly())).status_code)

        async with anyio.create_task_group() as tasks:
            for _ in range(2 * concurrency_limit.AT_ONCE):
                tasks.start_soon(upload)
            try:
                await until(lambda: len(begun) >= concurrency_limit.AT_ONCE)
                with anyio.fail_after(60):
                    assert (await at_once(world).put(f"/artifacts/{digest_of(b'a')}", content=b"a")).is_success
                    assert (await at_once(acme).get("/runs")).is_success
                assert len(begun) == concurrency_limit.AT_ONCE
            finally:
                go_on.set()

    anyio.run(main)
    assert statuses == [204] * 2 * concurrency_limit.AT_ONCE


@sqlite_only
def test_an_organisation_has_a_limit_of_open_streams(world, monkeypatch):
    monkeypatch.setattr(events, "MOST_STREAMS", 2)
    acme = world.tenant("acme")
    route, other = (f"/runs/{one.submit().json()['id']}" for one in (acme, world))
    world.user.post(f"{other}/cancel")

    async def main():
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(at_once(acme).get, f"{route}/events")
            await until(lambda: world.app.state.streams["acme"] == 2)
            with anyio.fail_after(60):
                assert "limit of 2 open streams" in (await at_once(acme).get(f"{route}/events")).json()["detail"]
            assert (await at_once(acme).get(f"{route}/events?follow=false")).is_success
            assert (await at_once(world).get(f"{other}/events")).is_success
            await at_once(acme).post(f"{route}/cancel")

    anyio.run(main)
    assert "event: end" in acme.user.get(f"{route}/events").text


def test_a_spec_that_would_cost_too_much_to_check_or_keep_is_refused(world):
    def refusal(secrets=None, **changes):
        body = {"spec": SPEC | changes, "package": world.package, "runtime_secrets": secrets}
        answer = world.user.post("/runs", json=body)
        assert answer.status_code in (413, 422)
        return answer.json()["detail"]

    def environment(**keys):
        return {"environment": {"id": "sums", **keys}}

    world.push(tar_gz({"environment.py": b""}))
    name = "".join(random.Random(0).choices(string.ascii_letters, k=3500))  # Too long for an index of PostgreSQL's.
    assert "not a variable's name" in refusal({name: "value"}, **environment(secrets=[name]))
    assert "4,096 characters" in refusal(train={"init_from_adapter": "run-00000000/step-" + "1" * 5000})
    assert "pip: is over its limit of 4,096 characters" in refusal(**environment(pip=["://" + ":" * 20_000]))
    assert "pip: is over its limit of 1,000 entries" in refusal(**environment(pip=["a"] * 1001))
    assert "type: is over its limit of 100 entries" in refusal(gpu={"type": ["H100"] * 101})
    assert refusal(**{f"seeds{n}": 1 for n in range(5000)}).count("unknown key") == MOST_PROBLEMS
    assert "spec: it is over its limit of 256 KiB" in refusal(**environment(params={"a": "x" * 2**18}))
    many = dict.fromkeys("ABCDE", "x" * 60_000)
    assert "runtime_secrets: it is over its limit" in refusal(many, **environment(secrets=[*many]))


def test_a_page_of_long_lines_is_short_and_none_is_lost(world):
    run = world.submit().json()["id"]
    texts = [f"{n:02}".ljust(LONGEST_TEXT, "x") for n in range(20)]
    report(world.worker(), *({"kind": "log", "level": "output", "text": text} for text in texts))
    first = world.get(run, "/worker")
    second = world.get(run, f"/worker?offset={first['offset']}")
    assert (len(first["lines"]), [line["text"] for line in first["lines"] + second["lines"]]) == (17, texts)


def test_a_file_that_is_deleted_as_another_uploads_it_does_not_become_the_operators(world, monkeypatch):
    acme = world.tenant("acme")
    store = world.plane.artifacts
    digest = acme.upload(b"private")
    has = store.has
    with world.plane.sessions.begin() as session:
        references.release(session, "acme", [references.UPLOADS], world.now, only=[digest])

    def has_and_then_loses(digest):
        found = has(digest)
        references.collect(world.plane, 10)
        return found

    monkeypatch.setattr(store, "has", has_and_then_loses)
    acme.upload(b"private")
    assert [one.user.get(f"/artifacts/{digest}").status_code for one in (acme, world)] == [200, 404]
