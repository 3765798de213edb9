"""Takes in workers' reports. Routine ones that arrive together share a transaction, which is most of their cost."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session, load_only

from flash.core.errors import ConflictError, RefusedError
from flash.core.events import Log, Progress, Report, ReportReply, Spent, Stepped
from flash.server.accounts.worker_tokens import WorkerIdentity, attempt_of, require_live
from flash.server.billing.offline import grant_limits, is_cancelled
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import AttemptRow, RunRow
from flash.server.runs.reports import receive

# Under load, reports gather for this long. A larger batch would keep users' requests from the interpreter.
GATHER_SECONDS = 0.1
LARGEST_BATCH = 40
MOST_ROUTINE_EVENTS = 50
# Between a worker's reports to a shared server, while it has only progress to tell.
SHARED_PACE_SECONDS = 5

_NEEDED = RunRow.state, RunRow.spec, RunRow.hf_token, RunRow.deleted_at, RunRow.progress, RunRow.latest_metrics
_RUNS = select(RunRow).where(RunRow.id.in_(bindparam("ids", expanding=True)))
# One that is locked is left to a transaction of its own, so that it holds up no others.
_RUNS = _RUNS.options(load_only(*_NEEDED, RunRow.step, RunRow.steps)).with_for_update(key_share=True, skip_locked=True)
_ATTEMPTS = select(AttemptRow).where(AttemptRow.id.in_(bindparam("ids", expanding=True)))

Outcome = ReportReply | Exception | None


class _Waiting(NamedTuple):
    worker: WorkerIdentity
    report: Report
    answer: Future[ReportReply | None]


class ReportBatcher:
    """Applies reports in batches, on a thread that lives while any are waiting."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._lock = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._is_working = False

    def alone(self, worker: WorkerIdentity, report: Report) -> ReportReply:
        with self._plane.sessions.begin() as session:
            return self._receive(session, attempt_of(session, worker), report)

    def together(self, worker: WorkerIdentity, report: Report) -> Future[ReportReply | None]:
        """Adds a report to a batch. Done once that is committed, or with None if it must be applied `alone`."""
        answer: Future[ReportReply | None] = Future()
        answer.set_running_or_notify_cancel()
        is_routine = all(isinstance(event, Log | Progress | Stepped | Spent) for event in report.events)
        if not is_routine or len(report.events) > MOST_ROUTINE_EVENTS:
            answer.set_result(None)
            return answer
        with self._lock:
            self._waiting.append(_Waiting(worker, report, answer))
            if not self._is_working:
                threading.Thread(target=self._work, name="report-batcher", daemon=True).start()
                self._is_working = True
        return answer

    def _work(self) -> None:
        while True:
            with self._lock:
                batch = self._waiting[:LARGEST_BATCH]
                self._waiting = self._waiting[LARGEST_BATCH:]
                if not batch:
                    self._is_working = False
                    return
            try:
                outcomes = self._commit(batch)
            except Exception:  # Taken alone, each meets its own fault, or none.
                outcomes = [None] * len(batch)
            is_busy = len(batch) + len(self._waiting) > 1
            for one, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    one.answer.set_exception(outcome)
                else:
                    one.answer.set_result(outcome)
            if is_busy and len(self._waiting) < LARGEST_BATCH:
                time.sleep(GATHER_SECONDS)

    def _commit(self, batch: Sequence[_Waiting]) -> list[Outcome]:
        with self._plane.sessions.begin() as session, session.no_autoflush:
            runs = {run.id: run for run in session.scalars(_RUNS, {"ids": [one.worker.run for one in batch]})}
            found = session.scalars(_ATTEMPTS, {"ids": [one.worker.attempt for one in batch]})
            attempts = {attempt.id: attempt for attempt in found}
            outcomes = list[Outcome]()
            for worker, report, _ in batch:
                try:  # These two are raised before anything is changed.
                    attempt = require_live(attempts.get(worker.attempt), worker)
                    outcomes.append(self._receive(session, attempt, report) if worker.run in runs else None)
                except (RefusedError, ConflictError) as error:
                    outcomes.append(error)
            return outcomes

    def _receive(self, session: Session, attempt: AttemptRow, report: Report) -> ReportReply:
        receive(session, self._plane, attempt, report)
        reply = ReportReply(stop=attempt.stop_asked_at is not None, finish_step=attempt.cap is not None)
        if report.wants_limits or (attempt.offline_until and is_cancelled(attempt)):
            reply.limits = grant_limits(session, attempt, self._plane.clock())
        if self._plane.shared and not reply.stop:
            reply.pace = SHARED_PACE_SECONDS
        return reply
