import pytest

from tests.providers.contract import Contract, Harness
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast


class CloudHarness(Harness):
    patience = 20

    def __init__(self, cloud):
        self.cloud = cloud
        cloud.page_size = 2
        for name in ("older", "old", None):  # Ours are never on the first page.
            cloud.make_foreign(name)

    def provider(self):
        return self.cloud.provider()

    def existing(self):
        return {machine.name for machine in self.cloud.alive()}

    def make_foreign(self, name):
        self.cloud.make_foreign(name)

    def variables(self, name):
        return self.cloud.named(name).variables or None

    def kill(self, name):
        self.cloud.break_down(self.cloud.named(name))

    def take(self, offer):
        self.cloud.take(offer)

    def wait(self):
        self.cloud.clock.sleep(10)
        self.cloud.tick()


class TestClouds(Contract):
    @pytest.fixture(params=[FakeRunPod, FakeLambda, FakeVast], ids=lambda fake: fake.name)
    def harness(self, request):
        return CloudHarness(request.param())
