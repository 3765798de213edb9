"""Runs an attempt on several GPUs. This process becomes torchrun, and speaks to the worker for all its ranks."""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch.distributed import DistError, TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from flash.common.interfaces import interface_with, listen_at
from flash.common.workspace import Workspace
from flash.core.errors import InputError, first_line
from flash.core.events import EVENT, Ended, Event
from flash.core.gang import Rendezvous
from flash.core.machines import Device
from flash.core.states import Reason
from flash.train.exits import ending_of_exit
from flash.train.rank import ENDINGS, EVENTS, STOP

# On one machine, nothing listens beyond loopback. torchrun's own store would, so a file takes its place.
_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# The machines of a gang all have their files by then, and only import torch.
RENDEZVOUS_SECONDS = 300


def run_on_ranks(
    workspace: Workspace, gpus: int, device: Device, send: Callable[[Event], None], stop: threading.Event
) -> Ended:
    """One rank for each of this machine's GPUs."""
    if sys.platform != "linux":
        raise InputError("training on several GPUs needs Linux; set gpu.count = 1")
    seen = torch.cuda.device_count() if device == "cuda" else 0
    if 0 < seen < gpus:
        raise InputError(f"this run was placed on {gpus} GPUs, but torch sees {seen}")
    folder = Path(tempfile.mkdtemp(prefix="ranks-", dir=workspace.root))
    # torchrun hands no descriptor down, so events come through a named pipe and a stop goes back as a file.
    os.mkfifo(folder / EVENTS)
    (folder / ENDINGS).touch()
    relay = threading.Thread(target=_relay, args=[folder / EVENTS, send], daemon=True)
    relay.start()
    threading.Thread(target=_pass_on, args=[stop, folder / STOP], daemon=True).start()
    gang = Rendezvous.model_validate_json(workspace.rendezvous.read_bytes()) if workspace.rendezvous.exists() else None
    with (folder / EVENTS).open("wb"):  # The relay ends when this is closed, even if rank 0 never got so far.
        try:
            statuses = start_ranks("flash.train.rank", gpus, folder, gang)
        except DistError as error:
            if not gang:
                raise
            where = f"port {gang.endpoint.port} of {gang.endpoint.address}"
            return Ended(reason=Reason.LAUNCH_FAILED, message=f"the gang did not meet at {where}: {first_line(error)}")
    relay.join()
    if endings := (folder / ENDINGS).read_bytes().splitlines():
        return Ended.model_validate_json(endings[0])
    if gang and gang.node_rank and not statuses:
        return Ended(reason=Reason.COMPLETED)
    # Once one has died, torchrun ends the others with SIGTERM.
    rank = min(statuses, key=lambda rank: (statuses[rank] == -signal.SIGTERM, rank), default=0)
    return ending_of_exit(statuses.get(rank, 0), f"the trainer's rank {rank}")


def start_ranks(module: str, count: int, folder: Path, gang: Rendezvous | None = None) -> dict[int, int]:
    """Run `python -m MODULE FOLDER THIS_PID` as ranks, to their end. Returns the exit statuses other than 0."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(psutil.Process().cpu_affinity()) // count)))
    meeting = _meet_gang(gang) if gang else _meet_here(folder)
    _store = _open_store(gang) if gang and not gang.node_rank else None  # It serves for as long as it is held.
    options = [f"--nproc-per-node={count}", f"--log-dir={folder / 'logs'}", "--no-python"]
    # torchrun fills in `$` templates in the arguments.
    command = [sys.executable, "-P", "-u", "-m", module, str(folder).replace("$", "$$"), str(os.getpid())]
    try:
        torchrun.run(torchrun.parse_args([*meeting, *options, *command]))
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    except SignalException as error:  # It has passed the signal on.
        return dict.fromkeys(range(count), -error.sigval)
    return {}


def _meet_here(folder: Path) -> list[str]:
    """Sets the variables for ranks on one machine, and returns torchrun's options."""
    os.environ |= _VARIABLES
    store = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"]
    return [*store, "--local-addr=127.0.0.1"]


def _meet_gang(gang: Rendezvous) -> list[str]:
    """The same for several machines. The rendezvous is the static one, since the server replaces a gang as a whole."""
    interface = interface_with(gang.address)
    os.environ |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}", "VLLM_HOST_IP": gang.address}
    return [
        f"--nnodes={gang.nodes}",
        f"--node-rank={gang.node_rank}",
        f"--master-addr={gang.endpoint.address}",
        f"--master-port={gang.endpoint.port}",
        f"--local-addr={gang.address}",
        f"--rdzv-conf=timeout={RENDEZVOUS_SECONDS}",
    ]


def _open_store(gang: Rendezvous) -> TCPStore:
    """On the gang's address alone. torchrun would listen on every interface, but shares a store that is open."""
    address = gang.endpoint.address
    port = gang.endpoint.port
    try:
        listener = listen_at(address, port).detach()
    except OSError as error:  # Something has taken the port since the worker chose it.
        raise DistError(str(error)) from None
    return TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener)


def _pass_on(stop: threading.Event, file: Path) -> None:
    stop.wait()
    file.touch()


def _relay(pipe: Path, send: Callable[[Event], None]) -> None:
    with pipe.open("rb") as lines:
        for line in lines:
            if line.endswith(b"\n"):  # A kill can tear the last one.
                send(EVENT.validate_json(line))
