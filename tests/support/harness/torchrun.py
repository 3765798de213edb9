"""Runs a test's job on real ranks under torchrun. Starting them is most of the cost, so a job holds many cases."""

import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

from flash.client.starting_adapter import with_starting_adapter
from flash.common.workspace import Workspace
from flash.core.gang import Rendezvous, StoreEndpoint
from flash.core.wire import Assignment, Checkpoint
from flash.envs.packaging.package import pack
from flash.spec.validation import parse_spec
from tests.support.paths import ROOT

LAUNCH = """
import pathlib, pickle, sys
from flash.train.torchrun import start_ranks
folder = pathlib.Path(sys.argv[2])
gang = pickle.loads((folder / "gang").read_bytes())
sys.exit(start_ranks("tests.support.harness.torchrun", int(sys.argv[1]), folder, gang) or None)
"""


def on_ranks(count, job, *arguments, backend="gloo", seconds=500, hosts=(None,)):
    """What `job(ranks, *arguments)` returns on rank 0. On a GPU, the ranks share the first GPU."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        log = Path(root, "log")
        output = stack.enter_context(log.open("w"))
        launchers = []
        for rank, host in enumerate(hosts):
            folder = Path(root, str(rank))
            folder.mkdir()
            endpoint = host and StoreEndpoint(address=hosts[0].address, port=29500)
            gang = host and Rendezvous(nodes=len(hosts), node_rank=rank, address=host.address, endpoint=endpoint)
            (folder / "gang").write_bytes(pickle.dumps(gang))
            (folder / "job").write_bytes(pickle.dumps((backend, seconds, job, arguments)))
            command = [sys.executable, "-c", LAUNCH, str(count // len(hosts)), folder]
            with host.entered() if host else nullcontext():
                launchers.append(subprocess.Popen(command, env=variables, stdout=output, stderr=output))
            stack.enter_context(launchers[-1])
            stack.callback(launchers[-1].kill)
        with suppress(subprocess.TimeoutExpired):
            launchers[0].wait(seconds)
        result = Path(root, "0", "result")
        assert result.exists(), f"failed, or took over {seconds} s:\n{log.read_text()[-8000:]}"
        return pickle.loads(result.read_bytes())


def lay_out(root, tables, resume=None, best=None, **placement):
    """A workspace as a worker leaves it. `resume` is a checkpoint's folder, which may appear later."""
    root.mkdir()
    spec = parse_spec(tables)
    workspace = Workspace(root)
    checkpoint = None
    spec, adapter = with_starting_adapter(spec)
    pack(spec.environment, workspace.package, adapter=adapter)
    if resume:
        workspace.resume.symlink_to(resume)
        known = {"id": "run/step-0", "step": 0, "final": False, "model": spec.model, "revision": None, "files": {}}
        checkpoint = Checkpoint(created_at=datetime.now(UTC), **known)
    inputs = {"package": "0" * 64, "resume": checkpoint, "init": None, "teacher": None}
    if best:
        workspace.best.symlink_to(best)
        inputs["best"] = checkpoint
    assignment = Assignment(run="run", submitted_at=datetime.now(UTC), spec=spec.to_tables(), **inputs, **placement)
    workspace.assignment.write_text(assignment.model_dump_json())
    return workspace


def main(folder, launcher):
    from flash.engine.distributed.ranks import Ranks
    from flash.train.rank import die_with

    die_with(launcher)
    os.environ["LOCAL_RANK"] = "0"
    backend, seconds, job, arguments = pickle.loads((folder / "job").read_bytes())
    faulthandler.dump_traceback_later(0.75 * seconds)  # Shows where a rank hangs.
    ranks = Ranks(folder, backend)
    if ranks.rank:
        ranks.serve()
    else:
        (folder / "result").write_bytes(pickle.dumps(job(ranks, *arguments)))
        ranks.dismiss()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
