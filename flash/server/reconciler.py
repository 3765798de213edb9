"""Makes the machines match the database. Providers are called outside transactions."""

import logging
from datetime import timedelta

from sqlalchemy import func, select

from flash.core.states import AttemptState, MachineState, Reason, RunState
from flash.server import lifecycle
from flash.server.plane import Plane
from flash.server.tables import AttemptRow, MachineRow, RunRow, now

SILENCE = timedelta(minutes=2)
_OPEN = AttemptRow.state != AttemptState.ENDED
_NOT_GONE = MachineRow.state != MachineState.GONE

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, plane: Plane) -> None:
        self._plane = plane
        self._listening_since = self._last_tick = now()

    def tick(self) -> None:
        # While the plane was down or the laptop asleep, no worker could be heard.
        if now() - self._last_tick > SILENCE / 4:
            self._listening_since = now()
        self._last_tick = now()
        self._end_lost_attempts()
        self._release_machines()
        while self._place_next_run():
            pass

    def has_work(self) -> bool:
        with self._plane.sessions.begin() as session:
            queued = session.scalar(select(RunRow.id).where(RunRow.state == RunState.QUEUED).limit(1))
            return bool(queued or session.scalar(select(MachineRow.name).where(_NOT_GONE).limit(1)))

    def _end_lost_attempts(self) -> None:
        running = self._plane.provider.running()
        with self._plane.sessions.begin() as session:
            for attempt in session.scalars(select(AttemptRow).where(_OPEN)).all():
                if attempt.machine.name not in running:
                    message = "its worker disappeared (the plane's server.log may say why)"
                    lifecycle.end_attempt(session, attempt, Reason.WORKER_LOST, message)
                elif now() - max(attempt.heard_at, self._listening_since) > SILENCE:
                    lifecycle.end_attempt(session, attempt, Reason.WORKER_LOST, "its worker stopped reporting")

    def _release_machines(self) -> None:
        with self._plane.sessions.begin() as session:
            names = session.scalars(select(MachineRow.name).join(AttemptRow).where(_NOT_GONE, ~_OPEN)).all()
        for name in names:
            try:
                self._plane.provider.terminate(name)
            except Exception:
                logger.exception("could not terminate %s; it stays open and will be tried again", name)
            if name not in self._plane.provider.running():
                with self._plane.sessions.begin() as session:
                    machine = session.get_one(MachineRow, name)
                    machine.state, machine.reason, machine.ended_at = MachineState.GONE, machine.attempt.reason, now()

    def _place_next_run(self) -> bool:
        provider = self._plane.provider
        with self._plane.sessions.begin() as session:
            if (session.scalar(select(func.count()).where(_NOT_GONE)) or 0) >= provider.capacity:
                return False
            waiting = select(RunRow).where(RunRow.state == RunState.QUEUED, ~RunRow.attempts.any(_OPEN))
            run = session.scalar(waiting.order_by(RunRow.created_at).limit(1))
            if run is None:
                return False
            machine, token = lifecycle.start_attempt(session, run, provider)
            name = machine.name
            variables = {"FLASH_API_URL": self._plane.url, "FLASH_WORKER_TOKEN": token}
            variables |= {"FLASH_DEVICE": run.device} if run.device else {}
        try:
            provider.launch(name, variables)
        except Exception as error:
            with self._plane.sessions.begin() as session:
                attempt = session.get_one(MachineRow, name).attempt
                lifecycle.end_attempt(session, attempt, Reason.LAUNCH_FAILED, f"its machine did not start ({error})")
            return False
        with self._plane.sessions.begin() as session:
            session.get_one(MachineRow, name).state = MachineState.UP
        return True
