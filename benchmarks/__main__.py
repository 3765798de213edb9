"""Runs each workload through Flash and through tuned TRL, back to back on the same GPU."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.random_model import write_models
from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS, Step, Workload, speed

SIDES = ("flash", "trl")


class _Case:
    """All cases import their libraries side by side, and then take turns on the GPU."""

    def __init__(self, side: str, workload: Workload, settings: int, scratch: Path, args: argparse.Namespace) -> None:
        self.side = side
        self.workload = workload
        self._settings = workload.trl[settings] if side == "trl" else None
        self._name = f"{workload.name}-{side}" + f"-{settings}" * bool(settings)
        self._result = scratch / f"{self._name}.json"
        self._log = args.out / f"{self._name}.log"
        command = [sys.executable, "-u", "-m", "benchmarks.case", side, workload.name, str(settings)]
        command += [str(WARM_UP_STEPS + args.steps), str(args.models), str(self._result), *["--tiny"] * args.tiny]
        with self._log.open("w") as output:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)

    def wait_for_imports(self) -> None:
        while not self._result.exists() and self._process.poll() is None:
            time.sleep(0.1)

    def run(self, seconds: float) -> dict[str, Any] | None:
        print(f"{self._name} ...", file=sys.stderr, flush=True)
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"go\n", seconds)
        self._process.kill()
        if self._process.wait():
            print(f"{self._name} failed or ran out of time; see {self._log}", file=sys.stderr)
            return None
        measured = json.loads(self._result.read_text()) | {"settings": self._settings}
        steps = [Step(*step) for step in measured["steps"]]
        measured["seconds"], measured["tokens_per_second"] = speed(steps)
        shares = [self.workload.floor(number) / step.seconds for number, step in enumerate(steps)]
        return measured | {"share_of_floor": median(shares[WARM_UP_STEPS:]) if self.side == "flash" else None}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--side", choices=SIDES, help="run one side only")
    parser.add_argument("--steps", type=int, default=3, help="timed steps after the warm-up (default 3)")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for logs and results.json")
    parser.add_argument("--models", type=Path, help="folder in which to keep the random models between calls")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one side of one workload")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to check the benchmark itself on a CPU")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    workloads = [WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name] for name in args.workloads or WORKLOADS]
    sides = [args.side] if args.side else SIDES

    results: dict[str, dict[str, list[Any]]] = {one.name: {side: [] for side in sides} for one in workloads}
    with tempfile.TemporaryDirectory() as scratch:
        args.models = (args.models or Path(scratch)).resolve()
        cases = [
            _Case(side, workload, settings, Path(scratch), args)
            for workload in workloads
            for side in sides
            for settings in range(len(workload.trl) if side == "trl" else 1)
        ]
        write_models((shape for workload in workloads for shape in workload.shapes), args.models)
        for case in cases:
            case.wait_for_imports()
        for case in cases:
            results[case.workload.name][case.side] += filter(None, [case.run(args.timeout)])
            (args.out / "results.json").write_text(json.dumps(results, indent=1))
    print(_table(results))
    sys.exit(not all(tried for of_workload in results.values() for tried in of_workload.values()))


def _table(results: dict[str, dict[str, list[Any]]]) -> str:
    lines = ["| workload | Flash | TRL, tuned | Flash is faster by | share of the floor | device |", "|---" * 6 + "|"]
    for name, sides in results.items():
        best: list[Any] = [max(sides.get(side, ()), key=itemgetter("tokens_per_second"), default={}) for side in SIDES]
        # The sides cut SFT's rows into steps differently, so there the rate is compared.
        key, form = ("tokens_per_second", "{:,.0f} tokens/s") if name == "sft" else ("seconds", "{:.2f} s a step")
        ours, theirs = (one.get(key) for one in best)
        ratio = f"{ours / theirs if name == 'sft' else theirs / ours:.2f}x" if ours and theirs else "-"
        share = f"{best[0]['share_of_floor']:.0%}" if ours else "-"
        device = (best[0] or best[1]).get("device", "-")
        cells = [name, *(form.format(value) if value else "-" for value in (ours, theirs)), ratio, share, device]
        lines.append(f"| {' | '.join(cells)} |")
    if "distil" in results:
        lines.append("\nIn distil, TRL's loss covers the whole vocabulary and Flash's the sampled token.")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
