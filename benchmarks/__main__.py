"""Runs each workload through Flash and through tuned TRL, back to back on the same card."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.random_model import write_models
from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS, Step, speed

SIDES = ("flash", "trl")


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

    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        models = (args.models or Path(scratch)).resolve()
        for name in args.workloads or WORKLOADS:
            write_models((WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name]).shapes, models)
            sides = [args.side] if args.side else SIDES
            results[name] = {side: _run_case(side, name, models, Path(scratch), args) for side in sides}
            (args.out / "results.json").write_text(json.dumps(results, indent=1))
    print(_table(results))
    sys.exit(any(result is None for sides in results.values() for result in sides.values()))


def _run_case(side: str, name: str, models: Path, scratch: Path, args: argparse.Namespace) -> dict[str, Any] | None:
    result, log = scratch / f"{name}-{side}.json", args.out / f"{name}-{side}.log"
    command = [sys.executable, "-u", "-m", "benchmarks.case", side, name, str(WARM_UP_STEPS + args.steps)]
    command += [str(models), str(result), *(["--tiny"] if args.tiny else [])]
    print(f"{name}: {side} ...", file=sys.stderr, flush=True)
    try:
        with log.open("w") as output:
            subprocess.run(command, stdout=output, stderr=output, timeout=args.timeout, check=True)
    except subprocess.SubprocessError:
        print(f"{name}: {side} failed or ran out of time; see {log}", file=sys.stderr)
        return None
    measured = json.loads(result.read_text())
    measured["seconds"], measured["tokens_per_second"] = speed([Step(*step) for step in measured["steps"]])
    return measured


def _table(results: dict[str, dict[str, Any]]) -> str:
    lines = ["| workload | Flash | TRL, tuned | Flash is faster by | device |", "|---|---|---|---|---|"]
    for name, sides in results.items():
        # The sides cut SFT's rows into steps differently, so there the rate is compared.
        key, form = ("tokens_per_second", "{:,.0f} tokens/s") if name == "sft" else ("seconds", "{:.2f} s a step")
        ours, theirs = (sides[side][key] if sides.get(side) else None for side in SIDES)
        ratio = f"{ours / theirs if name == 'sft' else theirs / ours:.2f}x" if ours and theirs else "-"
        device = next((result["device"] for result in sides.values() if result), "-")
        cells = [name, *(form.format(value) if value else "-" for value in (ours, theirs)), ratio, device]
        lines.append(f"| {' | '.join(cells)} |")
    if "distil" in results:
        lines.append("\nIn distil, TRL's loss covers the whole vocabulary and Flash's the sampled token.")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
