"""`python -m flash.worker FOLDER`: runs the attempt of FLASH_WORKER_TOKEN for the control plane at FLASH_API_URL."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from flash.client.worker import WorkerClient
from flash.common.addresses import align_proxy_variables
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.errors import ConflictError, FlashError, RefusedError
from flash.core.events import PATIENCE_SECONDS, Ended
from flash.core.states import Reason
from flash.plan.gpus import CUDA_VERSION, DRIVER_VERSION
from flash.providers.base import END_BY_VARIABLE, ProviderError
from flash.providers.host.gpus import is_old_driver, read_gpus
from flash.providers.host.isolation import PRIVATE_FOLDER, erase_variables, hide_process
from flash.providers.self_termination import Rental, take_rental
from flash.worker.attempt import AttemptRunner
from flash.worker.gang.node import node_rank
from flash.worker.gang_follower import follow
from flash.worker.offline import MachineDeadline, OfflineClient
from flash.worker.parking import ParkedWork
from flash.worker.warm_machine import WarmMachineLoop

# How long the control plane gets to terminate a rented machine whose attempt is over.
GRACE_SECONDS = 180


def main(patience: float = PATIENCE_SECONDS, grace: float = GRACE_SECONDS) -> None:
    """Runs the attempt. A rented machine that the control plane then fails to terminate ends or parks itself."""
    # Taken out of the environment, so that a run's code neither inherits them nor reads them there.
    variables = dict(os.environ)
    token = variables.pop("FLASH_WORKER_TOKEN", None)
    rental = take_rental(variables)
    end_by = variables.pop(END_BY_VARIABLE, None)
    erase_variables(os.environ.keys() - variables.keys())
    if PRIVATE_FOLDER in variables:
        hide_process()
    align_proxy_variables()
    deadline = MachineDeadline(int(end_by) - time.time() if end_by else math.inf)
    client = partial(OfflineClient, deadline=deadline) if end_by else WorkerClient
    parked_work = ParkedWork(Path(rental.kept_folder)) if rental and rental.can_end and rental.kept_folder else None
    try:
        if parked_work and parked_work.exists():
            _hand_over(parked_work, WorkerClient(*_address(parked_work.token()), patience))
        else:
            # Any other machine costs the same whether or not its worker waits, so that keeps its checkpoints.
            with deadline.enforced() if rental and rental.can_end else nullcontext():
                _work(token, rental, partial(client, patience=patience), parked_work)
                if rental and rental.can_end and not (parked_work and parked_work.exists()):
                    time.sleep(grace)
    except FlashError as error:
        sys.exit(f"flash worker: {error}")
    finally:
        if rental and rental.can_end:
            try:
                rental.end(keep_disk=bool(parked_work and parked_work.exists()))
            except ProviderError as error:
                print(f"flash worker: this machine could not terminate itself: {error}", file=sys.stderr)


def _address(token: str | None) -> tuple[str, str]:
    url = load_settings().api_url
    if not token or not url or len(sys.argv) != 2:
        raise FlashError("usage: FLASH_API_URL=... FLASH_WORKER_TOKEN=... python -m flash.worker FOLDER")
    return url, token


def _hand_over(parked_work: ParkedWork, client: WorkerClient) -> None:
    try:
        parked_work.hand_over(client)
    except (RefusedError, ConflictError):  # The control plane will never take it, so the disk would bill in vain.
        parked_work.discard()
        raise


def _work(
    token: str | None,
    rental: Rental | None,
    client: Callable[[str, str], WorkerClient],
    parked_work: ParkedWork | None,
) -> None:
    settings = load_settings()
    url, token = _address(token)
    connect = partial(client, url)
    workspace = Workspace(Path(sys.argv[1]).resolve())
    # RunPod starts a command again when it dies. A second worker would number its events from 0, and be misheard.
    if rental and workspace.assignment.exists():
        raise FlashError("this machine's worker has been started a second time")
    fault = _driver_fault() if rental and settings.device == "cuda" else None
    if fault:
        connect(token).report([Ended(reason=Reason.LAUNCH_FAILED, message=fault)])
    elif node_rank():
        follow(connect(token), workspace)
    elif rental:
        WarmMachineLoop(connect, workspace, settings.stall_seconds, parked_work).serve(token)
    else:
        AttemptRunner(connect(token), workspace, settings.stall_seconds).run()


def _driver_fault() -> str | None:
    try:
        gpus = read_gpus()
    except ProviderError as error:
        return f"the machine's NVIDIA driver does not work: {error}"
    if not gpus:
        return "the machine's container has no NVIDIA GPU"
    driver = gpus[0].driver
    if is_old_driver(driver):
        needs = f"the worker's CUDA {CUDA_VERSION} needs {DRIVER_VERSION} or later"
        return f"the machine's NVIDIA driver is {driver}, and {needs}"
    return None


if __name__ == "__main__":
    main()
