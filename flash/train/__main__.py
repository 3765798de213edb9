"""The trainer's process, started by a worker as `python -m flash.train WORKSPACE EVENTS_FD`.

Events go to that descriptor as lines of JSON. A line on standard input asks for a stop after the current step.
"""

import os
import sys
import threading
from pathlib import Path

from flash.common.importing import gc_paused
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.events import Ended, Event
from flash.core.wire import Assignment, JobKind
from flash.train.exits import ending_of_error
from flash.train.jobs.child_process import ChildEndedError
from flash.train.reporter import Reporter


def main(workspace: Workspace, events_fd: int) -> None:
    """Runs the attempt, and reports how it ended."""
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
        device = load_settings().device or "cpu"
        assignment = Assignment.model_validate_json(workspace.assignment.read_bytes())
        if assignment.kind is JobKind.EVALUATION:
            from flash.train.jobs.evaluation import run_evaluation

            return Ended(reason=run_evaluation(workspace, device, reporter))
        if assignment.kind is JobKind.PREDICTION:
            with gc_paused():
                from flash.train.jobs.prediction import run_prediction

            return Ended(reason=run_prediction(workspace, device, reporter))
        if assignment.cards > 1:
            from flash.train.torchrun import run_on_ranks

            return run_on_ranks(workspace, assignment.cards // assignment.nodes, device, reporter.send, stop)
        with gc_paused():
            from flash.train.training import run_training

        return Ended(reason=run_training(workspace, device, reporter, stop.is_set))
    except ChildEndedError as error:
        return error.ending
    except Exception as error:
        return ending_of_error(error)


def _watch_worker(stop: threading.Event) -> None:
    while os.read(0, 64):
        stop.set()
    os._exit(1)  # The worker is gone, so nothing that is computed from here on could be kept.


if __name__ == "__main__":
    main(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
