"""Speaks up for the runs and machines of providers that this server was started without."""

from sqlalchemy import select

from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import OPEN, MachineRow, RunRow, lock_machine
from flash.server.runs import history, lifecycle
from flash.server.scheduler.launch import READY, lock_if_ready


def note_stranded(plane: ControlPlane) -> None:
    unseen = select(MachineRow.name, MachineRow.provider, MachineRow.problem)
    with plane.reads.begin() as session:
        machines = session.execute(unseen.where(OPEN, MachineRow.provider.not_in(plane.providers))).all()
        runs = session.execute(READY.with_only_columns(RunRow.id, RunRow.providers, RunRow.waiting)).all()
    for name, provider, known in machines:
        if (problem := f"it cannot be watched or ended, since {plane.why_unconfigured(provider)}") != known:
            with plane.sessions.begin() as session:
                (machine := lock_machine(session, name)).problem = problem
                history.log(session, machine.attempt.run, "warning", f"{name}: {problem}")
    for run_id, providers, known in runs:
        if (
            plane.providers.keys().isdisjoint(providers)
            and (why := "; ".join(map(plane.why_unconfigured, providers))) != known
        ):
            with plane.sessions.begin() as session:
                if run := lock_if_ready(session, run_id):
                    lifecycle.wait(session, run, why)
