"""Rents one machine for one run: the rows are committed first, so that no machine can exist without them."""

import secrets
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.errors import DiskFullError, first_line
from flash.core.machines import Offer, Placement
from flash.core.states import AttemptState, MachineState, Reason, RunState
from flash.core.wording import dollars
from flash.providers.base import DeclinedError, LaunchRequest, NoCapacityError, Provider
from flash.providers.boot import boot
from flash.server.accounts.keys import find_org
from flash.server.billing import ledger
from flash.server.billing.caps import caps_of
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import OPEN, AttemptRow, MachineRow, RunRow, lock_machine, lock_run
from flash.server.placement.offers import device_on
from flash.server.runs import history, lifecycle

# A run gets no machine until its last is confirmed gone.
READY = select(RunRow).where(
    RunRow.state == RunState.QUEUED,
    ~select(AttemptRow.id).join(MachineRow).where(AttemptRow.run_id == RunRow.id, OPEN).correlate(RunRow).exists(),
)


def lock_if_ready(session: Session, run_id: str) -> RunRow | None:
    run = lock_run(session, run_id)  # By itself: a statement that waits for a lock sees other tables as they were.
    return run if session.scalar(READY.with_only_columns(RunRow.id).where(RunRow.id == run_id)) else None


def rent(plane: ControlPlane, provider: Provider, run_id: str, attempts: int, placement: Placement) -> None:
    """Raises NoCapacityError or DeclinedError, with the run queued again. Any other failure is left to listings."""
    order = _commit(plane, provider, run_id, attempts, placement)
    if order is None:
        return
    try:
        provider.launch(order)
    except (NoCapacityError, DeclinedError):
        with plane.sessions.begin() as session:
            lifecycle.withdraw_attempt(session, lock_machine(session, order.name).attempt)
        raise
    except DiskFullError as error:
        _record(plane, order, None)  # So that what it left is ended like any machine.
        with plane.sessions.begin() as session:
            attempt = lock_machine(session, order.name).attempt
            if attempt.state is not AttemptState.ENDED:
                lifecycle.end_attempt(session, attempt, Reason.DISK_FULL, str(error), plane.clock())
    except Exception as error:
        _record(plane, order, first_line(error))
    else:
        _record(plane, order, None)


def _commit(
    plane: ControlPlane, provider: Provider, run_id: str, attempts: int, placement: Placement
) -> LaunchRequest | None:
    offer, prefix, start = placement.offer, plane.machine_prefix, boot(plane.settings)
    with plane.sessions.begin() as session:
        run, now = lock_if_ready(session, run_id), plane.clock()
        if run is None or len(run.attempts) != attempts:  # Cancelled or placed elsewhere, since it was planned.
            return None
        share = Quota.of(session, org := find_org(session, run.org, lock=True), now)
        if not (share.has_room(placement) and share.can_pay(placement)):  # Another provider has just served it.
            return None
        org.served_at = now
        # The last part keeps the name of a withdrawn attempt from coming back.
        name = f"{prefix}{run.id}-{attempts + 1}-{secrets.token_hex(2)}"
        machine = MachineRow(name=name, provider=provider.name, hourly_usd=offer.hourly_usd, created_at=now)
        machine.placement, machine.billing_seconds = placement.model_dump(), provider.billing_seconds
        machine.org, machine.cards, machine.build = run.org, offer.count, start.build
        ledger.begin(machine, now)
        variables = {
            "FLASH_API_URL": plane.url_for(provider.name),
            "FLASH_WORKER_TOKEN": lifecycle.start_attempt(session, run, machine, now),
            "FLASH_DEVICE": device_on(offer, run.device),
        }
        return LaunchRequest(name, offer, placement.disk_gb, variables, start.image, start.command, run.org)


def _record(plane: ControlPlane, order: LaunchRequest, error: str | None) -> None:
    now = plane.clock()
    with plane.sessions.begin() as session:
        machine = lock_machine(session, order.name)
        attempt, run = machine.attempt, machine.attempt.run
        run.waiting = None
        if error is None:
            machine.state, machine.charges[0].began_at = MachineState.UP, now
        elif attempt.state is not AttemptState.ENDED:
            attempt.message = error
        if machine.provider == "local":
            return
        if error is None:
            announce(session, machine, now)
        else:
            unclear = f"it is unclear whether a machine was made ({_shape(order.offer)}): {error}"
            history.log(session, run, "warning", f"{unclear}. No other is taken until it is known")


def announce(session: Session, machine: MachineRow, now: datetime, origin: str = "") -> None:
    assert machine.placed
    run = machine.attempt.run
    to_go = f"; about {dollars(total)} to go" if (total := machine.placed.total_usd) else ""
    history.log(session, run, "info", f"Machine: {_shape(machine.placed.offer)}{origin}{to_go}")
    caps = caps_of(run, now).describe()
    if caps and not run.serves:
        history.log(session, run, "info", f"Caps: {caps}")


def _shape(offer: Offer) -> str:
    rate = f", {dollars(offer.hourly_usd)} an hour" if offer.hourly_usd else ""
    return f"{offer.count} x {offer.gpu}{' (spot)' * offer.spot} at {offer.provider}{rate}"
