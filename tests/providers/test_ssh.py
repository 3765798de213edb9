"""The `ssh` provider and a rented machine's sshd, against real sshds."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import asyncssh
import httpx
import psutil
import pytest

from flash.common.embedded_server import ServerFiles
from flash.core.machines import CPU, Offer
from flash.providers.base import DeclinedError, LaunchRequest, NoCapacityError, OfferQuery, ProviderError, SshAddress
from flash.providers.ssh.provider import SshProvider
from flash.providers.ssh.rented import FORWARD_PORT, RentedTarget, with_sshd
from tests.support.fakes.container import Container
from tests.support.fakes.nvidia_smi import H100, write_nvidia_smi
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.internet import write_program
from tests.support.harness.namespaces import (
    LoginHost,
    NetworkNamespace,
    require_root,
    with_sshds_accounts,
)
from tests.support.harness.services import free_port, program

pytestmark = pytest.mark.network
LAB = OfferQuery([1, 2], hosts=("lab",))


@pytest.fixture
def log_in(tmp_path):
    """Starts a host on loopback, and adds it to the file `config`."""
    require_root()
    hosts = []

    def start(name, path, **variables):
        port = free_port()
        hosts.append(LoginHost(tmp_path / name, port, {"PATH": f"{path}:{os.defpath}", **variables}))
        with (tmp_path / "config").open("a") as config:
            config.write(hosts[-1].config(name, "127.0.0.1", port))
        return hosts[-1]

    yield start
    for host in hosts:
        host.stop()
        host.end_machines()


@pytest.fixture
def lab(log_in, tmp_path):
    write_nvidia_smi(tmp_path, H100, H100)
    write_program(tmp_path / "bin/python3", f'exec {sys.executable} "$@"')
    return log_in("lab", tmp_path / "bin")


def provider_in(folder):
    return SshProvider(folder / "records", folder / "config")


def launch(provider, name, offer):
    provider.launch(LaunchRequest(name, offer, 0, {"FLASH_WORKER_TOKEN": "token"}, "", []))


def test_gpus_are_handed_out_and_a_restarted_server_finds_and_ends_its_machines(lab, tmp_path):
    provider = provider_in(tmp_path)
    one, two = provider.offers(LAB)
    assert (one.host, one.gpu, two.count) == ("lab", "H100 SXM", 2)
    launch(provider, "first", one)
    assert [offer.available for offer in provider.offers(LAB)] == [True, False]
    with pytest.raises(NoCapacityError):
        launch(provider, "second", two)
    supervisor = psutil.Process(int((lab.machines()[0] / "pid").read_text()))

    provider = provider_in(tmp_path)
    (machine,) = provider.machines()
    assert (machine.name, machine.state) == ("first", "running")
    provider.terminate(machine)
    provider.terminate(machine)
    assert provider.machines() == lab.machines() == []
    wait_until(lambda: not supervisor.is_running() or supervisor.status() == psutil.STATUS_ZOMBIE)


def test_a_host_that_is_down_holds_up_no_run_and_is_cleared_when_it_is_back(lab, log_in, tmp_path):
    provider = provider_in(tmp_path)
    launch(provider, "first", provider.offers(LAB)[0])
    log_in("other", tmp_path / "bin")
    lab.stop()
    with pytest.raises(ProviderError, match="lab"):  # For all that it knows, it is offline.
        provider.machines()
    assert {offer.host for offer in provider.offers(replace(LAB, hosts=("lab", "other")))} == {"other"}
    provider.terminate(*provider.machines())
    assert provider.machines() == [] and lab.machines()
    lab.start()
    assert provider.machines() == lab.machines() == []


@pytest.mark.parametrize(
    ("file", "cause"), [("known_hosts", "host key is unknown or has changed"), ("id", "the login was refused")]
)
def test_another_key_is_refused_with_its_cause(lab, tmp_path, file, cause):
    other = asyncssh.generate_private_key("ssh-ed25519")
    known = f"{(lab.folder / 'known_hosts').read_text().split()[0]} {other.export_public_key().decode()}"
    (lab.folder / file).write_text(known if file == "known_hosts" else other.export_private_key().decode())
    with pytest.raises(DeclinedError, match=cause):
        provider_in(tmp_path).offers(LAB)


def test_doctor_and_a_dry_run_name_the_hosts_that_cannot_work(lab, log_in, tiny_model, tmp_path):
    (log_in("other", tmp_path / "bin").folder / "known_hosts").write_text("")
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}])
    spec = write_spec(tmp_path, tiny_model)
    spec.write_text(spec.read_text() + '[gpu]\nhosts = ["lab", "other"]\nnodes = 2\n')
    with Flash(tmp_path / "data", FLASH_SSH_CONFIG=str(tmp_path / "config")) as flash:
        told = [one["detail"] for one in flash.json("doctor", spec)["checks"] if one["subject"] == "host"]
        assert "other: its host key is unknown" in told[0] and told[1:] == ["no two can form a gang"]
        assert "its host key is unknown" in flash("train", spec, "--dry-run", "--set=gpu.hosts=other", code=1).stderr


def test_a_rented_machines_key_opens_its_forward_and_nothing_else(tmp_path):
    require_root()
    offer = Offer(provider="runpod", gpu=CPU, count=1, memory_gib=1)
    request, keys = with_sshd(LaunchRequest("one", offer, 0, {}, "", ["sh", "-c", "env; echo pid $$; exec sleep 600"]))
    _, others = with_sshd(request)
    inside = NetworkNamespace()
    path = [str(Path(one).parent) for one in (program("sshd"), sys.executable)] + [os.defpath]
    variables = {**request.variables, "PATH": os.pathsep.join(path)}
    command = [*inside.prefix, *with_sshds_accounts(tmp_path, request.command)]
    container = Container(tmp_path, command, variables | {"TMPDIR": str(tmp_path)})

    async def dial(port):
        async def relay(reader, writer):
            far = inside.socket()
            far.connect(("127.0.0.1", 22))
            far_reader, far_writer = await asyncio.open_connection(sock=far)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

        async def copy(reader, writer):
            while block := await reader.read(2**16):
                writer.write(block)
            writer.close()

        mapping = await asyncio.start_server(relay, "127.0.0.1", 0)
        address = SshAddress(*mapping.sockets[0].getsockname())
        for wrong, error in (
            ("host_public", asyncssh.HostKeyNotVerifiable),
            ("client_private", asyncssh.PermissionDenied),
        ):
            with pytest.raises(error):
                async with RentedTarget(address, replace(keys, **{wrong: getattr(others, wrong)})).forward(port):
                    pass
        async with RentedTarget(address, keys).forward(port) as connection:
            with inside.socket() as worker:
                assert worker.connect_ex(("127.0.0.1", FORWARD_PORT)) == 0
            with pytest.raises(asyncssh.ChannelOpenError):
                await connection.run("true")
            with pytest.raises(asyncssh.ChannelOpenError):
                await connection.open_connection("127.0.0.1", 22)
            with pytest.raises(asyncssh.ChannelListenError):
                await connection.forward_remote_port("127.0.0.1", FORWARD_PORT + 1, "127.0.0.1", port)

    try:
        wait_until(lambda: "listening" in container.output)
        with socket.create_server(("127.0.0.1", 0)) as server:
            asyncio.run(dial(server.getsockname()[1]))
        assert "FLASH_SSHD_HOST_KEY" not in container.output and list(container.variables) == ["PATH"]
        worker = psutil.Process(int(re.search(r"pid (\d+)", container.output)[1]))
        assert worker.children() == []  # It kills them between two runs.
    finally:
        container.kill()
        inside.close()


@pytest.mark.timeout(1500)
def test_a_host_with_only_python_trains_and_its_forward_has_only_the_workers_routes(log_in, tiny_model, tmp_path):
    venv.create(tmp_path / "python", with_pip=False, symlinks=True)
    assert subprocess.run([tmp_path / "python/bin/python3", "-c", "import pip"], capture_output=True).returncode
    pip = {name: value for name, value in os.environ.items() if re.search(r"(?i)^(PIP|SSL)_|_CA_BUNDLE|_PROXY", name)}
    host = log_in("lab", tmp_path / "python/bin", **pip, PIP_COMPILE=0, OMP_NUM_THREADS=1)
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}, {"input": "c", "output": "d"}])
    spec = write_spec(tmp_path, tiny_model, epochs=2)

    with Flash(tmp_path / "data", FLASH_SSH_CONFIG=str(tmp_path / "config")) as flash:
        run = flash.train(spec, "--background", gpu__provider="ssh", gpu__hosts="lab")["id"]
        forward = wait_until(lambda: [one for folder in host.machines() if (one := folder / "forward").exists()])[0]
        key = {"Authorization": f"Bearer {ServerFiles(flash.data_dir).read().api_key}"}
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(forward.resolve())), headers=key) as through:
            paths = ["/v1/runs", "/v1/health", "/", "/v1/worker/%2e%2e/runs", "/v1/worker/assignment"]
            assert [through.get(f"http://127.0.0.1{path}").status_code for path in paths] == [404] * 4 + [401]
        flash("runs", "log", run, "-f")
        assert flash.status(run)["state"] == "done"
        assert (flash.export(run, tmp_path / "adapter") / "adapter_model.safetensors").is_file()
        wait_until(lambda: not host.machines())
