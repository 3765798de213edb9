"""Gangs on a pool whose members the test plays: one bill, one cap, one end."""

from datetime import timedelta
from itertools import count

import pytest
from sqlalchemy.orm import sessionmaker

from flash import __version__
from flash.server.pool.provider import PoolProvider
from flash.server.storage.encryption import Vault
from tests.support.harness.control_plane import SPEC, World, ended, report
from tests.support.harness.storage_backends import SECRET_KEY

ENDPOINT = {"address": "10.0.0.1", "port": 29500}
GANG = {"provider": "pool", "nodes": 2, "prefer": "time"}


class Pool:
    def __init__(self, folder):
        sessions = sessionmaker(World.backend.engine(folder))
        self.world = World(folder, PoolProvider(sessions, Vault([SECRET_KEY]), lambda: self.world.now))
        self.members = {}
        self.workers = {}
        self.failures = {}
        self._polls = count(1)

    def join(self, name, address):
        card = {"index": 0, "uuid": name, "name": "NVIDIA H100 80GB HBM3", "memory_gib": 79.6, "driver": "580"}
        joining = {"name": name, "identity": name, "version": __version__, "cards": [card], "memory_gib": 64}
        response = self.world.user.post("/pool/members", json=joining | {"hourly_usd": 3.6, "gang_address": address})
        if response.is_success:
            self.members[name] = self.world.client(response.json()["token"])
            self.workers[name] = {}
        return response

    def step(self, times=4):
        for _ in range(times):
            self.world.now += timedelta(seconds=1)
            self.world.tick()
            for name, member in self.members.items():
                own = self.workers[name]
                workers = [{"name": worker, "failure": self.failures.get(worker)} for worker in own]
                orders = member.post("/pool/polls", json={"number": next(self._polls), "workers": workers}).json()
                own |= {order["name"]: order["variables"] for order in orders["start"]}
                for worker in orders["end"]:
                    del own[worker]

    def running(self):
        return {name: variables for name, own in self.workers.items() for variables in own.values()}

    def worker(self, member="a"):
        return self.world.client(self.running()[member]["FLASH_WORKER_TOKEN"])


@pytest.fixture
def pool(tmp_path):
    pool = Pool(tmp_path)
    for number, name in enumerate("abc", 1):
        pool.join(name, f"10.0.0.{number}")
    return pool


def test_both_machines_start_meet_are_billed_and_are_ended(pool):
    run = pool.world.start(**GANG)
    pool.step()
    places = {name: (one["FLASH_NODE_RANK"], one["FLASH_NODE_ADDRESS"]) for name, one in pool.running().items()}
    assert places == {"a": ("0", "10.0.0.1"), "b": ("1", "10.0.0.2")}
    leader = pool.worker("a")
    follower = pool.worker("b")
    assert leader.get("/worker/assignment").json().items() >= {"cards": 2, "nodes": 2}.items()
    assert leader.post("/worker/gang", json={"node_rank": 0, "endpoint": ENDPOINT}).json()["present"] == [0]
    met = follower.post("/worker/gang", json={"node_rank": 1}).json()
    assert met.items() >= {"present": [0, 1], "endpoint": ENDPOINT, "failure": None}.items()
    assert follower.post("/worker/gang", json={"node_rank": 2}).status_code == 409
    assert report(leader, ended("completed")).is_success
    assert follower.post("/worker/gang", json={"node_rank": 1}).status_code == 401
    pool.step()
    (attempt,) = pool.world.get(run)["attempts"]
    assert (attempt["nodes"], attempt["count"], attempt["hourly_usd"]) == (2, 2, 7.2)
    assert attempt["cost_usd"] == pytest.approx(attempt["seconds"] * 0.002) and attempt["seconds"] >= 3
    assert not pool.running() and not pool.world.user.get("/usage").json()["open_machines"]


def test_one_lost_node_ends_the_others_and_another_gang_goes_on(pool):
    run = pool.world.start(**GANG)
    pool.step()
    report(pool.worker())
    (lost,) = pool.workers["b"]
    pool.failures[lost] = "its worker has exited"
    pool.step(8)
    first, _ = pool.world.get(run)["attempts"]
    assert first["reason"] == "worker_lost" and "on the pool member b" in first["message"]
    assert "c" in pool.running() and [len(own) for own in pool.workers.values()].count(1) == 2
    assert not any(name.startswith(lost.removesuffix("-1of2")) for own in pool.workers.values() for name in own)


@pytest.mark.parametrize("told_by", ["its provider", "itself"])
def test_hosts_that_took_a_gang_down_are_left_out_of_the_next(pool, told_by):
    for number, name in enumerate("de", 4):
        pool.join(name, f"10.0.0.{number}")
    spec = SPEC | {"model": "Qwen/Qwen3-8B", "gpu": GANG | {"nodes": 3}}
    pool.world.user.post("/runs", json={"spec": spec, "package": pool.world.package}).raise_for_status()
    gangs = []
    for broken in "cd":
        pool.step(12)
        gangs.append("".join(pool.running()))
        if told_by == "itself":
            failure = {"reason": "launch_failed", "message": "no disk"}
            rank = int(pool.running()[broken]["FLASH_NODE_RANK"])
            pool.worker(broken).post("/worker/gang", json={"node_rank": rank, "failure": failure})
            report(pool.worker("a"), ended("launch_failed"))
        else:
            pool.failures |= dict.fromkeys(pool.workers[broken], "its worker has exited")
    pool.step(12)
    assert [*gangs, "".join(pool.running())] == ["abc", "abd", "abe"]


def test_the_cost_cap_counts_every_machine(pool):
    run = pool.world.start(**GANG, max_cost_usd=1)
    pool.step()
    worker = pool.worker()
    assert len(pool.running()) == 2
    for _ in range(40):
        pool.world.now += timedelta(seconds=14)
        report(worker)
        pool.step(1)
        if not pool.running():
            break
    status = pool.world.get(run)
    assert status["reason"] == "cost_cap" and 0.6 < status["cost_usd"] <= 1


def test_nodes_is_a_ceiling_that_the_quota_and_the_price_keep_below(pool):
    pool.world.start(**GANG | {"prefer": "cost"})
    pool.world.tenant("small", max_gpus=1).start(**GANG)
    pool.step(8)
    assert ["FLASH_NODE_RANK" in variables for variables in pool.running().values()] == [False, False]


def test_only_members_with_a_private_address_join_gangs(tmp_path):
    pool = Pool(tmp_path)
    assert "not a private address" in pool.join("a", "8.8.8.8").text
    pool.join("a", "10.0.0.1")
    pool.join("b", None)
    pool.world.start(**GANG)
    pool.step()
    assert ["FLASH_NODE_RANK" in variables for variables in pool.running().values()] == [False]


def test_a_provider_without_gangs_is_refused(pool):
    refusal = pool.world.submit(gpu={"provider": "runpod", "nodes": 2})
    assert "gpu.nodes: a run on several machines needs the provider" in refusal.json()["detail"]


def test_the_quote_prices_the_network_and_says_that_it_is_modelled(pool):
    def quote(model, **gpu):
        return pool.world.user.post("/quotes", json={"spec": SPEC | {"model": model, "gpu": GANG | gpu}}).json()

    copies = quote("Qwen/Qwen3-8B")
    sharded = quote("meta-llama/Llama-3.1-70B-Instruct", nodes=3, prefer="cost")
    assert (copies["nodes"], copies["sharded"], sharded["sharded"]) == (2, False, True)
    for one in (copies, sharded):
        assert sum(part["usd"] for part in one["parts"].values()) == pytest.approx(one["total_usd"])
        assert any("machines is modelled, not measured: 25 Gbit/s" in line for line in one["assumptions"])
    assert 0 < copies["parts"]["network"]["usd"] < copies["parts"]["training"]["usd"]
    assert sharded["parts"]["network"]["usd"] > sharded["parts"]["training"]["usd"]
    assert "network" not in quote("Qwen/Qwen3-8B", nodes=1)["parts"]
