"""What a program can count on: one error shape, pages, the event stream, repeated submissions, and stated limits."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient

from flash.common.settings import Settings
from flash.core.errors import TooFastError
from flash.core.events import LONGEST_TEXT, MOST_JSON_BYTES
from flash.server.api import pagination
from flash.server.api.app import create_app
from flash.server.api.rate_limit import RateLimiter
from flash.server.runs import reports
from tests.support.harness.control_plane import SPEC, World, ended, report, stepped

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def world(tmp_path, backend):
    return World(tmp_path)


def submit(world, key, **changes):
    body = {"spec": SPEC | changes, "package": world.package}
    return world.user.post("/runs", json=body, headers={"Idempotency-Key": key})


def events(world, run, headers=None, **query):
    text = world.user.get(f"/runs/{run}/events", params=query, headers=headers).text
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: ")]


def test_every_refusal_has_one_shape_and_names_its_cause(world):
    def post(content, headers=JSON):
        return world.user.post("/runs", content=content, headers=headers)

    def endless():
        yield from [b" " * 2**20] * 5

    answers = [
        (world.user.get("/nothing"), 404, "not_found", "no route GET /v1/nothing"),
        (world.user.put("/runs"), 405, "method_not_allowed", "no route PUT"),
        (world.client("").post("/runs", content=b"{"), 401, "unauthorized", "API key"),
        (post(b"{"), 422, "invalid", "not JSON"),
        (post(b"{}", {}), 422, "invalid", "Content-Type"),
        (post(b'{"spec": {"model": "\\ud800"}}'), 422, "invalid", "not JSON"),
        (post(b'{"spec": {"seed": NaN}}'), 422, "invalid", "not JSON"),
        (post(b"[" * 65 + b"]" * 65), 422, "invalid", "limit of 64 levels"),
        (post(b"[" * 100_000), 422, "invalid", "limit of 64 levels"),
        (post(b" " * (MOST_JSON_BYTES + 1)), 413, "too_large", "4 MiB"),
        (post(endless()), 413, "too_large", "4 MiB"),
        (world.user.get("/runs/a%00b"), 404, "not_found", "no run"),
        (world.user.get("/runs?cursor=abc"), 422, "invalid", "cursor"),
        (TestClient(create_app(world.plane, ["localhost"])).get("/v1/health"), 400, "bad_request", "Host"),
    ]
    for answer, status, code, cause in answers:
        assert (answer.status_code, answer.json()["code"], set(answer.json())) == (status, code, {"code", "detail"})
        assert cause in answer.json()["detail"]


def test_a_fault_of_the_server_shows_only_where_to_look(world, caplog):
    world.machines.offers = lambda _: 1 / 0
    answer = world.submit()
    assert (answer.status_code, answer.json()["code"]) == (500, "internal")
    assert answer.headers["x-request-id"] in answer.json()["detail"] and "division" not in answer.text
    assert caplog.records[-1].fields == {"request": answer.headers["x-request-id"]}


def test_pages_give_each_run_once_while_more_arrive_and_no_limit_gives_all(world, monkeypatch):
    runs = []
    for number in range(7):
        world.now += timedelta(seconds=number % 2)  # Some have the same time.
        runs.append(world.submit().json()["id"])
    monkeypatch.setattr(pagination, "BATCH", 2)
    whole = [run["id"] for run in world.user.get("/runs").json()]
    page = world.user.get("/runs?limit=3&state=queued")
    paged = []
    while paged.extend(run["id"] for run in page.json()) or "next" in page.links:
        world.now += timedelta(seconds=1)
        world.submit()
        page = world.user.get(page.url.join(page.links["next"]["url"]))
    assert (paged, sorted(whole), whole[-1]) == (whole, sorted(runs), runs[0])


def test_events_come_in_order_and_resume_from_any_cursor(world):
    run = world.submit().json()["id"]
    worker = world.worker()
    report(worker, {"kind": "log", "text": "two\n\ndata: lines\x00"}, stepped(1), world.saved(1))
    assert events(world, run, follow=False)[-1]["kind"] == "checkpoint"
    report(worker, ended("completed"), first=3)
    whole = events(world, run)
    told = [one["data"].get("state", one["kind"]) for one in whole if one["data"].get("level") != "detail"]
    assert told == ["queued", "provisioning", "running", "log", "step", "checkpoint", "done", "done"]
    assert (whole[3]["data"]["text"], whole[-1]["kind"]) == ("two\n\ndata: lines\ufffd", "end")
    for at, one in enumerate(whole[:-1]):
        assert events(world, run, cursor=one["cursor"]) == whole[at + 1 :]
    assert events(world, run, {"Last-Event-ID": str(whole[2]["cursor"])}) == whole[3:]
    assert "\n\n\n" not in world.get(run, "/logs")["logs"] and world.get(run, "/worker")["lines"] == []


def test_an_event_is_one_line_whatever_separators_its_text_holds(world):
    run = world.submit().json()["id"]
    report(world.worker(), {"kind": "log", "text": "one\u2028two\x85three"})
    lines = world.user.get(f"/runs/{run}/events?follow=false").text.split("\n")
    last = [line for line in lines if line.startswith("data: ")][-1]
    assert json.loads(last.removeprefix("data: "))["data"]["text"] == "one\u2028two\x85three"


def test_a_repeated_submission_returns_the_first_run_also_when_they_race(world):
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: submit(world, "build-7"), range(6)))
    assert {(one.status_code, one.json()["id"]) for one in answers} == {(201, world.user.get("/runs").json()[0]["id"])}
    assert sum("idempotent-replayed" in one.headers for one in answers) == 5
    assert submit(world, "build-7", seed=1).status_code == 409
    assert submit(world.tenant("acme"), "build-7").json()["id"] != answers[0].json()["id"]
    assert len(world.user.get("/runs").json()) == 1


def test_a_dry_run_is_checked_and_not_stored(world):
    body = {"spec": SPEC | {"project": "new"}, "package": world.package, "dry_run": True}
    assert world.user.post("/runs", json=body).json()["state"] == "dry_run"
    assert world.user.post("/runs", json=body | {"package": "0" * 64}).status_code == 422
    assert world.user.get("/runs").json() == world.user.get("/projects").json() == []


def test_a_flood_of_output_is_dropped_with_a_word_and_hides_no_warning(world, monkeypatch):
    monkeypatch.setattr(reports, "LOG_BURST_BYTES", 100_000)
    run = world.submit().json()["id"]
    worker = world.worker()
    flood = [{"kind": "log", "level": "output", "text": "x" * 2 * LONGEST_TEXT}] * 5
    report(worker, *flood, {"kind": "log", "level": "warning", "text": "why"}, stepped(1))
    world.now += timedelta(seconds=2)
    report(worker, flood[0], first=7)
    texts = [line["text"] for line in world.get(run, "/logs")["lines"]]
    assert texts[0] == "3 lines dropped: the log is over its limit of 64 KiB a second"
    assert [len(text) for text in texts[1:]] == [LONGEST_TEXT, LONGEST_TEXT, 3, LONGEST_TEXT]
    assert world.get(run)["step"] == 1


def test_a_key_that_floods_is_refused_and_others_are_not(tmp_path):
    world = World(tmp_path, shared=True, settings=Settings(requests_per_second=0.5))
    acme = world.tenant("acme")
    answers = [acme.user.get("/me") for _ in range(8)]
    assert (answers[0].status_code, answers[-1].status_code, answers[-1].headers["retry-after"]) == (200, 429, "1")
    assert "0.5 requests a second" in answers[-1].json()["detail"]
    assert world.user.get("/me").status_code == 200


def test_the_rate_limiter_allows_its_rate_and_ten_seconds_ahead():
    now = [0.0]
    passed = 0
    throttle = RateLimiter(10, lambda: now[0])
    for now[0] in (tick / 100 for tick in range(3000)):
        try:
            throttle.refuse_if_empty("key")
        except TooFastError:
            continue
        throttle.spend("key")
        passed += 1
    assert passed == pytest.approx(400, abs=2)


def test_health_readiness_and_metrics(world):
    world.submit(), world.submit(), world.worker()
    nobody = world.client("")
    assert ("events" in nobody.get("/health").json()["capabilities"], nobody.get("/ready").status_code) == (True, 204)
    metrics = world.user.get("/metrics").text
    for line in ('flash_runs{state="queued"} 1.0', 'flash_machines{provider="local"} 1.0', "flash_database_up 1.0"):
        assert line in metrics
    assert 'flash_request_seconds_count{method="POST",route="/v1/runs",status="201"} 2.0' in metrics
    world.plane.stopping.set()
    assert (nobody.get("/ready").status_code, nobody.get("/health").status_code) == (503, 200)
