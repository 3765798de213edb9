"""Gangs for a provider of single hosts. The server sees one machine, so it bills, caps and ends all nodes together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from flash.core.gang import NODE_ADDRESS, NODE_RANK
from flash.core.machines import Offer
from flash.providers.base import LaunchRequest, Machine, MachineStatus, NoCapacityError, OfferQuery

# A node's name says how many there should be, so a listing alone shows that one is missing.
_NODE_NAME = re.compile(r"(?P<gang>.+)-(?P<rank>\d+)of(?P<nodes>\d+)")


def gang_offers(singles: Iterable[Offer], query: OfferQuery) -> list[Offer]:
    """Gangs of alike hosts, the free and cheap ones first. Each size has several, so a bad host can be left out."""
    kinds = defaultdict(list)
    cheapest_first = sorted(singles, key=lambda offer: (offer.hourly_usd, offer.host))
    for offer in sorted(cheapest_first, key=lambda offer: (not offer.available, offer.host in query.failed_hosts)):
        kinds[_kind(offer)].append(offer)
    gangs = []
    for alike in kinds.values():
        for nodes in range(2, min(query.nodes, len(alike)) + 1):
            gangs.append(_joined(alike[:nodes]))
            if len(alike) > nodes:
                gangs += [_joined(alike[:left_out] + alike[left_out + 1 : nodes + 1]) for left_out in range(nodes)]
    return gangs


def split(request: LaunchRequest, singles: Iterable[Offer], addresses: Mapping[str, str]) -> list[LaunchRequest]:
    """A launch for each node, from the hosts' offers as they are now and the address at which each is reached."""
    gang = request.offer
    free = {one.host: one for one in singles if one.available and _kind(one) == _kind(gang) and one.host in addresses}
    nodes = [free[host] for host in gang.hosts if host in free]
    if len(nodes) < gang.nodes or _joined(nodes) != gang.model_copy(update={"available": True}):
        raise NoCapacityError(f"one of {', '.join(gang.hosts)} is busy, or has gone or changed")
    return [
        replace(
            request,
            name=f"{request.name}-{rank}of{gang.nodes}",
            offer=offer,
            variables={**request.variables, NODE_RANK: str(rank), NODE_ADDRESS: addresses[offer.host]},
        )
        for rank, offer in enumerate(nodes)
    ]


def machine_name(worker: str) -> str:
    """That of its gang, if the worker is a node of one."""
    node = _NODE_NAME.fullmatch(worker)
    return node["gang"] if node else worker


def is_follower(worker: str) -> bool:
    """Whether it is a node of a gang other than node 0."""
    node = _NODE_NAME.fullmatch(worker)
    return bool(node and int(node["rank"]))


def fold(workers: Iterable[Machine]) -> list[Machine]:
    """Each gang's nodes as one machine, which is listed for as long as any of them is."""
    machines = []
    gangs: dict[tuple[str, int], dict[int, Machine]] = defaultdict(dict)
    for worker in workers:
        if node := _NODE_NAME.fullmatch(worker.name):
            gangs[node["gang"], int(node["nodes"])][int(node["rank"])] = worker
        else:
            machines.append(worker)
    for (name, size), nodes in gangs.items():
        state, detail = state_of_gang([(node.state, node.detail) for node in nodes.values()], size)
        created_at = min((node.created_at for node in nodes.values() if node.created_at), default=None)
        failed = next((rank for rank, node in nodes.items() if node.state == "failed"), None)
        machines.append(Machine(name, name, state, created_at=created_at, detail=detail, failed_node=failed))
    return machines


def state_of_gang(nodes: Sequence[tuple[MachineStatus, str]], size: int) -> tuple[MachineStatus, str]:
    """From its nodes' states and details. It runs only while all do."""
    states = {state for state, _ in nodes}
    if states == {"ending"}:
        return "ending", ""
    if "failed" in states:
        return next(node for node in nodes if node[0] == "failed")
    if "ending" in states or len(nodes) < size:
        return "failed", f"one of its {size} machines is gone"
    return next((node for node in nodes if node[0] == "starting"), ("running", ""))


def _kind(offer: Offer) -> tuple[str, int, str]:
    return offer.gpu, offer.per_node, offer.key


def _joined(nodes: Sequence[Offer]) -> Offer:
    together = {
        "nodes": len(nodes),
        "count": sum(node.count for node in nodes),
        "memory_gib": min(node.memory_gib for node in nodes),
        "hourly_usd": sum(node.hourly_usd for node in nodes),
        "disk_gb": min((node.disk_gb for node in nodes if node.disk_gb is not None), default=None),
        "available": all(node.available for node in nodes),
        "host": ",".join(node.host for node in nodes),
    }
    return nodes[0].model_copy(update=together)
