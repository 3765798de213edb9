"""Each cloud's traps, against its fake in this process."""

import json
import sys
import time
import traceback
from dataclasses import replace

import httpx
import pytest

from flash.common.settings import Settings
from flash.core.machines import CLOUDS, COUNTS
from flash.providers.base import (
    DeclinedError,
    LaunchRequest,
    NoCapacityError,
    NotConfiguredError,
    OfferQuery,
    ProviderError,
)
from flash.providers.boot import boot
from flash.providers.cloud_api import CloudApi
from flash.providers.registry import provider_class
from tests.providers.contract import AWKWARD
from tests.support.fakes.cloud import ROUGH
from tests.support.fakes.cloud_host import Host
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.command import wait_until

FAKES = [FakeRunPod, FakeLambda, FakeVast]
TOKEN = "worker-token-0123456789"
each_cloud = pytest.mark.parametrize("fake", FAKES, ids=lambda fake: fake.name)


def order_for(provider, name="ours", spot=False, **changes):
    offers = [offer for offer in provider.offers(OfferQuery([1], 100, spot)) if offer.spot == spot]
    offer = min(offers, key=lambda offer: offer.hourly_usd)
    return replace(
        LaunchRequest(name, offer, 100, {"FLASH_WORKER_TOKEN": TOKEN}, "image:1", ["start", "now"]), **changes
    )


def ready(fake, **options):
    """A cloud, its provider and an order. Lambda's key exists, so that the next request is the launch."""
    cloud = fake(**options)
    cloud.ssh_keys = ["mine"]
    provider = cloud.provider()
    provider.ssh_key = "mine"
    return cloud, provider, order_for(provider)


def raised(call, *arguments):
    with pytest.raises(ProviderError) as caught:
        call(*arguments)
    return caught.value


def answering(cloud, *responses):
    """A provider that gets these replies in turn, and then the last one for ever."""
    left = list(responses)
    cloud.transport = httpx.MockTransport(lambda request: left.pop(0) if left[1:] else left[0])
    provider = cloud.provider()
    provider.ssh_key = "mine"
    return provider


@each_cloud
@pytest.mark.parametrize(
    ("fault", "created"), [("lost_reply", 1), ("garbled_reply", 1), ("bad_gateway", 0), ("error_under_200", 0)]
)
def test_a_launch_in_doubt_is_not_repeated_and_only_the_listing_tells(fake, fault, created):
    cloud, provider, order = ready(fake)
    cloud.inject(fault)
    assert type(raised(provider.launch, order)) is ProviderError
    assert cloud.calls["launch"] == 1
    assert [machine.name for machine in provider.machines()] == ["ours"] * created


@each_cloud
@pytest.mark.parametrize("fault", ["throttled", "unreachable"])
def test_a_launch_that_was_turned_away_is_repeated_and_then_given_up(fake, fault):
    cloud, provider, order = ready(fake)
    cloud.inject(fault, times=4)
    assert type(raised(provider.launch, order)) is NoCapacityError and not cloud.machines
    cloud.inject(fault, times=2)
    provider.launch(order)
    assert [machine.name for machine in cloud.machines] == ["ours"]


@each_cloud
@pytest.mark.parametrize(
    ("timeout", "kind"), [(httpx.ReadTimeout, ProviderError), (httpx.ConnectTimeout, NoCapacityError)]
)
def test_a_timeout_is_waited_for_only_once(fake, timeout, kind):
    cloud, _, order = ready(fake)
    requests = []

    def hang(request):
        requests.append(request)
        raise timeout("timed out")

    cloud.transport = httpx.MockTransport(hang)
    provider = cloud.provider()
    provider.ssh_key = "mine"
    assert (type(raised(provider.launch, order)), type(raised(provider.machines))) == (kind, ProviderError)
    assert len(requests) == 2


@each_cloud
def test_stale_stock_no_credit_and_a_bad_key_are_told_apart(fake):
    cloud, provider, order = ready(fake)
    for _ in range(4):  # Vast has two ways of saying it.
        cloud.inject("stale_stock")
        assert type(raised(provider.launch, order_for(provider))) is NoCapacityError
    cloud.has_credit = False
    error = raised(provider.launch, order)
    assert type(error) is DeclinedError
    assert any(word in str(error) for word in ("balance", "inactive", "credit")) and "API_KEY" not in str(error)
    error = raised(cloud.provider("wrong").launch, order)
    assert type(error) is DeclinedError
    assert f"check {fake.name.upper()}_API_KEY" in str(error) and not cloud.machines


@each_cloud
def test_a_bad_key_never_passes_for_an_empty_list_or_a_deletion(fake):
    cloud, provider, order = ready(fake)
    provider.launch(order)
    (machine,) = provider.machines()
    wrong = cloud.provider("wrong")
    assert {type(raised(wrong.machines)), type(raised(wrong.terminate, machine))} == {DeclinedError}


@each_cloud
@pytest.mark.parametrize("fault", ["throttled", "unreachable", "bad_gateway", "failing_delete", "lost_reply"])
def test_deleting_rides_out_a_passing_fault(fake, fault):
    cloud, provider, order = ready(fake)
    provider.launch(order)
    (machine,) = provider.machines()
    cloud.inject(fault, times=3)
    provider.terminate(machine)
    cloud.clock.sleep(60)
    assert cloud.happened[fault] == 3 and not cloud.alive()


@each_cloud
@pytest.mark.parametrize(
    "response",
    [
        httpx.Response(200, html="<h1>Log in to this network</h1>"),
        httpx.Response(200, json=[]),
        httpx.Response(200, json={}),
        httpx.Response(200, json={"pods": None, "data": None, "instances": None, "next_token": None}),
        httpx.Response(200, json={"success": False}),
        httpx.Response(301, headers={"Location": "/elsewhere"}),
        httpx.Response(403, html="error code: 1010"),
        httpx.Response(404, html="Not Found"),
        httpx.Response(503, content=b"\xff\xfe\x00"),
    ],
    ids=lambda response: f"{response.status_code} {response.content[:18]}",
)
def test_a_reply_that_makes_no_sense_proves_nothing(fake, response):
    cloud, provider, order = ready(fake)
    provider.launch(order)
    (machine,) = provider.machines()
    for call, *arguments in [("machines",), ("offers", OfferQuery([1])), ("launch", order), ("terminate", machine)]:
        assert type(raised(getattr(answering(cloud, response), call), *arguments)) is ProviderError


@pytest.mark.parametrize("fake", [FakeRunPod, FakeVast])
def test_a_listing_has_every_page_or_fails(fake):
    cloud = fake()
    cloud.page_size = 25
    names = [cloud.make_foreign(f"machine-{n}").name for n in range(60)]
    assert [machine.name for machine in cloud.provider().machines()] == names and cloud.calls["list"] == 3
    cloud.clock.sleep(60)
    pages = []
    cloud.transport = httpx.MockTransport(lambda request: pages.append(cloud.handle(request)) or pages[-1])
    cloud.provider().machines()
    raised(answering(cloud, pages[0], cloud.internal_error(200)).machines)
    raised(answering(cloud, pages[0]).machines)  # The same cursor for ever.


def test_runpod_without_paging_is_believed_unless_the_page_is_full():
    cloud = FakeRunPod()
    cloud.paginates = False
    for n in range(999):
        cloud.make_foreign(str(n))
    assert len(cloud.provider().machines()) == 999
    cloud.make_foreign("last")
    assert "more pods than it listed" in str(raised(cloud.provider().machines))


@each_cloud
def test_two_machines_of_one_name_are_both_listed_and_ended_singly(fake):
    cloud, provider, order = ready(fake)
    cloud.inject("duplicate_name")
    provider.launch(order)
    first, second = provider.machines()
    provider.terminate(first)
    cloud.clock.sleep(60)
    assert [(machine.name, machine.id) for machine in provider.machines()] == [("ours", second.id)]


@each_cloud
def test_a_busy_server_keeps_to_the_documented_pace(fake):
    cloud = fake()
    provider = cloud.provider()
    for n in range(5):
        provider.launch(order_for(provider, str(n)))
    for _ in range(100):
        machines = provider.machines()
    for machine in machines:
        provider.terminate(machine)
    assert len(machines) == 5 and not cloud.happened["too_fast"]


def test_retry_after_is_obeyed_and_a_long_one_is_not_slept_through():
    cloud = FakeRunPod()
    provider = cloud.provider()
    began = cloud.clock.time()
    cloud.retry_after = 7
    cloud.inject("throttled")
    assert provider.machines() == [] and cloud.clock.time() == began + 7
    cloud.retry_after = 300
    cloud.inject("throttled")
    assert all("rate limit" in str(raised(provider.machines)) for _ in range(3))
    assert (cloud.clock.time(), cloud.calls["list"]) == (began + 7, 3)
    cloud.clock.sleep(300)
    assert provider.machines() == []


@each_cloud
def test_no_error_holds_a_secret(fake):
    cloud, _, order = ready(fake)
    echo = f"{'x' * 270} {TOKEN} {cloud.key}"
    unusable = {"id": [TOKEN], "pods": [{"env": TOKEN}], "data": [{"jupyter_token": TOKEN}], "instances": [TOKEN]}
    errors = [raised(answering(cloud, cloud.invalid(echo)).launch, order)]
    errors += [raised(answering(cloud, httpx.Response(502, text=echo)).launch, order)]
    errors += [raised(answering(cloud, httpx.Response(200, json=unusable)).machines)]
    printed = "".join(line for error in errors for line in traceback.format_exception(error))
    assert "x *** ***" in printed and TOKEN not in printed and cloud.key not in printed


@each_cloud
def test_the_bootstrap_fits_and_the_accounts_key_stays_at_home(fake):
    cloud, provider, order = ready(fake)
    start = boot(Settings(worker_image=None))
    provider.launch(replace(order, image=start.image, command=start.command))
    cloud.clock.sleep(60)
    (machine,) = cloud.alive()
    assert (machine.image, machine.command) == (start.image, start.command)
    assert cloud.key not in json.dumps(machine.request)


@each_cloud
def test_a_request_that_is_too_large_is_declined(fake):
    cloud, provider, order = ready(fake)
    assert type(raised(provider.launch, replace(order, command=["sh", "x" * 2**20]))) is DeclinedError
    assert not cloud.machines


@each_cloud
def test_the_rates_that_are_listed_add_up_to_the_clouds_bill(fake):
    cloud, provider, order = ready(fake)
    cloud.boot_seconds = 600
    provider.launch(order)
    began = cloud.clock.time()
    states = []
    rates = []
    for period in range(3):
        if period == 2:
            cloud.break_down(cloud.named("ours"))
        (machine,) = provider.machines()
        states = [*states, machine.state]
        rates = [*rates, machine.hourly_usd]
        cloud.clock.now = began + 600 * (period + 1)
    assert states == ["starting", "running", "failed"] and rates[1] == pytest.approx(order.offer.hourly_usd)
    assert sum(rates) / 6 == pytest.approx(cloud.bill("ours"))


def shapes(offers):
    return {(offer.gpu, offer.count): round(offer.hourly_usd, 3) for offer in reversed(offers)}


def test_runpod_prices_each_gpu_and_the_disk_and_skips_old_cuda():
    cloud = FakeRunPod()
    cloud.sold_out = {"NVIDIA H200", "NVIDIA A100-SXM4-80GB"}
    assert shapes(cloud.provider().offers(OfferQuery([1, 4], 72, spot=True))) == {
        ("RTX 4090", 1): 0.704,
        ("RTX 4090", 4): 2.774,
        ("L40S", 1): 1.004,
        ("H100 SXM", 1): 4.404,
        ("H100 SXM", 4): 17.574,
    }


def test_runpod_opens_no_port_and_passes_over_an_offer_that_breaks_a_rule():
    cloud, provider, order = ready(FakeRunPod)
    unknown = order.offer.model_copy(update={"key": "NVIDIA T1"})
    assert type(raised(provider.launch, replace(order, offer=unknown))) is NoCapacityError
    provider.launch(order)
    request = cloud.named("ours").request
    assert (request["ports"], request["gpu"]["minCudaVersion"], request["disk"]) == ([], "13.0", 100)


def test_lambda_prices_machines_in_cents_and_has_fixed_disks():
    offers = FakeLambda().provider().offers(OfferQuery(COUNTS, 600))
    assert shapes(offers) == {
        ("A100 40 PCIe", 2): 3.98,
        ("A100 80 SXM", 8): 25.52,
        ("H100 SXM", 1): 4.89,
        ("H100 SXM", 4): 18.76,
    }


def test_lambda_adds_one_key_of_its_own_and_rents_nothing_without_it():
    cloud = FakeLambda()
    provider = cloud.provider()
    order = order_for(provider)
    cloud.inject("bad_gateway", times=4)
    assert type(raised(provider.launch, order)) is NoCapacityError and not cloud.calls["launch"]
    provider.launch(order)
    cloud.provider().launch(replace(order, name="second"))
    assert cloud.ssh_keys == ["somebodys-laptop", "flash-no-login"]
    assert [machine.request["ssh_key_names"] for machine in cloud.machines] == [["flash-no-login"]] * 2
    provider.ssh_key = "mistyped"
    error = raised(provider.launch, order)
    assert type(error) is DeclinedError and "mistyped" in str(error)


def test_lambda_bills_whole_minutes_until_the_machine_is_gone():
    cloud, provider, order = ready(FakeLambda)
    provider.launch(order)
    provider.terminate(provider.machines()[0])
    assert [(machine.state, machine.hourly_usd) for machine in provider.machines()] == [("ending", 1.99)]
    cloud.clock.sleep(3600)
    assert provider.machines() == [] and cloud.bill() == pytest.approx(1.99 / 60)


def test_vast_checks_each_gpus_memory_and_skips_doubtful_hosts():
    offers = FakeVast().provider().offers(OfferQuery([1], 36))
    assert shapes(offers) == {
        ("RTX 4090", 1): 0.41,
        ("A100 40 SXM", 1): 0.67,
        ("A100 80 SXM", 1): 1.71,
        ("H100 SXM", 1): 2.41,
    }
    assert [offer.host for offer in offers if offer.gpu == "RTX 4090"] == [str(host) for host in range(100, 106)]


def test_vast_spot_bids_above_the_minimum_and_an_outbid_machine_pays_for_its_disk():
    cloud = FakeVast()
    provider = cloud.provider()
    order = order_for(provider, spot=True)
    provider.launch(order)
    cloud.clock.sleep(60)
    assert cloud.named("ours").request["price"] == 0.22
    assert provider.machines()[0].hourly_usd == pytest.approx(order.offer.hourly_usd)
    cloud.interrupt(cloud.named("ours"))
    (machine,) = provider.machines()
    assert (machine.state, machine.hourly_usd) == ("failed", pytest.approx(100 * 0.2 / 720))
    assert "outbid" in machine.detail


@pytest.mark.parametrize(
    ("failing_deletes", "kind", "left"), [(0, NoCapacityError, []), (4, ProviderError, ["failed"])]
)
def test_vast_says_that_a_failed_bid_left_nothing_only_once_it_is_destroyed(failing_deletes, kind, left):
    cloud = FakeVast()
    provider = cloud.provider()
    order = order_for(provider, spot=True)
    cloud.inject("low_bid")
    cloud.inject("failing_delete", failing_deletes)
    assert type(raised(provider.launch, order)) is kind
    assert len(cloud.machines) == 1 and [machine.state for machine in provider.machines()] == left


def test_vast_names_a_broken_host_that_comes_back_under_a_new_id():
    cloud, provider, order = ready(FakeVast)
    cloud.broken_hosts = {100}
    provider.launch(order)
    (machine,) = provider.machines()
    assert machine.state == "failed" and "OCI runtime create failed" in machine.detail and TOKEN not in machine.detail
    provider.terminate(machine)
    again = order_for(provider).offer
    assert again.host == order.offer.host == "100" and again.key != order.offer.key


@each_cloud
def test_under_random_faults_what_the_provider_says_is_true(fake):
    outcomes = set()
    for seed in range(40):
        cloud, provider, _ = ready(fake, seed=seed)
        orders = [order_for(provider, str(n), spot=fake is FakeVast and n == 0) for n in range(4)]
        cloud.faults = ROUGH
        for order in orders:
            try:
                outcome = provider.launch(order)
            except ProviderError as error:
                outcome = type(error)
            outcomes.add(outcome)
            existing = [machine.name for machine in cloud.alive()].count(order.name)
            assert existing in {None: [1], NoCapacityError: [0], ProviderError: [0, 1]}[outcome], seed
    assert outcomes == {None, NoCapacityError, ProviderError}


@each_cloud
def test_a_real_process_gets_the_command_and_variables_as_text(fake, tmp_path, monkeypatch):
    """Over a socket, from the variables that an operator sets. For Lambda, bash runs the user_data."""
    show = "import json, os, sys, time; print(json.dumps([sys.argv[1:], dict(os.environ)]), flush=True); time.sleep(60)"
    cloud = fake(time)
    with Host(cloud, tmp_path) as host:
        cloud.ssh_keys = ["mine"]
        lambdas = {"FLASH_LAMBDA_SSH_KEY": "mine", "FLASH_LAMBDA_IMAGE_FAMILY": "newer"}
        for name, value in (host.settings | lambdas).items():
            monkeypatch.setenv(name, value)
        provider = provider_class(fake.name).configure(Settings())
        command = [sys.executable, "-c", show, *AWKWARD.values(), "", "--"]
        provider.launch(order_for(provider, variables=AWKWARD, command=command, image="it's $(an) image"))
        machine = cloud.named("ours")
        wait_until(lambda: machine.id in host.processes and host.output(machine).endswith("\n"))
        arguments, variables = json.loads(host.output(machine))
    assert arguments == command[3:] and variables.items() >= AWKWARD.items() and machine.image == "it's $(an) image"
    if fake is FakeLambda:
        assert (machine.request["ssh_key_names"], machine.request["image"]) == (["mine"], {"family": "newer"})
        run = (host.home(machine) / "docker-run").read_text()
        assert "FLASH_RENTED_AT\0" in run and host.url not in run


@pytest.mark.parametrize("name", [name for name in CLOUDS if issubclass(provider_class(name), CloudApi)])
@pytest.mark.parametrize(
    ("key", "url", "message"),
    [
        (" ", "", "{}_API_KEY is not set"),
        ("two words", "", "{}_API_KEY holds a space"),
        ("clé-secret", "", "{}_API_KEY holds"),
        ("secret\n", "cloud.invalid/api", "FLASH_{}_URL is not an http"),
        ("secret", "http://cloud.invalid:port", "FLASH_{}_URL is not an http"),
    ],
)
def test_a_missing_or_malformed_setting_is_named(name, key, url, message, monkeypatch):
    monkeypatch.setenv(f"{name.upper()}_API_KEY", key)
    monkeypatch.setenv(f"FLASH_{name.upper()}_URL", url)
    with pytest.raises(NotConfiguredError, match=message.format(name.upper())) as caught:
        provider_class(name).configure(Settings())
    assert "secret" not in str(caught.value)
