"""The inference server, which a worker starts as it would a trainer: `python -m flash.serve WORKSPACE EVENTS_FD`.

It gets the attempt's token and calls the control plane itself, so that answers pass through no other process.
"""

import asyncio
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from flash.client.worker import WorkerClient
from flash.common.importing import gc_paused
from flash.common.processes import descendants, kill_all
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.errors import UnavailableError
from flash.core.events import PATIENCE_SECONDS, Ended, Event
from flash.core.states import Reason
from flash.train.exits import ending_of_error
from flash.train.reporter import Reporter


def main(workspace: Workspace, events_fd: int) -> None:
    """Events go to `events_fd` as lines of JSON. A line on standard input asks it to drain and stop."""
    events = os.fdopen(events_fd, "w", buffering=1, encoding="utf-8")
    token = os.environ.pop("FLASH_WORKER_TOKEN")
    os.set_inheritable(events_fd, False)

    def send(event: Event) -> None:
        events.write(event.model_dump_json() + "\n")

    stop = threading.Event()
    reporter = Reporter(send)
    threading.Thread(target=_watch_worker, args=[stop], daemon=True).start()
    sys.setswitchinterval(0.001)  # A stream waits this long for a thread that renders a prompt.
    reporter.progress("starting")
    try:
        with gc_paused():
            from flash.serve.model_server import serve

        settings = load_settings()
        client = WorkerClient(settings.api_url or "", token, PATIENCE_SECONDS)
        # Not `asyncio.run`, which would wait for a download that is under way.
        serving = serve(workspace, client, settings.device or "cpu", reporter, stop.is_set)
        ending = asyncio.new_event_loop().run_until_complete(serving)
    except UnavailableError as error:
        ending = Ended(reason=Reason.WORKER_LOST, message=str(error))
    except Exception as error:
        ending = ending_of_error(error, "the inference server", "deploy with a larger --gpu")
    reporter.send(ending)
    _exit(0)


def _watch_worker(stop: threading.Event) -> None:
    while os.read(0, 64):
        stop.set()
    _exit(1)


def _exit(status: int) -> NoReturn:
    kill_all(descendants)  # vLLM's, which hold the GPUs.
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
