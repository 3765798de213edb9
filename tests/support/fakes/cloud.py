"""What the fakes of RunPod, Lambda and Vast share: machines, time, faults and the bill.

In this process, with no real waiting:

    clock = Clock()                                   # or anything with time() and sleep(seconds)
    cloud = FakeVast(clock, seed=7, faults=ROUGH)     # the chance of each fault; none by default
    cloud.on_start = lambda machine: ...              # its worker starts: machine.variables, machine.command
    cloud.on_stop = lambda machine: ...               # its worker is cut off
    provider = cloud.provider()                       # the real provider; call it again for a restarted server
    clock.sleep(30); cloud.tick()                     # machines boot and are interrupted (any request ticks too)
    cloud.inject("lost_reply", times=2)               # for certain, at the next chances
    cloud.worker_exited(machine)                      # RunPod starts it again, Vast says so, Lambda sees nothing
    cloud.make_foreign("theirs"); cloud.alive(); cloud.machines; cloud.bill(name)

The provider's pacing sleeps on the same clock, so its calls move time on. For a socket and real worker processes,
see cloud_host.py.
"""

import json
import math
import random
import re
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import httpx

FAULTS = {
    "throttled": "429, and nothing is done",
    "unreachable": "the connection fails, and nothing is done",
    "bad_gateway": "a proxy's HTML 502, and nothing is done",
    "error_under_200": "the cloud's error body with status 200, and nothing is done",
    "lost_reply": "a launch or delete is done, and the connection breaks",
    "garbled_reply": "a launch or delete is done, and a proxy answers 504",
    "failing_delete": "500, and the machine stays",
    "stale_stock": "an offer that was listed is gone at launch",
    "low_bid": "Vast: success is false, yet a contract exists",
    "stuck": "the machine never finishes starting",
    "interruption": "the machine is lost within `interrupt_within` seconds of starting",
    "late_listing": "a new machine is left out of listings for LATE_SECONDS",
    "duplicate_name": "one launch makes two machines of that name; the second has `twin` set",
}
ROUGH = dict.fromkeys(("throttled", "unreachable", "bad_gateway", "error_under_200"), 0.03) | {
    **dict.fromkeys(("lost_reply", "garbled_reply", "low_bid", "stuck"), 0.1),
    **dict.fromkeys(("failing_delete", "stale_stock", "interruption"), 0.2),
}
LATE_SECONDS = 20
DAY = 86_400


class Clock:
    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@dataclass(eq=False)
class FakeMachine:
    id: str
    name: str | None
    created_at: float
    cards_usd: float
    disk_usd: float = 0.0
    volume_usd: float = 0.0
    """By the hour. The last is what a stopped pod costs."""
    is_gpu_taken: bool = False
    """Someone else has rented it since the machine stopped."""
    request: dict = field(default_factory=dict, repr=False)
    variables: dict = field(default_factory=dict, repr=False)
    command: list = field(default_factory=list)
    image: str = ""
    status: str | None = None
    """In the cloud's own words."""
    history: list = field(default_factory=list, repr=False)
    """(since, status)"""
    pending: list = field(default_factory=list, repr=False)
    """(when, action)"""
    fees_usd: float = 0.0
    """What no listing shows, such as transfer fees."""
    gone_at: float | None = None
    listed_from: float = 0.0
    working: bool = False
    starts: int = 0
    foreign: bool = False
    twin: bool = False
    public_ssh: tuple[str, int] | None = None
    """Where the internet reaches its container's port 22, if that was asked for."""
    extra: dict = field(default_factory=dict, repr=False)

    @property
    def own_key(self):
        return f"scoped-key-of-{self.id}"


class Refusal(Exception):
    """Raised with the reply to send."""


class FakeCloud:
    key = "account-key-0123456789"
    boot_seconds = 30
    interrupt_within = 300
    page_size = 1000
    billing_seconds = 1
    billing_lag = 3600
    # Subclasses set: name, provider_class, base (the URL's path), routes [(method, pattern, kind, handler's name)],
    # limits {kind or "any": (calls, seconds)}, and the statuses `booting` and `running`, and first_ip.

    def __init__(self, clock=None, seed=0, faults=None):
        self.clock = clock or Clock()
        self.random = random.Random(seed)
        self.faults = dict(faults or {})
        assert self.faults.keys() <= FAULTS.keys()
        self.machines: list[FakeMachine] = []
        """All that there ever were."""
        self.on_start = self.on_stop = lambda machine: None
        self.has_credit = True
        self.calls = Counter()
        self.happened = Counter()
        """Requests by kind; faults by name, with "too_fast" for requests beyond the documented pace."""
        self.lock = threading.RLock()
        self.transport = httpx.MockTransport(self.handle)
        self._injected = Counter()
        self._arrivals = defaultdict(list)

    def provider(self, key=None):
        url = f"http://{self.name}.invalid{self.base}"
        return self.provider_class(key or self.key, url, self.transport, self.clock.time, self.clock.sleep)

    def inject(self, fault, times=1):
        assert fault in FAULTS
        self._injected[fault] += times

    def alive(self):
        self.tick()
        return [machine for machine in self.machines if machine.gone_at is None]

    def named(self, name):
        (machine,) = [machine for machine in self.machines if machine.name == name and not machine.twin]
        return machine

    def bill(self, name=None):
        """Dollars so far for the machines of that name, or for all but the foreign ones."""
        self.tick()
        return sum(self.cost(one) for one in self.machines if (one.name == name if name else not one.foreign))

    def cost(self, machine):
        end = self.clock.time() if machine.gone_at is None else machine.gone_at
        end = machine.created_at + math.ceil((end - machine.created_at) / self.billing_seconds) * self.billing_seconds
        ends = [since for since, _ in machine.history[1:]] + [end]
        spans = zip(machine.history, ends, strict=True)
        return sum(self.rate(machine, status) * (until - since) / 3600 for (since, status), until in spans)

    def billed_by_day(self, since, until):
        """(machine, start of the day, dollars), as the billing API has them by now: `billing_lag` seconds late."""
        known_until = self.clock.time() - self.billing_lag
        for machine in self.machines:
            end = machine.gone_at or self.clock.time()
            total = self.cost(machine) + machine.fees_usd
            for day in range(int(machine.created_at // DAY * DAY), int(min(end, known_until)) + 1, DAY):
                seconds = min(end, known_until, day + DAY) - max(machine.created_at, day)
                if seconds > 0 and since <= day <= until:
                    yield machine, day, total * seconds / (end - machine.created_at)

    def tick(self):
        """Do what has come due, each thing at its own time, however late this is called."""
        with self.lock:
            for machine in self.machines:
                while machine.pending and machine.pending[0][0] <= self.clock.time():
                    when, action = machine.pending.pop(0)
                    action(machine, when)

    def handle(self, request):
        with self.lock:
            self.tick()
            try:
                return self._answer(request)
            except Refusal as refusal:
                return refusal.args[0]

    def _answer(self, request):
        if self.strikes("unreachable"):
            raise httpx.ConnectError("connection refused")
        if request.headers.get("User-Agent", "python").lower().startswith("python"):
            return httpx.Response(403, html="<h1>error code: 1010</h1>")
        for method, pattern, kind, handler in self.routes:  # noqa: B007
            if request.method == method and (match := re.fullmatch(self.base + pattern, request.url.path)):
                break
        else:
            return httpx.Response(404, html="<h1>Not Found</h1>")
        self.calls[kind] += 1
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if bearer != self.key and not self.scoped_key_opens(bearer, kind, *match.groups()):
            return self.bad_key()
        if self.strikes("throttled") or (bearer == self.key and self._too_fast(kind)):
            return self.throttled()
        if self.strikes("bad_gateway"):
            return httpx.Response(502, html="<h1>Bad Gateway</h1>")
        if self.strikes("error_under_200"):
            return self.internal_error(200)
        if kind == "terminate" and self.strikes("failing_delete"):
            return self.internal_error(500)
        response = getattr(self, handler)(request, *match.groups())
        if kind in ("launch", "terminate") and self.strikes("lost_reply"):
            raise httpx.ReadError("connection reset")
        if kind in ("launch", "terminate") and self.strikes("garbled_reply"):
            return httpx.Response(504, html="<h1>Gateway Timeout</h1>")
        return response

    def _too_fast(self, kind):
        now = self.clock.time()
        limits = {name: self.limits[name] for name in (kind, "any") if name in self.limits}
        for name, (calls, seconds) in limits.items():
            self._arrivals[name] = [at for at in self._arrivals[name] if at > now - seconds + 0.2]  # For jitter.
            if len(self._arrivals[name]) >= calls:
                self.happened["too_fast"] += 1
                return True
        for name in limits:
            self._arrivals[name].append(now)
        return False

    def strikes(self, fault):
        if self._injected[fault]:
            self._injected[fault] -= 1
        elif fault not in self.faults or self.random.random() >= self.faults[fault]:
            return False
        self.happened[fault] += 1
        return True

    def body(self, request, required, optional=None):
        """The JSON object, which must have those fields and types and no others."""
        if request.headers.get("Content-Type") != "application/json":
            raise Refusal(self.invalid("the body must be JSON"))
        return self.fields(json.loads(request.content), required, optional)

    def fields(self, body, required, optional=None):
        allowed = required | (optional or {})
        wrong = [name for name, value in body.items() if not isinstance(value, allowed.get(name, ()))]
        if wrong := wrong + [name for name in required if name not in body]:
            raise Refusal(self.invalid(f"unknown, missing or mistyped: {wrong}"))
        return body

    def create(self, name, cards_usd, disk_usd=0.0, foreign=False, twin=False, **more):
        now = self.clock.time()
        machine = FakeMachine(self.new_id(), name, now, cards_usd, disk_usd, foreign=foreign, twin=twin, **more)
        self.machines.append(machine)
        self.set_status(machine, self.running if foreign else self.booting)
        if foreign:
            return machine
        if self.strikes("late_listing"):
            machine.listed_from = now + LATE_SECONDS
        if not self.strikes("stuck"):
            self.schedule(machine, now + self.boot_seconds, self._boot)
        if not twin and self.strikes("duplicate_name"):
            self.create(name, cards_usd, disk_usd, twin=True, **more)
        return machine

    def public_ip(self, machine):
        """From the range that is kept for examples. Only the tests' own network namespaces have it."""
        return f"192.0.2.{self.first_ip + self.machines.index(machine) % 50}"

    def map_ssh_port(self, machine):
        """Containers share their host's address, so the port outside is another, and changes with each start."""
        machine.public_ssh = (self.public_ip(machine), 40_000 + self.machines.index(machine) + 1000 * machine.starts)

    def make_foreign(self, name):
        with self.lock:
            return self.create(name, 1.0, foreign=True)

    def listed(self):
        return [one for one in self.machines if one.gone_at is None and one.listed_from <= self.clock.time()]

    def find(self, machine_id):
        return next((one for one in self.machines if one.id == machine_id and one.gone_at is None), None)

    def schedule(self, machine, when, action):
        machine.pending = sorted([*machine.pending, (when, action)], key=lambda event: event[0])

    def set_status(self, machine, status, when=None):
        machine.status = status
        machine.history.append((self.clock.time() if when is None else when, status))

    def _boot(self, machine, when):
        self.set_status(machine, self.running, when)
        if self.strikes("interruption"):
            self.schedule(machine, when + self.random.uniform(0, self.interrupt_within), self.interrupt)
        self.start_worker(machine, when)

    def start_worker(self, machine, when):
        machine.working = True
        machine.starts = machine.starts + 1
        self.on_start(machine)

    def halt(self, machine, status, when=None):
        machine.pending = []
        self.set_status(machine, status, when)
        self._cut_off(machine)

    def restart(self, machine):
        self.set_status(machine, self.booting)
        self.schedule(machine, self.clock.time() + self.boot_seconds, self._boot)

    def destroy(self, machine, when=None):
        machine.pending = []
        machine.gone_at = self.clock.time() if when is None else when
        self._cut_off(machine)

    def _cut_off(self, machine):
        if machine.working:
            machine.working = False
            self.on_stop(machine)

    def worker_exited(self, machine):
        with self.lock:
            self.tick()
            if machine.working:
                machine.working = False
                self.after_exit(machine)

    def scoped_key_opens(self, bearer, kind, machine_id=None):
        return False

    def after_exit(self, machine):
        pass
