"""The states of runs, attempts and machines, and the reasons they end with."""

from collections.abc import Iterable
from enum import StrEnum


class RunState(StrEnum):
    """Where a run is in its life."""

    QUEUED = "queued"
    PROVISIONING = "provisioning"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DRY_RUN = "dry_run"
    """Only in the answer to a submission that asked for it. No such run is stored."""

    @property
    def ended(self) -> bool:
        return self not in (RunState.QUEUED, RunState.PROVISIONING, RunState.RUNNING)


class AttemptState(StrEnum):
    """Of one try at a run, on one machine."""

    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"


def is_settled(run: RunState, attempts: Iterable[AttemptState]) -> bool:
    """A cancelled run has ended at once, but its worker may still be saving the last step."""
    return run.ended and all(attempt is AttemptState.ENDED for attempt in attempts)


class MachineState(StrEnum):
    """Of a machine, by the control plane's books."""

    REQUESTED = "requested"
    UP = "up"
    ENDING = "ending"
    GONE = "gone"


class Reason(StrEnum):
    """Why an attempt or a run ended."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    BAD_INPUT = "bad_input"
    SCORING_FAILED = "scoring_failed"
    OUT_OF_MEMORY = "out_of_memory"
    TRAINER_CRASHED = "trainer_crashed"
    TRAINER_KILLED = "trainer_killed"
    STALLED = "stalled"
    WORKER_LOST = "worker_lost"
    LAUNCH_FAILED = "launch_failed"
    UNREACHABLE = "unreachable"
    UPLOAD_FAILED = "upload_failed"
    DISK_FULL = "disk_full"
    INTERRUPTED = "interrupted"
    NO_MACHINE = "no_machine"
    COST_CAP = "cost_cap"
    TIME_CAP = "time_cap"
    OVER_BUDGET = "over_budget"
    STOPPED_EARLY = "stopped_early"
    """Only for a sweep's trial, as is the next."""
    DIVERGED = "diverged"

    @property
    def worth_retrying(self) -> bool:
        """True where the fault lay outside the run, so that the same run may well succeed next time."""
        lost = (Reason.WORKER_LOST, Reason.LAUNCH_FAILED, Reason.UNREACHABLE, Reason.INTERRUPTED)
        return self in (Reason.TRAINER_KILLED, Reason.STALLED, Reason.DISK_FULL, *lost)
