"""The memory of a replica and of its client while a checkpoint and a dataset go up and come down, at two sizes."""

import argparse
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.plane.replica import open_in, replica
from benchmarks.plane.stored import MODEL, fill, run_id, token_of
from flash.client.client import Client
from flash.client.worker import WorkerClient
from flash.core.events import Saved
from flash.core.ids import file_digest
from flash.envs.packaging.package import pack
from flash.spec.validation import parse_spec

MIB = 2**20


def _peaks(action: Callable[[], object], processes: list[psutil.Process]) -> str:
    """Read every 10 ms."""
    peaks = [0] * len(processes)
    done = threading.Event()
    started = time.monotonic()

    def watch() -> None:
        while not done.wait(0.01):
            peaks[:] = [max(peak, one.memory_info().rss) for peak, one in zip(peaks, processes, strict=True)]

    threading.Thread(target=watch, daemon=True).start()
    try:
        action()
    finally:
        done.set()
    return " | ".join([f"{time.monotonic() - started:.0f}", *(f"{peak / MIB:.0f}" for peak in peaks)])


def _write_random(file: Path, mib: int) -> None:
    """Random, so that a package of it is as large."""
    with file.open("wb") as out:
        out.writelines(os.urandom(MIB) for _ in range(mib))


def _pass_through(folder: Path, url: str, key: str, server: psutil.Process, number: int, mib: int) -> None:
    user = Client(url, key)
    worker = WorkerClient(url, token_of(number))
    data = folder / "rows.jsonl"
    package = folder / "package.tar.gz"
    copy = folder / "copy"
    spec = parse_spec({"model": MODEL, "environment": {"dataset": str(data)}, "gpu": {"provider": "pool"}})
    worker.report([])  # Or the server would give it up as silent.
    _write_random(data, mib)
    pack(spec.environment, package)
    data_digest = file_digest(data)
    package_digest = file_digest(package)

    def save() -> None:
        worker.upload(data, data_digest)
        worker.report([Saved(step=1, final=False, files={"weights": data_digest})])

    actions: dict[str, Callable[[], object]] = {
        "a worker saves a checkpoint": save,
        "a user fetches it": lambda: user.download_checkpoint(user.checkpoints(run_id(number))[0], folder / "fetched"),
        "a user submits a dataset": lambda: user.submit(spec, package),
        "it is fetched": lambda: user.download(package_digest, copy),
    }
    for name, action in actions.items():
        print(f"| {name} | {mib:,} | {_peaks(action, [server, psutil.Process()])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plane.transfer", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[256, 2048], metavar="MIB")
    sizes = parser.parse_args().sizes
    os.environ["HF_HUB_OFFLINE"] = "1"
    with TemporaryDirectory() as name:
        folder = Path(name)
        key = fill(open_in(folder), ended=0, live=len(sizes))
        with replica(folder) as (port, server):
            print(f"Idle, the replica has {server.memory_info().rss / MIB:.0f} MiB.")
            print("| what | MiB | seconds | replica's peak MiB | client's peak MiB |\n" + "|---" * 5 + "|")
            for number, mib in enumerate(sizes):
                _pass_through(folder, f"http://127.0.0.1:{port}", key, server, number, mib)


if __name__ == "__main__":
    main()
