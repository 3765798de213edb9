"""What a cluster's nodes can offer, from the labels of NVIDIA's GPU feature discovery and what pods have taken."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import product

from flash.core.machines import Offer
from flash.plan.gpus import DRIVER_VERSION, identify
from flash.providers.base import OfferQuery
from flash.providers.host.gpus import is_old_driver
from flash.providers.kubernetes.api import Json

RESOURCE = "nvidia.com/gpu"
PRODUCT = "nvidia.com/gpu.product"
MEMORY = "nvidia.com/gpu.memory"
DRIVERS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")


@dataclass
class _Node:
    selector: dict[str, str]
    """The labels that it shares with the nodes that would do as well."""
    gpus: int
    free: int
    disk_gb: float


def has_gpus(node: Json) -> bool:
    """Whether NVIDIA's device plugin has found any."""
    return _gpus(node["status"].get("allocatable")) > 0


def why_unusable(node: Json) -> str | None:
    """Why no worker can run on the node. None if one can."""
    labels = node["metadata"].get("labels", {})
    conditions = node["status"].get("conditions", [])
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
    if is_old_driver(driver):
        return f"has driver {driver}, and {DRIVER_VERSION} is needed"
    return None


def usable_nodes(nodes: list[Json], pods: list[Json], waiting: list[tuple[Json, int]]) -> list[_Node]:
    """`waiting` is pod specs, with how many of each have no node yet. They count on the fullest that can take them."""
    from kubernetes.utils import parse_quantity

    usable = {}
    for node in nodes:
        if has_gpus(node) and not why_unusable(node):
            labels = node["metadata"]["labels"]
            has = node["status"]["allocatable"]
            selector = {name: labels[name] for name in (PRODUCT, MEMORY, *DRIVERS) if name in labels}
            disk_gb = float(parse_quantity(has.get("ephemeral-storage", 0))) / 1e9
            usable[node["metadata"]["name"]] = _Node(selector, _gpus(has), _gpus(has), disk_gb)
    for pod in pods:
        if host := usable.get(pod["spec"].get("nodeName")):
            host.free -= gpus_of(pod["spec"])
    for spec, missing in waiting:
        selected = [one for one in usable.values() if one.selector == spec.get("nodeSelector")]
        fit = [one for one in selected if one.free >= gpus_of(spec)]
        for host in sorted(fit, key=lambda one: one.free)[:missing]:
            host.free -= gpus_of(spec)
    return list(usable.values())


def node_offers(provider: str, nodes: list[_Node], query: OfferQuery, gpu_hourly_usd: float) -> list[Offer]:
    """One for each kind of node, count and size of gang. The cluster's scheduler chooses among the nodes of a kind."""
    kinds = defaultdict(list)
    for node in nodes:
        kinds[json.dumps(node.selector, sort_keys=True)].append(node)
    offers = []
    for key, alike in kinds.items():
        name = alike[0].selector[PRODUCT].replace("-", " ")
        memory_gib = round(int(alike[0].selector[MEMORY]) / 1024, 2)
        is_slice = "MIG" in name.split()  # Slices cannot work together.
        known = None if is_slice else identify(name, memory_gib)
        for count, size in [(1, 1)] if is_slice else product(query.counts, range(1, query.nodes + 1)):
            disks = sorted((node.disk_gb for node in alike if node.gpus >= count), reverse=True)
            if len(disks) < size or count not in query.counts:
                continue
            offer = Offer(
                provider=provider,
                gpu=known.name if known else name,
                count=count * size,
                nodes=size,
                memory_gib=memory_gib,
                hourly_usd=gpu_hourly_usd * count * size,
                disk_gb=disks[size - 1] or None,
                available=sum(node.free >= count for node in alike) >= size,
                key=key,
            )
            offers.append(offer)
    return offers


def gpus_of(spec: Json) -> int:
    """What the cluster's scheduler sets aside for a pod. An extended resource's request always equals its limit."""

    def limits(containers: list[Json]) -> list[int]:
        return [_gpus(one.get("resources", {}).get("limits")) for one in containers]

    starters = spec.get("initContainers", [])
    sidecars = [one for one in starters if one.get("restartPolicy") == "Always"]
    return max([sum(limits(spec["containers"] + sidecars)), *limits(starters)])


def _gpus(resources: Json | None) -> int:
    from kubernetes.utils import parse_quantity

    return int(parse_quantity((resources or {}).get(RESOURCE, 0)))
