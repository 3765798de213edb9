"""What Prometheus sees: this replica's requests, and the server's queue and machines."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from flash.core.states import RunState
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import OPEN, MachineRow, RunRow

# The reconciler's threads belong to the process, not to an application.
LEADING = Gauge("flash_leader", "1 on the replica that runs the reconciler", registry=None)
RECONCILER_ERRORS = Counter("flash_reconciler_errors", "Turns of the reconciler that failed", ["thread"], registry=None)
_BY_PROVIDER = {
    "flash_machines": "Open machines",
    "flash_hourly_usd": "What the open machines cost",
    "flash_machine_problems": "Open machines that cannot be seen or ended",
}


class PrometheusMetrics(Collector):
    """This replica's registry. The queue and the machines are read from the database at each scrape."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self.registry = CollectorRegistry()
        labels = ["method", "route", "status"]
        self.requests = Histogram("flash_request_seconds", "Until an answer begins", labels, registry=self.registry)
        ProcessCollector(registry=self.registry)
        for collector in (LEADING, RECONCILER_ERRORS, self):
            self.registry.register(collector)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            families = self._from_database()
        except SQLAlchemyError:
            families = []
        yield GaugeMetricFamily("flash_database_up", "Whether this replica reaches the database", bool(families))
        yield from families

    def _from_database(self) -> list[GaugeMetricFamily]:
        states = [state for state in RunState if not state.ended]
        jobs = select(RunRow.state, func.count()).where(RunRow.trial_of.is_(None))
        by_state = jobs.where(RunRow.state.in_(states)).group_by(RunRow.state)
        waiting = select(func.min(func.coalesce(RunRow.resumed_at, RunRow.created_at)))
        sums = func.count(), func.sum(MachineRow.hourly_usd), func.count(MachineRow.problem)
        totals = select(MachineRow.provider, *sums)
        with self._plane.reads.begin() as session:
            counts = dict.fromkeys(states, 0) | {state: count for state, count in session.execute(by_state)}  # noqa: C416
            oldest = session.scalar(waiting.where(RunRow.state == RunState.QUEUED, RunRow.trial_of.is_(None)))
            machines = session.execute(totals.where(OPEN).group_by(MachineRow.provider)).all()
        runs = GaugeMetricFamily("flash_runs", "Runs that have not ended", labels=["state"])
        for state, count in counts.items():
            runs.add_metric([state.value], count)
        age = (self._plane.clock() - oldest).total_seconds() if oldest else 0
        queue = GaugeMetricFamily("flash_oldest_queued_seconds", "The age of the oldest queued run", age)
        by_provider = [GaugeMetricFamily(name, text, labels=["provider"]) for name, text in _BY_PROVIDER.items()]
        for provider, *values in machines:
            for family, value in zip(by_provider, values, strict=True):
                family.add_metric([provider], value)
        return [runs, queue, *by_provider]
