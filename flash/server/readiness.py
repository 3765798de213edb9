"""Why a machine would be of no use: its worker could not reach the plane, or could not get the model."""

import ipaddress
import os
from pathlib import PurePath
from urllib.parse import urlsplit

import httpx

from flash.core.errors import first_line
from flash.core.ids import is_checkpoint_ref
from flash.core.machines import CLOUDS
from flash.core.spec import RunSpec
from flash.core.wire import Checkpoint
from flash.server.plane import Plane

PROBE_SECONDS = 10
_PRIVATE_NAMES = (".local", ".internal", ".lan", ".home.arpa")
_ADVICE = "set it to an address of the plane that they can reach, such as a tunnel's"


def obstacles(
    plane: Plane,
    provider_name: str,
    spec: RunSpec | None = None,
    hf_token: str | None = None,
    teacher: Checkpoint | None = None,
) -> list[str]:
    """Why nothing may be rented there. `teacher` is the checkpoint that the spec names as its teacher, if it does."""
    if provider_name == "local":
        return []
    found = [one] if (one := _url_obstacle(plane, provider_name)) else []
    return found + (model_obstacles(plane, provider_name, spec, hf_token, teacher) if spec else [])


def model_obstacles(
    plane: Plane, provider_name: str, spec: RunSpec, hf_token: str | None, teacher: Checkpoint | None
) -> list[str]:
    found = []
    for key, model, revision in _models(spec, teacher):
        if not PurePath(model).is_absolute():
            found.append(_hub_obstacle(plane, key, model, revision, hf_token or plane.hf_token))
        else:
            found.append(_folder_obstacle(plane, provider_name, key, model))
    return [one for one in found if one]


def _url_obstacle(plane: Plane, provider: str) -> str | None:
    url, is_set = plane.url_for(provider), bool(plane.settings.public_url)
    reach = _reach(url)
    if provider in CLOUDS:
        if reach == "public" or _is_on_this_machine(plane, provider):
            return _probe(plane, url) if is_set else None
    # A container shares the plane's network, a pool dials in, and a name inside a cluster need not resolve here.
    elif provider != "kubernetes" or is_set or reach != "loopback":
        return None
    cause = f"FLASH_PUBLIC_URL ({url}) is a {reach} address" if is_set else "FLASH_PUBLIC_URL is not set"
    return f"workers could not reach this plane: {cause}; {_ADVICE}"


def _folder_obstacle(plane: Plane, provider: str, key: str, folder: str) -> str | None:
    mounted = getattr(plane.providers.get(provider), "models", None)
    if provider == "pool" or _is_on_this_machine(plane, provider):  # Only a member can tell what it has.
        return None
    if mounted and PurePath(os.path.normpath(folder)).is_relative_to(mounted):
        return None
    otherwise = "" if provider in CLOUDS else f", or a folder under FLASH_{provider.upper()}_MODELS"
    return f"{key}: a machine at {provider} cannot see the folder {folder}; name a model on the hub{otherwise}"


def _probe(plane: Plane, url: str) -> str | None:
    try:
        answer = _ask(plane, "GET", f"{url}/v1/health")
        body = answer.json() if answer.is_success else None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"FLASH_PUBLIC_URL: {url} does not answer ({first_line(error)}), so workers could not reach this plane"
    except ValueError:
        body = None
    if isinstance(body, dict) and body.get("plane") == plane.id:
        return None
    return f"FLASH_PUBLIC_URL: what answers at {url} (with status {answer.status_code}) is not this plane"


def _ask(plane: Plane, method: str, url: str, token: str | None = None) -> httpx.Response:
    with httpx.Client(transport=plane.transport, timeout=PROBE_SECONDS, trust_env=_reach(url) != "loopback") as http:
        return http.request(method, url, headers={"Authorization": f"Bearer {token}"} if token else {})


def _is_on_this_machine(plane: Plane, provider: str) -> bool:
    """Whether the provider is a stand-in whose API, and so whose machines, are on loopback."""
    return _reach(getattr(plane.providers.get(provider), "url", "")) == "loopback"


def _reach(url: str) -> str:
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if host.rpartition(".")[2] == "localhost":
            return "loopback"
        return "private" if "." not in host or host.endswith(_PRIVATE_NAMES) else "public"
    return "loopback" if address.is_loopback or address.is_unspecified else "public" if address.is_global else "private"


def _models(spec: RunSpec, teacher: Checkpoint | None) -> list[tuple[str, str, str | None]]:
    models = [("model", spec.model, spec.revision)]
    if teacher:
        models.append(("train.teacher_model", teacher.model, teacher.revision))
    elif (name := spec.train.teacher_model) and not is_checkpoint_ref(name):
        models.append(("train.teacher_model", name, spec.train.teacher_revision))
    return models


def _hub_obstacle(plane: Plane, key: str, model: str, revision: str | None, token: str | None) -> str | None:
    """Only a refusal counts: a hub that the plane cannot reach may well answer the worker."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.errors import HFValidationError

    if constants.HF_HUB_OFFLINE:
        return None
    try:
        status = _ask(plane, "HEAD", hf_hub_url(model, "config.json", revision=revision), token).status_code
    except HFValidationError:
        return f"{key}: `{model}` is neither an absolute path nor a name on the hub"
    except (httpx.HTTPError, httpx.InvalidURL):
        return None
    if status not in (401, 403, 404):
        return None
    if token:
        return (
            f"{key}: the hub does not give `{model}` to this HF_TOKEN; check the name, and the account's access to it"
        )
    return f"{key}: `{model}` is gated, private or not on the hub; check the name, or set HF_TOKEN to a token for it"
