"""A run on a fake cloud's machine, on a simulated clock."""

import time
from datetime import timedelta

from flash.common.settings import Settings
from flash.providers.self_termination import take_rental
from flash.server.db.tables.runs import RunRow
from tests.support.fakes.cloud import Clock
from tests.support.fakes.forwards import FakeForwards
from tests.support.harness.control_plane import World


class Renting:
    def __init__(self, folder, fake, public_url=None, is_leased=False, **gpu):
        self.clock = Clock(time.time())
        self.cloud = fake(self.clock)
        self.forwards = FakeForwards(lambda: self.world.now)
        settings = Settings(public_url=public_url, worker_image=None)
        self.world = World(folder, self.cloud.provider(), settings=settings, forwards=self.forwards)
        self.run = self.world.start(provider=fake.name, **gpu)
        if is_leased:
            self.renew_lease()

    def renew_lease(self):
        with self.world.plane.sessions.begin() as session:
            session.get(RunRow, self.run).followed_at = self.world.now

    def sleep(self, seconds):
        self.clock.sleep(seconds)
        self.world.now += timedelta(seconds=seconds)

    def wait(self, seconds):
        for _ in range(seconds // 20):
            self.sleep(20)
            self.world.tick()

    @property
    def log(self):
        return self.world.user.get(f"/runs/{self.run}/logs").json()["logs"]

    @property
    def status(self):
        return self.world.get(self.run)


class Rented(Renting):
    """Its worker has reported through its forward."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.wait(80)
        (self.machine,) = self.cloud.machines
        self.is_up = self.forwards.dial(self.machine)
        self.worker = self.world.client(self.machine.variables["FLASH_WORKER_TOKEN"])
        first = {"first": 0, "events": [], "wants_limits": True}
        self.limits = self.worker.post("/worker/reports", json=first).json()["limits"]

    def park_after(self, seconds):
        """The server sleeps, and the machine then stops itself with its own key."""
        self.sleep(seconds)
        take_rental(dict(self.machine.variables)).end(self.cloud.transport, self.clock.time, self.clock.sleep, True)
