"""The `kubernetes` provider: a machine is a Job in one namespace."""

import threading
from collections import Counter, defaultdict
from importlib.util import find_spec
from typing import Self

from pydantic import ValidationError

from flash.common.settings import Settings
from flash.core.machines import CPU, Offer
from flash.providers.base import (
    DeclinedError,
    LaunchRequest,
    Machine,
    NoCapacityError,
    NotConfiguredError,
    OfferQuery,
    Provider,
    ProviderCapabilities,
    ProviderError,
    ProviderTimeouts,
)
from flash.providers.kubernetes.api import Cluster, Json
from flash.providers.kubernetes.jobs import (
    LABEL,
    KubernetesSettings,
    is_over,
    job_for,
    machine_of,
    network_policy_for,
    secret_for,
    size_of,
)
from flash.providers.kubernetes.nodes import RESOURCE, gpus_of, has_gpus, node_offers, usable_nodes, why_unusable

_NOT_OVER = "status.phase!=Succeeded,status.phase!=Failed"


class KubernetesProvider(Provider):
    """Runs each worker as a Job in FLASH_KUBERNETES_NAMESPACE."""

    name = "kubernetes"
    capabilities = ProviderCapabilities(in_cluster=True, can_grow=True, mounts_models=True)
    timeouts = ProviderTimeouts(min_interval=1, poll_interval=5, max_search_interval=10, settle=60, recheck=0)

    def __init__(self, settings: KubernetesSettings) -> None:
        self.models = settings.models
        self._settings = settings
        self._namespace = settings.namespace
        self._cluster = Cluster(settings.context)
        self._launching = threading.Lock()

    @classmethod
    def configure(cls, settings: Settings) -> Self:
        try:
            own = KubernetesSettings()
        except ValidationError as error:
            problem = error.errors()[0]
            name = f"FLASH_KUBERNETES_{str(problem['loc'][0]).upper()}"
            raise NotConfiguredError(f"{name}={problem['input']}: {problem['msg']}") from None
        if not own.namespace:
            raise NotConfiguredError("FLASH_KUBERNETES_NAMESPACE is not set")
        if bool(own.models_claim) != bool(own.models) or (own.models and not own.models.is_absolute()):
            raise NotConfiguredError(
                "FLASH_KUBERNETES_MODELS_CLAIM and FLASH_KUBERNETES_MODELS, an absolute path, go together"
            )
        if not find_spec("kubernetes"):
            raise NotConfiguredError('its client is missing; in Flash\'s checkout, run: pip install ".[kubernetes]"')
        return cls(own)

    def offers(self, query: OfferQuery) -> list[Offer]:
        nodes = self._nodes()
        if not self._settings.cpu_runs and all(map(why_unusable, nodes)):
            causes = "; ".join(f"{node['metadata']['name']} {why_unusable(node)}" for node in nodes[:3])
            raise ProviderError(f"Kubernetes has no usable GPU: {causes or f'no node has any {RESOURCE}'}")
        return self._offers(nodes, query)

    def launch(self, request: LaunchRequest) -> None:
        with self._launching:
            wanted = request.offer
            offers = self._offers(self._nodes(), OfferQuery([wanted.per_node], nodes=wanted.nodes))
            if not any((one.key, one.nodes) == (wanted.key, wanted.nodes) and one.available for one in offers):
                raise NoCapacityError(f"the cluster has no {request.offer.count} x {request.offer.gpu} free")
            job = self._cluster.call("create_namespaced_job", self._namespace, job_for(request, self._settings))
        try:
            if wanted.nodes > 1:  # Before the Secret, so that no pod listens without it.
                policy = network_policy_for(request, job)
                self._cluster.call("create_namespaced_network_policy", self._namespace, policy)
            self._cluster.call("create_namespaced_secret", self._namespace, secret_for(request, job))
        except ProviderError:
            self._delete(request.name, "Background")  # Without its Secret the pod never started.
            raise

    def machines(self) -> list[Machine]:
        jobs = self._jobs()
        pods = defaultdict(list)
        for pod in self._cluster.list("list_namespaced_pod", self._namespace, label_selector=LABEL):
            pods[_name(pod)].append(pod)
        machines = [machine_of(job, pods.pop(_name(job), []), self._settings.pending_seconds) for job in jobs]
        # A pod can outlive its Job, and holds its GPUs meanwhile.
        return machines + [Machine(name, name, "ending") for name, own in pods.items() if not all(map(is_over, own))]

    def terminate(self, machine: Machine) -> None:
        self._delete(machine.id, "Foreground")

    def _delete(self, name: str, policy: str) -> None:
        self._cluster.call("delete_namespaced_job", name, self._namespace, propagation_policy=policy, missing_ok=True)

    def _offers(self, nodes: list[Json], query: OfferQuery) -> list[Offer]:
        jobs = [job for job in self._jobs() if not (job["status"].get("failed") or job["status"].get("succeeded"))]
        specs = {_name(job): job["spec"]["template"]["spec"] for job in jobs}
        pods = self._pods() if nodes else []
        placed = Counter(_name(pod) for pod in pods if pod["spec"].get("nodeName"))
        waiting = [(specs[_name(job)], max(size_of(job) - placed[_name(job)], 0)) for job in jobs]
        offers = node_offers(self.name, usable_nodes(nodes, pods, waiting), query, self._settings.card_hourly_usd)
        if most := self._settings.cpu_runs:
            free = sum(not gpus_of(spec) for spec in specs.values()) < most
            offers.append(Offer(provider=self.name, gpu=CPU, count=1, memory_gib=0, available=free, key=CPU))
        return offers

    def _nodes(self) -> list[Json]:
        return list(filter(has_gpus, self._cluster.list("list_node")))

    def _jobs(self) -> list[Json]:
        return self._cluster.list("list_namespaced_job", self._namespace, label_selector=LABEL)

    def _pods(self) -> list[Json]:
        """Everybody's, where we may see them. Otherwise the cluster's scheduler finds out what is taken."""
        try:
            return self._cluster.list("list_pod_for_all_namespaces", field_selector=_NOT_OVER)
        except DeclinedError:
            return self._cluster.list("list_namespaced_pod", self._namespace, field_selector=_NOT_OVER)


def _name(thing: Json) -> str:
    return thing["metadata"].get("labels", {}).get(LABEL, "")
