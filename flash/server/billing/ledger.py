"""What machines cost. A charge is a stretch of one machine's life at the rate that its provider reported."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise

from flash.core.wire import Bill
from flash.providers.base import Machine
from flash.server.db.tables.runs import ChargeRow, MachineRow


def bill(machine: MachineRow, now: datetime, since: datetime | None = None) -> Bill:
    """What the machine has cost, in whole billing units."""
    seconds = usd = 0.0
    for instance in dict.fromkeys(charge.instance for charge in machine.charges):
        charges = _of(machine, instance)
        lived = sum(_seconds(charge, now) for charge in charges)
        rounding = math.ceil(round(lived, 6) / machine.billing_seconds) * machine.billing_seconds - lived
        for charge in charges:
            counted = _seconds(charge, now, since)
            if charge is charges[-1] and (since is None or (charge.ended_at or now) > since):
                counted += rounding
            seconds += counted
            usd += counted * charge.hourly_usd / 3600
    offer = machine.placement["offer"]
    shape = {"provider": machine.provider, "gpu": offer["gpu"], "count": offer["count"]}
    shape["is_reconciled"] = bool(machine.is_reconciled)
    shape["nodes"] = offer.get("nodes", 1)
    return Bill(**shape, hourly_usd=machine.hourly_usd, seconds=round(seconds, 6), cost_usd=usd)


def paid_ahead(machine: MachineRow, now: datetime) -> float:
    """The seconds that are left of the billing unit that has begun."""
    lived = sum(_seconds(charge, now) for charge in machine.charges)
    return -round(lived, 6) % machine.billing_seconds


def running(machine: MachineRow) -> list[ChargeRow]:
    """Its charges that have not ended."""
    return [charge for charge in machine.charges if charge.ended_at is None]


def was_listed(machine: MachineRow) -> bool:
    """Whether a listing has ever shown it."""
    return any(charge.instance is not None for charge in machine.charges)


def begin(machine: MachineRow, now: datetime) -> None:
    """Until a listing shows the machine, it is taken to exist, at the offer's rate."""
    machine.charges.append(ChargeRow(hourly_usd=machine.hourly_usd, began_at=now))


def record(machine: MachineRow, listed: list[Machine], asked_at: datetime, now: datetime) -> None:
    """Bring the charges into line with a listing. What changed at an unknown moment is dated to cost the most."""
    for one in listed:
        # Taken for free, a machine without a price would never reach its cap.
        rate = machine.hourly_usd if one.hourly_usd is None else one.hourly_usd
        if one.state == "running" and rate:
            machine.hourly_usd = rate
        if one.state == "starting" and machine.parked_at:  # It may run at any moment, and the server may sleep again.
            rate = machine.hourly_usd
        charges = _of(machine, one.id)
        charge = charges[-1] if charges else _first_charge(machine, one, now)
        charge.ended_at = None
        if one.state == "starting" and rate < machine.hourly_usd:
            _discount(machine, one.id, rate, max(asked_at, charge.began_at))
        elif charge.hourly_usd != rate:
            _change_rate(machine, charge, rate, now)
    for charge in running(machine):
        if charge.instance not in [one.id for one in listed]:
            charge.ended_at = now


def extend(machine: MachineRow, until: datetime) -> None:
    """It was alive then, although a listing had left it out."""
    charge = machine.charges[-1]
    if charge.ended_at:
        charge.ended_at = max(charge.ended_at, until)


def stop(machine: MachineRow, instance: str, now: datetime) -> None:
    """The provider has agreed to end it. If it is listed again all the same, its charge goes on."""
    for charge in _of(machine, instance):
        charge.ended_at = charge.ended_at or now


def date_stop(machine: MachineRow, dated: datetime, latest: datetime) -> datetime:
    """Moves a change to the rate of its disk alone from `dated` back to `latest`, and returns its date."""
    for earlier, later in pairwise(machine.charges):
        if later.began_at == dated and later.hourly_usd < earlier.hourly_usd:
            earlier.ended_at = later.began_at = max(earlier.began_at, min(latest, dated))
            return later.began_at
    return dated


def restart(machine: MachineRow, now: datetime) -> None:
    """The provider has agreed to start it again, so it is charged in full until a listing says otherwise."""
    for charge in running(machine):
        _change_rate(machine, charge, machine.hourly_usd, now)


def running_seconds(machine: MachineRow, since: datetime, now: datetime) -> float:
    """For how long it has been charged in full since then."""
    return sum(_seconds(charge, now, since) for charge in machine.charges if charge.hourly_usd >= machine.hourly_usd)


def settle(machine: MachineRow, now: datetime) -> list[ChargeRow]:
    """Takes out its charges, as if it ended now. New ones begin with the next billing unit, so none is paid twice."""
    (going,) = running(machine)
    paid_until = now + timedelta(seconds=paid_ahead(machine, now))
    settled = [
        ChargeRow(instance=one.instance, hourly_usd=one.hourly_usd, began_at=one.began_at, ended_at=one.ended_at or now)
        for one in machine.charges
    ]
    going.began_at = max(paid_until, going.began_at)
    machine.charges = [going]
    return settled


def reconcile(machines: Sequence[MachineRow], usd: float, now: datetime) -> None:
    """Scales their charges to add up to what the cloud has billed for them together. All must be gone."""
    bills = [bill(machine, now) for machine in machines]
    estimated = sum(one.cost_usd for one in bills)
    seconds = sum(one.seconds for one in bills)
    if not seconds:  # No rate could give that sum.
        return
    for machine in machines:
        for charge in machine.charges:
            charge.hourly_usd = charge.hourly_usd * usd / estimated if estimated else usd / seconds * 3600
        machine.cost_usd = bill(machine, now).cost_usd
        machine.is_reconciled = True


def _first_charge(machine: MachineRow, listed: Machine, now: datetime) -> ChargeRow:
    if not _of(machine, None):
        begin(machine, machine.charges[0].began_at if machine.charges else machine.created_at)
    (charge,) = _of(machine, None)
    charge.instance = listed.id
    if listed.created_at:  # Bounded, since the provider's clock is not ours.
        charge.began_at = min(max(listed.created_at, machine.created_at), now)
    if listed.state == "starting":
        machine.hourly_usd = max(machine.hourly_usd, listed.hourly_usd or 0)
    charge.hourly_usd = machine.hourly_usd
    return charge


def _discount(machine: MachineRow, instance: str, hourly_usd: float, until: datetime) -> None:
    """It has cost less so far. It may run at any moment, so from here on it is charged in full until listed again."""
    *earlier, charge = _of(machine, instance)
    if earlier and earlier[-1].hourly_usd == hourly_usd:
        earlier[-1].ended_at = charge.began_at = until
    else:
        charge.hourly_usd = hourly_usd
        _change_rate(machine, charge, machine.hourly_usd, until)


def _change_rate(machine: MachineRow, charge: ChargeRow, hourly_usd: float, when: datetime) -> None:
    charge.ended_at = when
    machine.charges.append(ChargeRow(instance=charge.instance, hourly_usd=hourly_usd, began_at=when))


def _of(machine: MachineRow, instance: str | None) -> list[ChargeRow]:
    return [charge for charge in machine.charges if charge.instance == instance]


def _seconds(charge: ChargeRow, now: datetime, since: datetime | None = None) -> float:
    return max(((charge.ended_at or now) - max(charge.began_at, since or charge.began_at)).total_seconds(), 0)
