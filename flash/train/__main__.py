"""The trainer's process, started by a worker as `python -m flash.train WORKSPACE EVENTS_FD`.

Events go to that descriptor as lines of JSON. A line on standard input asks for a stop after the current step.
"""

import os
import sys
import threading
import traceback
from pathlib import Path

from flash.core.errors import FlashError, ScoringError, first_line
from flash.core.events import Ended, Event
from flash.core.settings import load_settings
from flash.core.states import Reason
from flash.core.workspace import Workspace
from flash.train.reporter import Reporter


def main(workspace: Workspace, events_fd: int) -> None:
    events = os.fdopen(events_fd, "w", buffering=1, encoding="utf-8")
    os.set_inheritable(events_fd, False)

    def send(event: Event) -> None:
        events.write(event.model_dump_json() + "\n")

    stop = threading.Event()
    threading.Thread(target=_watch_worker, args=[stop], daemon=True).start()
    send(_attempt(workspace, Reporter(send), stop))
    sys.stdout.flush()
    # A library's threads can hold up a normal exit for minutes, and the machine is paid for meanwhile.
    os._exit(0)


def _attempt(workspace: Workspace, reporter: Reporter, stop: threading.Event) -> Ended:
    reporter.progress("starting")
    try:
        from flash.train.run import run_attempt

        return Ended(reason=run_attempt(workspace, load_settings().device or "cpu", reporter, stop.is_set))
    except FlashError as error:
        reason = Reason.SCORING_FAILED if isinstance(error, ScoringError) else Reason.BAD_INPUT
        return Ended(reason=reason, message=str(error))
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            advice = "use a smaller model or lower train.max_context_tokens"
            return Ended(reason=Reason.OUT_OF_MEMORY, message=f"the trainer ran out of memory; {advice}")
        return Ended(reason=Reason.TRAINER_CRASHED, message=f"{type(error).__name__}: {first_line(error)}")


def _watch_worker(stop: threading.Event) -> None:
    while os.read(0, 64):
        stop.set()
    os._exit(1)  # The worker is gone, so nothing that is computed from here on could be kept.


if __name__ == "__main__":
    main(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
