"""Speaks up for the runs and machines of providers that this plane was started without."""

from sqlalchemy import select

from flash.core.states import MachineState
from flash.server import lifecycle
from flash.server.plane import Plane
from flash.server.steps.renting import READY
from flash.server.tables import MachineRow


def note_stranded(plane: Plane) -> None:
    unseen = select(MachineRow).where(
        MachineRow.state != MachineState.GONE, MachineRow.provider.not_in(plane.providers)
    )
    with plane.sessions.begin() as session:
        for machine in session.scalars(unseen).all():
            problem = f"it cannot be watched or ended, since {plane.why_unconfigured(machine.provider)}"
            if machine.problem != problem:
                machine.problem = problem
                lifecycle.log(session, machine.attempt.run, "warning", f"{machine.name}: {problem}")
        for run in session.scalars(READY).all():
            if plane.providers.keys().isdisjoint(run.providers):
                lifecycle.wait(session, run, "; ".join(map(plane.why_unconfigured, run.providers)))
