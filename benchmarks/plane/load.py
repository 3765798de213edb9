"""How quickly one replica answers users while many workers report to it.

Requests leave on a schedule, whether or not earlier ones are answered, and count from when they were due.
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.plane.replica import open_in, replica
from benchmarks.plane.stored import METRICS, fill, run_id, token_of

REPORT_SECONDS = 5
WARM_UP_SECONDS = 20
STATUSES_A_SECOND, LISTS_A_SECOND, PAGE = 10, 3, 50


class Caller:
    """HTTP/1.1 on kept connections, by hand: a client library would take a core of the two."""

    def __init__(self, port: int, token: str) -> None:
        self._port, self._token = port, token
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def __call__(self, method: str, path: str, body: Any = None) -> None:
        reader, writer = self._idle.pop(0) if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        content = json.dumps(body).encode() if body else b""
        head = f"{method} /v1{path} HTTP/1.1\r\nHost: plane\r\nAuthorization: Bearer {self._token}\r\n"
        writer.write(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        )
        headers = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", headers)
        answer = await reader.readexactly(int(length[1])) if length else b""
        assert headers.startswith(b"HTTP/1.1 200"), headers + answer
        self._idle.append((reader, writer))


class Load:
    def __init__(self, port: int, key: str, workers: int, runs: int, seconds: float) -> None:
        self._port, self._key, self._workers, self._runs = port, key, workers, runs
        self.counted_from = time.monotonic() + WARM_UP_SECONDS
        self._until = self.counted_from + seconds
        self.times: dict[str, list[float]] = defaultdict(list)

    async def play(self, folder: Path) -> None:
        user, rng = Caller(self._port, self._key), random.Random(0)

        def status() -> Awaitable[None]:
            return user("GET", f"/runs/{run_id(rng.randrange(rng.choice([self._workers, self._runs])))}")

        following = asyncio.create_task(self._follow(folder))
        await asyncio.gather(
            *(self._work(number, rng.uniform(0, REPORT_SECONDS)) for number in range(self._workers)),
            self._ask("status", STATUSES_A_SECOND, status, rng),
            self._ask("list", LISTS_A_SECOND, lambda: user("GET", f"/runs?limit={PAGE}"), rng),
        )
        following.cancel()
        await asyncio.wait([following])

    async def _work(self, number: int, delay: float) -> None:
        """Each report has a step, its progress and a line of the log. The first worker's are followed."""
        call, due, step = Caller(self._port, token_of(number)), time.monotonic() + delay, 0
        while due < self._until:
            await asyncio.sleep(due - time.monotonic())
            events = [
                {"kind": "stepped", "step": step + 1, "steps": 10**6, "metrics": METRICS},
                {"kind": "progress", "phase": "training", "done": step + 1, "total": 10**6},
                {"kind": "log", "level": "output", "text": f"written at {due} " + "and more " * 8},
            ]
            await self._timed("report", due, call("POST", "/worker/reports", {"first": 3 * step, "events": events}))
            due, step = due + (REPORT_SECONDS if number else 0.37), step + 1

    async def _ask(self, name: str, rate: float, request: Callable[[], Awaitable[None]], rng: random.Random) -> None:
        due = time.monotonic()
        async with asyncio.TaskGroup() as asked:
            while (due := due + rng.expovariate(rate)) < self._until:
                await asyncio.sleep(due - time.monotonic())
                asked.create_task(self._timed(name, due, request()))

    async def _follow(self, folder: Path) -> None:
        own = {
            "FLASH_API_URL": f"http://127.0.0.1:{self._port}",
            "FLASH_API_KEY": self._key,
            "FLASH_DATA_DIR": str(folder),
        }
        command = [sys.executable, "-m", "flash", "runs", "log", run_id(0), "-f"]
        process = await asyncio.create_subprocess_exec(*command, env=os.environ | own, stdout=asyncio.subprocess.PIPE)
        assert process.stdout
        try:
            async for line in process.stdout:
                if written := re.search(rb"written at ([\d.]+)", line):
                    self._note("log line to `flash runs log -f`", float(written[1]))
        finally:
            process.kill()
            await process.communicate()

    async def _timed(self, name: str, due: float, request: Awaitable[None]) -> None:
        await request
        self._note(name, due)

    def _note(self, name: str, due: float) -> None:
        if due >= self.counted_from:
            self.times[name].append(time.monotonic() - due)


async def _measure(load: Load, folder: Path, server: psutil.Process) -> str:
    playing = asyncio.create_task(load.play(folder))
    await asyncio.sleep(load.counted_from - time.monotonic())
    server.cpu_percent(), psutil.cpu_percent(), (own := psutil.Process()).cpu_percent()
    await playing
    whole = psutil.cpu_percent() * (psutil.cpu_count() or 1)
    cores = f"the replica {server.cpu_percent():.0f}%, the load {own.cpu_percent():.0f}%, the machine {whole:.0f}%"
    return f"Of one core: {cores}. The replica has {server.memory_info().rss / 2**20:.0f} MiB."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plane.load", description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--stored", type=int, default=100_000, help="runs that have ended")
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        key = fill(plane := open_in(folder := Path(name)), args.stored, args.workers)
        plane.engine.dispose()
        with replica(folder) as (port, server):
            load = Load(port, key, args.workers, args.workers + args.stored, args.seconds)
            usage = asyncio.run(_measure(load, folder, server))
    print("| request | count | median ms | 99th percentile ms | longest ms |\n" + "|---" * 5 + "|")
    for request, times in sorted(load.times.items()):
        cuts = quantiles(times, n=100, method="inclusive")
        print(f"| {request} | {len(times):,} | {1e3 * cuts[49]:.0f} | {1e3 * cuts[98]:.0f} | {1e3 * max(times):.0f} |")
    print(usage)


if __name__ == "__main__":
    main()
