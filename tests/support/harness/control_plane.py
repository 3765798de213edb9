"""A server in this process, with the test playing both the user and the workers."""

import base64
import copy
import hashlib
import io
import tarfile
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import httpx
from fastapi.testclient import TestClient

from flash.common.settings import Settings
from flash.core.machines import CPU, Offer
from flash.providers.base import Machine, ProviderError
from flash.server.api.app import create_app
from flash.server.control_plane import ControlPlane
from flash.server.db.columns import Base
from flash.server.db.engine import migrate
from flash.server.reconciler.loop import Reconciler
from flash.server.storage.encryption import Vault
from tests.support.harness.storage_backends import SECRET_KEY, Files

SPEC = {"model": "org/model", "environment": {"dataset": "rows.csv"}}


class Machines:
    """A provider whose machines are names in a dict."""

    billing_seconds = 1
    url = "http://127.0.0.1"

    def __init__(self, name="local", *offers):
        self.name = name
        self.capacity = 1
        self.stock = list(offers or [Offer(provider=name, gpu=CPU, count=1, memory_gib=8)])
        self.up = {}
        self.orders = []
        self.calls = Counter()
        self.failing_deletes = 0
        self.failing_lists = 0
        self.launch_errors = []
        self.lost_replies = 0

    def offers(self, wanted):
        self.calls["offers"] += 1
        free = self.capacity - sum(order.offer.count for order in self.up.values())
        return [offer.model_copy(update={"available": offer.count <= free}) for offer in self.stock]

    def launch(self, order):
        self.orders.append(order)
        if self.launch_errors:
            raise self.launch_errors.pop(0)
        self.up[order.name] = order
        if self.lost_replies:
            self.lost_replies -= 1
            raise ProviderError("the reply was lost")

    def machines(self):
        self.calls["list"] += 1
        if self.failing_lists:
            self.failing_lists -= 1
            raise ProviderError("try later")
        return [Machine(name, name, "running", order.offer.hourly_usd) for name, order in self.up.items()]

    def terminate(self, machine):
        if self.failing_deletes:
            self.failing_deletes -= 1
            raise ProviderError("try later")
        self.up.pop(machine.name, None)


def cloud(name="runpod", *rates, host=""):
    """One with room for many machines, and an H100 on offer at each rate."""
    card = {"provider": name, "gpu": "H100 SXM", "count": 1, "memory_gib": 79.6}
    offers = [Offer(**card, hourly_usd=rate, key=str(rate), host=host and f"{host}{rate}") for rate in rates or [3.6]]
    machines = Machines(name, *offers)
    machines.capacity = 99
    return machines


class World:
    backend = Files()

    def __init__(self, folder, *providers, now=None, **options):
        self.folder = folder
        self.engine = self.backend.engine(folder)
        self.now = now or datetime.now(UTC)
        migrate(self.engine)
        self.machines, *_ = providers = providers or [Machines()]
        named = {provider.name: provider for provider in providers}
        options = {"default_providers": list(named), "settings": Settings(public_url=None)} | options
        options = {"clock": lambda: self.now, "transport": httpx.MockTransport(self._answer)} | options
        options = {"vault": Vault([SECRET_KEY])} | options
        self.plane = ControlPlane("http://plane", "key", self.engine, self.backend.store(folder), named, **options)
        self.app = create_app(self.plane)
        self.tick = Reconciler(self.plane).tick
        self.user = self.client("key")
        self.package = self.upload(tar_gz({"train/rows.csv": b"input,output"}))

    def _answer(self, request):
        """The hub has every model, and any other URL leads to this server."""
        return httpx.Response(200, json={"plane": self.plane.id})

    def restart(self, **changes):
        self.tick = Reconciler(replace(self.plane, **changes)).tick

    def start(self, **gpu):
        """A run of a model that the planner knows."""
        response = self.submit(model="Qwen/Qwen3-0.6B", gpu=gpu)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def wait(self, seconds, every=1, worker=None):
        """Let time pass, with `worker` reporting all along."""
        for _ in range(round(seconds / every)):
            self.now += timedelta(seconds=every)
            if worker:
                report(worker)
            self.tick()

    def client(self, token):
        return TestClient(self.app, "http://plane/v1", headers={"Authorization": f"Bearer {token}"})

    def upload(self, content, client=None, route="/artifacts"):
        digest = hashlib.sha256(content).hexdigest()
        assert (client or self.user).put(f"{route}/{digest}", content=content).status_code == 204
        return digest

    def tenant(self, name, **limits):
        """The same server as another organisation's admin sees it."""
        other = copy.copy(self)
        other.user = self.client(self.user.post("/orgs", json={"name": name, **limits}).json()["admin_key"]["key"])
        other.package = other.upload(tar_gz({"train/rows.csv": f"input,output\n{name},b".encode()}))
        return other

    def dump(self):
        """Every row of the database, as text."""
        with self.engine.connect() as connection:
            return repr([connection.execute(table.select()).all() for table in Base.metadata.sorted_tables])

    def stored(self):
        return self.backend.digests(self.folder)

    def push(self, archive, name="sums", **more):
        return self.user.post("/envs", json={"name": name, "package_b64": base64.b64encode(archive).decode(), **more})

    def submit(self, **changes):
        return self.user.post("/runs", json={"spec": SPEC | changes, "package": self.package})

    def get(self, run, part=""):
        return self.user.get(f"/runs/{run}{part}").json()

    def worker(self):
        self.tick()
        self.tick()
        (order,) = self.machines.up.values()
        return self.client(order.variables["FLASH_WORKER_TOKEN"])

    def saved(self, step, worker=None):
        """Its file is uploaded by `worker`, or else by every worker that is up."""
        orders = [order for provider in self.plane.providers.values() for order in provider.up.values()]
        weights = hashlib.sha256(bytes([step])).hexdigest()
        for one in [worker] if worker else [self.client(order.variables["FLASH_WORKER_TOKEN"]) for order in orders]:
            one.put(f"/worker/artifacts/{weights}", content=bytes([step]))
        return {"kind": "saved", "step": step, "final": False, "files": {"weights": weights}}


def tar_gz(files, **options):
    """An archive as another tool would write it. A key is a name or a whole header."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz", **options) as tar:
        for name, content in files.items():
            header = tarfile.TarInfo(name) if isinstance(name, str) else name
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return out.getvalue()


def report(worker, *events, first=0):
    return worker.post("/worker/reports", json={"first": first, "events": events})


def stepped(step, loss=1.0):
    return {"kind": "stepped", "step": step, "steps": 9, "metrics": {"loss": loss}}


def ended(reason):
    return {"kind": "ended", "reason": reason, "message": "why"}
