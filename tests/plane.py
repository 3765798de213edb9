"""A plane in this process, with the test playing both the user and the workers."""

import base64
import hashlib
import io
import tarfile

from fastapi.testclient import TestClient
from sqlalchemy.orm import sessionmaker

from flash.server.app import create_app
from flash.server.artifacts import ArtifactStore
from flash.server.database import migrate, open_sqlite
from flash.server.plane import Plane
from flash.server.reconciler import Reconciler

SPEC = {"model": "org/model", "environment": {"dataset": "rows.csv"}}


class Machines:
    """A provider whose machines are names in a dict."""

    name, hourly_usd, capacity = "paper", 0.0, 1

    def __init__(self):
        self.up, self.failing_deletes, self.failing_launches = {}, 0, 0

    def launch(self, machine, variables):
        if self.failing_launches:
            self.failing_launches -= 1
            raise OSError("no stock")
        self.up[machine], self.device = variables["FLASH_WORKER_TOKEN"], variables.get("FLASH_DEVICE")

    def running(self):
        return set(self.up)

    def terminate(self, machine):
        if self.failing_deletes:
            self.failing_deletes -= 1
            raise OSError("try later")
        self.up.pop(machine, None)


class World:
    def __init__(self, folder):
        self.engine, self.machines = open_sqlite(folder / "flash.db"), Machines()
        migrate(self.engine)
        plane = Plane("http://plane", "key", sessionmaker(self.engine), ArtifactStore(str(folder)), self.machines)
        self.app, self.tick = create_app(plane), Reconciler(plane).tick
        self.user = self.client("key")
        self.package = self.upload(tar_gz({"train/rows.csv": b"input,output"}))

    def client(self, token):
        return TestClient(self.app, "http://plane/v1", headers={"Authorization": f"Bearer {token}"})

    def upload(self, content):
        digest = hashlib.sha256(content).hexdigest()
        assert self.user.put(f"/artifacts/{digest}", content=content).status_code == 204
        return digest

    def push(self, archive, name="sums", **more):
        return self.user.post("/envs", json={"name": name, "package_b64": base64.b64encode(archive).decode(), **more})

    def submit(self, **changes):
        return self.user.post("/runs", json={"spec": SPEC | changes, "package": self.package})

    def get(self, run, part=""):
        return self.user.get(f"/runs/{run}{part}").json()

    def worker(self):
        self.tick()
        (token,) = self.machines.up.values()
        return self.client(token)

    def saved(self, step):
        return {"kind": "saved", "step": step, "final": False, "files": {"weights": self.upload(bytes([step]))}}


def tar_gz(files, **options):
    """An archive as another tool would write it. A key is a name or a whole header."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz", **options) as tar:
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
