"""Plays a user and her workers against an earlier commit's plane, with that commit's own World. record.py runs it."""

import base64
import gzip
import json
import sqlite3
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

import flash

SCHEMA, TARGET, FOLDER = int(sys.argv[1]), Path(sys.argv[2]), Path("data")
assert Path(flash.__file__).is_relative_to(Path.cwd()), "this is not the exported Flash"
old = import_module("tests.plane" if SCHEMA > 1 else "tests.test_plane")
MODEL, SECRET, HUB_TOKEN = "Qwen/Qwen3-0.6B", "the-judge's-key-1234", "hf_of_an_earlier_schema"

FOLDER.mkdir()
if SCHEMA < 3:
    old.Machines.name = "local"
    world = old.World(FOLDER)
else:
    offer = old.Offer(provider="runpod", gpu="H100 SXM", count=1, memory_gib=79.6, hourly_usd=3.6)
    providers = [old.Machines("runpod", offer)]
    providers[0].capacity = 9
    if SCHEMA > 3:
        from flash.server.database import open_sqlite
        from sqlalchemy.orm import sessionmaker

        from flash.server.pool import PoolProvider

        vault = [old.Vault([old.SECRET_KEY])] if SCHEMA > 4 else []
        providers.append(PoolProvider(sessionmaker(open_sqlite(FOLDER / "flash.db")), *vault, lambda: world.now))
    world = old.World(FOLDER, *providers, default_providers=["runpod"])


def ok(answer):
    assert answer.is_success, answer.text
    return answer.json()


def wait():
    world.wait(30, every=5) if SCHEMA > 2 else [world.tick() for _ in range(4)]


def submit(has_secret=False, **changes):
    body = {"spec": old.SPEC | {"model": MODEL, "project": "café"} | changes, "package": world.package}
    if has_secret and SCHEMA > 1:
        body["spec"]["environment"] = {"id": "sums", "secrets": ["JUDGE_KEY"]}
        body |= {"package": None, "runtime_secrets": {"JUDGE_KEY": SECRET}}
        body |= {"hf_token": HUB_TOKEN} if SCHEMA > 2 else {}
    return ok(world.user.post("/runs", json=body))["id"]


def token():
    wait()
    (order,) = world.machines.up.values()
    return order.variables["FLASH_WORKER_TOKEN"] if SCHEMA > 2 else order


def files(**contents):
    by_worker = (world.client(token()), "/worker/artifacts") if SCHEMA > 4 else ()
    return {name: world.upload(text.encode(), *by_worker) for name, text in contents.items()}


def steps(run, *numbers, final=False):
    for step in numbers:
        yield {"kind": "log", "level": "output", "text": f"step {step} ✓"}
        yield old.stepped(step, 1 / step)
        saved = files(weights=f"{run} at {step}", config="alike")
        yield {"kind": "saved", "step": step, "final": final and step == numbers[-1], "files": saved}


def work(*events, worker=None):
    ok(old.report(worker or world.client(token()), *events))


if SCHEMA > 1:
    for code in (b"first", b"second"):
        ok(world.push(old.tar_gz({"environment.py": code}), project_id="maths"))
runs = {"done": submit(has_secret=True)}
work(*steps(runs["done"], 1), old.ended("trainer_killed"))
case = {"input": "1+1", "expected": "2", "before": {"score": 0, "answer": "3"}, "after": {"score": 1, "answer": "2"}}
verdict = {"metric": "reward", "before": 0.1, "after": 0.9, "gain": 0.8, "low": 0.6, "high": 1, "cases": 20}
judged = {"kind": "judged", "verdict": verdict | {"result": "better", "examples": [case]}, "files": files(cases="all")}
work(*steps(runs["done"], 2, 3, final=True), judged, old.ended("completed"))
runs["failed"] = submit(has_secret=True, train={"init_from_adapter": f"{runs['done']}/step-2"})
work(*steps(runs["failed"], 1, 2), old.ended("scoring_failed"))
runs["cancelled"], worker = submit(), world.client(token())
work(*steps(runs["cancelled"], 1), worker=worker)
ok(world.user.post(f"/runs/{runs['cancelled']}/cancel"))
ok(old.report(worker, old.ended("cancelled"), first=3))
runs["running"], tokens = submit(project=None), {"worker": token()}
work(*steps(runs["running"], 1), worker=world.client(tokens["worker"]))
if SCHEMA > 3:
    joining = {"name": "box", "identity": "1", "version": flash.__version__, "cards": [], "memory_gib": 8}
    tokens["member"] = ok(world.user.post("/pool/members", json=joining))["token"]
    runs["provisioning"] = submit(gpu={"provider": "pool"})
    world.wait(3)
runs["queued"] = submit(has_secret=True)
if SCHEMA < 5:  # Later ones delete it after a week.
    world.upload(b"uploaded for a run that was never submitted")

routes = ["/runs", *(f"/runs/{run}{part}" for run in runs.values() for part in ("/logs", "/metrics", "/checkpoints"))]
routes += [f"/runs/{runs['done']}", *["/envs", "/envs/sums"] * (SCHEMA > 1), *["/usage"] * (SCHEMA > 2)]
routes += ["/pool/members"] * (SCHEMA > 3)
STORE = FOLDER / "artifacts" if SCHEMA > 4 else FOLDER
stored = sorted(STORE.glob("??/*"))
record = {
    "now": world.now.isoformat() if SCHEMA > 2 else None,
    "runs": runs,
    "tokens": tokens,
    "secrets": {"JUDGE_KEY": SECRET} if SCHEMA > 1 else {},
    "hf_token": HUB_TOKEN if SCHEMA > 2 else None,
    "secret_key": old.SECRET_KEY if SCHEMA > 4 else None,
    "answers": {route: ok(world.user.get(route)) for route in routes},
    "files": {str(file.relative_to(STORE)): base64.b64encode(file.read_bytes()).decode() for file in stored},
}
with closing(sqlite3.connect(FOLDER / "flash.db")) as database:
    record["sql"] = list(database.iterdump())
(TARGET / f"{SCHEMA:04}.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))
