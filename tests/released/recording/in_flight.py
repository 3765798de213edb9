"""Records a server whose runs are in every state, on a fake cloud. This script plays the user and the workers."""

import base64
import gzip
import json
import sqlite3
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

from sqlalchemy.orm import sessionmaker

import flash

old = import_module("tests.plane")
FIXTURES = Path(sys.argv[1])
FOLDER = Path("data")
SECRETS = {"JUDGE_KEY": "the-judge's-key-1234"}
HUB_TOKEN = "hf_of_the_release"

FOLDER.mkdir()
offer = old.Offer(provider="runpod", gpu="H100 SXM", count=1, memory_gib=79.6, hourly_usd=3.6)
cloud = old.Machines("runpod", offer)
cloud.capacity = 9
sessions = sessionmaker(import_module("flash.server.database").open_sqlite(FOLDER / "flash.db"))
pool = import_module("flash.server.pool").PoolProvider(sessions, old.Vault([old.SECRET_KEY]), lambda: world.now)
world = old.World(FOLDER, cloud, pool, default_providers=["runpod"])


def ok(answer):
    assert answer.is_success, answer.text
    return answer.json()


def submit(has_secret=False, **changes):
    body = {"spec": old.SPEC | {"model": "Qwen/Qwen3-0.6B", "project": "café"} | changes, "package": world.package}
    if has_secret:
        body["spec"]["environment"] = {"id": "sums", "secrets": list(SECRETS)}
        body |= {"package": None, "runtime_secrets": SECRETS, "hf_token": HUB_TOKEN}
    return ok(world.user.post("/runs", json=body))["id"]


def worker_token():
    world.wait(30, every=5)
    (order,) = world.machines.up.values()
    return order.variables["FLASH_WORKER_TOKEN"]


def files(**contents):
    worker = world.client(worker_token())
    return {name: world.upload(text.encode(), worker, "/worker/artifacts") for name, text in contents.items()}


def steps(run, *numbers, final=False):
    for step in numbers:
        yield {"kind": "log", "level": "output", "text": f"step {step} ✓"}
        yield old.stepped(step, 1 / step)
        saved = files(weights=f"{run} at {step}", config="alike")
        yield {"kind": "saved", "step": step, "final": final and step == numbers[-1], "files": saved}


def work(*events, worker=None):
    ok(old.report(worker or world.client(worker_token()), *events))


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

runs["cancelled"] = submit()
worker = world.client(worker_token())
work(*steps(runs["cancelled"], 1), worker=worker)
ok(world.user.post(f"/runs/{runs['cancelled']}/cancel"))
ok(old.report(worker, old.ended("cancelled"), first=3))

runs["running"] = submit(project=None)
tokens = {"worker": worker_token()}
work(*steps(runs["running"], 1), worker=world.client(tokens["worker"]))

joining = {"name": "box", "identity": "1", "version": flash.__version__, "cards": [], "memory_gib": 8}
tokens["member"] = ok(world.user.post("/pool/members", json=joining))["token"]
runs["provisioning"] = submit(gpu={"provider": "pool"})
world.wait(3)
runs["queued"] = submit(has_secret=True)

routes = ["/runs", f"/runs/{runs['done']}", "/envs", "/envs/sums", "/usage", "/pool/members"]
routes += [f"/runs/{run}/{part}" for run in runs.values() for part in ("logs", "metrics", "checkpoints")]
store = FOLDER / "artifacts"
record = {
    "now": world.now.isoformat(),
    "runs": runs,
    "tokens": tokens,
    "secrets": SECRETS,
    "hf_token": HUB_TOKEN,
    "secret_key": old.SECRET_KEY,
    "answers": {route: ok(world.user.get(route)) for route in routes},
    "files": {
        str(file.relative_to(store)): base64.b64encode(file.read_bytes()).decode()
        for file in sorted(store.glob("??/*"))
    },
}
with closing(sqlite3.connect(FOLDER / "flash.db")) as database:
    record["sql"] = list(database.iterdump())
(FIXTURES / "in_flight.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))
