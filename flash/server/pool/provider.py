"""The `pool` provider: machines that joined. They only dial out, so a launch waits here for the next poll."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from flash import __version__
from flash.core.machines import CPU, Offer
from flash.providers import gangs
from flash.providers.base import (
    LaunchRequest,
    Machine,
    MachineStatus,
    NoCapacityError,
    OfferQuery,
    Provider,
    ProviderCapabilities,
)
from flash.providers.host.gpus import gpu_offers, pick_gpus
from flash.providers.local import LocalProvider
from flash.server.db.columns import now
from flash.server.db.tables.pool import MemberRow, PoolMachineRow
from flash.server.pool.members import all_members, machines_of
from flash.server.storage.encryption import Vault

LOST_SECONDS = 300
# A longer gap between two looks at the pool may be the server's own downtime, so no more of it counts as silence.
LONGEST_GAP_SECONDS = 20
SHORTEST_GAP_SECONDS = 5  # So that looking at a healthy pool writes nothing.
FORGOTTEN = timedelta(days=1)


class PoolProvider(Provider):
    """Runs each worker as a process on a member of the pool."""

    name = "pool"
    capabilities = ProviderCapabilities(can_grow=True, has_members=True, runs_processes=True)
    timeouts = replace(LocalProvider.timeouts, boot=600, heartbeat=LOST_SECONDS)

    def __init__(self, sessions: sessionmaker[Session], vault: Vault, clock: Callable[[], datetime] = now) -> None:
        self._sessions = sessions
        self._vault = vault
        self._clock = clock

    def offers(self, query: OfferQuery) -> list[Offer]:
        with self._sessions.begin() as session:
            members = _count_silence(session, self._clock())
            offers = [offer for member in members for offer in self._offers(session, member, query.counts)]
            addresses = _gang_addresses(members)
            return offers + gangs.gang_offers([offer for offer in offers if offer.host in addresses], query)

    def launch(self, request: LaunchRequest) -> None:
        offer = request.offer
        with self._sessions.begin() as session:
            members = {member.name: member for member in all_members(session) if member.name in offer.hosts}
            current = [one for member in members.values() for one in self._offers(session, member, [offer.per_node])]
            if offer.nodes > 1:
                for node in gangs.split(request, current, _gang_addresses(members.values())):
                    self._order(session, members[node.offer.host], node)
            elif offer.model_copy(update={"available": True}) in current:
                self._order(session, members[offer.host], request)
            else:
                raise NoCapacityError(f"the pool member {offer.host} is busy, or has gone or changed")

    def machines(self) -> list[Machine]:
        with self._sessions.begin() as session:
            members = _count_silence(session, self._clock())
            present = {member.name for member in members if member.silent_seconds < LOST_SECONDS}
            machines = []
            for row in session.scalars(select(PoolMachineRow)).all():
                if row.member not in present:
                    row.fail(f"the pool member {row.member} fell silent")
                if row.ending and row.member not in present:
                    session.delete(row)  # Should the member return, it is told to end what the server does not know.
                else:
                    machines.append(_view(row))
            return gangs.fold(machines)

    def terminate(self, machine: Machine) -> None:
        with self._sessions.begin() as session:
            all_members(session)  # Their locks also stand for their machines.
            for row in session.scalars(select(PoolMachineRow).where(PoolMachineRow.name.startswith(machine.name))):
                if gangs.machine_name(row.name) == machine.name:
                    row.ending = True
                    row.variables = None

    def _order(self, session: Session, member: MemberRow, request: LaunchRequest) -> None:
        gpus = pick_gpus(request.offer, member.cards, _in_use(session, member)) if member.cards else []
        machine = PoolMachineRow(name=request.name, member=member.name, hourly_usd=request.offer.hourly_usd)
        machine.cards = [gpu.uuid for gpu in gpus]
        machine.variables = {name: self._vault.seal(value) for name, value in request.variables.items()}
        machine.created_at = self._clock()
        session.add(machine)

    def _offers(self, session: Session, member: MemberRow, counts: Sequence[int]) -> list[Offer]:
        if member.cards:
            offers = gpu_offers(self.name, member.cards, _in_use(session, member), counts)
        else:
            free = len(machines_of(session, member)) < member.cpu_runs
            offers = [Offer(provider=self.name, gpu=CPU, count=1, memory_gib=member.memory_gib, available=free)]
        # One that is away or behind is still shown, so that a run waits for it instead of failing or taking a CPU.
        ready = not member.is_quiet(self._clock()) and member.version == __version__
        own = {"host": member.name} | ({} if ready else {"available": False})
        return [offer.model_copy(update=own | {"hourly_usd": member.hourly_usd * offer.count}) for offer in offers]


def _count_silence(session: Session, now: datetime) -> list[MemberRow]:
    """Returns the members that are not forgotten."""
    members = []
    for member in all_members(session):
        gap = (now - member.counted_at).total_seconds()
        if abs(gap) >= SHORTEST_GAP_SECONDS:
            member.silent_seconds += min(max(gap, 0), LONGEST_GAP_SECONDS)
            member.counted_at = now
        if member.silent_seconds >= LOST_SECONDS and now - member.heard_at > FORGOTTEN:
            session.delete(member)
        else:
            members.append(member)
    return members


def _gang_addresses(members: Iterable[MemberRow]) -> dict[str, str]:
    return {member.name: member.gang_address for member in members if member.gang_address}


def _in_use(session: Session, member: MemberRow) -> list[str]:
    return [uuid for machine in machines_of(session, member) for uuid in machine.cards]


def _view(row: PoolMachineRow) -> Machine:
    state: MachineStatus = "starting" if row.variables else "running"
    if row.ending or row.failure:
        state = "ending" if row.ending else "failed"
    return Machine(row.name, f"{row.member}/{row.name}", state, row.hourly_usd, row.created_at, row.failure or "")
