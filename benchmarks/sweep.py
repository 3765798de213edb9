"""`python -m benchmarks.sweep`: a sweep of six rates on Banking77, against a full run of each rate.

Runs that share a GPU slow each other down, which would flatter the sweep. So only the sweep and the full run of its
chosen rate are timed, each alone on the machine, and the sweep goes first, while the caches are cold. Every full run
takes the same steps, so six of them take six times that run's time. The other five are trained for their scores alone.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.command import Flash, write_spec
from benchmarks.common.tables import markdown
from flash.core.verdict import LOWER_IS_BETTER

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
KEY = "train.learning_rate"
TINY = {"rows": 32, "cases": 16, "batch_size": 8}

Job = dict[str, Any]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Banking77's train.csv and test.csv, or its parent")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=2000, help="training rows")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--cases", type=int, default=3080, help="held-out cases")
    parser.add_argument("--metric", choices=["exact", "loss"], default="exact", help="`loss` starts no sampler")
    parser.add_argument("--at-once", type=int, default=5, help="how many of the untimed runs share the machine")
    parser.add_argument("--tiny", action="store_true", help="eight steps and 16 cases, to check it on a CPU")
    args = parser.parse_args()
    return argparse.Namespace(**vars(args) | TINY) if args.tiny else args


def _tables(args: argparse.Namespace) -> dict[str, Any]:
    data = args.data.resolve()
    data = data / "banking77" if (data / "banking77").is_dir() else data
    environment = {"dataset": data / "train.csv", "eval_dataset": data / "test.csv"}
    environment |= {"input": "text", "output": "category", "system": "Name the intent."}
    train = {"max_examples": args.rows, "epochs": args.epochs, "batch_size": args.batch_size}
    train |= {"eval_examples": args.cases, "save_every": 10**6}
    if args.metric == "exact":
        environment["reward"] = "exact"
        train["max_completion_tokens"] = 24  # The longest label fits.
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    return {"model": model, "environment": environment, "train": train}


def _full_run(flash: Flash, spec: Path, rate: float) -> Job:
    try:
        run = flash("train", spec, "--set", f"{KEY}={rate}")
    except subprocess.CalledProcessError as error:  # One that diverges has no score, and is not the best.
        run = json.loads(error.stdout)
    print(f"The full run of {rate:g}: {_score(run)}", file=sys.stderr, flush=True)
    return run


def _score(job: Job) -> str:
    return f"{job['verdict']['after']:.4f}" if job["verdict"] else job["state"]


def _machine_seconds(flash: Flash, job: Job) -> float:
    """As billed. It is read anew, since a machine is given back a moment after its job ends."""
    return sum(attempt["seconds"] for attempt in flash("runs", "status", job["id"])["attempts"])


def _against(flash: Flash, best: str, run: str) -> str:
    if run == best:
        return "it is that run"
    (pair,) = flash("runs", "compare", best, run)["pairs"]
    verdict = "worse, beyond noise" if pair["high"] < 0 else "within noise or better"
    return f"a gain of {pair['gain']:+.4f} (paired 95% interval {pair['low']:+.4f} to {pair['high']:+.4f}): {verdict}"


def _report_scores(flash: Flash, sweep: Job, chosen: float, full: dict[float, Job]) -> None:
    sign = -1 if sweep["metric"] in LOWER_IS_BETTER else 1
    best = max(
        (rate for rate in RATES if full[rate]["verdict"]), key=lambda rate: sign * full[rate]["verdict"]["after"]
    )
    rows = []
    for rate, trial in zip(RATES, sweep["trials"], strict=True):
        scores = ", ".join(f"{one['score']:.3f} at {one['step']}" for one in trial["scores"])
        rows.append([f"{rate:g}", scores or "diverged", _score(full[rate])])
    print(markdown(["rate", "validation scores, by step", f"its full run's held-out {sweep['metric']}"], rows))
    print(f"\nThe sweep chose {chosen:g}, and the best full run has {best:g}, on {sweep['verdict']['cases']:,} cases.")
    print(f"The full run of {chosen:g} against the best: {_against(flash, full[best]['id'], full[chosen]['id'])}")
    print(
        f"The sweep's winner, at {_score(sweep)}, against the best: {_against(flash, full[best]['id'], sweep['best'])}"
    )


def _report_time(flash: Flash, sweep: Job, run: Job) -> None:
    swept = _machine_seconds(flash, sweep)
    alone = _machine_seconds(flash, run)
    six = len(RATES) * alone
    print(f"Machine time: {swept:.1f} s for the sweep, {six:.1f} s for six runs of {alone:.1f} s: {swept / six:.0%}")
    steps = len(RATES) * run["steps"]
    print(
        f"Steps, which that share nears in longer runs: {sweep['step']:,} of {steps:,}: {sweep['step'] / steps:.0%}\n"
    )
    sys.stdout.flush()


def main() -> None:
    args = _arguments()
    os.environ["FLASH_LOCAL_RUNS"] = str(args.at_once)
    with TemporaryDirectory() as scratch, Flash(Path(scratch, "data")).stopped_afterwards() as flash:
        spec = write_spec(Path(scratch, "spec.toml"), _tables(args))
        sweep = flash("sweep", spec, "--over", f"{KEY}={','.join(map(str, RATES))}")
        chosen = next(trial["values"][KEY] for trial in sweep["trials"] if trial["run"] == sweep["best"])
        full = {chosen: _full_run(flash, spec, chosen)}
        _report_time(flash, sweep, full[chosen])
        others = [rate for rate in RATES if rate != chosen]
        with ThreadPoolExecutor(args.at_once) as threads:
            full |= zip(others, threads.map(partial(_full_run, flash, spec), others), strict=True)
        _report_scores(flash, sweep, chosen, full)


if __name__ == "__main__":
    main()
