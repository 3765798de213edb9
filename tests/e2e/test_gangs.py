"""Runs on two hosts of a pool, from the CLI to the adapter. No host sees the files of another, or of the user."""

import re
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from flash.core.gang import Rendezvous, StoreEndpoint
from flash.core.states import Reason
from tests.e2e.test_multi_gpu import Run, tables
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.hosts import HUB, hosts
from tests.support.harness.replica import Replica
from tests.support.harness.torchrun import lay_out
from tests.support.models.tiny import write_model

pytestmark = [pytest.mark.network, pytest.mark.timeout(1500)]
STEPS = 60
# The server gives a member up after this long, in place of five minutes.
SERVER = "import flash.server.pool.provider as p, flash.server.main as m; p.LOST_SECONDS = 35; m.main()"
ON_OWN_DISK = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']


class Pool(ExitStack):
    def __init__(self, folder, machines):
        super().__init__()
        self.folder = folder
        self.hosts = {host.name: host for host in machines}
        self.members = {}

    def start(self):
        server = Replica(self.folder, FLASH_DATA_DIR=str(self.folder / "server"), FLASH_SERVER_HOST="0.0.0.0")
        self.callback(server.start(program=["-c", SERVER]).kill)
        (key,) = re.findall(r"flash_[\w-]{43}", server.wait().output)
        self.api = server.client(key)
        self.callback(self.api.close)
        self.flash = Flash(self.folder / "user", FLASH_API_URL=server.url, FLASH_API_KEY=key, HF_HUB_OFFLINE="1")
        for name, host in self.hosts.items():
            join = ["worker", "join", server.url.replace("127.0.0.1", HUB), "--name", name]
            command = [*ON_OWN_DISK, self.folder, sys.executable, "-m", "flash", *join, "--gang-address", host.address]
            variables = self.flash.variables | {"FLASH_DATA_DIR": str(self.folder / name), "no_proxy": HUB}
            with host.entered(), (self.folder / f"{name}.log").open("w") as log:
                self.members[name] = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            self.callback(self.kill, name)
        wait_until(lambda: len(self.get("/pool/members")) == len(self.hosts), 300)

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def processes(self, name):
        return psutil.Process(self.members[name].pid).children(recursive=True)

    def host_of(self, node):
        (name,) = [
            member["name"]
            for member in self.get("/pool/members")
            if any(machine.endswith(f"-{node}of2") for machine in member["machines"])
        ]
        return name

    def kill(self, name):
        member = self.members[name]
        if member.poll() is None:
            for process in [member, *self.processes(name)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            member.wait()

    def submit(self):
        train = {"batch_size": 8, "max_steps": STEPS, "learning_rate": 0.01, "eval_examples": 5, "save_every": 5}
        spec = write_spec(self.folder, self.folder / "model", **train)
        return self.flash.train(spec, "--background", gpu__provider="pool", gpu__nodes=2, gpu__prefer="time")["id"]

    def after_a_checkpoint(self, run, attempt):
        def has_saved():
            status = self.get(f"/runs/{run}")
            assert not status["ended_at"], self.get(f"/runs/{run}/logs")["logs"]
            saved = [one["step"] for one in self.get(f"/runs/{run}/checkpoints")]
            return len(status["attempts"]) == attempt and max(saved, default=0) > status["attempts"][-1]["from_step"]

        wait_until(has_saved, 500)

    def result(self, run):
        """Its weights and its attempts, once nothing of it is left on any host."""
        wait_until(lambda: self.get(f"/runs/{run}")["ended_at"], 500)
        status = self.get(f"/runs/{run}")
        assert status["state"] == "done", self.get(f"/runs/{run}/logs")["logs"]
        wait_until(lambda: not self.get("/usage")["open_machines"])
        assert not [
            one for name, member in self.members.items() if member.poll() is None for one in self.processes(name)
        ]
        weights = self.flash.export(run, self.folder / run) / "adapter_model.safetensors"
        return weights.read_bytes(), status["attempts"]


def listening(host):
    """The addresses on which anything does."""
    with host.entered():
        table = subprocess.check_output(["ss", "-Hltn"], text=True)
    return {line.split()[3].rpartition(":")[0] for line in table.splitlines()}


def test_hosts_that_are_lost_are_replaced_and_the_run_ends_with_an_unbroken_runs_weights(tmp_path):
    write_model(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", [{"input": f"say {n} " * (n % 9 + 1), "output": str(n)} for n in range(99)])
    with hosts(4) as machines, Pool(tmp_path, machines) as pool:
        pool.start()
        run = pool.submit()
        pool.after_a_checkpoint(run, attempt=1)
        for name in (pool.host_of(node=0), pool.host_of(node=1)):
            assert listening(pool.hosts[name]) == {pool.hosts[name].address}
        unbroken, (attempt,) = pool.result(run)
        assert (attempt["nodes"], attempt["count"]) == (2, 2)
        assert "Ranks: 2 on 2 machines" in pool.get(f"/runs/{run}/logs")["logs"]

        run = pool.submit()
        pool.after_a_checkpoint(run, attempt=1)
        pool.kill(pool.host_of(node=1))
        pool.after_a_checkpoint(run, attempt=2)
        leader = pool.host_of(node=0)
        pool.hosts[leader].unplug()  # As in a power cut, its peers are told nothing.
        pool.kill(leader)
        weights, attempts = pool.result(run)
    print(*((one["from_step"], one["reason"], one["message"]) for one in attempts), sep="\n")
    assert [one["reason"] for one in attempts] == ["worker_lost", "worker_lost", "completed"]
    assert 0 < attempts[1]["from_step"] < attempts[2]["from_step"] < STEPS
    assert weights == unbroken


def test_sharded_grpo_on_two_hosts_samples_trains_and_ends_on_both(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("FLASH_DEVICE", "cpu")
    spec = tables(tmp_path, tiny_model, "grpo", 2)
    with hosts(2) as machines, ExitStack() as stack:
        endpoint = StoreEndpoint(address=machines[0].address, port=29500)
        runs = []
        for rank, host in enumerate(machines):
            workspace = lay_out(tmp_path / host.name, spec, cards=2, nodes=2, sharded=True)
            rendezvous = Rendezvous(nodes=2, node_rank=rank, address=host.address, endpoint=endpoint)
            workspace.rendezvous.write_text(rendezvous.model_dump_json())
            with host.entered():
                runs.append(Run(workspace))
            stack.callback(runs[-1].trainer.kill)
        runs[0].after_two_steps()
        assert [run.ending() for run in runs] == [(Reason.COMPLETED, "")] * 2
    assert runs[0].of_kind("judged")[0].verdict.cases == 4
