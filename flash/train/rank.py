"""One GPU's process, started by torchrun as `python -m flash.train.rank FOLDER LAUNCHER_PID`."""

import ctypes
import os
import re
import signal
import sys
import time
from pathlib import Path

from flash.common.importing import gc_paused
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.errors import FlashError, first_line
from flash.core.events import Ended
from flash.core.states import Reason
from flash.core.wire import Assignment
from flash.train.exits import ending_of_error
from flash.train.reporter import Reporter

# In the folder that the launcher and its ranks share.
EVENTS = "events"
STOP = "stop"
ENDINGS = "endings.jsonl"
_PR_SET_PDEATHSIG = 1
# What gloo, NCCL and torch's store say when the other end has died. If a rank did, torchrun or the worker ends this one
# while it waits, and the attempt ends with the cause instead of its echo.
ECHO_SECONDS = 20
_PEER_LOST = re.compile(
    r"(closed|reset) by (remote )?peer|broken pipe|remote process exited|gloo/transport|connection was likely closed",
    re.IGNORECASE,
)


def main(folder: Path, launcher: int) -> None:
    """Rank 0 runs the attempt, and the others serve it."""
    die_with(launcher)
    rank = int(os.environ["RANK"])
    status = 0
    try:
        _work(folder)
    except Exception as error:
        is_echo = not isinstance(error, FlashError) and _PEER_LOST.search(str(error))
        if is_echo:
            time.sleep(ECHO_SECONDS)
        if is_echo and Workspace(folder.parent).rendezvous.exists():
            print(first_line(error))  # It has the peer's address. A traceback would suggest a bug.
            ending = Ended(reason=Reason.WORKER_LOST, message=f"rank {rank} lost its connection to another machine")
        else:
            ending = ending_of_error(error, f"the trainer's rank {rank}")
        if ending.reason is Reason.TRAINER_CRASHED:
            ending.message += f" (on rank {rank})"
        _record(folder, ending)
        status = 1  # So that torchrun ends the others, which may be waiting for this one.
    sys.stdout.flush()
    os._exit(status)


def die_with(launcher: int) -> None:
    """torchrun starts each rank in a session of its own, where a kill of the worker's group would miss it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)


def _work(folder: Path) -> None:
    with gc_paused():
        import torch

        from flash.engine.distributed.executor import MultiGpuExecutor
        from flash.engine.distributed.ranks import Ranks
        from flash.train.planning import require_device
        from flash.train.training import run_training

    workspace = Workspace(folder.parent)
    device = load_settings().device or "cpu"
    if device == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    require_device(device)
    ranks = Ranks(folder, "nccl" if device == "cuda" else "gloo")
    sharded = Assignment.model_validate_json(workspace.assignment.read_bytes()).sharded
    executor = ranks.pair(MultiGpuExecutor(ranks, device, sharded))
    ranks.pair(workspace)
    if ranks.rank:
        ranks.pair(Reporter(lambda _: None))
        ranks.serve()
        return
    events = (folder / EVENTS).open("w", buffering=1, encoding="utf-8")
    reporter = ranks.pair(Reporter(lambda event: print(event.model_dump_json(), file=events)))
    _record(folder, Ended(reason=run_training(workspace, device, reporter, (folder / STOP).exists, executor)))
    ranks.dismiss()


def _record(folder: Path, ending: Ended) -> None:
    """The first ending counts. One write appends it whole."""
    with (folder / ENDINGS).open("ab", buffering=0) as endings:
        endings.write(ending.model_dump_json().encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
