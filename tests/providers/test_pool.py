"""The pool: the server's routes on a socket, real members, and real worker processes. The test turns the clock."""

import socket
import threading
from datetime import timedelta

import pytest
import uvicorn
from sqlalchemy.orm import sessionmaker

from flash import __version__
from flash.core.errors import ConflictError
from flash.core.machines import COUNTS, CPU
from flash.providers.base import LaunchRequest, NoCapacityError, OfferQuery
from flash.providers.host.gpus import InstalledGpu
from flash.providers.pool_protocol import JoinRequest
from flash.server.pool.provider import LOST_SECONDS, PoolProvider
from flash.server.storage.encryption import Vault
from flash.worker.pool.agent import DismissedError, PoolAgent
from tests.providers.contract import Contract, Harness, Scene
from tests.providers.processes import kill_workers, variables_of, workers_under
from tests.support.harness.command import wait_until
from tests.support.harness.control_plane import SPEC, World
from tests.support.harness.storage_backends import SECRET_KEY

IDLE_WORKER = "import time; time.sleep(600)"
TOKEN = "the-workers-own-token"


def joining(name, cards=2, **changes):
    rtx = {"name": "NVIDIA GeForce RTX 4090", "memory_gib": 23.99, "driver": "580.1"}
    own = [InstalledGpu(index=index, uuid=f"GPU-{name}-{index}", **rtx) for index in range(cards)]
    return JoinRequest(name=name, identity=name, version=__version__, cards=own, memory_gib=64).model_copy(
        update=changes
    )


class Pool(Harness):
    patience = 100

    def __init__(self, folder, url):
        self.folder = folder
        self.url = url
        self.members = {}
        self.said = []
        self.world = World(folder, self.provider(), default_providers=["pool"])

    def provider(self):
        return PoolProvider(
            sessionmaker(World.backend.engine(self.folder)), Vault([SECRET_KEY]), lambda: self.world.now
        )

    def join(self, name, details=None, url=None, **options):
        details = details or joining(name, **options)
        member = PoolAgent(url or self.url, "key", details, self.folder / name, self.said.append)
        member.join()
        self.members[name] = member
        return member

    def existing(self):
        return set(workers_under(self.folder))

    def make_foreign(self, name):
        self.join("other")
        self.launch(name, "other")

    def variables(self, name):
        return variables_of(self.folder, name)

    def kill(self, name):
        workers_under(self.folder)[name].kill()

    def take(self, offer):
        self.members.pop(offer.host).leave()

    def wait(self):
        for member in self.members.values():
            member.poll()

    def launch(self, name, host, count=1):
        provider = self.world.machines
        (offer,) = [offer for offer in provider.offers(OfferQuery([count])) if offer.host == host]
        provider.launch(
            LaunchRequest(name, offer, 0, {"FLASH_API_URL": "http://plane", "FLASH_WORKER_TOKEN": TOKEN}, "", [])
        )

    def run(self, name, host, count=1):
        """Returns its worker's variables."""
        self.launch(name, host, count)
        self.wait()
        self.wait()
        return wait_until(lambda: variables_of(self.folder, name))

    def states(self):
        return {machine.name: machine.state for machine in self.world.machines.machines()}

    def offers(self):
        offers = self.world.machines.offers(OfferQuery(COUNTS))
        return [(offer.host, offer.gpu, offer.count, offer.hourly_usd, offer.available) for offer in offers]

    def listing(self):
        return {member["name"]: member["state"] for member in self.world.user.get("/pool/members").json()}

    def pass_time(self, seconds, every=10):
        """With the server looking at the pool that often, and no member polling."""
        for _ in range(round(seconds / every)):
            self.world.now += timedelta(seconds=every)
            self.states()

    def stored(self):
        return self.world.dump()


@pytest.fixture
def pool(tmp_path, monkeypatch, backend):
    # No attempt stands behind these orders, so a real worker would be refused and exit.
    package = tmp_path / "stand-in" / "flash"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "worker.py").write_text(IDLE_WORKER)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pool = Pool(tmp_path, f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(uvicorn.Config(pool.world.app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield pool
        server.should_exit = True
        thread.join()
    kill_workers(tmp_path)


class TestPool(Contract):
    @pytest.fixture
    def harness(self, pool):
        pool.join("box")
        return pool

    @pytest.fixture
    def scene(self, harness):
        """A member gives its workers the URL by which it reached the server, so that is the one to order."""
        return Scene(harness, harness.url)


def test_gpus_are_priced_handed_out_and_come_back(pool, monkeypatch):
    monkeypatch.setenv("FLASH_API_KEY", "key")
    pool.join("box", cards=3, hourly_usd=0.5, url=pool.url.replace("127.0.0.1", "localhost"))
    pool.join("laptop", cards=0, hourly_usd=0.1)
    assert pool.offers() == [
        ("box", "RTX 4090", 1, 0.5, True),
        ("box", "RTX 4090", 2, 1.0, True),
        ("laptop", CPU, 1, 0.1, True),
    ]
    first = pool.run("first", "box", 2)
    second = pool.run("second", "box")
    third = pool.run("third", "laptop")
    assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]) == ("GPU-box-0,GPU-box-1", "GPU-box-2")
    assert (first["FLASH_DEVICE"], third["FLASH_DEVICE"]) == ("cuda", "cpu")
    assert first["FLASH_API_URL"].startswith("http://localhost:") and "FLASH_API_KEY" not in first
    assert not any(offer[-1] for offer in pool.offers())
    for host in ("box", "laptop"):
        with pytest.raises(NoCapacityError):
            pool.launch("fourth", host)
    pool.world.machines.terminate(pool.world.machines.machines()[0])
    assert pool.states()["first"] == "ending" and not pool.offers()[1][-1]
    pool.wait()
    pool.wait()
    assert pool.offers()[1][-1] and pool.existing() == {"second", "third"}


def test_an_order_is_repeated_until_it_has_started_and_its_token_is_then_dropped(pool):
    member = pool.world.client(pool.world.user.post("/pool/members", json=joining("box").model_dump()).json()["token"])

    def poll(number, *names):
        answer = member.post("/pool/polls", json={"number": number, "workers": [{"name": name} for name in names]})
        return [start["name"] for start in answer.json()["start"]]

    pool.launch("run", "box")
    assert poll(1) == poll(2) == ["run"] and "FLASH_WORKER_TOKEN" in pool.stored() and TOKEN not in pool.stored()
    assert poll(4, "run") == [] and "FLASH_WORKER_TOKEN" not in pool.stored()
    assert poll(3) == [] and pool.states() == {"run": "running"}
    assert poll(5) == [] and pool.states() == {"run": "failed"}
    assert member.headers["Authorization"].split()[1] not in pool.stored()
    assert [member.get(path).status_code for path in ("/runs", "/pool/members", "/worker/assignment")] == [401] * 3


def test_a_silent_members_machines_are_lost_and_killed_when_it_returns(pool):
    pool.join("box")
    pool.run("run", "box")
    pool.launch("unfetched", "box")
    pool.pass_time(LOST_SECONDS - 20)
    assert pool.states() == {"run": "running", "unfetched": "starting"} and pool.listing() == {"box": "silent"}
    pool.pass_time(20)
    assert pool.states() == {"run": "failed", "unfetched": "failed"} and TOKEN not in pool.stored()
    for machine in pool.world.machines.machines():
        pool.world.machines.terminate(machine)
    assert pool.states() == {} and not any(offer[-1] for offer in pool.offers())
    assert pool.existing() == {"run"}
    pool.wait()
    assert pool.existing() == set() and all(offer[-1] for offer in pool.offers())


def test_the_servers_downtime_is_not_the_members_silence(pool):
    pool.join("box")
    pool.run("run", "box")
    pool.pass_time(3 * 86400, every=86400)
    assert pool.states() == {"run": "running"}
    pool.wait()
    assert pool.listing() == {"box": "busy"} and pool.existing() == {"run"}


def test_a_forgotten_member_joins_again_by_itself(pool):
    pool.join("box")
    pool.pass_time(20 * 86400, every=86400)
    assert pool.listing() == {} and pool.offers() == []
    pool.wait()
    assert pool.listing() == {"box": "idle"}


def test_the_doctor_fails_a_spec_for_the_pool_while_no_member_polls(pool):
    def line():
        checks = pool.world.user.post("/doctor", json={"spec": SPEC}).json()["checks"]
        return next((check["status"], check["detail"]) for check in checks if check["subject"] == "pool")

    assert line() == ("failed", "no machine has joined")
    pool.join("box")
    assert line() == ("ok", "1 member, 2 offers, 0 open machines")
    pool.pass_time(60)
    assert line() == ("failed", "1 member, 2 offers (0 free), 0 open machines, box is silent")


def test_a_restarted_member_keeps_its_workers_and_one_that_leaves_ends_them(pool):
    pool.join("box")
    pool.run("run", "box")
    worker = workers_under(pool.folder)["run"]
    member = pool.join("box")
    pool.wait()
    assert pool.states() == {"run": "running"} and workers_under(pool.folder) == {"run": worker}
    member.leave()
    (machine,) = pool.world.machines.machines()
    assert (machine.state, machine.detail) == ("failed", "the pool member box left")
    assert pool.existing() == set() and pool.listing() == {}


def test_a_worker_that_cannot_start_fails_its_machine(pool):
    pool.join("box")
    (pool.folder / "box").write_text("a file where the folder should be")
    pool.launch("run", "box")
    pool.wait()
    pool.wait()
    (machine,) = pool.world.machines.machines()
    assert machine.state == "failed" and "could not be started" in machine.detail
    pool.world.machines.terminate(machine)
    pool.wait()
    pool.wait()
    assert pool.states() == {}


@pytest.mark.parametrize(
    ("details", "message"),
    [
        (joining("new", version="0.0.0"), f"has Flash 0.0.0 and the server has {__version__}"),
        (joining("box", identity="another"), "another machine is in the pool as `box`"),
        (joining("box").model_copy(update={"name": "twin"}), "`box` has already brought some of these GPUs"),
    ],
)
def test_a_clash_is_refused_and_costs_the_member_nothing(pool, details, message):
    pool.join("box")
    with pytest.raises(ConflictError, match=message):
        pool.join("second", details)
    pool.run("run", "box")
    assert pool.listing() == {"box": "busy"}


def test_after_the_servers_upgrade_a_member_finishes_its_run_and_stops(pool, monkeypatch):
    pool.join("box")
    pool.run("run", "box")
    for module in ("pool.provider", "pool.members"):
        monkeypatch.setattr(f"flash.server.{module}.__version__", "99.0")
    pool.wait()
    assert pool.listing() == {"box": "outdated"} and not any(offer[-1] for offer in pool.offers())
    assert pool.existing() == {"run"}
    pool.world.machines.terminate(pool.world.machines.machines()[0])
    pool.wait()
    with pytest.raises(DismissedError, match="install the server's version"):
        pool.wait()
