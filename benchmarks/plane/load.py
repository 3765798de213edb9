"""How quickly a server answers users while many workers report to it.

Requests leave on a schedule, whether or not earlier ones are answered, and count from when they were due.
Workers and users are dealt to the replicas in turn, as a balancer would.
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
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.plane.replica import open_in, replica
from benchmarks.plane.stored import METRICS, fill, run_id, token_of

REPORT_SECONDS = 5
WARM_UP_SECONDS = 20
STATUSES_A_SECOND = 10
LISTS_A_SECOND = 3
PAGE = 50


class Caller:
    """HTTP/1.1 on kept connections, by hand: a client library would take a core of the two."""

    def __init__(self, port: int, token: str) -> None:
        self._port = port
        self._token = token
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def __call__(self, method: str, path: str, body: Any = None) -> None:
        reader, writer = self._idle.pop(0) if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        content = json.dumps(body).encode() if body else b""
        head = f"{method} /v1{path} HTTP/1.1\r\nHost: server\r\nAuthorization: Bearer {self._token}\r\n"
        writer.write(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        )
        headers = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", headers)
        answer = await reader.readexactly(int(length[1])) if length else b""
        assert headers.startswith(b"HTTP/1.1 200"), headers + answer
        self._idle.append((reader, writer))


class Load:
    def __init__(self, ports: list[int], key: str, workers: int, runs: int, seconds: float) -> None:
        self._ports = ports
        self._key = key
        self._workers = workers
        self._runs = runs
        self.counted_from = time.monotonic() + WARM_UP_SECONDS
        self._until = self.counted_from + seconds
        self.times: dict[str, list[float]] = defaultdict(list)

    async def play(self, folder: Path) -> None:
        users = cycle([Caller(port, self._key) for port in self._ports])
        rng = random.Random(0)

        def status() -> Awaitable[None]:
            return next(users)("GET", f"/runs/{run_id(rng.randrange(rng.choice([self._workers, self._runs])))}")

        following = asyncio.create_task(self._follow(folder))
        await asyncio.gather(
            *(self._work(number, rng.uniform(0, REPORT_SECONDS)) for number in range(self._workers)),
            self._ask("status", STATUSES_A_SECOND, status, rng),
            self._ask("list", LISTS_A_SECOND, lambda: next(users)("GET", f"/runs?limit={PAGE}"), rng),
        )
        following.cancel()
        await asyncio.wait([following])

    async def _work(self, number: int, delay: float) -> None:
        """Each report has a step, its progress and a line of the log. The first worker's are followed."""
        call = Caller(self._ports[number % len(self._ports)], token_of(number))
        due = time.monotonic() + delay
        step = 0
        while due < self._until:
            await asyncio.sleep(due - time.monotonic())
            events = [
                {"kind": "stepped", "step": step + 1, "steps": 10**6, "metrics": METRICS},
                {"kind": "progress", "phase": "training", "done": step + 1, "total": 10**6},
                {"kind": "log", "level": "output", "text": f"written at {due} " + "and more " * 8},
            ]
            await self._timed("report", due, call("POST", "/worker/reports", {"first": 3 * step, "events": events}))
            due += REPORT_SECONDS if number else 0.37
            step += 1

    async def _ask(self, name: str, rate: float, request: Callable[[], Awaitable[None]], rng: random.Random) -> None:
        due = time.monotonic()
        async with asyncio.TaskGroup() as asked:
            while (due := due + rng.expovariate(rate)) < self._until:
                await asyncio.sleep(due - time.monotonic())
                asked.create_task(self._timed(name, due, request()))

    async def _follow(self, folder: Path) -> None:
        own = {
            "FLASH_API_URL": f"http://127.0.0.1:{self._ports[-1]}",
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


async def _measure(load: Load, folder: Path, servers: list[psutil.Process]) -> str:
    playing = asyncio.create_task(load.play(folder))
    await asyncio.sleep(load.counted_from - time.monotonic())
    processes = {f"replica {number}": server for number, server in enumerate(servers, 1)} | {"load": psutil.Process()}
    psutil.cpu_percent()
    for process in processes.values():
        process.cpu_percent()
    await playing
    used = [
        f"{name} {one.cpu_percent():.0f}%, {one.memory_info().rss / 2**20:.0f} MiB" for name, one in processes.items()
    ]
    return f"Of one core: {'; '.join(used)}; the whole machine {psutil.cpu_percent() * (psutil.cpu_count() or 1):.0f}%."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plane.load", description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--stored", type=int, default=100_000, help="runs that have ended")
    parser.add_argument("--replicas", type=int, default=1, help="several need FLASH_DATABASE_URL")
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        plane = open_in(folder)
        key = fill(plane, args.stored, args.workers)
        plane.engine.dispose()
        with ExitStack() as stack:
            started = [stack.enter_context(replica(folder)) for _ in range(args.replicas)]
            load = Load([port for port, _ in started], key, args.workers, args.workers + args.stored, args.seconds)
            usage = asyncio.run(_measure(load, folder, [server for _, server in started]))
    print("| request | count | median ms | 99th percentile ms | longest ms |\n" + "|---" * 5 + "|")
    for request, times in sorted(load.times.items()):
        cuts = quantiles(times, n=100, method="inclusive")
        print(f"| {request} | {len(times):,} | {1e3 * cuts[49]:.0f} | {1e3 * cuts[98]:.0f} | {1e3 * max(times):.0f} |")
    print(usage)


if __name__ == "__main__":
    main()
