"""What the server asks of the Hugging Face Hub: one small file of a model, which it never stores."""

import httpx
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from flash.server.control_plane import ControlPlane
from flash.server.outbound import client_for

LARGEST_CONFIG = 2**20


def is_name(model: str) -> bool:
    """Whether it has the form of a repository id."""
    try:
        validate_repo_id(model)
    except HFValidationError:
        return False
    return True


def refuses(plane: ControlPlane, model: str, revision: str | None, token: str | None) -> bool:
    """Whether the model is gated, private or absent for this token."""
    if constants.HF_HUB_OFFLINE:
        return False
    url = hf_hub_url(model, "config.json", revision=revision)
    try:
        with client_for(plane, url, token) as http:
            return http.head(url).status_code in (401, 403, 404)
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def read_config(plane: ControlPlane, model: str, revision: str | None, token: str | None) -> bytes | None:
    """The model's config.json, if it can be had."""
    if constants.HF_HUB_OFFLINE or not is_name(model):
        return None
    url = hf_hub_url(model, "config.json", revision=revision)
    content = b""
    try:
        with client_for(plane, url, token) as http, http.stream("GET", url, follow_redirects=True) as answer:
            for block in answer.raise_for_status().iter_bytes():
                content += block
                if len(content) > LARGEST_CONFIG:
                    return None
    except (httpx.HTTPError, httpx.InvalidURL):
        return None
    return content
