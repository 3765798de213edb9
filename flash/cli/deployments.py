"""Finds a deployment by what a user calls it, and waits for one to be ready."""

import time
from typing import Any

import typer

from flash.cli.output import console
from flash.client import Client
from flash.core.deployments import Deployment
from flash.core.errors import FlashError, NotFoundError
from flash.core.ids import is_checkpoint_ref
from flash.core.prompting import PROMPTING_FILE, Prompting
from flash.core.wording import duration

POLL_SECONDS = 0.3


def deployed_as(client: Client, target: str) -> list[Deployment]:
    """Those that a name or a reference stands for, the one that answers first."""
    every = client.deployments()
    found = [one for one in every if target in (one.model, one.id)]
    if not found and is_checkpoint_ref(target):
        start = f"{client.checkpoint(target).id}/" if "/" in target else f"{target}/"
        found = [one for one in reversed(every) if f"{one.checkpoint}/".startswith(start)]
        if not found:
            raise NotFoundError(f"{target} is not deployed; `flash models deploy {target}` deploys it")
    if not found:
        raise NotFoundError(f"`{target}` is not deployed; `flash models deployments` lists what is")
    return sorted(found, key=lambda one: (one.state != "ready", one.state == "failed"))


def trained_tools(client: Client, deployment: Deployment) -> list[dict[str, Any]]:
    """Those that all of its training rows had."""
    checkpoint = client.checkpoint(deployment.checkpoint)
    if PROMPTING_FILE not in checkpoint.files:
        return []
    with client.downloaded(checkpoint.files[PROMPTING_FILE], PROMPTING_FILE) as file:
        return Prompting.model_validate_json(file.read_bytes()).tools


def until_ready(client: Client, deployment: Deployment, seconds: float) -> Deployment:
    """Or until it has failed. Each new message of its start is shown."""
    deadline = time.monotonic() + seconds
    shown = None
    client.patience = 300
    try:
        while deployment.state.is_pending:
            if time.monotonic() > deadline:
                raise FlashError(
                    f"{deployment.model} is not ready after {duration(seconds)} ({deployment.message}). "
                    "It keeps starting; `flash models deployments` shows it"
                )
            if deployment.message != shown:
                shown = deployment.message
                console.note(f"{deployment.model}: {shown}", "dim")
            time.sleep(POLL_SECONDS)
            deployment = client.deployment(deployment.id)
    except KeyboardInterrupt:
        console.note(f"It keeps starting. To stop it: flash models undeploy {deployment.id}")
        raise typer.Exit(130) from None
    return deployment
