"""Decides on the user's machine whether a run goes to W&B, and with which key."""

import netrc
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from flash.client.submission import Notify
from flash.common.secrets import WANDB_KEY, env_files, look_up
from flash.core.errors import InputError
from flash.spec.schema import RunSpec
from flash.spec.validation import parse_spec

# W&B's own variables, which fill in what the spec leaves out.
_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY", "base_url": "WANDB_BASE_URL"}
_USUAL_URL = "https://api.wandb.ai"


def with_tracking(
    spec: RunSpec, given_key: str | None, folders: Sequence[Path], notify: Notify
) -> tuple[RunSpec, dict[str, str]]:
    """The spec with the `[wandb]` that it is submitted with, or none, and the key as a secret, if one is needed."""
    found = look_up([WANDB_KEY, "WANDB_MODE", *_VARIABLES.values()], env_files(folders))
    key = (given_key or found[WANDB_KEY]).strip()
    mode = found["WANDB_MODE"]
    is_asked = spec.wandb is not None
    off = spec.model_copy(update={"wandb": None})
    tables = spec.to_tables()
    if not is_asked and (not key or mode == "disabled"):
        return spec, {}
    own = {name: found[variable] for name, variable in _VARIABLES.items() if found[variable]} | tables.get("wandb", {})
    if mode == "disabled":
        notify("info", "Not sent to W&B: WANDB_MODE is disabled")
        return off, {}
    try:
        spec = spec.model_copy(update={"wandb": parse_spec(tables | {"wandb": own}).wandb})
    except InputError as error:
        raise InputError(f"{error} (from {', '.join(filter(found.get, _VARIABLES.values()))})") from None
    if "offline_dir" in own:
        return spec, {}
    if mode in ("offline", "dryrun"):
        notify("warning", f"not sent to W&B: WANDB_MODE is {mode}. To keep W&B's files, set wandb.offline_dir")
        return off, {}
    key = key or _key_of_login(own.get("base_url", _USUAL_URL))
    if not key:
        notify("warning", f"not sent to W&B: set {WANDB_KEY}, run `wandb login`, or set wandb.offline_dir")
        return off, {}
    if not is_asked:
        notify("info", f"Curves go to W&B, since {WANDB_KEY} is set. WANDB_MODE=disabled stops that")
    return spec, {WANDB_KEY: key}


def _key_of_login(url: str) -> str:
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        # Not `authenticators`, which falls back on the file's default password.
        if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(urlsplit(url).netloc):
            return entry[2] or ""
    return ""
