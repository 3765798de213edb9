"""What a cluster's nodes can offer, from the labels of NVIDIA's GPU feature discovery and what pods have taken."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from flash.core.machines import Offer
from flash.plan.gpus import DRIVER_VERSION, identify
from flash.providers.kubernetes.api import Json

RESOURCE = "nvidia.com/gpu"
PRODUCT, MEMORY = "nvidia.com/gpu.product", "nvidia.com/gpu.memory"
DRIVERS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")


@dataclass
class Node:
    selector: dict[str, str]
    """The labels that it shares with the nodes that would do as well."""
    cards: int
    free: int
    disk_gb: float


def has_cards(node: Json) -> bool:
    return _cards(node["status"].get("allocatable")) > 0


def why_unusable(node: Json) -> str | None:
    labels, conditions = node["metadata"].get("labels", {}), node["status"].get("conditions", [])
    taints = [one for one in node["spec"].get("taints", []) if one["effect"] != "PreferNoSchedule"]
    driver = next((labels[name] for name in DRIVERS if name in labels), "")
    if node["spec"].get("unschedulable"):
        return "is cordoned"
    if not any(one["type"] == "Ready" and one["status"] == "True" for one in conditions):
        return "is not ready"
    if others := [one["key"] for one in taints if one["key"] != RESOURCE]:
        return f"has the taint {others[0]}"
    if not labels.get(PRODUCT) or not labels.get(MEMORY, "").isdecimal():
        return f"lacks the labels {PRODUCT} and {MEMORY}"
    if labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1"):
        return "shares each GPU among several pods"
    if driver.isdecimal() and int(driver) < DRIVER_VERSION:
        return f"has driver {driver}, and {DRIVER_VERSION} is needed"
    return None


def usable_nodes(nodes: list[Json], pods: list[Json], waiting: list[Json]) -> list[Node]:
    """`waiting` is the pod specs that have no node yet; each is counted on the fullest node that can take it."""
    from kubernetes.utils import parse_quantity

    usable = {}
    for node in nodes:
        if has_cards(node) and not why_unusable(node):
            labels, has = node["metadata"]["labels"], node["status"]["allocatable"]
            selector = {name: labels[name] for name in (PRODUCT, MEMORY, *DRIVERS) if name in labels}
            disk_gb = float(parse_quantity(has.get("ephemeral-storage", 0))) / 1e9
            usable[node["metadata"]["name"]] = Node(selector, _cards(has), _cards(has), disk_gb)
    for pod in pods:
        if host := usable.get(pod["spec"].get("nodeName")):
            host.free -= cards_of(pod["spec"])
    for spec in waiting:
        fit = [
            one for one in usable.values() if one.selector == spec.get("nodeSelector") and one.free >= cards_of(spec)
        ]
        if fit:
            min(fit, key=lambda one: one.free).free -= cards_of(spec)
    return list(usable.values())


def node_offers(nodes: list[Node], counts: Sequence[int], card_hourly_usd: float) -> list[Offer]:
    """One for each kind of node and count. The scheduler chooses among the nodes of a kind."""
    kinds = defaultdict(list)
    for node in nodes:
        kinds[json.dumps(node.selector, sort_keys=True)].append(node)
    offers = []
    for key, alike in kinds.items():
        name, memory_gib = alike[0].selector[PRODUCT].replace("-", " "), round(int(alike[0].selector[MEMORY]) / 1024, 2)
        is_slice = "MIG" in name.split()  # Slices cannot work together.
        known = None if is_slice else identify(name, memory_gib)
        offers += [
            Offer(
                provider="kubernetes",
                gpu=known.name if known else name,
                count=count,
                memory_gib=memory_gib,
                hourly_usd=card_hourly_usd * count,
                disk_gb=max(node.disk_gb for node in alike if node.cards >= count) or None,
                available=any(node.free >= count for node in alike),
                key=key,
            )
            for count in counts
            if count <= (1 if is_slice else max(node.cards for node in alike))
        ]
    return offers


def cards_of(spec: Json) -> int:
    """What the scheduler sets aside for a pod. An extended resource's request always equals its limit."""

    def limits(containers: list[Json]) -> list[int]:
        return [_cards(one.get("resources", {}).get("limits")) for one in containers]

    starters = spec.get("initContainers", [])
    sidecars = [one for one in starters if one.get("restartPolicy") == "Always"]
    return max([sum(limits(spec["containers"] + sidecars)), *limits(starters)])


def _cards(resources: Json | None) -> int:
    from kubernetes.utils import parse_quantity

    return int(parse_quantity((resources or {}).get(RESOURCE, 0)))
