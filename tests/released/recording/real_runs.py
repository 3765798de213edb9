"""Records a finished run, a cancelled GRPO run and an awake deployment, made by real workers on a tiny random model.

It does so twice: in the embedded server's data folder, and with `flash-server` on PostgreSQL.
"""

import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing, redirect_stdout, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil

command = import_module("tests.command")
services = import_module("tests.services")
FIXTURES = Path(sys.argv[1])
HERE = Path.cwd()
KEPT = HERE / "kept"
MODEL = "flash/tiny"
SECRET_KEY = "the-released-secret-key-of-32-characters-and-more"
API_KEY = "the-released-operator's-key"
STEPS = 12
CHAT = {"model": "letters", "messages": [{"role": "user", "content": "item 1"}], "max_tokens": 4, "temperature": 0}
ENVIRONMENT = """
import os, time
from flash.envs import EnvironmentSingleTurn

class Letters(EnvironmentSingleTurn):
    dataset = [{"input": f"item {number}"} for number in range(40)]

    def score_response(self, example, text):
        assert os.environ["JUDGE_KEY"] == "the-judge's-key-1234"
        time.sleep(0.05)  # Leaves time to cancel the run.
        return sum(map(ord, text)) % 5 / 4

def load_environment():
    return Letters()
"""
SFT = f"""
model = "{MODEL}"
project = "café"
environment = {{ dataset = "rows.jsonl", reward = "exact" }}
train = {{ max_steps = 4, batch_size = 4, learning_rate = 0.01, lora_rank = 2, eval_examples = 6, eval_every = 2 }}
"""
GRPO = f"""
model = "{MODEL}"
algorithm = "grpo"
environment = {{ id = "letters", secrets = ["JUDGE_KEY"] }}
[train]
max_steps = {STEPS}
prompts_per_step = 2
group_size = 4
max_completion_tokens = 4
learning_rate = 0.01
kl_penalty_coef = 0.01
eval_examples = 6
"""


def write_inputs():
    """The model is kept too, since the same seed may give other weights elsewhere."""
    repository = KEPT / "hub" / f"models--{MODEL.replace('/', '--')}"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    import_module("tests.tiny").write_model(repository / "snapshots" / ("1" * 40), **sizes)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("1" * 40)
    Path("letters").mkdir()
    Path("letters/environment.py").write_text(ENVIRONMENT)
    command.write_rows(Path("rows.jsonl"), [{"input": f"item {number}", "output": "ok"} for number in range(60)])
    Path("sft.toml").write_text(SFT)
    Path("grpo.toml").write_text(GRPO)


def use(flash, api):
    """Returns what the tests need to know of it."""
    done = flash.train("sft.toml")["id"]
    flash("env", "push", "letters")
    cancelled = flash.train("grpo.toml", "--background", "--force", train__init_from_adapter=done)["id"]
    command.wait_until(lambda: api.get(f"/runs/{cancelled}").json()["step"], 600)
    api.post(f"/runs/{cancelled}/cancel")
    command.wait_until(lambda: api.get(f"/runs/{cancelled}/checkpoints").json())
    command.wait_until(lambda: not api.get("/usage").json()["open_machines"])
    stopped = flash.status(cancelled)
    assert stopped["state"] == "cancelled" and 0 < stopped["step"] < STEPS - 1, stopped
    flash("models", "deploy", done, "--name", "letters", "--idle-seconds", 0)
    reply = api.post("/serve/chat/completions", json=CHAT | {"logprobs": True}).json()
    key = flash("keys", "create", "ada").stdout.strip()
    command.wait_until(lambda: api.get("/deployments/letters").json()["requests"])
    host = api.get("/deployments/letters").json()["host"]
    return {"done": done, "cancelled": cancelled, "host": host, "key": key, "chat": CHAT, "reply": reply}


def ask_everything(folder, known, **settings):
    """With no reconciler and a clock that stands still, so that the answers follow from what is stored."""
    now = datetime.now(UTC)
    settings = import_module("flash.core.settings").Settings(data_dir=folder, **settings)
    server = import_module("flash.server.opening").open_plane(
        settings, "http://plane", API_KEY, bool(settings.database_url)
    )
    app = import_module("flash.server.app").create_app(replace(server, clock=lambda: now))
    done, cancelled = known["done"], known["cancelled"]
    routes = ["/runs", "/runs?project=café", "/usage", "/me", "/orgs", "/keys", "/projects", "/envs", "/envs/letters"]
    routes += ["/deployments", "/deployments/letters", "/serve/models", f"/runs/{done}/deploy"]
    routes += [f"/runs/{cancelled}/rollouts", f"/runs/{known['host']}", f"/runs/{known['host']}/logs"]
    commands = ["runs list", "usage", "env list", "models deployments", "keys list", "projects list", "orgs list"]
    commands += [f"runs samples {cancelled}", f"runs samples {done} --cases all", f"runs compare {done} {cancelled}"]
    for run in (done, cancelled):
        parts = ["", "/logs", "/worker", "/metrics", "/curves", "/checkpoints", "/checkpoints/latest/state.json"]
        routes += [f"/runs/{run}{part}" for part in parts]
        commands += [f"runs {word} {run}" for word in ("status", "log", "metrics", "checkpoint")]
    with import_module("tests.served").Served(SimpleNamespace(app=app)) as served, connect(served.url, API_KEY) as api:
        os.environ.update(FLASH_API_URL=served.url, FLASH_API_KEY=API_KEY)
        answers = {
            "routes": {route: api.get(route).raise_for_status().json() for route in routes},
            "events": {run: api.get(f"/runs/{run}/events").text for run in (done, cancelled)},
            "commands": {words: printed(words) for words in commands},
        }
    server.engine.dispose()
    answers = json.loads(json.dumps(answers).replace(served.url, "SERVER_URL"))
    return known | answers | {"now": now.isoformat(), "api_key": API_KEY, "secret_key": SECRET_KEY}


def printed(words):
    with redirect_stdout(io.StringIO()) as out, suppress(SystemExit):
        import_module("flash.cli.main").app([*words.split(), "--json"], prog_name="flash")
    return json.loads(out.getvalue())


def connect(url, key):
    return httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {key}"}, timeout=300)


def kill_workers(folder):
    """As the restart of a machine would."""
    for file in folder.glob("machines/*/pid"):
        worker = psutil.Process(int(file.read_text()))
        for process in [worker, *worker.children(recursive=True)]:
            process.kill()


def keep(name, folder, record):
    shutil.copytree(folder / "artifacts", KEPT / name / "artifacts")
    (KEPT / f"{name}.json").write_text(json.dumps(record))


def record_data_folder(variables):
    folder = HERE / "sqlite"
    flash = command.Flash(folder, **variables)
    address = flash.json("server", "start")
    try:
        known = use(flash, connect(address["url"], address["api_key"]))
    finally:
        flash("server", "stop")
        kill_workers(folder)
    keep("sqlite", folder, ask_everything(folder, known))
    shutil.copy(folder / "secret.key", KEPT / "sqlite")
    with (
        closing(sqlite3.connect(folder / "flash.db")) as source,
        closing(sqlite3.connect(KEPT / "sqlite/flash.db")) as copy,
    ):
        source.backup(copy)


def record_postgres(variables, postgres):
    folder = HERE / "postgres"
    folder.mkdir()
    url = postgres.url(postgres.create())
    own = {"FLASH_DATABASE_URL": url, "FLASH_SECRET_KEY": SECRET_KEY, "FLASH_API_KEY": API_KEY}
    own |= {"FLASH_HOST_PROVIDERS": "local", "FLASH_DEVICE": "cpu", "HF_HUB_CACHE": variables["HF_HUB_CACHE"]}
    try:
        with import_module("tests.replica").Replica(folder, **own) as server:
            flash = command.Flash(HERE / "laptop", FLASH_API_URL=server.url, FLASH_API_KEY=API_KEY, **variables)
            known = use(flash, connect(server.url, API_KEY))
    finally:
        kill_workers(folder)
    keep(
        "postgres",
        folder,
        ask_everything(folder, known, database_url=url, secret_key=SECRET_KEY, host_providers="local"),
    )
    subprocess.run([services.program("pg_dump"), "--no-owner", "--file", KEPT / "postgres.sql", url], check=True)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


write_inputs()
shell = {"HF_HUB_CACHE": str(KEPT / "hub"), "JUDGE_KEY": "the-judge's-key-1234"}
record_data_folder(shell)
with closing(services.Postgres()) as database_server:
    record_postgres(shell, database_server)
with tarfile.open(FIXTURES / "real_runs.tar.xz", "w:xz") as archive:
    archive.add(KEPT, ".", filter=anonymous)
