"""Launches one machine for one run: the rows are committed first, so that no machine can exist without them."""

import secrets
from datetime import datetime

from sqlalchemy.orm import Session

from flash.core.errors import DiskFullError, FlashError, InputError, first_line
from flash.core.machines import PROVIDERS, Offer, Placement
from flash.core.states import AttemptState, MachineState, Reason
from flash.core.wire import JobKind
from flash.core.wording import dollars, duration, on_machines
from flash.providers.base import END_BY_VARIABLE, DeclinedError, LaunchRequest, NoCapacityError, Provider
from flash.providers.boot import boot
from flash.providers.registry import provider_class
from flash.server.accounts.keys import find_org
from flash.server.billing import ledger
from flash.server.billing.caps import caps_of
from flash.server.billing.offline import limits_of, may_park, training_limits
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import MachineRow, RunRow, lock_machine
from flash.server.placement.forwarding import add_sshd, rents_with_sshd
from flash.server.placement.offers import device_on
from flash.server.placement.readiness import model_obstacles, obstacles
from flash.server.runs import history, lifecycle
from flash.server.runs.views import models_of
from flash.server.scheduler.queue import QueuedRun, lock_if_ready
from flash.server.storage.encryption import SealedError


class NoRouteToServerError(FlashError):
    """A worker could not reach the server at present, so nothing was launched."""


def launch(plane: ControlPlane, provider: Provider, queued: QueuedRun, placement: Placement) -> None:
    """After NoCapacityError, DeclinedError or NoRouteToServerError, the run is queued. Listings settle other faults."""
    if found := obstacles(plane, provider.name):
        raise NoRouteToServerError(found[0])
    require_inputs(plane, queued, provider.name)
    request = _commit(plane, provider, queued, placement)
    if request is None:
        return
    try:
        provider.launch(request)
    except (NoCapacityError, DeclinedError):
        with plane.sessions.begin() as session:
            lifecycle.withdraw_attempt(session, lock_machine(session, request.name).attempt)
        raise
    except DiskFullError as error:
        _record(plane, request, None)  # So that what it left is ended like any machine.
        with plane.sessions.begin() as session:
            attempt = lock_machine(session, request.name).attempt
            if attempt.state is not AttemptState.ENDED:
                lifecycle.end_attempt(session, attempt, Reason.DISK_FULL, str(error), plane.clock())
    except Exception as error:
        _record(plane, request, first_line(error))
    else:
        _record(plane, request, None)


def require_inputs(plane: ControlPlane, queued: QueuedRun, provider: str) -> None:
    """Since the run was submitted, its token may have been revoked, or the server restarted without a key."""
    if provider in queued.checked:
        return
    try:
        with plane.reads.begin() as session:
            run = session.get_one(RunRow, queued.id)
            for secret in run.secrets:
                plane.vault.open(secret.value)
            models = models_of(session, plane, run)
    except (InputError, SealedError) as error:
        raise DeclinedError(str(error)) from None
    if found := model_obstacles(plane, provider, models):
        raise DeclinedError(found[0])
    queued.checked.add(provider)


def claim(
    plane: ControlPlane, session: Session, queued: QueuedRun, placement: Placement, is_warm: bool = False
) -> RunRow | None:
    """Locks the run, if the scheduler's choice still holds: it may have been cancelled, or its quota used up."""
    run = lock_if_ready(session, queued.id)
    if run is None or len(run.attempts) != queued.attempts:
        return None
    org = find_org(session, run.org, lock=True)
    quota = Quota.of(session, org, plane.clock())
    if not (quota.without(placement.offer) if is_warm else quota).allows(placement):
        return None
    org.served_at = plane.clock()
    return run


def announce(session: Session, machine: MachineRow, now: datetime, origin: str = "") -> None:
    """Writes the machine and the caps into the run's log."""
    run = machine.attempt.run
    placed = machine.placed
    to_go = f"; about {dollars(placed.total_usd)} to go" if placed.total_usd else ""
    history.log(session, run, "info", f"Machine: {_describe(placed.offer)}{origin}{to_go}")
    caps = caps_of(run, now).describe()
    if caps and run.kind is not JobKind.SERVING:
        history.log(session, run, "info", f"Caps: {caps}")
    if machine.ssh_host_key and may_park(machine.attempt):
        lasts = duration(training_limits(session, machine.attempt, now).seconds)
        text = f"If the server is away, the machine trains on for up to {lasts}, and then stops and keeps its work"
        history.log(session, run, "info", text)


def _commit(plane: ControlPlane, provider: Provider, queued: QueuedRun, placement: Placement) -> LaunchRequest | None:
    offer = placement.offer
    # The last part keeps the name of a withdrawn attempt from coming back.
    name = f"{plane.machine_prefix}{queued.id}-{queued.attempts + 1}-{secrets.token_hex(2)}"
    start = boot(plane.settings)
    with plane.sessions.begin() as session:
        run = claim(plane, session, queued, placement)
        if run is None:
            return None
        now = plane.clock()
        machine = MachineRow(name=name, org=run.org, provider=provider.name, build=start.build, created_at=now)
        machine.placement = placement.model_dump()
        machine.cards = offer.count
        machine.hourly_usd = offer.hourly_usd
        machine.billing_seconds = provider.billing_seconds
        ledger.begin(machine, now)
        variables = {
            "FLASH_API_URL": plane.url_for(provider.name),
            "FLASH_WORKER_TOKEN": lifecycle.start_attempt(session, run, machine, now),
            "FLASH_DEVICE": device_on(offer, run.device),
        }
        if PROVIDERS[provider.name].is_cloud or provider_class(provider.name).capabilities.is_dialled:
            session.flush()  # Which gives the new attempt its defaults.
            variables[END_BY_VARIABLE] = str(int(now.timestamp() + limits_of(session, machine.attempt, now).seconds))
        request = LaunchRequest(name, offer, placement.disk_gb, variables, start.image, start.command, org=queued.org)
        return add_sshd(plane, machine, request) if rents_with_sshd(plane, provider.name) else request


def _record(plane: ControlPlane, request: LaunchRequest, error: str | None) -> None:
    now = plane.clock()
    with plane.sessions.begin() as session:
        machine = lock_machine(session, request.name)
        attempt = machine.attempt
        attempt.run.waiting = None
        if error is None:
            machine.state = MachineState.UP
            machine.charges[0].began_at = now
        elif attempt.state is not AttemptState.ENDED:
            attempt.message = error
        if PROVIDERS[machine.provider].is_local:
            return
        if error is None:
            announce(session, machine, now)
        else:
            unclear = f"it is unclear whether a machine was made ({_describe(request.offer)}): {error}"
            history.log(session, attempt.run, "warning", f"{unclear}. No other is taken until it is known")


def _describe(offer: Offer) -> str:
    spot = " (spot)" if offer.spot else ""
    rate = f", {dollars(offer.hourly_usd)} an hour" if offer.hourly_usd else ""
    return f"{offer.count} x {offer.gpu}{on_machines(offer.nodes)}{spot} at {offer.provider}{rate}"
