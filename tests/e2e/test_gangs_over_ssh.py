"""A run on two of three hosts that the user can log in to, over real sshds. Only installing is left out."""

import os
import sqlite3
import sys
from contextlib import ExitStack, closing

import pytest

from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.hosts import hosts
from tests.support.harness.internet import write_program
from tests.support.harness.namespaces import LoginHost

pytestmark = [pytest.mark.network, pytest.mark.timeout(1500)]
STEPS = 60


def log_in_to(host, folder, stack):
    write_program(folder / "bin/python3", f'exec {sys.executable} "$@"')
    write_program(folder / "bin/sh", f'mkdir -p "$2/bin" && cp {folder}/bin/python3 "$2/bin/python"')
    variables = {"PATH": f"{folder}/bin:{os.defpath}", "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    with host.entered():
        login = LoginHost(folder, 22, variables, options=f"ListenAddress {host.address}:2222")
    stack.callback(login.stop)
    stack.callback(login.end_machines)
    return login


def has_checkpoint(flash):
    """Asking with the CLI would take so long that the run might end meanwhile."""
    with closing(sqlite3.connect(flash.data_dir / "flash.db")) as database:
        return database.execute("SELECT 1 FROM checkpoints").fetchone()


def test_a_lost_host_is_replaced_and_nothing_is_left(tmp_path, tiny_model):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(32)])
    spec = write_spec(tmp_path, tiny_model, batch_size=8, eval_examples=0, max_steps=STEPS, save_every=5)
    with hosts(3) as machines, ExitStack() as stack:
        logins = {host.name: log_in_to(host, tmp_path / host.name, stack) for host in machines}
        config = tmp_path / "config"
        config.write_text("".join(logins[host.name].config(host.name, host.address, 2222) for host in machines))
        flash = stack.enter_context(Flash(tmp_path / "data", FLASH_SSH_CONFIG=str(config), HF_HUB_OFFLINE="1"))
        gang = {"gpu__provider": "ssh", "gpu__hosts": list(logins), "gpu__nodes": 2, "gpu__prefer": "time"}
        run = flash.train(spec, "--background", **gang)["id"]
        wait_until(lambda: has_checkpoint(flash), 500)
        (follower,) = [one for one in logins.values() if any(node.name.endswith("-1of2") for node in one.machines())]
        follower.stop()
        follower.end_machines()
        status = flash.json("runs", "status", run, "-f")
        wait_until(lambda: not any(login.machines() for login in logins.values()))
        wait_until(lambda: not flash.json("usage")["open_machines"])
    attempts = [(one["nodes"], one["reason"]) for one in status["attempts"]]
    assert (attempts, status["step"]) == ([(2, "worker_lost"), (2, "completed")], STEPS)
    assert status["attempts"][1]["from_step"] > 0
