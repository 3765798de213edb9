"""Lambda's cloud. A machine is a VM, whose cloud-init script runs the worker's image."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import AliasPath, BaseModel, Field

from flash.common.settings import Settings
from flash.core.machines import Offer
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
from flash.providers.cloud_api import CloudApi, CloudResponse, variable, well_formed

# A launch must name an SSH key. Nobody holds this one's private half.
NO_LOGIN_KEY = "flash-no-login"
_GONE = ("terminated", "preempted")
_STATES: dict[str, MachineStatus] = {"active": "running", "unhealthy": "failed", "terminating": "ending"}
_MISSING = "global/object-does-not-exist"
_SCRIPT = """#!/bin/bash
{exports}
for _ in {{1..120}}; do docker info >/dev/null 2>&1 && nvidia-smi >/dev/null 2>&1 && break; sleep 5; done
if ! command -v nvidia-container-runtime-hook >/dev/null; then
  apt-get update && apt-get install -y nvidia-container-toolkit && systemctl restart docker
fi
for _ in 1 2 3; do docker pull -- {image} && break; sleep 10; done
{free_port}{run}
"""
# Lambda's firewall opens no other port, and its rules are the whole account's. So the VM's own sshd gives way.
_FREE_SSH_PORT = "systemctl disable --now ssh.socket\nsystemctl disable --now ssh.service\n"


class _Named(BaseModel):
    name: str


class _Priced(BaseModel):
    price_cents_per_hour: float


class _Type(_Named, _Priced):
    gpu_description: str = ""
    gpus: int = Field(validation_alias=AliasPath("specs", "gpus"))
    storage_gib: float = Field(validation_alias=AliasPath("specs", "storage_gib"))


class _Stock(BaseModel):
    instance_type: _Type
    regions_with_capacity_available: list[_Named]


class _Instance(BaseModel):
    id: str
    name: str | None = None
    status: str
    ip: str | None = None
    instance_type: _Priced | None = None


class _Ids(BaseModel):
    instance_ids: list[str] = Field(min_length=1)


class Lambda(CloudApi):
    """The `lambda` provider. It has only the account's key, which no machine is given, so none can end itself."""

    name = "lambda"
    title = "Lambda"
    default_url = "https://cloud.lambda.ai/api/v1"
    capabilities = ProviderCapabilities(has_fixed_disks=True, exposes_ssh=True)
    billing_seconds = 60
    rate_limits: ClassVar = {"any": (1, 1), "list": (1, 2), "launch": (1, 12)}
    ssh_key = ""
    image_family = ""

    @classmethod
    def configure(cls, settings: Settings) -> Self:
        provider = super().configure(settings)
        provider.ssh_key = variable("FLASH_LAMBDA_SSH_KEY")
        provider.image_family = variable("FLASH_LAMBDA_IMAGE_FAMILY")
        return provider

    def offers(self, query: OfferQuery) -> list[Offer]:
        """Lambda does not say which CUDA a machine has: the worker checks the driver when it starts."""
        types = self._read(dict, self._call("offers", "GET", "/instance-types"), "data")
        offers = []
        for stock in well_formed(_Stock, types.values()):
            kind = stock.instance_type
            size = re.search(r"(\d+) GB", kind.gpu_description)  # The only place that gives a GPU's memory.
            gpu = self._class_of(kind.name, float(size[1]) if size else None)
            if gpu and kind.gpus in query.counts and kind.storage_gib >= query.disk_gb:
                offers += [
                    Offer(
                        provider=self.name,
                        gpu=gpu.name,
                        count=kind.gpus,
                        memory_gib=gpu.memory_gib,
                        hourly_usd=kind.price_cents_per_hour / 100,
                        disk_gb=kind.storage_gib,
                        key=f"{kind.name}@{region.name}",
                    )
                    for region in stock.regions_with_capacity_available
                ]
        return offers

    def launch(self, request: LaunchRequest) -> None:
        kind, _, region = request.offer.key.partition("@")
        instance = {
            "name": request.name,
            "region_name": region,
            "instance_type_name": kind,
            "user_data": _user_data(request, self._variables(request)),
            "ssh_key_names": [self.ssh_key or self._no_login_key()],
            **({"image": {"family": self.image_family}} if self.image_family else {}),
        }
        self._read(_Ids, self._call("launch", "POST", "/instance-operations/launch", request, json=instance), "data")

    def machines(self) -> list[Machine]:
        return [
            Machine(
                instance.name or "",
                instance.id,
                _STATES.get(instance.status, "starting"),
                instance.instance_type.price_cents_per_hour / 100 if instance.instance_type else None,
                detail=f"the instance is {instance.status}",
                ssh_address=SshAddress(instance.ip, SSH_PORT) if instance.ip else None,
            )
            for instance in self._read(list[_Instance], self._call("list", "GET", "/instances"), "data")
            if instance.status not in _GONE
        ]

    def terminate(self, machine: Machine) -> None:
        # One at a time, since a stale id fails a whole batch.
        response = self._call(
            "terminate", "POST", "/instance-operations/terminate", json={"instance_ids": [machine.id]}
        )
        if _error(response.body).get("code") != _MISSING:
            self._read(dict, response, "data")

    def _no_login_key(self) -> str:
        try:
            if not self._has_no_login_key():
                response = self._call("keys", "POST", "/ssh-keys", json={"name": NO_LOGIN_KEY})
                # The name is refused if another server, or a request whose reply was lost, has just added it.
                if "data" not in response.body and not self._has_no_login_key():
                    raise self._failure(response)
        except DeclinedError:
            raise
        except ProviderError as error:
            raise NoCapacityError(str(error)) from None  # No machine has been asked for yet.
        return NO_LOGIN_KEY

    def _has_no_login_key(self) -> bool:
        keys = self._read(list[_Named], self._call("keys", "GET", "/ssh-keys"), "data")
        return any(key.name == NO_LOGIN_KEY for key in keys)

    def _complaint(self, body: dict[str, Any]) -> str:
        error = _error(body)
        return " ".join(str(error[part]) for part in ("message", "suggestion", "code") if error.get(part))

    def _kind_of(self, response: CloudResponse) -> type[ProviderError]:
        if _error(response.body).get("code") == "instance-operations/launch/insufficient-capacity":
            return NoCapacityError
        return DeclinedError if response.status in (400, 401, 403, 404) else ProviderError


def _error(body: dict[str, Any]) -> dict[str, Any]:
    return body["error"] if isinstance(body.get("error"), dict) else {}


def _user_data(request: LaunchRequest, variables: Mapping[str, str]) -> str:
    """Docker takes the values from its own environment: arguments would show them, and --env-file has no quoting."""
    run = ["docker", "run", "--detach", "--init", "--gpus=all", "--shm-size=32g", f"--entrypoint={request.command[0]}"]
    run += [f"--publish={SSH_PORT}:{SSH_PORT}"] if request.has_sshd else []
    run += [*(f"--env={name}" for name in variables), "--", request.image, *request.command[1:]]
    exports = "\n".join(f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items())
    free_port = _FREE_SSH_PORT if request.has_sshd else ""
    return _SCRIPT.format(exports=exports, image=shlex.quote(request.image), free_port=free_port, run=shlex.join(run))
