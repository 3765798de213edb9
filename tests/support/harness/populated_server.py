"""A shared server on which one organisation has one of everything, and a valid request for each route."""

import base64
import hashlib
from contextlib import contextmanager
from itertools import product

from flash import __version__
from flash.common.settings import Settings
from flash.common.tunnel import FrameKind
from flash.core.wire import ADAPTER_FILES
from flash.server.deployments.tunnels import Tunnel, TunnelRequest
from tests.support.fakes.hub import TOKEN
from tests.support.harness.control_plane import SPEC, World, cloud, ended, report, stepped, tar_gz

# In all that the organisation stores, so that a leak can be seen.
MARK = "hush"
MODEL = "Qwen/Qwen3-0.6B"


def digest_of(content):
    return hashlib.sha256(content).hexdigest()


class Answering(Tunnel):
    """To a machine that answers at once."""

    @contextmanager
    def ask(self, payload):
        call = TunnelRequest()
        call.take(FrameKind.WHOLE, f'{{"said": "{MARK}"}}'.encode())
        yield call


class PopulatedServer:
    def __init__(self, folder, hub):
        settings = Settings(requests_per_second=10**6)
        self.world = world = World(folder, cloud(), shared=True, settings=settings, hub_url=hub.url)
        self.host = None
        self.acme, self.rival = acme, rival = world.tenant("acme"), world.tenant("rival")
        self.archive = tar_gz({"environment.py": MARK.encode()})
        self.environment = acme.push(self.archive, f"{MARK}-env", project_id=f"{MARK}-project").json()
        self.spec = {"model": MODEL, "project": f"{MARK}-project", "train": {}, "gpu": {}}
        self.spec["environment"] = {"id": f"{MARK}-env", "secrets": ["JUDGE_KEY"], "params": {"word": MARK}}

        self.done, worker = self._start()
        self.weights = acme.upload(f"{MARK} weights".encode(), worker, "/worker/artifacts")
        adapter = zip(ADAPTER_FILES, [acme.upload(b'{"r": 8}', worker, "/worker/artifacts"), self.weights], strict=True)
        self.saved = {"kind": "saved", "step": 1, "final": True, "files": {"weights": self.weights, **dict(adapter)}}
        case = {"input": MARK, "expected": None, "before": {"score": 0}, "after": {"score": 1, "answer": MARK}}
        verdict = {"metric": "reward", "before": 0, "after": 1, "gain": 1, "low": 0.5, "high": 1, "cases": 9}
        self.judged = {"kind": "judged", "verdict": verdict | {"result": "better", "examples": [case]}, "files": {}}
        self.line = {"kind": "log", "level": "output", "text": MARK}
        assert report(worker, self.line, stepped(1), self.saved, self.judged, ended("completed")).is_success
        self.host = self._deploy(f"{MARK}-model", f"{MARK}-spare")
        self.failed, worker = self._start()
        assert report(worker, ended("bad_input")).is_success
        self.running, stale = self._start()
        assert report(stale, ended("interrupted")).is_success
        successor = self._worker()
        self.package = successor.get("/worker/assignment").json()["package"]
        assert rival.submit(model=MODEL, environment=SPEC["environment"]).status_code == 201
        self.parts = [acme.upload(f"{MARK} {part}".encode()) for part in "ab"]

        self.joining = {"name": "box", "identity": "1", "version": __version__, "cards": [], "memory_gib": 8}
        keys = {scope: self._key(acme, scope) for scope in ("read", "write", "admin")}
        self.spare_key = self._key(acme, "read")["id"]
        assert acme.user.delete(f"/keys/{keys['admin']['id']}").is_success
        self.callers = {
            "nobody": world.client(""),
            "made-up key": world.client("flash_" + "x" * 43),
            "revoked key": world.client(keys["admin"]["key"]),
            "read": world.client(keys["read"]["key"]),
            "write": world.client(keys["write"]["key"]),
            "admin": acme.user,
            "rival's admin": rival.user,
            "operator's read": world.client(self._key(world, "read")["key"]),
            "operator": world.user,
            "member key": world.client(self._key(world, "member")["key"]),
            "worker": successor,
            "stale worker": stale,
            "rival's worker": self._worker(),
            "host": self.host,
            "member": world.client(world.user.post("/pool/members", json=self.joining).json()["token"]),
        }
        del self.callers["nobody"].headers["Authorization"]

    def request(self, operation):
        """The path's parameters and the body with which the rightful caller succeeds, as the document names them."""
        method, path = operation.split()
        run = {"cancel": self.running, "resume": self.failed}.get(path.rpartition("/")[2], self.done)
        values = {"run_id": run, "which": "step-1", "file": "weights", "name": "acme", "key_id": self.spare_key}
        values |= {"env_id": self.environment["id"], "digest": self.package if "/worker/" in path else self.weights}
        values |= {"versions": digest_of(b"versions"), "model": f"{MARK}-{'spare' if method == 'DELETE' else 'model'}"}
        chat = {"model": f"{MARK}-model", "messages": [{"role": "user", "content": "Hello"}]}
        body = {
            "POST /runs/{run_id}/deploy": {"name": f"{MARK}-model"},
            "POST /runs/{run_id}/chat": {"messages": chat["messages"]},
            "POST /runs/{run_id}/export": {"repository": "acme/model", "hf_token": TOKEN},
            "POST /worker/stock": {"number": 2},
            "POST /worker/gang": {"node_rank": 1},
            "POST /orgs": {"name": "newcomer"},
            "PATCH /orgs/{name}": {"max_gpus": 50},
            "POST /keys": {"name": "ci", "org": "acme"},
            "POST /projects": {"name": "another", "description": "new"},
            "POST /runs": self._submission(),
            "POST /sweeps": {"spec": SPEC | {"over": {"train.lora_rank": [4, 8]}}, "package": self.acme.package},
            "POST /predictions": {"spec": SPEC | {"models": [{"model": MODEL}]}, "package": self.acme.package},
            "POST /evaluations": self._submission() | {"spec": self.spec | {"models": [{"model": MODEL}]}},
            "POST /runs/{run_id}/resume": {"max_cost_usd": 50},
            "POST /quotes": {"spec": self.spec | {"train": {"init_from_adapter": self.done}}},
            "POST /doctor": {"spec": {"model": MODEL, "environment": SPEC["environment"]}},
            "POST /envs": {"name": "another", "package_b64": base64.b64encode(self.archive).decode()},
            "POST /artifacts/{digest}/parts": {"parts": self.parts},
            "PUT /artifacts/{digest}": b"new",
            "PUT /worker/artifacts/{digest}": b"output",
            "PUT /worker/caches/{versions}/{digest}": b"kernels",
            "POST /worker/reports": {"first": 0, "events": [stepped(1)]},
            "POST /pool/members": self.joining | {"name": "second"},
            "POST /pool/polls": {"number": 1, "workers": []},
        }.get(operation, chat if operation.startswith("POST /serve/") else None)
        if method == "PUT" or path.endswith("/parts"):
            values["digest"] = digest_of(body if method == "PUT" else f"{MARK} a{MARK} b".encode())
        return {name: value for name, value in values.items() if f"{{{name}}}" in path}, body

    def call(self, caller, operation):
        (method, path) = operation.split()
        (values, body) = self.request(operation)
        content = {"content" if isinstance(body, bytes) else "json": body}
        return self.callers[caller].request(method, path.format(**values), **content)

    def new_worker(self):
        """Of a run that nothing has been reported of. Others are cancelled, so that it need not wait."""
        for user, state in product((self.acme.user, self.rival.user), ("queued", "provisioning", "running")):
            for run in user.get("/runs", params={"state": state}).json():
                user.post(f"/runs/{run['id']}/cancel")
        self.running, worker = self._start()
        return worker

    def _deploy(self, *names):
        """Returns the worker of their host."""
        ids = [self.acme.user.post(f"/runs/{self.done}/deploy", json={"name": name}).json()["id"] for name in names]
        host = self._worker()
        assert report(host).is_success
        assert host.post("/worker/stock", json={"number": 1, "loaded": dict.fromkeys(ids, MARK)}).is_success
        self.world.app.state.tunnels.by_attempt = dict.fromkeys(range(100), Answering())
        return host

    def _submission(self):
        return {"spec": self.spec, "runtime_secrets": {"JUDGE_KEY": f"{MARK}-secret"}}

    def _start(self):
        return self.acme.user.post("/runs", json=self._submission()).json()["id"], self._worker()

    def _worker(self):
        """That of the next machine to be rented."""
        orders = self.world.machines.orders
        before = len(orders)
        for _ in range(60):
            self.world.wait(5, every=5, worker=self.host)
            if len(orders) > before:
                return self.world.client(orders[-1].variables["FLASH_WORKER_TOKEN"])
        raise AssertionError("no machine was rented")

    def _key(self, owner, scope):
        return owner.user.post("/keys", json={"name": MARK if owner is self.acme else "ci", "scope": scope}).json()
