"""Why a machine would be of no use: its worker could not reach the server, or could not get the model."""

import os
from collections.abc import Collection
from pathlib import PurePath
from typing import NamedTuple

import httpx

from flash.common.addresses import reach_of
from flash.core.errors import first_line
from flash.core.ids import is_checkpoint_ref
from flash.core.machines import PROVIDERS
from flash.core.wire import Checkpoint
from flash.providers.registry import provider_class
from flash.server.control_plane import ControlPlane
from flash.server.outbound import client_for
from flash.server.placement import hub
from flash.server.placement.forwarding import is_on_this_machine, rents_with_sshd
from flash.spec.jobs import InferenceSpec, JobSpec
from flash.spec.schema import RunSpec

_ADVICE = "set it to an address of the server that they can reach, such as a tunnel's"


class Models(NamedTuple):
    """Those that a run's worker must get, and what it has to get them with."""

    spec: JobSpec
    teacher: Checkpoint | None
    """The checkpoint that the spec names as its teacher, if it does."""
    hub_token: str | None
    uploaded: Collection[str] = ()

    def named(self) -> list[tuple[str, str, str | None]]:
        """The key, name and revision of each."""
        models = [("model", self.spec.model, self.spec.revision)]
        if isinstance(self.spec, InferenceSpec):
            bases = {(one.base, one.revision): one.name for one in self.spec.local_models}
            models += [(name, base, revision) for (base, revision), name in bases.items() if base]
        elif self.teacher:
            models.append(("train.teacher_model", self.teacher.model, self.teacher.revision))
        elif isinstance(self.spec, RunSpec):
            name = self.spec.train.teacher_model
            if name and not is_checkpoint_ref(name):
                models.append(("train.teacher_model", name, self.spec.train.teacher_revision))
        return models


def obstacles(plane: ControlPlane, provider: str, models: Models | None = None) -> list[str]:
    """Why nothing may be rented there."""
    found = list(filter(None, [_url_obstacle(plane, provider)]))
    urls = models.spec.api_urls if models and isinstance(models.spec, RunSpec) else {}
    for key, url in urls.items():
        if _is_out_of_reach(plane, provider, url):
            found.append(f"{key}: a machine at {provider} could not reach a {reach_of(url)} address")
    return found + (model_obstacles(plane, provider, models) if models else [])


def model_obstacles(plane: ControlPlane, provider: str, models: Models) -> list[str]:
    """Why a worker there could not get the models."""
    if PROVIDERS[provider].is_local and not plane.shared:  # It is the user's own machine.
        return []
    found = [
        _hub_obstacle(plane, key, name, revision, models.hub_token)
        for key, name, revision in models.named()
        if not PurePath(name).is_absolute()
    ]
    return [one for one in found if one] + unseen_folders(plane, provider, models)


def folders_to_upload(plane: ControlPlane, provider: str, models: Models) -> dict[str, str]:
    """By the spec's key."""
    return {
        key: name
        for key, name, _ in models.named()
        if PurePath(name).is_absolute() and name not in models.uploaded and not _sees(plane, provider, name)
    }


def unseen_folders(plane: ControlPlane, provider: str, models: Models) -> list[str]:
    """A message for each of `folders_to_upload`."""
    can_mount = provider_class(provider).capabilities.mounts_models
    otherwise = f", or a folder under FLASH_{provider.upper()}_MODELS" if can_mount else ""
    return [
        f"{key}: a machine at {provider} cannot see the folder {name}; upload it, as `flash train` does, or name "
        f"a model on the hub{otherwise}"
        for key, name in folders_to_upload(plane, provider, models).items()
    ]


def _url_obstacle(plane: ControlPlane, provider: str) -> str | None:
    if rents_with_sshd(plane, provider):
        return None
    url = plane.url_for(provider)
    is_set = bool(plane.settings.public_url)
    reach = reach_of(url)
    if PROVIDERS[provider].is_cloud:
        if reach == "public" or is_on_this_machine(plane, provider):
            return _probe(plane, url) if is_set else None
    # A container shares the server's network, a pool dials in, and a name inside a cluster need not resolve here.
    elif not provider_class(provider).capabilities.in_cluster or is_set or reach != "loopback":
        return None
    cause = f"FLASH_PUBLIC_URL ({url}) is a {reach} address" if is_set else "FLASH_PUBLIC_URL is not set"
    return f"workers could not reach this server: {cause}; {_ADVICE}"


def _is_out_of_reach(plane: ControlPlane, provider: str, url: str) -> bool:
    """By its name alone: the server calls no host that a spec chooses."""
    if is_on_this_machine(plane, provider):
        return False
    if PROVIDERS[provider].is_cloud:
        return reach_of(url) != "public"
    return provider_class(provider).capabilities.in_cluster and reach_of(url) == "loopback"


def _sees(plane: ControlPlane, provider: str, folder: str) -> bool:
    """On a shared server, a spec can name no file of the operator's, except under a folder that is offered for it."""
    runs_processes = provider_class(provider).capabilities.runs_processes
    if not plane.shared and (runs_processes or is_on_this_machine(plane, provider)):
        return True
    mounted = getattr(plane.providers.get(provider), "models", None)
    return bool(mounted and PurePath(os.path.normpath(folder)).is_relative_to(mounted))


def _probe(plane: ControlPlane, url: str) -> str | None:
    try:
        with client_for(plane, url) as http:
            answer = http.get(f"{url}/v1/health")
        body = answer.json() if answer.is_success else None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"FLASH_PUBLIC_URL: {url} does not answer ({first_line(error)}), so workers could not reach this server"
    except ValueError:
        body = None
    if isinstance(body, dict) and body.get("plane") == plane.id:
        return None
    return f"FLASH_PUBLIC_URL: what answers at {url} (with status {answer.status_code}) is not this server"


def _hub_obstacle(plane: ControlPlane, key: str, model: str, revision: str | None, token: str | None) -> str | None:
    """Only a refusal counts: a hub that the server cannot reach may well answer the worker."""
    if not hub.is_name(model):
        return f"{key}: `{model}` is neither an absolute path nor a name on the hub"
    if not hub.refuses(plane, model, revision, token):
        return None
    if token:
        return (
            f"{key}: the hub does not give `{model}` to this HF_TOKEN; check the name, and the account's access to it"
        )
    return f"{key}: `{model}` is gated, private or not on the hub; check the name, or set HF_TOKEN to a token for it"
