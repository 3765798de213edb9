"""The simulation's pool, on which runs are gangs. The provider and the server's side are real; members are played."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from sqlalchemy import select
from sqlalchemy.orm import sessionmaker

from flash import __version__
from flash.core.errors import RefusedError
from flash.core.gang import NODE_RANK, CheckIn
from flash.core.states import RunState
from flash.providers.gangs import machine_name
from flash.providers.host.gpus import InstalledGpu
from flash.providers.pool_protocol import JoinRequest, PollRequest, WorkerStatus
from flash.server.api.auth import WorkerAuth
from flash.server.db.tables.pool import MemberRow, PoolMachineRow
from flash.server.db.tables.runs import RunRow
from flash.server.pool import members
from flash.server.pool.provider import LOST_SECONDS, PoolProvider
from flash.server.runs.gangs import check_in
from flash.server.storage.encryption import Vault
from tests.support.harness.control_plane import World
from tests.support.harness.storage_backends import SECRET_KEY

MEMBERS = 5
HOURLY_USD = 1.8
# The chance of each in a tick, for a member that has a node.
FAULTS = {"host killed": 0.008, "host cut off": 0.008, "node's worker died": 0.005, "orders lost": 0.1}


@dataclass
class Node:
    name: str
    variables: dict
    started_at: float
    working: bool = True
    twin: bool = False
    public_ssh: None = None
    given_up: bool = False
    """Its member was silent for so long that the server had to take it for gone."""
    seen_at: float = 0
    """When its member last told the server that it was running."""


@dataclass
class Member:
    name: str
    heard_at: float
    back_at: float = 0
    polls: int = 0
    nodes: dict = field(default_factory=dict)


class SimulatedPool:
    name = "pool"
    billing_seconds = 1

    def __init__(self, simulation, folder, leader):
        """`leader` plays the worker of a gang's node 0."""
        self._simulation = simulation
        self._sessions = sessionmaker(World.backend.engine(folder))
        self._leader = leader
        self._leaders = {}
        self.members = [Member(f"member-{number}", simulation.clock.now) for number in range(MEMBERS)]
        self.gangs = defaultdict(list)
        """Every node that was ever started."""

    def provider(self):
        return PoolProvider(self._sessions, Vault([SECRET_KEY]), self._now)

    def join(self):
        for number, member in enumerate(self.members):
            gpu = InstalledGpu(index=0, uuid=member.name, name="NVIDIA H100 80GB HBM3", memory_gib=79.6, driver="580")
            own = {"name": member.name, "identity": member.name, "gang_address": f"10.0.0.{number + 1}"}
            joining = JoinRequest(**own, version=__version__, cards=[gpu], memory_gib=64, hourly_usd=HOURLY_USD)
            self._simulation.world.user.post("/pool/members", json=joining.model_dump()).raise_for_status()

    def held(self):
        """The gangs of which the server could know that a node is still there."""
        return {machine_name(one.name) for member in self.members for one in member.nodes.values() if not one.given_up}

    def worker_exited(self, node):
        node.working = False

    destroy = worker_exited

    def tick(self, calm):
        simulation = self._simulation
        now = simulation.clock.now
        with self._sessions.begin() as session:
            ordered = set(session.scalars(select(PoolMachineRow.member)))
            is_wanted = ["pool"] in session.scalars(select(RunRow.providers).filter_by(state=RunState.QUEUED)).all()
        for member in self.members:
            if not (member.nodes or member.name in ordered or (is_wanted and now - member.heard_at > 15)):
                continue  # Polls that nobody waits for would be most of the simulation's time.
            for node in member.nodes.values():
                node.given_up |= now - member.heard_at >= LOST_SECONDS - 60  # The server counts in steps.
            if now < member.back_at:
                continue
            fault = next((name for name, chance in FAULTS.items() if simulation.random.random() < chance), None)
            fault = fault if member.nodes and not calm else None
            simulation.happened.update([fault] if fault else [])
            if fault in ("host killed", "node's worker died"):
                for node in member.nodes.values():
                    node.working = False
            if fault in ("host killed", "host cut off"):
                member.back_at = now + simulation.random.choice([20, 100, 900])
                continue
            for node in [node for node in member.nodes.values() if node.working]:
                self._act(node)
            if simulation.reconciler:
                self._poll(member, is_answered=fault != "orders lost")

    def _act(self, node):
        """While few members are free, a run takes one alone."""
        if not self._simulation.reconciler or (NODE_RANK in node.variables and not self._leads(node)):
            return
        if node.name not in self._leaders:
            self._leaders[node.name] = self._leader(self._simulation, self, node)
        self._leaders[node.name].act()

    def _leads(self, node):
        """It checks in. Node 0 goes to work once all have."""
        plane = self._simulation.plane
        rank = int(node.variables[NODE_RANK])
        try:
            worker = WorkerAuth("worker").admit(plane, node.variables["FLASH_WORKER_TOKEN"])
            present = check_in(plane, worker, CheckIn(node_rank=rank)).present
        except RefusedError:
            node.working = False
            return False
        return rank == 0 and len(present) == int(node.name.rpartition("of")[2])

    def _poll(self, member, is_answered):
        now = member.heard_at = self._simulation.clock.now
        member.polls += 1
        workers = [
            WorkerStatus(name=name, failure=None if one.working else "exited") for name, one in member.nodes.items()
        ]
        with self._sessions.begin() as session:
            poll = PollRequest(number=member.polls, workers=workers)
            orders = members.answer(
                session, Vault([SECRET_KEY]), session.get(MemberRow, member.name), poll, self._now()
            )
        for node in member.nodes.values():
            if node.working and node.name not in orders.end:
                node.seen_at = now
        if not is_answered:
            return
        for name in orders.end:
            del member.nodes[name]
        for order in orders.start:
            assert not member.nodes, "one GPU was given to two nodes"
            member.nodes[order.name] = node = Node(order.name, order.variables, now, seen_at=now)
            self.gangs[machine_name(order.name)].append(node)

    def _now(self):
        return datetime.fromtimestamp(self._simulation.clock.now, UTC)
