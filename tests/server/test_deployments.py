"""A deployment's life on the server: its probe, its machine, its bill and its commands."""

import asyncio
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from flash.chat.renderer import Renderer
from flash.core.machines import CPU, Offer
from flash.core.probe import PROBE_FILE
from flash.plan.serving import GPU_MEMORY_UTILIZATION, usable_memory_share
from flash.serve.engines.vllm_engine import FAULT_FILE, reporting_startup_error
from flash.server.api.app import create_app
from flash.server.db.tables.deployments import DeploymentRow
from flash.server.deployments.routing import QueryCoalescer
from tests.serve.test_serving import write_talker
from tests.support.harness.checkpoints import finished_run, write_adapter
from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.control_plane import Machines, tar_gz
from tests.support.harness.deployment import HELLO, Oracle, Site, saying
from tests.support.harness.http_server import Command, ServedWorld
from tests.support.harness.reported_runs import BEST_EARLIER, judged


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [write_adapter(model, tmp_path_factory.mktemp("adapter"), scale) for scale in (1, -1)]


@pytest.fixture
def site(model, tmp_path):
    """Its machines cost a thousandth of a dollar each second."""
    machines = Machines("local", Offer(provider="local", gpu=CPU, count=1, memory_gib=8, hourly_usd=3.6))
    machines.capacity = 9
    with Site(tmp_path, model, machines=machines) as site:
        yield site


def while_time_passes(site, request):
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(request)
        site.until(asking.done)
        return asking.result()


def test_adapters_of_one_base_share_a_machine_and_organisations_share_nothing(site, adapters):
    acme = site.world.tenant("acme")
    runs = [site.trained(one) for one in adapters]
    theirs = finished_run(acme, site.source.name, adapters[1])
    first, second = (site.deploy(run, name=name) for run, name in zip(runs, ("same", "ours"), strict=True))
    assert first.host == second.host and len(site.world.machines.up) == 1

    acme.user.post(f"/runs/{theirs}/deploy", json={"name": "same"})
    site.until(lambda: acme.user.get("/deployments/same").json()["state"] == "ready")
    assert acme.user.get("/deployments/same").json()["host"] != first.host and len(site.world.machines.up) == 2
    ours = site.ask("same", ignore_eos=True)
    site.http.headers["X-Api-Key"] = acme.user.headers["Authorization"].removeprefix("Bearer ")
    for answer, adapter in zip((ours, site.ask("same", ignore_eos=True)), adapters, strict=True):
        assert Oracle(site.source, adapter).gap(answer) < 1e-4
    assert [one["root"] for one in site.http.get("/models").json()["data"]] == [f"{theirs}/step-1"]
    for name in ("ours", first.id, first.checkpoint, runs[0]):
        assert site.http.post("/chat/completions", json={"model": name, "messages": HELLO}).status_code == 404


def test_a_host_that_outlives_an_upgrade_is_replaced(site, adapters):
    host = site.deploy(site.trained(adapters[0]), name="kept").host
    (order,) = site.world.machines.up.values()
    older = site.world.client(order.variables["FLASH_WORKER_TOKEN"])
    site.hosts.popitem()[1].kill()
    assert older.post("/worker/stock", json={"number": 9}, headers={"User-Agent": "flash/0.1.0"}).status_code == 401
    site.world.tick()
    site.until(lambda: len(site.world.get(host)["attempts"]) == 2 and site.deployment("kept").awake)
    assert "its worker has Flash 0.1.0" in site.world.get(host)["attempts"][0]["message"]


def test_an_idle_deployment_gives_its_machine_back_and_wakes_on_a_request_and_each_machine_is_billed(site, adapters):
    run = site.trained(adapters[0])
    machines = site.world.machines
    deployed = site.deploy(run, name="dozing", idle_seconds=60)
    before = site.ask("dozing")["choices"]
    site.until(lambda: site.deployment("dozing").requests)
    for _ in range(5):
        site.wait(10)
    assert (site.deployment("dozing").awake, deployed.hourly_usd) == (True, 3.6)
    site.wait(15)
    site.until(lambda: not machines.up)
    asleep = site.deployment("dozing")
    host = site.world.get(deployed.host)
    assert (asleep.state, asleep.awake, asleep.hourly_usd, host["state"]) == ("ready", False, 0, "done")
    assert 0.065 <= host["cost_usd"] == pytest.approx(host["attempts"][0]["seconds"] / 1000)

    site.wait(3600)
    assert while_time_passes(site, lambda: site.ask("dozing"))["choices"] == before
    bills = {one["run"]: one["cost_usd"] for one in site.world.user.get("/usage").json()["by_run"]}
    assert bills[deployed.host] == host["cost_usd"] and bills[site.deployment("dozing").host] > 0
    assert len(bills) == 3


def test_a_lost_machine_is_replaced_and_the_request_waits_for_it(site, adapters):
    deployed = site.deploy(site.trained(adapters[0]), name="sturdy")
    before = site.ask("sturdy")["choices"]
    site.world.machines.up.clear()
    site.wait(1)
    for _ in range(30):
        if not site.world.machines.up:
            site.wait(10)
    assert while_time_passes(site, lambda: site.ask("sturdy"))["choices"] == before
    assert [one["reason"] for one in site.world.get(deployed.host)["attempts"]] == ["worker_lost", None]


def test_a_spent_budget_ends_the_host_and_requests_say_so(site, adapters):
    acme = site.world.tenant("acme", monthly_budget_usd=0.6)
    run = finished_run(acme, site.source.name, adapters[0])
    host = acme.user.post(f"/runs/{run}/deploy", json={"name": "dear", "idle_seconds": 0}).json()["host"]
    site.until(lambda: acme.user.get("/deployments/dear").json()["state"] == "ready")
    site.until(lambda: site.wait(20) or acme.get(host)["state"] == "failed")
    site.until(lambda: not site.world.machines.up)
    assert acme.get(host)["reason"] == "over_budget" and acme.user.get("/usage").json()["cost_usd"] <= 0.6
    answer = acme.user.post("/serve/chat/completions", json={"model": "dear", "messages": HELLO})
    assert answer.status_code == 402 and "budget" in answer.text


def test_a_deployment_is_taken_down_within_its_cap_and_its_neighbour_goes_on(site, adapters):
    world = site.world
    run = site.trained(adapters[0])
    too_low = world.user.post(f"/runs/{run}/deploy", json={"max_cost_usd": 1e-9})
    assert too_low.is_client_error and "its cap of" in too_low.text
    assert world.user.post(f"/runs/{run}/deploy", json={"dry_run": True}).json()["max_cost_usd"] == 100
    caps = {"small": 0.2, "large": 0.5}
    (host,) = {site.deploy(run, name=name, idle_seconds=0, max_cost_usd=cap).host for name, cap in caps.items()}

    def has_failed(name):
        site.wait(5)
        return site.deployment(name).state == "failed"

    assert any(has_failed("small") for _ in range(100)) and site.deployment("large").awake
    answer = world.user.post("/serve/chat/completions", json={"model": "small", "messages": HELLO})
    assert answer.status_code == 409 and "its cap of $0.20" in answer.text
    assert any(has_failed("large") for _ in range(100))
    for _ in range(25):  # Its worker never ends by itself, as with an endless request.
        world.wait(5, every=5)
    spent = {name: site.deployment(name).cost_usd for name in caps}
    assert not world.machines.up and all(cap - 0.1 < spent[name] <= cap for name, cap in caps.items())
    assert sum(spent.values()) == pytest.approx(world.get(host)["cost_usd"])


def test_a_deployment_whose_forward_is_cut_keeps_its_cap(site, adapters, monkeypatch):
    monkeypatch.setattr("flash.server.reconciler.deadlines.is_forwarded", lambda machine: True)
    site.deploy(site.trained(adapters[0]), name="cut", idle_seconds=0, max_cost_usd=0.8)
    for host in site.hosts.values():
        host.kill()
    site.world.wait(1000, every=10)
    assert not site.world.machines.up and 0.7 < site.deployment("cut").cost_usd <= 0.8


def test_a_name_that_is_deployed_again_keeps_its_cap(site, adapters):
    run = site.trained(adapters[0])
    site.deploy(run, name="uncapped", idle_seconds=0, max_cost_usd=0)
    assert site.deploy(run, name="uncapped", idle_seconds=0).max_cost_usd == 0
    with site.world.plane.sessions.begin() as session:
        session.get(DeploymentRow, site.deployment("uncapped").id).cost_usd = 150
    too_low = site.world.user.post(f"/runs/{run}/deploy", json={"name": "uncapped", "max_cost_usd": 100})
    assert too_low.is_client_error and "has already cost $150" in too_low.text


@pytest.mark.parametrize(("scale", "cause"), [(-1, "from the checkpoint's"), (0, "answers as the base model does")])
def test_the_probe_refuses_other_weights_and_the_name_keeps_its_checkpoint(site, adapters, tmp_path, scale, cause):
    wrong = write_adapter(site.source.name, tmp_path / "wrong", scale, probe=False)
    shutil.copy(adapters[0] / PROBE_FILE, wrong)
    run = site.trained(adapters[0], wrong)
    assert "match the checkpoint's" in site.deploy(run, step=1, name="kept").message
    failed = site.deploy(run, step=2, name="kept")
    assert failed.state == "failed" and "not what was trained" in failed.message and cause in failed.message
    assert Oracle(site.source, adapters[0]).gap(site.ask("kept", ignore_eos=True)) < 1e-4


@pytest.mark.parametrize("backend", ["postgres"], indirect=True)
def test_a_replica_without_the_workers_tunnel_takes_requests_too(backend, site, adapters):
    site.deploy(site.trained(adapters[0]), name="far")
    with ServedWorld(SimpleNamespace(app=create_app(site.world.plane))) as other:
        chat = site.openai.with_options(base_url=f"{other.url}/v1/serve").chat.completions
        asked = {"model": "far", "messages": HELLO, "temperature": 0, "extra_body": {"ignore_eos": True}}
        said = site.ask("far", ignore_eos=True)["choices"][0]["message"]["content"]
        assert chat.create(**asked, max_tokens=8).choices[0].message.content == said
        assert (
            "".join(x.choices[0].delta.content or "" for x in chat.create(**asked, max_tokens=8, stream=True)) == said
        )
        with pytest.raises(openai.BadRequestError, match="n: "):
            chat.create(**asked, n=0)
        with chat.create(**asked, max_tokens=4000, stream=True) as stream:
            next(stream)
        site.until(lambda: not site.backend.open)
        assert site.backend.tokens < 3000 and not other.seen("LINK")


def test_prompts_are_rendered_in_the_runs_thinking_mode_and_reasoning_comes_apart(site, adapters):
    runs = {mode: site.trained(adapters[0], thinking=mode) for mode in (False, True)}
    prompts = {mode: Renderer(site.renderer.tokenizer, thinking=mode).prompt(HELLO) for mode in runs}
    assert prompts[False] != prompts[True]
    for mode, run in runs.items():
        site.deploy(run)
        assert site.ask(run)["prompt_token_ids"] == prompts[mode]
        switched = site.ask(run, chat_template_kwargs={"enable_thinking": not mode})
        assert switched["prompt_token_ids"] == prompts[not mode]

    site.backend.script = saying(site.renderer, "<think>\nLet me see.\n</think>\n\nFour.")
    asked = {"model": runs[True], "messages": HELLO, "max_tokens": 99}
    wanted = ("Let me see.", "Four.")
    deltas = [one.choices[0].delta for one in site.openai.chat.completions.create(**asked, stream=True)]
    assert tuple("".join(getattr(x, key, "") or "" for x in deltas) for key in ("reasoning", "content")) == wanted
    with site.openai.responses.stream(model=runs[True], input=HELLO) as stream:
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_text) == wanted
    with site.anthropic.messages.stream(**asked) as stream:
        thought, text = stream.get_final_message().content
    assert (thought.thinking, text.text) == wanted


def test_env_eval_of_the_best_checkpoint_shows_that_checkpoints_verdict(site, adapters, capsys, monkeypatch):
    monkeypatch.setenv("FLASH_API_URL", site.url)
    monkeypatch.setenv("FLASH_API_KEY", "key")
    flash = Command(capsys, monkeypatch)
    rows = b"input,output\na,yes\nb,no\n"
    site.world.package = site.world.upload(tar_gz({"train/rows.csv": rows, "eval/cases.csv": rows}))
    verdict, _ = judged("exact", BEST_EARLIER, best_step=1)
    environment = {"dataset": "rows.csv", "eval_dataset": "cases.csv", "reward": "exact"}
    run = site.trained(*adapters, events=[{"kind": "judged", "verdict": verdict, "files": {}}], environment=environment)
    site.deploy(run, name="best", step=1)
    site.backend.script = saying(site.renderer, "yes")
    (suite,) = flash.json("env", "eval", "best")["suites"]
    assert (suite["verdict"], verdict["after"]) == (1, 0)
    assert "2 after could not be scored" in flash("env", "eval", "best").stdout


def test_the_commands_chat_score_list_and_undeploy(site, adapters, capsys, monkeypatch):
    monkeypatch.setenv("FLASH_API_URL", site.url)
    monkeypatch.setenv("FLASH_API_KEY", "key")
    flash = Command(capsys, monkeypatch)
    rows = b"input,output\na,yes\nb,no\nc,yes\nd,yes\n"
    site.world.package = site.world.upload(tar_gz({"train/rows.csv": rows, "eval/cases.csv": rows}))
    files = {"dataset": "rows.csv", "eval_dataset": "cases.csv"}
    run = site.trained(adapters[0], environment=files | {"reward": "exact", "system": "Be brief."})
    assert f"`flash models deploy {run}` deploys it" in flash("models", "chat", run, "-m", "Hi", code=1).stderr
    assert "Nothing was deployed" in flash("models", "deploy", run, "--dry-run").stdout
    assert not flash.json("models", "deployments")
    flash("models", "deploy", run, "--name=nodding", "--background")
    site.until(lambda: site.deployment("nodding").awake)
    assert site.base_url in flash("models", "deploy", run, "--name=nodding").stdout

    site.backend.script = saying(site.renderer, "yes")
    assert flash("models", "chat", "nodding", "-m", "Well?").stdout == "yes\n"
    assert site.renderer.as_seen(site.backend.asked[-1].prompt.tokens).startswith("<|im_start|>system\nBe brief.")
    assert "cut off" in flash("models", "chat", f"{run}/step-1", "-m", "Well?", "--max-tokens=1").stderr
    (suite,) = flash.json("env", "eval", "nodding", "--concurrency=4")["suites"]
    assert ([case["score"] for case in suite["results"]], suite["score"]) == ([1, 0, 1, 1], 0.75)
    assert "no suite `hard`" in flash("env", "eval", "nodding", "--suite=hard", code=1).stderr

    assert "deployed" in flash("runs", "delete", run, "-y", code=1).stderr
    assert f"{run}/step-1" in flash("models", "deployments").stdout
    host = site.deployment("nodding").host
    flash("models", "undeploy", "nodding")
    site.until(lambda: not site.world.machines.up)
    shown = flash("runs", "status", host).stdout
    assert f"{host} done: serve on" in shown and "models export" not in shown
    assert "is not deployed" in flash("models", "chat", "nodding", "-m", "Hi", code=1).stderr


def test_requests_share_a_lookup_but_none_that_began_before_they_came():
    state = ["valid"]
    queries = []
    may_end = threading.Event()

    def query(_, key):
        found = (key, state[0])
        queries.append(found)
        may_end.wait(20)
        return found

    async def ask():
        lookups = QueryCoalescer(None)
        early = [asyncio.create_task(lookups.find(query, key)) for key in "aab"]
        while len(queries) < 2:
            await asyncio.sleep(0.01)
        state[0] = "revoked"
        gone, *late = [asyncio.create_task(lookups.find(query, "a")) for _ in range(9)]
        await asyncio.sleep(0.01)
        gone.cancel()
        may_end.set()
        return await asyncio.gather(*early, *late)

    assert asyncio.run(ask()) == [("a", "valid"), ("a", "valid"), ("b", "valid"), *[("a", "revoked")] * 8]
    assert len(queries) == 3


def test_a_gpu_that_is_partly_in_use_gives_less_than_what_is_free():
    assert usable_memory_share(79, 80) == GPU_MEMORY_UTILIZATION and 55 < 80 * usable_memory_share(60, 80) < 60


def test_an_engine_that_cannot_start_names_its_cores_error():
    with pytest.raises(RuntimeError, match="could not start: ValueError: no room"), reporting_startup_error():
        Path(os.environ[FAULT_FILE]).write_text("ValueError: no room")
        raise RuntimeError("See root cause above.")


@pytest.mark.slow
def test_a_trained_run_is_served_by_real_processes_and_scores_as_its_verdict(flash, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"{number}?", "output": "ok"} for number in range(60)])
    environment = {"dataset": "rows.jsonl", "reward": "exact"}
    train = {"epochs": 8, "learning_rate": 1e-2, "eval_examples": 10}
    run = flash.train(write_spec(tmp_path, tiny_model, environment=environment, **train))
    deployed = flash.json("models", "deploy", run["id"])
    assert (deployed["state"], deployed["awake"]) == ("ready", True)
    (suite,) = flash.json("env", "eval", run["id"], "--max-tokens=8")["suites"]
    assert suite["score"] == suite["verdict"] == run["verdict"]["after"] > run["verdict"]["before"]
    flash("models", "undeploy", run["id"])
