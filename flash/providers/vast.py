"""Vast.ai's market. Each offer is one host's machine, and a machine is a contract on it."""

import json
import re
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import AliasPath, BaseModel, Field, FiniteFloat

from flash.core.machines import HostNetwork, Offer
from flash.plan.gpus import CUDA_VERSION, provider_ids
from flash.plan.transfers import Transfers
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
from flash.providers.cloud_api import CloudApi, CloudResponse, MachineKey, well_formed

SMALLEST_DISK_GB = 8
HOSTS_PER_SHAPE = 8
# Below these, a host takes many paid minutes to download, or cannot load the weights that its GPUs would hold.
LEAST_DOWNLOAD_MBPS = 200
LEAST_RAM_MB = 30_000
# A bid of exactly the minimum is lost to the next one.
BID_MARGIN = 1.1
# What a run with a model of 8B moves. Offers are shortlisted before the run's own figures are known.
_USUAL_TRANSFERS = Transfers(downloaded=26e9, uploaded=2e9)
_INSTANCE = "/v0/instances/{}/"
_FREE = (None, "loading", "created")
_STOPPED = ("stopped", "exited")
_DISK_ONLY = (*_STOPPED, "offline")
_FAILED = (*_DISK_ONLY, "unknown", "frozen")
_CANNOT_START = re.compile("OCI runtime create failed|Error response from daemon")


class _Ask(BaseModel):
    id: int
    machine_id: int
    gpu_name: str
    num_gpus: int
    gpu_ram: float
    disk_space: float
    dph_base: float
    dph_total: float = Field(gt=0)
    min_bid: float | None = None
    cpu_ram: float
    inet_down: float = Field(gt=0)
    """In megabits a second."""
    inet_down_cost: float | None = None
    inet_up_cost: float | None = None


class _Binding(BaseModel):
    port: int = Field(alias="HostPort")


class _Instance(BaseModel):
    id: int
    label: str | None = None
    actual_status: str | None = None
    intended_status: str | None = None
    status_msg: str | None = None
    dph_base: float | None = None
    dph_total: float | None = None
    start_date: float | None = None
    public_ipaddr: str | None = None
    ssh_bindings: list[object] | None = Field(None, validation_alias=AliasPath("ports", f"{SSH_PORT}/tcp"))


class _Instances(BaseModel):
    instances: list[_Instance]
    next_token: str | None


class _Charge(BaseModel):
    source: str | None = None
    amount: FiniteFloat


class _Charges(BaseModel):
    results: list[_Charge]
    next_token: str | None = None


class _Done(BaseModel):
    success: Literal[True]


class Vast(CloudApi):
    """The `vast` provider."""

    name = "vast"
    title = "Vast"
    default_url = "https://console.vast.ai/api"
    capabilities = ProviderCapabilities(exposes_ssh=True)
    machine_key = MachineKey(
        "CONTAINER_ID", "CONTAINER_API_KEY", ("DELETE", _INSTANCE, None), ("PUT", _INSTANCE, {"state": "stopped"})
    )
    rate_limits: ClassVar = {"offers": (10, 60), "launch": (1, 4.5), "list": (1, 1), "terminate": (1, 3)}

    def offers(self, query: OfferQuery) -> list[Offer]:
        found = self._search(query, spot=False) + (self._search(query, spot=True) if query.spot else [])
        shapes: dict[tuple[str, int, bool], dict[str, Offer]] = defaultdict(dict)
        for offer in sorted(found, key=lambda offer: offer.hourly_usd):
            shapes[offer.gpu, offer.count, offer.spot].setdefault(offer.host, offer)
        return [offer for hosts in shapes.values() for offer in _shortlist(list(hosts.values()))]

    def launch(self, request: LaunchRequest) -> None:
        ask, _, bid = request.offer.key.partition("@")
        # Vast's own `ssh` runtype would bring its own host key, which could not be pinned.
        ports = {f"-p {SSH_PORT}:{SSH_PORT}": "1"} if request.has_sshd else {}
        contract = {
            "client_id": "me",
            "label": request.name,
            "image": request.image,
            "disk": max(request.disk_gb, SMALLEST_DISK_GB),
            "env": self._variables(request) | ports,
            "runtype": "args",
            "onstart": request.command[0],  # With this runtype it is the entry point.
            "args": list(request.command[1:]),
            "cancel_unavail": True,
            **({"price": float(bid)} if bid else {}),
        }
        response = self._call("launch", "PUT", f"/v0/asks/{ask}/", request, json=contract)
        left = response.body.get("new_contract")
        if left and response.body.get("success") is False:
            try:
                self.terminate(Machine(request.name, str(left), "failed"))
            except ProviderError as error:
                raise ProviderError(f"Vast left contract {left} after a failed launch: {error}") from None
            raise NoCapacityError("Vast could not start the machine, as happens when a bid is too low")
        self._read(_Done, response)

    def machines(self) -> list[Machine]:
        instances: dict[int, _Instance] = {}
        tokens: list[str] = []
        while True:
            params = {"limit": 25, "after_token": tokens[-1]} if tokens else {"limit": 25}
            page = self._read(_Instances, self._call("list", "GET", "/v1/instances/", params=params))
            instances |= {instance.id: instance for instance in page.instances}
            if not page.next_token:
                return [_machine(instance) for instance in instances.values()]
            if page.next_token in tokens:
                raise ProviderError("Vast's pages of instances go round in a circle")
            tokens.append(page.next_token)

    def terminate(self, machine: Machine) -> None:
        response = self._call("terminate", "DELETE", _INSTANCE.format(machine.id))
        # A 404 alone proves nothing: a bad key can get one too.
        if response.body.get("error") not in ("not_found", "no_such_instance"):
            self._read(_Done, response)

    def restart(self, machine: Machine) -> None:
        """While its GPU is taken, Vast queues the start and says that it has failed."""
        self._read(_Done, self._call("start", "PUT", _INSTANCE.format(machine.id), json={"state": "running"}))

    def billed(self, since: datetime, until: datetime) -> dict[str, float]:
        """With each instance's disk and transfer fees. Vast selects charges by the start of their day."""
        first_day = since.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        filters = {
            "day": {"gte": int(first_day.timestamp()), "lte": int(until.timestamp())},
            "type": {"in": ["instance"]},
        }
        totals: dict[str, float] = defaultdict(float)
        tokens: list[str] = []
        while True:
            params = {"select_filters": json.dumps(filters), "limit": "100"}
            params |= {"after_token": tokens[-1]} if tokens else {}
            page = self._read(_Charges, self._call("billing", "GET", "/v0/charges/", params=params))
            for charge in page.results:
                if charge.source and charge.source.startswith("instance-"):
                    totals[charge.source.removeprefix("instance-")] += charge.amount
            if not page.next_token:
                return dict(totals)
            if page.next_token in tokens:
                raise ProviderError("Vast's pages of charges go round in a circle")
            tokens.append(page.next_token)

    @staticmethod
    def _base_url(url: str) -> str:
        return url.rstrip("/").removesuffix("/v0")

    def _search(self, query: OfferQuery, spot: bool) -> list[Offer]:
        disk_gb = max(query.disk_gb, SMALLEST_DISK_GB)
        params = {
            "type": "bid" if spot else "on-demand",
            "gpu_name": {"in": provider_ids(self.name)},
            "num_gpus": {"in": list(query.counts)},
            "cuda_max_good": {"gte": float(CUDA_VERSION)},
            "disk_space": {"gte": disk_gb},
            "allocated_storage": disk_gb,
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "direct_port_count": {"gte": 1},
            "verified": {"eq": True},
            "inet_down": {"gte": LEAST_DOWNLOAD_MBPS},
            "cpu_ram": {"gte": LEAST_RAM_MB},
            "reliability2": {"gte": 0.95},
            "duration": {"gte": 24 * 3600},
            "order": [["dph_total", "asc"]],
            "limit": 3000,  # Or the cheap GPUs would crowd out the large ones.
        }
        response = self._call("offers", "POST", "/v0/bundles/", json=params)
        offers = []
        for ask in well_formed(_Ask, self._read(list, response, "offers")):
            gpu = self._class_of(ask.gpu_name, ask.gpu_ram / 1024)
            bid = round((ask.min_bid or 0) * BID_MARGIN, 4)
            if gpu and (bid or not spot) and ask.cpu_ram >= ask.num_gpus * ask.gpu_ram / 2:
                offer = Offer(
                    provider=self.name,
                    gpu=gpu.name,
                    count=ask.num_gpus,
                    memory_gib=min(gpu.memory_gib, round(ask.gpu_ram / 1024, 1)),
                    hourly_usd=bid + ask.dph_total - ask.dph_base if spot else ask.dph_total,
                    disk_gb=ask.disk_space,
                    spot=spot,
                    key=f"{ask.id}@{bid}" if spot else str(ask.id),
                    host=str(ask.machine_id),
                    network=HostNetwork(
                        download_rate=ask.inet_down * 1e6 / 8,
                        download_usd_per_gb=ask.inet_down_cost or 0,
                        upload_usd_per_gb=ask.inet_up_cost or 0,
                    ),
                )
                offers.append(offer)
        return offers

    def _complaint(self, body: dict[str, Any]) -> str:
        if body.get("success") is not False and not body.get("error"):
            return ""
        return ": ".join(str(body[part]) for part in ("error", "msg") if body.get(part))

    def _kind_of(self, response: CloudResponse) -> type[ProviderError]:
        if "no_such_ask" in self._complaint(response.body):
            return NoCapacityError
        declined = self._blames_key(response) or response.body.get("error") in ("insufficient_credit", "invalid_args")
        return DeclinedError if declined or response.status in (400, 403, 422) else ProviderError

    def _blames_key(self, response: CloudResponse) -> bool:
        return response.status == 401 or response.body.get("error") == "auth_error"


def _shortlist(cheapest_first: list[Offer]) -> list[Offer]:
    """The cheapest for a long run, and the cheapest for an hour's, where the download and its fee count."""

    def usd_for_an_hour(offer: Offer) -> float:
        hours = 1 + _USUAL_TRANSFERS.extra_seconds(offer) / 3600
        return hours * offer.hourly_usd + _USUAL_TRANSFERS.fee_usd(offer)

    for_an_hour = sorted(cheapest_first, key=usd_for_an_hour)
    return list(dict.fromkeys(cheapest_first[:HOSTS_PER_SHAPE] + for_an_hour[:HOSTS_PER_SHAPE]))


def _machine(instance: _Instance) -> Machine:
    state, detail = _state(instance)
    created_at = datetime.fromtimestamp(instance.start_date, UTC) if instance.start_date else None
    bindings = well_formed(_Binding, instance.ssh_bindings or ())
    host = (instance.public_ipaddr or "").strip()
    address = SshAddress(host, bindings[0].port) if host and bindings else None
    is_stopped = instance.intended_status == "stopped" or instance.actual_status in _STOPPED
    name = instance.label or ""
    return Machine(name, str(instance.id), state, _hourly_usd(instance), created_at, detail, address, is_stopped)


def _state(instance: _Instance) -> tuple[MachineStatus, str]:
    status = instance.actual_status
    if instance.intended_status == "stopped":
        return "failed", "the instance was outbid or stopped"
    # Only the phrase is passed on: the rest of Docker's error can quote the variables.
    fault = _CANNOT_START.search(instance.status_msg or "")
    if fault and status == "created":
        return "failed", f"the host could not start the container: {fault[0]}"
    detail = f"the instance is {status or 'being set up'}"
    if status in _FAILED:
        return "failed", detail
    return "running" if status == "running" else "starting", detail


def _hourly_usd(instance: _Instance) -> float | None:
    total = instance.dph_total or 0.0  # It stays the same whatever the status.
    if instance.actual_status in _DISK_ONLY:
        return total - (instance.dph_base or total)
    return 0.0 if instance.actual_status in _FREE else total or None
