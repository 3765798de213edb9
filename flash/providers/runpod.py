"""RunPod's Secure Cloud, through REST v2. A machine is a pod."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, ClassVar

from pydantic import AliasPath, BaseModel, Field, FiniteFloat

from flash.core.machines import Offer
from flash.plan.gpus import CUDA_VERSION
from flash.plan.timeline import IMAGE_GB
from flash.providers.base import (
    SSH_PORT,
    DeclinedError,
    LaunchRequest,
    Machine,
    MachineStatus,
    NoCapacityError,
    OfferQuery,
    ProviderCapabilities,
    ProviderError,
    SshAddress,
)
from flash.providers.cloud_api import KEPT_FOLDER, CloudApi, CloudResponse, MachineKey, well_formed

DISK_USD_PER_GB_HOUR = 0.10 / 720
STOPPED_VOLUME_USD_PER_GB_HOUR = 0.20 / 720
SMALLEST_DISK_GB = 10
PAGE = 1000
# RunPod says to try the next candidate after these: no capacity has no fixed wording, and a pool may be forbidden.
_TRY_NEXT_OFFER = (400, 403)
_STATES: dict[str, MachineStatus] = {"RUNNING": "running", "EXITED": "failed", "ERROR": "failed"}


class _CatalogGpu(BaseModel):
    id: str
    memory: float
    price: float = Field(gt=0, validation_alias=AliasPath("price", "secure"))
    max_count: int = Field(validation_alias=AliasPath("maxCount", "secure"))
    availability: str


class _Port(BaseModel):
    private: int
    public: int
    ip: str
    type: str


class _Pod(BaseModel):
    id: str
    name: str | None = None
    status: str
    cost: float | None = None
    disk: float | None = None
    volume: float | None = Field(None, validation_alias=AliasPath("mounts", "persistent", "size"))
    created_at: datetime | None = Field(None, alias="createdAt")
    ports: list[object] | None = Field(None, validation_alias=AliasPath("runtime", "ports"))


class _Paging(BaseModel):
    more: bool = Field(False, alias="hasNextPage")
    cursor: str | None = Field(None, alias="nextCursor")


class _Pods(BaseModel):
    pods: list[_Pod]
    pagination: _Paging | None = None


class _BillingRecord(BaseModel):
    pod: str | None = Field(None, alias="podId")
    usd: FiniteFloat = Field(alias="totalAmount")


class RunPod(CloudApi):
    """The `runpod` provider."""

    name = "runpod"
    title = "RunPod"
    default_url = "https://api.runpod.io/v2"
    capabilities = ProviderCapabilities(exposes_ssh=True)
    machine_key = MachineKey(
        "RUNPOD_POD_ID", "RUNPOD_API_KEY", ("DELETE", "/pods/{}", None), ("POST", "/pods/{}/action", {"action": "stop"})
    )
    # Within the documented 3,000 calls an hour and 50,000 a day.
    rate_limits: ClassVar = {"any": (50, 60), "list": (5, 10)}

    def offers(self, query: OfferQuery) -> list[Offer]:
        disk_usd = (max(query.disk_gb, SMALLEST_DISK_GB) + _volume_gb(query.disk_gb)) * DISK_USD_PER_GB_HOUR
        params = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE", "minCudaVersion": CUDA_VERSION}
        offers = []
        for count in query.counts:
            response = self._call("offers", "GET", "/catalog/gpus", params={**params, "count": count})
            for listed in well_formed(_CatalogGpu, self._read(list, response, "gpus")):
                gpu = self._class_of(listed.id, listed.memory)
                if gpu and listed.availability != "NONE" and count <= listed.max_count:
                    offer = Offer(
                        provider=self.name,
                        gpu=gpu.name,
                        count=count,
                        memory_gib=gpu.memory_gib,
                        hourly_usd=listed.price * count + disk_usd,
                        key=listed.id,
                    )
                    offers.append(offer)
        return offers

    def launch(self, request: LaunchRequest) -> None:
        pod = {
            "name": request.name,
            "image": request.image,
            "gpu": {"id": request.offer.key, "count": request.offer.count, "minCudaVersion": CUDA_VERSION},
            "cloud": "SECURE",
            "disk": max(request.disk_gb, SMALLEST_DISK_GB),
            "mounts": {"persistent": {"size": _volume_gb(request.disk_gb), "path": KEPT_FOLDER}},
            "env": self._variables(request),
            "entrypoint": list(request.command[:1]),
            "cmd": list(request.command[1:]),
            # RunPod's own SSH proxy only gives a terminal, so the port is opened on the pod's public address.
            "ports": [f"{SSH_PORT}/tcp"] if request.has_sshd else [],
        }
        response = self._call("launch", "POST", "/pods", request, json=pod)
        if response.status in _TRY_NEXT_OFFER and self._complaint(response.body):
            raise NoCapacityError(str(self._failure(response)))
        self._read(_Pod, response)

    def machines(self) -> list[Machine]:
        pods: dict[str, _Pod] = {}
        cursors: list[str] = []
        while True:
            params = {"limit": PAGE, "cursor": cursors[-1]} if cursors else {"limit": PAGE}
            page = self._read(_Pods, self._call("page" if cursors else "list", "GET", "/pods", params=params))
            pods |= {pod.id: pod for pod in page.pods}
            paging = page.pagination  # Some versions of the API have none.
            if not (paging.more if paging else len(page.pods) == PAGE):
                return [_machine(pod) for pod in pods.values() if pod.status != "TERMINATED"]
            if not paging or not paging.cursor or paging.cursor in cursors:
                raise ProviderError("RunPod has more pods than it listed, and named no further page")
            cursors.append(paging.cursor)

    def terminate(self, machine: Machine) -> None:
        response = self._call("terminate", "DELETE", f"/pods/{machine.id}")
        if response.status != 204 and not (response.status == 404 and self._complaint(response.body)):
            raise self._failure(response)

    def terminate_self(self, machine: Machine) -> None:
        """A pod's own key may not be allowed to delete. Stopping ends the bill for its GPUs, at least."""
        try:
            self.terminate(machine)
        except DeclinedError:
            self.stop_self(machine)

    def restart(self, machine: Machine) -> None:
        self._require_success(self._call("start", "POST", f"/pods/{machine.id}/action", json={"action": "start"}))

    def billed(self, since: datetime, until: datetime) -> dict[str, float]:
        """There is a record for each pod and day, and RunPod widens the period to whole days."""
        params = {"startTime": _rfc3339(since), "endTime": _rfc3339(until), "bucketSize": "day"}
        response = self._call("billing", "GET", "/billing/pods", params=params)
        totals: dict[str, float] = defaultdict(float)
        for record in self._read(list[_BillingRecord], response, "records"):
            if record.pod:
                totals[record.pod] += record.usd
        return dict(totals)

    def _complaint(self, body: dict[str, Any]) -> str:
        return " ".join(str(part) for part in (body.get("detail") or body.get("title"), body.get("errors")) if part)

    def _kind_of(self, response: CloudResponse) -> type[ProviderError]:
        return DeclinedError if response.status in (400, 401, 402, 403, 413, 422) else ProviderError


def _volume_gb(disk_gb: int) -> int:
    """Stopping a pod erases its disk. The volume that it keeps needs no room for the image."""
    return max(disk_gb - IMAGE_GB, SMALLEST_DISK_GB)


def _rfc3339(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _machine(pod: _Pod) -> Machine:
    volume_gb = pod.volume or 0
    hourly_usd = pod.cost + ((pod.disk or 0) + volume_gb) * DISK_USD_PER_GB_HOUR if pod.cost else None
    is_stopped = pod.status == "EXITED"
    if is_stopped:
        hourly_usd = volume_gb * STOPPED_VOLUME_USD_PER_GB_HOUR
    created_at = pod.created_at and pod.created_at.replace(tzinfo=pod.created_at.tzinfo or UTC)
    state = _STATES.get(pod.status, "starting")
    ports = [port for port in well_formed(_Port, pod.ports or ()) if (port.private, port.type) == (SSH_PORT, "tcp")]
    address = SshAddress(ports[0].ip, ports[0].public) if ports else None
    detail = f"the pod's status is {pod.status}"
    return Machine(pod.name or "", pod.id, state, hourly_usd, created_at, detail, address, is_stopped)
