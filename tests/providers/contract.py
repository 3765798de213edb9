"""The one suite that every provider passes.

    class TestDocker(Contract):
        @pytest.fixture
        def harness(self, tmp_path):
            return DockerHarness(tmp_path)

The harness stands for the world behind the provider, and answers from that world, never through the provider.
"""

import socket
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import pytest

from flash.core.machines import COUNTS, CPU, PROVIDERS, Offer
from flash.providers.base import LaunchRequest, Machine, NoCapacityError, OfferQuery, Provider

DISK_GB = 40
AWKWARD = {
    "QUOTES": 'it\'s "quoted" \\ and \\n',
    "EXPANSIONS": "$HOME ${HOME} $(QUOTES) $$(QUOTES) `id` %s {0} * ~",
    "SEPARATORS": " a=b; c && d | e, -e F=g # h: [i] ",
    "LINES": "one\nEOF\n\ttwo\n",
    "UNICODE": "naïve 日本語 🙂",
    "NUMBER": "007",
}


class Harness(ABC):
    """A world with room for two machines at once."""

    image = "registry.invalid/flash-worker:1"
    command: Sequence[str] = ("flash-worker-start",)
    patience = 600
    """How many times `wait` is called before something counts as never happening."""

    @abstractmethod
    def provider(self) -> Provider:
        """A new provider object on the same world, as after a restart of the server."""

    @abstractmethod
    def existing(self) -> set[str]:
        """The names of the machines that exist, whoever made them."""

    @abstractmethod
    def make_foreign(self, name: str) -> None:
        """Start a machine as another owner would: another server, or somebody by hand."""

    @abstractmethod
    def variables(self, name: str) -> Mapping[str, str] | None:
        """The variables that the machine's worker got. None until it has started."""

    @abstractmethod
    def kill(self, name: str) -> None:
        """Make the machine's worker die, in the way that this provider can see."""

    @abstractmethod
    def take(self, offer: Offer) -> None:
        """Make the offer stale: somebody else gets it, or its machine goes away."""

    def wait(self) -> None:
        """Let a little time pass, and do what the world does meanwhile: start pods, poll for work."""
        time.sleep(0.1)


class Scene:
    def __init__(self, harness: Harness, plane_url: str) -> None:
        self.harness = harness
        self.provider = harness.provider()
        self._plane_url = plane_url
        self.names: list[str] = []

    def order(self, offer: Offer | None = None, **variables: str) -> LaunchRequest:
        offer = offer or self.offer()
        name = f"flash-{uuid.uuid4().hex}".ljust(63, "0")
        self.names.append(name)  # As long as a name may be.
        variables |= {
            "FLASH_API_URL": self._plane_url,
            "FLASH_WORKER_TOKEN": f"token-{uuid.uuid4().hex}",
            "FLASH_DEVICE": "cpu" if offer.gpu == CPU else "cuda",
        }
        return LaunchRequest(name, offer, DISK_GB, variables, self.harness.image, self.harness.command)

    def offer(self) -> Offer:
        def free() -> Offer | None:
            offers = self.provider.offers(OfferQuery(COUNTS, DISK_GB))
            return min((offer for offer in offers if offer.available), key=lambda offer: offer.count, default=None)

        return self.until(free, "an offer")

    def start(self, order: LaunchRequest | None = None) -> Machine:
        order = order or self.order()
        self.provider.launch(order)
        return self.until(lambda: (found := self.find(order.name)) and found.state == "running" and found, "running")

    def end(self, machine: Machine) -> None:
        self.provider.terminate(machine)
        self.until(lambda: not self.find(machine.name), "gone from the listing")

    def find(self, name: str) -> Machine | None:
        found = [machine for machine in self.provider.machines() if machine.name == name]
        assert len(found) <= 1, f"listed twice: {found}"
        return found[0] if found else None

    def until(self, look, what: str):
        for _ in range(self.harness.patience):
            if found := look():
                return found
            self.harness.wait()
        raise AssertionError(f"never came about: {what}; listed: {self.provider.machines()}")


class Contract:
    @pytest.fixture
    def scene(self, harness):
        with socket.socket() as plane:  # Held but not listening: a real worker keeps trying it, and so stays alive.
            plane.bind(("127.0.0.1", 0))
            yield (scene := Scene(harness, f"http://127.0.0.1:{plane.getsockname()[1]}"))
            for machine in scene.provider.machines():
                if machine.name in scene.names:
                    scene.provider.terminate(machine)

    def test_offers_are_well_formed(self, scene):
        scene.offer()
        offers = scene.provider.offers(OfferQuery(COUNTS, DISK_GB))
        assert scene.provider.name in PROVIDERS and scene.provider.billing_seconds >= 1
        assert len(set(offers)) == len(offers)
        for offer in offers:
            assert offer.provider == scene.provider.name and offer.gpu
            assert offer.gpu == CPU or (offer.count in COUNTS and offer.memory_gib > 0)
            assert offer.hourly_usd >= 0 and not offer.spot
            assert Offer.model_validate_json(offer.model_dump_json()) == offer  # The server stores it.

    @pytest.mark.parametrize("counts", [[1], [2, 8]], ids=str)
    def test_offers_have_the_wanted_counts(self, scene, counts):
        scene.offer()

        def shapes(counts):
            offers = scene.provider.offers(OfferQuery(counts, DISK_GB))
            return {(offer.gpu, offer.count) for offer in offers if offer.gpu != CPU}

        assert shapes(counts) == {(gpu, count) for gpu, count in shapes(COUNTS) if count in counts}

    def test_a_launch_is_listed_at_once_under_its_name(self, scene):
        """At once, or the server could not tell a lost reply from a launch that failed."""
        order = scene.order()
        scene.provider.launch(order)
        machine = scene.find(order.name)
        assert machine and machine.id and machine.state in ("starting", "running")
        scene.until(lambda: scene.find(order.name).state == "running", "running")
        running = scene.find(order.name)
        assert running.id == machine.id and order.name in scene.harness.existing()
        assert running.created_at is None or running.created_at.tzinfo
        assert (running.hourly_usd or 0) >= 0 and order.variables["FLASH_WORKER_TOKEN"] not in repr(running)

    def test_variables_arrive_as_given(self, scene):
        order = scene.order(**AWKWARD)
        scene.start(order)
        got = scene.until(lambda: scene.harness.variables(order.name), "the worker's start")
        assert {name: got.get(name) for name in order.variables} == order.variables

    def test_terminating_ends_the_machine_and_twice_is_harmless(self, scene):
        machine = scene.start()
        scene.end(machine)
        assert machine.name not in scene.harness.existing()
        scene.provider.terminate(machine)
        assert not scene.find(machine.name)

    def test_a_machine_can_be_terminated_before_it_has_started(self, scene):
        order = scene.order()
        scene.provider.launch(order)
        scene.end(scene.find(order.name))
        assert order.name not in scene.harness.existing()

    def test_terminating_leaves_our_other_machine_alone(self, scene):
        first = scene.start()
        second = scene.start()
        assert first.id != second.id
        scene.end(first)
        scene.provider.terminate(first)
        assert scene.find(second.name).state == "running" and second.name in scene.harness.existing()

    def test_another_owners_machine_is_left_alone(self, scene):
        foreign = f"theirs-{uuid.uuid4().hex}"
        scene.names.append(foreign)
        scene.harness.make_foreign(foreign)
        scene.until(lambda: foreign in scene.harness.existing(), "the other owner's machine")
        machine = scene.start()
        scene.end(machine)
        scene.provider.terminate(machine)
        assert foreign in scene.harness.existing()

    def test_a_dead_worker_shows_as_failed_or_gone(self, scene):
        machine = scene.start()
        scene.until(lambda: scene.harness.variables(machine.name), "the worker's start")
        scene.harness.kill(machine.name)
        scene.until(lambda: not (found := scene.find(machine.name)) or found.state == "failed", "failed or gone")
        scene.end(machine)
        assert machine.name not in scene.harness.existing()

    def test_a_restarted_server_sees_and_ends_the_same_machines(self, scene):
        machine = scene.start()
        scene.provider = scene.harness.provider()
        found = scene.find(machine.name)
        assert found and (found.id, found.state, found.hourly_usd) == (machine.id, "running", machine.hourly_usd)
        scene.end(found)
        assert machine.name not in scene.harness.existing()

    def test_a_stale_offer_is_no_capacity_and_creates_nothing(self, scene):
        order = scene.order()
        scene.harness.take(order.offer)
        before = scene.harness.existing()
        with pytest.raises(NoCapacityError):
            scene.provider.launch(order)
        assert scene.harness.existing() == before and not scene.find(order.name)
