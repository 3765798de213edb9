"""`flash.client.Client` against a server, over a network that fails."""

import json
import random
import re
import subprocess
import tracemalloc

import httpx
import pytest

from flash.client import Client, session
from flash.client.model_files import model_files
from flash.client.responses import UnreachableError, error_of
from flash.core import errors
from flash.core.accounts import Limits
from flash.core.ids import file_digest
from flash.server.db.tables.runs import RunRow
from flash.server.runs.views import hub_token_of
from tests.support.harness.control_plane import SPEC, Machines, World, ended, report, tar_gz
from tests.support.harness.http_server import ServedWorld
from tests.support.harness.services import program
from tests.support.harness.skipped_waits import SkippedWaits
from tests.support.paths import ROOT


@pytest.fixture
def clock(monkeypatch):
    return SkippedWaits(monkeypatch)


@pytest.fixture
def plane(tmp_path, clock):
    with ServedWorld(World(tmp_path, Machines(), Machines("pool"), shared=True, default_providers=["local"])) as served:
        yield served


@pytest.fixture
def client(plane):
    with Client(plane.url, "key") as client:
        yield client


@pytest.fixture
def spec(tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("input,output\na,b\n")
    return SPEC | {"environment": {"dataset": str(rows)}}


def write_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{folder.name} {name}")
    return folder


def noise(path, size):
    path.write_bytes(random.Random(0).randbytes(size))
    return path, file_digest(path)


def test_an_error_comes_back_as_its_class(plane, client, spec):
    reader = Client(plane.url, client.create_key("reader", "read").key)
    for kind, call in {
        errors.RefusedError: Client(plane.url, "wrong").me,
        errors.ForbiddenError: lambda: reader.create_project("a"),
        errors.NotFoundError: lambda: client.run("run-00000000"),
        errors.ConflictError: lambda: client.create_org("default"),
        errors.InputError: lambda: client.create_project(""),
        errors.TooLargeError: lambda: client.create_project("a" * 2**23),
        errors.FolderNeededError: lambda: client.submit(spec | {"model": "/gone"}),
    }.items():
        with pytest.raises(kind) as raised:
            call()
        assert raised.type is kind
    plane.spoil("/me", 401)
    with pytest.raises(errors.RefusedError, match="401"):
        client.me()
    with pytest.raises(errors.FlashError, match="malformed") as raised:
        Client(plane.url, "hunter2\n")
    assert "hunter2" not in str(raised.value)


def test_a_429_is_waited_out_but_a_5xx_only_where_repeating_is_safe(plane, client, clock):
    plane.spoil("POST /keys", (429, {"retry-after": "7"}), None, 503, (429, {"retry-after": "3600"}))
    client.create_key("once")
    assert clock.waits == [7]
    with pytest.raises(UnreachableError, match="503"):
        client.create_key("never")
    with pytest.raises(errors.TooFastError):
        client.create_key("never")
    plane.spoil("GET /keys", 502, 503)
    assert [key.name for key in client.api_keys()] == ["once"]


def test_patience_counts_from_the_first_failure(plane, client, clock, tmp_path):
    def slow_at_first(_, sent, size):
        if not clock.waits:
            clock.sleep(1000)

    file, digest = noise(tmp_path / "file", 100)
    plane.spoil("PUT", 503, 503)
    client.upload(file, digest, slow_at_first)
    assert digest in plane.world.stored()
    plane.spoil("/me", *[503] * 99)
    with pytest.raises(UnreachableError):
        client.me()
    assert 5 < len(plane.seen("/me")) < 20


def test_a_download_goes_on_from_where_it_broke_for_as_long_as_it_gains(plane, client, tmp_path):
    file, digest = noise(tmp_path / "file", 5000)
    client.upload(file, digest)
    client.patience = 0.05
    plane.spoil("GET /artifacts", *[("cut", 1000)] * 4)
    copy = tmp_path / "out" / "copy"
    client.download(digest, copy)
    ranges = [one.headers.get("range") for one in plane.seen(f"GET {digest}?")]
    assert ranges == [None, "bytes=1000-", "bytes=2000-", "bytes=3000-", "bytes=4000-"]
    assert copy.read_bytes() == file.read_bytes() and list(copy.parent.iterdir()) == [copy]


def test_an_upload_that_broke_off_sends_only_the_rest(plane, client, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "PART_BYTES", 1000)
    file, digest = noise(tmp_path / "file", 4500)
    plane.spoil("PUT", None, None, 400)
    with pytest.raises(errors.FlashError):
        client.upload(file, digest)
    plane.requests.clear()
    told = []
    client.upload(file, digest, lambda *progress: told.append(progress))
    client.upload(file, digest)
    assert (len(plane.seen("PUT")), len(plane.seen("/parts")), told[-1]) == (3, 1, ("file", 4500, 4500))
    assert plane.world.user.get(f"/artifacts/{digest}").content == file.read_bytes()


def test_a_part_is_never_held_in_memory(client, tmp_path):
    file = tmp_path / "file"
    with file.open("wb") as out:
        out.truncate(session.PART_BYTES + 1)
    tracemalloc.start()
    try:
        digest = file_digest(file)
        client.upload(file, digest)
        client.download(digest, file)
        assert tracemalloc.get_traced_memory()[1] < session.PART_BYTES / 4
    finally:
        tracemalloc.stop()


def test_a_submission_whose_answer_is_lost_makes_one_run(plane, client, spec):
    assert client.submit(spec, dry_run=True).state == "dry_run"
    plane.spoil("POST /runs", ("cut", 10))
    run = client.submit(spec)
    assert [one.id for one in client.runs()] == [run.id] and "repeated" not in run.model_dump()
    assert client.submit(spec).id != run.id


def test_a_rubrics_file_is_read_for_a_spec_that_is_a_dict(client, spec, tmp_path):
    judge = {"url": "http://127.0.0.1/v1", "model": "wise", "rubric": "rubric.md"}
    judged = spec | {"environment": spec["environment"] | {"reward": "judge", "judge": judge}}
    with pytest.raises(errors.InputError, match=r"environment.judge.rubric: .*rubric.md does not exist"):
        client.submit(judged, spec_folder=tmp_path)
    (tmp_path / "rubric.md").write_text("Be good.\n")
    assert client.submit(judged, spec_folder=tmp_path).spec["environment"]["judge"]["rubric"] == "Be good."


@pytest.mark.parametrize("offered", [False, True])
def test_folders_go_up_when_asked_for_and_their_run_can_be_submitted_again(plane, client, spec, tmp_path, offered):
    model, teacher = (write_files(tmp_path / name, "config.json", "model.safetensors") for name in ("model", "teacher"))
    if offered:
        plane.world.machines.models = str(teacher)
    spec |= {"model": str(model), "algorithm": "opd", "train": {"teacher_model": str(teacher)}}
    run = client.submit(spec, idempotency_key="build 7")
    folders = plane.world.worker().get("/worker/assignment").json()["folders"]
    sent = [model] if offered else [model, teacher]
    assert folders == {str(one): {file.name: file_digest(file) for file in one.iterdir()} for one in sent}
    again = client.submit(spec, idempotency_key="build 7")
    assert (again.id, again.repeated, run.repeated) == (run.id, True, False)
    (model / "model.safetensors").write_text("other weights")
    with pytest.raises(errors.ConflictError, match=run.id):
        client.submit(spec, idempotency_key="build 7")


def test_only_what_a_model_needs_is_taken_from_its_folder(tmp_path):
    needed = ["chat_template.jinja", "config.json", "model-1.safetensors", "tokenizer.json"]
    others = [".git/config", "optimizer.pt", "optimizer.safetensors", "pytorch_model.bin", "credentials.json", "a.py"]
    folder = write_files(tmp_path / "snapshot", *others)
    for name in needed:
        (folder / name).symlink_to(write_files(tmp_path / "blobs", name) / name)
    index = folder / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "model-1.safetensors"}}')
    assert {file.name for file in model_files(folder, with_code=False)} == {*needed, index.name}
    assert folder / "a.py" in model_files(folder, with_code=True)
    for shard, cause in (("../blobs/config.json", "directly in it"), ("model-2.safetensors", "lacks model-2")):
        index.write_text(json.dumps({"weight_map": {"w": shard}}))
        with pytest.raises(errors.InputError, match=cause):
            model_files(folder, with_code=False)


def test_events_come_once_each_across_broken_streams(plane, client, spec):
    run = client.submit(spec).id
    worker = plane.world.worker()
    texts = [f"line\u2028{number}\ndata: x" for number in range(30)]
    report(worker, *({"kind": "log", "text": text} for text in texts))
    so_far = list(client.events(run, follow=False))
    report(worker, ended("completed"), first=len(texts))
    plane.spoil("/events", ("cut", 1000), 503, ("cut", 1000))
    events = list(client.events(run))
    assert events[: len(so_far)] == so_far and (events[-1].kind, events[-1].data["state"]) == ("end", "done")
    assert [one.data["text"] for one in events if one.data.get("text", "").startswith("line")] == texts
    assert len(plane.seen("/events follow=true")) == 4 and len(plane.seen("/events follow=true cursor=0")) == 1


def test_lists_are_fetched_a_page_at_a_time(plane, client, spec, monkeypatch):
    monkeypatch.setattr(session, "PAGE", 2)
    made = {client.submit(spec | {"project": "ab"[number % 2]}).id for number in range(5)}
    assert next(client.iter_runs()).id in made and len(plane.seen("GET /runs?")) == 1
    assert sorted(run.id for run in client.runs()) == sorted(made)
    counts = [len(list(runs)) for runs in (client.runs("a"), client.runs(limit=3), client.runs(state="done"))]
    assert counts == [3, 3, 0]


def test_resume_sends_a_fresh_hub_token_only_where_submit_would(plane, client, spec, monkeypatch):
    for provider, expected in (("local", None), ("pool", "hf_new")):
        monkeypatch.setenv("HF_TOKEN", "hf_old")
        run = client.submit(spec | {"gpu": {"provider": provider}}).id
        client.cancel(run)
        monkeypatch.setenv("HF_TOKEN", "hf_new")
        sent = []
        call = client.call
        with monkeypatch.context() as spy:
            spy.setattr(client, "call", lambda *a, sent=sent, call=call, **o: sent.append(o) or call(*a, **o))
            assert client.resume(run).state == "queued"
        assert sent[-1]["json"].get("hf_token") == expected


def test_a_shared_server_behind_a_tunnel_on_loopback_gets_the_hub_token(plane, client, spec, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_own")
    plane.world.plane.default_providers[:] = ["pool"]
    run = client.submit(spec).id
    with plane.world.plane.reads.begin() as reading:
        assert hub_token_of(plane.world.plane, reading.get(RunRow, run)) == "hf_own"


def test_an_answer_that_is_not_json_is_named(plane, client):
    plane.spoil("GET", 200, 200)
    for call in (client.me, client.runs):
        with pytest.raises(errors.FlashError, match="is not a Flash server"):
            call()


def test_another_services_404_is_named_by_its_url():
    request = httpx.Request("GET", "http://127.0.0.1:8000/v1/runs")
    response = httpx.Response(404, json={"detail": "Not Found"}, request=request)
    error = error_of(httpx.HTTPStatusError("", request=request, response=response), "http://127.0.0.1:8000")
    assert isinstance(error, errors.NotFoundError) and f"{request.url} answered 404" in str(error)


def test_a_keep_alive_comment_is_no_event():
    body = "id: 1\ndata: one\n\n: waiting\n\ndata: two\n\ndata: cut o"
    response = httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=body)
    assert list(session._event_data(response)) == ["one", "two"]


def test_a_self_signed_server_is_refused_at_once_until_its_certificate_is_named(tmp_path, clock, monkeypatch):
    key = tmp_path / "key.pem"
    cert = tmp_path / "cert.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=flash -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", cert], check=True)
    with ServedWorld(World(tmp_path), ssl_keyfile=key, ssl_certfile=cert) as served:
        url = served.url.replace("http:", "https:")
        with pytest.raises(errors.FlashError, match=r"is not trusted .* SSL_CERT_FILE"):
            Client(url, "key").me()
        assert not clock.waits
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        with Client(url, "key") as client:
            assert client.me().operator
    monkeypatch.setenv("SSL_CERT_FILE", str(key))
    with pytest.raises(errors.FlashError, match="SSL_CERT_FILE does not name"):
        Client(url, "key")


def test_the_other_routes(client, tmp_path):
    archive = tmp_path / "env.tar.gz"
    archive.write_bytes(tar_gz({"environment.py": b""}))
    pushed = client.push_environment("sums", archive)
    spec = tmp_path / "spec.toml"
    spec.write_text('model = "Qwen/Qwen3-0.6B"\n[environment]\nid = "sums"\n[gpu]\nprovider = "local"\n')
    assert client.submit(spec).spec["environment"]["id"] == pushed.pinned
    assert client.quote(spec).provider == "local" and client.doctor(spec).providers == ["local"]
    assert "Qwen/Qwen3-0.6B" in [model.id for model in client.models()] and "events" in client.health().capabilities
    client.create_org("acme", Limits(max_gpus=2, monthly_budget_usd=5))
    changed = client.set_limits("acme", Limits(max_gpus=None))
    assert (changed.max_gpus, changed.monthly_budget_usd) == (None, 5)


def test_the_reference_has_every_route_with_its_access_and_every_method(tmp_path):
    page = (ROOT / "docs/reference/api.md").read_text()
    routes = {
        (method.upper(), re.sub(r"{\w+}", "{}", path.removeprefix("/v1")), operation["x-access"])
        for path, operations in World(tmp_path).app.openapi()["paths"].items()
        for method, operation in operations.items()
    }
    rows = re.findall(r"^\| `([A-Z]+) (\S+)` \| ([\w-]+) \|", page, re.MULTILINE)
    assert {(method, re.sub(r"{\w+}", "{}", path), access) for method, path, access in rows} == routes
    assert [name for name in vars(Client) if not name.startswith("_") and f"`{name}(" not in page] == []
