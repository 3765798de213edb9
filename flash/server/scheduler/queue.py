"""The queue: the runs that wait for a machine, and what is known of each one's options."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from flash.core.errors import first_line
from flash.core.machines import Offer, Placement
from flash.core.states import Reason, RunState
from flash.providers.base import DeclinedError, NoCapacityError
from flash.server.db.tables.runs import OPEN, AttemptRow, MachineRow, RunRow, lock_run
from flash.server.periodic import contained
from flash.server.placement.demand import Demand
from flash.server.placement.offers import usable
from flash.server.scheduler.options import Options, options_from
from flash.server.scheduler.provider_proxy import PATIENCE_SECONDS, ProviderProxy

# An offer that is older than this is not rented, but asked for again.
FRESH_SECONDS = 30
# A provider that has declined a run is not asked again for this long.
DECLINED_SECONDS = 300

# A run gets no machine until its last is confirmed gone.
_READY = select(RunRow).where(
    RunRow.state == RunState.QUEUED,
    RunRow.trial_of.is_(None),
    ~select(AttemptRow.id).join(MachineRow).where(AttemptRow.run_id == RunRow.id, OPEN).correlate(RunRow).exists(),
)
_QUEUED_AT = func.coalesce(RunRow.resumed_at, RunRow.created_at)
_ATTEMPTS = select(func.count()).where(AttemptRow.run_id == RunRow.id).correlate(RunRow).scalar_subquery()
_QUEUE = _READY.with_only_columns(RunRow.id, RunRow.org, _QUEUED_AT, _ATTEMPTS).order_by(_QUEUED_AT)


@dataclass(frozen=True)
class _Known:
    options: Options
    since: datetime
    lasts: float
    offers: list[Offer] | BaseException | None = None
    """What they were made from. Ranking is slow, so it is not repeated for the same."""
    taken: frozenset[Offer] = frozenset()
    """Those whose launch found no capacity."""

    def is_fresh(self, now: datetime, grace: float = 0) -> bool:
        return 0 <= (now - self.since).total_seconds() < self.lasts + grace


@dataclass
class QueuedRun:
    """One stay of a run in the queue. A restart loses only the time that it takes to ask the providers again."""

    id: str
    org: str
    queued_at: datetime
    attempts: int
    demand: Demand
    seen_at: datetime
    refusals: Counter[str] = field(default_factory=Counter)
    """By provider, its launches that have failed."""
    shown: str = ""
    """Why it waits, as it was last told."""
    checked: set[str] = field(default_factory=set)
    """The providers at which its secrets and models have proved usable."""
    warm_fits: dict[str, tuple[Placement | None, datetime]] = field(default_factory=dict)
    """By its token's hash, the run's placement on each warm machine, and when that was first seen."""
    _known: dict[str, _Known] = field(default_factory=dict)

    @property
    def awaited(self) -> list[Offer]:
        """The busy own machines that it waits for."""
        return [known.options.busy for known in self._known.values() if known.options.busy]

    def options_at(self, proxy: ProviderProxy, now: datetime) -> Options | None:
        """None while the provider's answer is waited for."""
        known = self._known.get(proxy.name)
        if known and known.is_fresh(now):
            return known.options
        query = self.demand.query
        offers = proxy.offers(query)
        if offers is None:
            if proxy.is_late(query):
                return Options(why_not="no answer yet")
            return replace(known.options, is_stale=True) if known and known.is_fresh(now, PATIENCE_SECONDS) else None
        taken = known.taken if known else frozenset()
        if isinstance(offers, list):
            offers = [one for one in usable(offers, self.demand.device) if self.demand.takes(one) and one not in taken]
        options = known.options if known and offers == known.offers else options_from(proxy.name, self.demand, offers)
        if options.placements:
            lasts = min(FRESH_SECONDS, proxy.timeouts.max_search_interval)
            self._known[proxy.name] = _Known(options, now, lasts, offers, taken)
        else:
            self._known[proxy.name] = _Known(options, now, self._backoff(proxy, now), offers)
        return options

    def note_refusal(self, proxy: ProviderProxy, offer: Offer, error: Exception, now: datetime) -> None:
        """A launch has created nothing."""
        known = self._known[proxy.name]
        rest = tuple(one for one in known.options.placements if one.offer != offer)
        if isinstance(error, DeclinedError):
            known = _Known(Options(why_not=first_line(error), failure=Reason.NO_MACHINE), now, DECLINED_SECONDS)
        elif not isinstance(error, NoCapacityError):
            known = _Known(Options(why_not=str(error)), now, self._backoff(proxy, now))
        elif rest:
            known = replace(known, options=Options(rest), offers=None, taken=known.taken | {offer})
        else:
            known = _Known(Options(why_not="its offers were taken"), now, self._backoff(proxy, now))
        self._known[proxy.name] = known

    def _backoff(self, proxy: ProviderProxy, now: datetime) -> float:
        """The longer a run has waited, the more rarely the provider is asked."""
        waited = (now - self.seen_at).total_seconds()
        return min(max(waited / 2, proxy.timeouts.poll_interval), proxy.timeouts.max_search_interval)


def read_queue(session: Session, known: dict[str, QueuedRun], now: datetime) -> dict[str, QueuedRun]:
    """The runs that are ready for a machine, oldest first. Those in `known` keep what was found out for them."""
    queue = {}
    for run_id, org, queued_at, attempts in session.execute(_QUEUE).all():
        run = known.get(run_id)
        if run and (run.queued_at, run.attempts) == (queued_at, attempts):
            queue[run_id] = run
            continue
        with contained(run_id):
            demand = Demand.of(session.get_one(RunRow, run_id), now)
            queue[run_id] = QueuedRun(run_id, org, queued_at, attempts, demand, seen_at=now)
    return queue


def lock_if_ready(session: Session, run_id: str) -> RunRow | None:
    """Locks the run, and returns it if it still waits for a machine."""
    run = lock_run(session, run_id)  # By itself: a statement that waits for a lock sees other tables as they were.
    return run if session.scalar(_READY.with_only_columns(RunRow.id).where(RunRow.id == run_id)) else None
