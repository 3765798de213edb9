"""Runs on the three fake clouds and gangs on a pool, under faults, restarts and cut SSH forwards, on a simulated clock.

The reconciler, the database and the providers are the real ones. Only the workers, the clouds and SSH are played.
"""

import math
import random
import secrets
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from flash.common.settings import Settings
from flash.core.errors import ConflictError, RefusedError
from flash.core.events import LONGEST_OFFLINE_SECONDS, Report
from flash.core.wire import HANDOVER_SECONDS
from flash.server.accounts.keys import hash_token
from flash.server.api.auth import WorkerAuth
from flash.server.api.routers.worker import NextAttemptAuth, get_assignment
from flash.server.reconciler.loop import Reconciler
from flash.server.runs.report_batcher import ReportBatcher
from flash.worker.__main__ import GRACE_SECONDS, PATIENCE_SECONDS
from flash.worker.offline import AWAY_SECONDS
from tests.support.fakes.cloud import ROUGH, Clock
from tests.support.fakes.forwards import FakeForwards
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.control_plane import World
from tests.support.harness.pool_simulation import SimulatedPool

RUNS = 10
STEPS = 6
STEP_SECONDS = 20
TICK_SECONDS = 8
FAULTS = ROUGH | {"late_listing": 0.1, "duplicate_name": 0.05, "stuck": 0.02}
# The chance that the server dies just before, and just after, a call of each kind.
CRASHES = {"launch": 0.06, "terminate": 0.03, "restart": 0.03, "machines": 0.002}
OUTAGE = 0.004
# The share of the runs that are gangs.
GANGS = 0.25
# The seeds before it, which are all that CI plays, need all their runs to meet the clouds' rare faults.
FIRST_SEED_WITH_GANGS = 3
# The chance that a machine's forward is cut in a tick, and for how long.
CUT = 0.015
CUT_SECONDS = (5, 40, 400, 900, 2500)
# The second organisation's limit, so that its runs queue for each other's machines.
MOST_GPUS = 2
LONGEST_SECONDS = 12 * 3600


class Crash(BaseException):
    pass


@dataclass
class Look:
    """A listing that reached the server, or the acceptance of a termination."""

    asked_at: float
    answered_at: float
    shown: dict = field(default_factory=dict)
    ended: str | None = None


@dataclass
class Parked:
    token: str
    report: Report


class Tap:
    """Stands between the server and a provider, to kill the server and to note what it could know."""

    def __init__(self, simulation, cloud):
        self._simulation = simulation
        self._cloud = cloud
        self._provider = cloud.provider()
        self.name = cloud.name
        self.billing_seconds = cloud.billing_seconds
        self.offers = self._provider.offers

    def launch(self, order):
        simulation = self._simulation
        simulation.ordered_at[order.name] = simulation.clock.now
        simulation.note_second_machine(run_of(order.name), order.name)
        self._call("launch", order)
        simulation.confirmed.add(order.name)

    def machines(self):
        asked_at = self._simulation.clock.now
        listed = self._call("machines")
        self._note(asked_at, shown={one.id: one for one in listed})
        return listed

    def terminate(self, machine):
        asked_at = self._simulation.clock.now
        _ = self._call("terminate", machine)
        self._note(asked_at, ended=machine.id)

    def restart(self, machine):
        self._call("restart", machine)

    def _note(self, asked_at, **facts):
        self._simulation.looks[self.name].append(Look(asked_at, self._simulation.clock.now, **facts))

    def _call(self, kind, *arguments):
        self._simulation.maybe_crash("before", kind)
        result = getattr(self._provider, kind)(*arguments)
        self._simulation.maybe_crash("after", kind)
        return result


class Worker:
    def __init__(self, simulation, cloud, machine):
        self._simulation = simulation
        self._cloud = cloud
        self.machine = machine
        self._cut_until = 0
        self._can_stay = simulation.random.random() < 0.85  # The others make no offer to.
        self._parked = simulation.parked.get(id(machine))
        self._begin(self._parked.token if self._parked else machine.variables["FLASH_WORKER_TOKEN"])

    def _begin(self, token):
        self._token = token
        self._step = None
        self._end_at = None
        self._sent = 0
        self._next_token = None
        self._heard_at = self._stepped_at = self._simulation.clock.now
        self._done = False
        self._patience = PATIENCE_SECONDS

    def act(self):
        simulation = self._simulation
        now = self._simulation.clock.now
        is_connected = simulation.reconciler and self._has_route(now)
        if self._next_token and simulation.random.random() < 0.01:
            simulation.happened["worker died while kept"] += 1
            self._cloud.worker_exited(self.machine)
        elif is_connected and self._next_token:
            self._poll(simulation.plane, now)
        elif now - self._heard_at > self._patience:
            self._give_up()
        elif is_connected and self._parked:
            self._hand_over(simulation.plane)
        elif is_connected and not self._done:
            try:
                self._report(simulation.plane, now)
            except RefusedError:
                self._give_up()
            except ConflictError:  # Another worker has reported with this token: a twin's, or one before a restart.
                has_twin = len([one for one in simulation.ours() if one.name == self.machine.name]) > 1
                assert has_twin or self.machine.starts > 1
                self._give_up()
            self._heard_at = now

    def _has_route(self, now):
        simulation = self._simulation
        if not self.machine.public_ssh:
            return True
        if now >= self._cut_until and not simulation.is_calm and simulation.random.random() < CUT:
            self._cut_until = now + simulation.random.choice(CUT_SECONDS)
            simulation.happened["forward cut"] += 1
        is_up = simulation.plane.forwards.dial(self.machine, is_cut=now < self._cut_until)
        simulation.happened["heard after ten minutes"] += is_up and now - self._heard_at > PATIENCE_SECONDS
        return is_up

    def _keep_cap(self, machine, when):
        """At its very moment, as the worker's timer does."""
        if self._end_at is None or when < self._end_at or not machine.working:
            return
        if when < self._heard_at + AWAY_SECONDS:
            return self._cloud.schedule(machine, self._heard_at + AWAY_SECONDS, self._keep_cap)
        self._simulation.happened["parked itself" if self._may_park else "ended itself at its cap"] += 1
        if not self._may_park:
            return self._cloud.destroy(machine, when)
        events = [{"kind": "ended", "reason": self._cap}]
        if self._finishes_at <= when:
            events = [
                {"kind": "saved", "step": STEPS, "final": True, "files": {}},
                {"kind": "ended", "reason": "completed"},
            ]
        report = Report(first=self._sent, events=events, parked_after=when - self._heard_at)
        self._simulation.parked[id(machine)] = Parked(self._token, report)
        self._cloud.stop(machine, when)

    def _hand_over(self, plane):
        with suppress(RefusedError):
            ReportBatcher(plane).alone(WorkerAuth("worker").admit(plane, self._token), self._parked.report)
            self._simulation.happened[f"parked, and handed over {self._parked.report.events[-1].reason}"] += 1
        self._parked = None
        self._give_up()

    def _poll(self, plane, now):
        simulation = self._simulation
        self._heard_at = now
        try:
            answer = NextAttemptAuth("worker").admit(plane, self._next_token)
        except RefusedError:
            simulation.happened["kept in vain"] += self._was_kept
            self._next_token = None
            self._patience = GRACE_SECONDS
            return
        if not answer.is_ready:
            assert now + answer.kept_seconds <= self._done_at + simulation.longest_kept[self._worker.run] + 1e-3
            self._patience = min(PATIENCE_SECONDS, answer.kept_seconds)
            self._was_kept = True
            return
        with pytest.raises(RefusedError):
            WorkerAuth("worker").admit(plane, self._token)
        successor = WorkerAuth("worker").admit(plane, self._next_token)
        assert successor.org == self._worker.org
        simulation.note_second_machine(successor.run, self.machine.name)
        simulation.serving[self.machine.name] = successor.run
        simulation.happened[f"{self._cloud.name} handed over"] += 1
        self._begin(self._next_token)

    def _report(self, plane, now):
        self._worker = worker = WorkerAuth("worker").admit(plane, self._token)
        if self._step is None:
            resume = get_assignment(plane, worker).resume
            self._step = resume.step if resume else 0
            self._stop = False
        events = []
        if now - self._stepped_at >= STEP_SECONDS and not self.machine.twin:
            self._stepped_at = now
            if self._step < STEPS:
                self._step += 1
                metrics = {"seconds": STEP_SECONDS + TICK_SECONDS}
                events.append({"kind": "stepped", "step": self._step, "steps": STEPS, "metrics": metrics})
                if self._step % 2 == 0 or self._stop:
                    events.append({"kind": "saved", "step": self._step, "final": self._step == STEPS, "files": {}})
            if reason := "completed" if self._step == STEPS else "cancelled" if self._stop else self._mishap():
                events.append({"kind": "ended", "reason": reason, "message": "as played"})
                self._done = True
                self._done_at = now
                self._was_kept = False
                self._patience = GRACE_SECONDS
                if self._can_stay:
                    token = secrets.token_hex()
                    events[-1]["next_token_hash"] = hash_token(token)
                if self._can_stay and reason == "completed":
                    self._next_token = token
                    self._patience = HANDOVER_SECONDS
        is_rented = self._cloud.name != "pool"
        reply = ReportBatcher(plane).alone(worker, Report(first=self._sent, events=events, wants_limits=is_rented))
        self._stop = reply.stop
        self._sent += len(events)
        self._end_at = now + reply.limits.seconds if is_rented and not self._done else None
        if self._end_at:
            self._patience = LONGEST_OFFLINE_SECONDS
            self._may_park = reply.limits.may_park
            self._cap = reply.limits.cap
            self._finishes_at = now + (STEPS - self._step) * STEP_SECONDS
            if self._may_park:
                self._end_at = min(self._end_at, max(self._finishes_at, now + PATIENCE_SECONDS + 1))
            if self._cloud.name != "lambda":
                self._cloud.schedule(self.machine, max(self._end_at, now), self._keep_cap)

    def _mishap(self):
        reasons = [None, "trainer_killed", "out_of_memory", "bad_input"]
        return self._simulation.random.choices(reasons, [97, 1.5, 1, 0.5])[0]

    def _give_up(self):
        if self._cloud.name == "lambda":  # Its machines cannot end themselves.
            self._cloud.worker_exited(self.machine)
        elif self._parked:
            self._cloud.stop(self.machine)
        else:
            self._cloud.destroy(self.machine)


class Simulation:
    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.clock = Clock()
        self.happened = Counter()
        kinds = FakeRunPod, FakeLambda, FakeVast
        self.clouds = [kind(self.clock, 3 * seed + index, FAULTS) for index, kind in enumerate(kinds)]
        self.has_gangs = seed >= FIRST_SEED_WITH_GANGS
        self.pool = SimulatedPool(self, folder, Worker)
        self.looks = defaultdict(list)
        self.ordered_at = {}
        self.confirmed = set()
        self.rented_twice = []
        self.parked = {}
        self.workers = []
        self.runs = {}
        self._back_at = 0.0
        self.serving = {}
        self.longest_kept = {}
        """The run of each machine that was handed over, and how long each run's may be kept."""
        options = {"clock": lambda: datetime.fromtimestamp(self.clock.now, UTC)}
        self.is_calm = False
        options["settings"] = Settings(
            public_url="https://plane.example.com" if seed % 5 == 4 else None, worker_image="image"
        )
        self.world = World(folder, *self._taps().values(), **options)
        if self.has_gangs:
            self.pool.join()
        self.users = self.world, self.world.tenant("limited", max_gpus=MOST_GPUS)
        for cloud in self.clouds:
            cloud.on_start = lambda machine, cloud=cloud: self.workers.append(Worker(self, cloud, machine))
            for name in (None, "notebook", "flash-run-00000000-1", "flash-0000000000-run-00000000-1-0000"):
                cloud.make_foreign(name)
        self._restart()

    def play(self):
        began_at = self.clock.now
        while not (self.reconciler and len(self.runs) == RUNS) or self.reconciler.has_work():
            assert self.clock.now - began_at < LONGEST_SECONDS, "the runs never settled"
            self._tick()
        for _ in range(3):  # Time for a sweep or two.
            self.clock.sleep(600)
            self._tick(calm=True)
        while self.reconciler.has_work():
            self._tick(calm=True)
        return self

    def _tick(self, calm=False):
        self.clock.sleep(TICK_SECONDS * self.random.uniform(0.5, 1.5))
        self.is_calm = calm
        if not self.reconciler and self.clock.now >= self._back_at:
            self._restart()
        for cloud in self.clouds:
            cloud.tick()
            if calm or self.random.random() < (0.1 if cloud.faults["bad_gateway"] == 1 else OUTAGE):
                is_out = not calm and cloud.faults["bad_gateway"] < 1
                cloud.faults["bad_gateway"] = 1 if is_out else FAULTS["bad_gateway"]
                self.happened["outage"] += is_out
        self.workers = [*{worker.machine: worker for worker in self.workers if worker.machine.working}.values()]
        for worker in self.workers:
            worker.act()
        if self.has_gangs:
            self.pool.tick(calm)
        if self.reconciler:
            self._use()
            try:
                self.reconciler.tick()
            except Crash:
                self.reconciler = None
                self._back_at = self.clock.now + self.random.choice([1, 1, 20, 200, 900])

    def _taps(self):
        return {one.name: Tap(self, one) for one in self.clouds + [self.pool] * self.has_gangs}

    def _restart(self):
        self.plane = replace(self.world.plane, providers=self._taps(), forwards=FakeForwards(self.world.plane.clock))
        self.reconciler = Reconciler(self.plane)

    def maybe_crash(self, when, kind):
        if not self.is_calm and self.random.random() < CRASHES[kind]:
            self.happened[f"crash {when} {kind}"] += 1
            raise Crash

    def _use(self):
        random = self.random
        if len(self.runs) < RUNS and random.random() < (0.5 if len(self.runs) < RUNS - 3 else 0.05):
            names = random.sample([cloud.name for cloud in self.clouds], random.choice([1, 1, 2, 3]))
            gpu = {"providers": names, "spot": random.random() < 0.4}
            gpu |= random.choice([{}, {}, {"max_wall_seconds": random.randint(410, 700)}, {"max_cost_usd": 0.25}])
            gpu |= random.choice([{}, {"keep_seconds": random.choice([20, 300, 900])}])
            if self.has_gangs and random.random() < GANGS:
                gpu |= {"providers": ["pool"], "nodes": random.choice([2, 3]), "prefer": "time"}
            user = random.choice(self.users)
            run = user.start(**gpu)
            self.runs[run] = user.user
            self.longest_kept[run] = max(gpu.get("keep_seconds", 0), HANDOVER_SECONDS)
        elif self.runs and not self.is_calm and random.random() < 0.015:
            run, user = random.choice([*self.runs.items()])
            if user.post(f"/runs/{run}/cancel").is_success and random.random() < 0.6:
                assert user.post(f"/runs/{run}/resume").is_success

    def note_second_machine(self, run, name):
        """Also one too many for its organisation."""
        # A twin that no listing has shown yet is nothing that the server could have waited for.
        alive = [one for one in self.ours() if one.gone_at is None and (not one.twin or self.was_shown(one))]
        names = {one.name for one in alive} | self.pool.held()
        others = [self.serving.get(other, run_of(other)) for other in names - {name}]
        self.rented_twice += [name] * others.count(run)
        if self.runs[run] is (limited := self.users[1].user):
            assert [self.runs[other] for other in others].count(limited) < MOST_GPUS

    def ours(self):
        return [machine for cloud in self.clouds for machine in cloud.machines if not machine.foreign]

    def was_shown(self, machine):
        return any(machine.id in look.shown for looks in self.looks.values() for look in looks)

    def doubt(self, cloud, machine):
        """The dollars by which a ledger may be under and over this machine's bill, given what the server was told.

        Both are zero unless the machine began, ended or changed its rate at a moment that no answer gave away.
        """
        rate = (machine.cards_usd + machine.disk_usd) / 3600
        unit = cloud.billing_seconds
        looks = [look for look in self.looks[cloud.name] if look.answered_at >= machine.created_at]
        sights = [look for look in looks if machine.id in look.shown]
        if not sights:  # It came and went unseen, so the server knows no more than the offer.
            # The clock stands still within a tick, so the listing before the launch bears the same time.
            after = next(look for look in looks if not look.ended and look.answered_at > machine.created_at)
            return cloud.cost(machine), rate * (after.answered_at - self.ordered_at[machine.name] + unit)
        is_dated = sights[0].shown[machine.id].created_at or machine.name in self.confirmed
        began = machine.created_at if is_dated else self.ordered_at[machine.name]
        later = looks[[look is sights[-1] for look in looks].index(True) + 1 :]
        ended = next(look for look in later if look.ended in (None, machine.id)).answered_at

        def rounded(seconds):
            return math.ceil(round(seconds, 6) / unit) * unit

        error = rate * (rounded(ended - began) - rounded(machine.gone_at - machine.created_at))
        changes = [when for (_, old), (when, new) in pairwise(machine.history) if _differ(cloud, machine, old, new)]
        unsure = 0.0
        for earlier, look in pairwise([Look(began, began), *sights, Look(ended, ended)]):
            states = [one.shown[machine.id].state if machine.id in one.shown else None for one in (earlier, look)]
            # A machine that starts for free may have begun to run since it was last seen starting.
            maybe_ran = not cloud.rate(machine, cloud.booting) and states[0] in (None, "starting")
            if (maybe_ran and states[1] != "starting") or any(
                earlier.asked_at <= at <= look.answered_at for at in changes
            ):
                unsure += look.answered_at - earlier.asked_at
        unsure_usd = rate * (unsure + unit) if unsure else 0
        # A second start is charged from the listing that shows it.
        return max(-error, 0) + unsure_usd * (machine.starts > 1), max(error, 0) + unsure_usd


def run_of(name):
    return f"run-{name.split('-')[3]}"


def _differ(cloud, machine, old, new):
    return cloud.rate(machine, old) != cloud.rate(machine, new)
