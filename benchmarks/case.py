"""One side of one workload, in a process of its own. It imports its libraries, and then waits for the GPU."""

import argparse
import json
import os
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["flash", "trl"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("settings", type=int, help="which of TRL's")
    parser.add_argument("steps", type=int)
    parser.add_argument("models", type=Path)
    parser.add_argument("result", type=Path, help="empty once the imports are done")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload].tiny() if args.tiny else WORKLOADS[args.workload]
    side = import_module(f"benchmarks.{args.side}_side")
    if not args.tiny and workload.algorithm != "sft":
        import_module("vllm.v1.worker.gpu_worker")
    args.result.touch()
    if not sys.stdin.readline():
        return

    started = time.perf_counter()
    steps = side.measure(replace(workload, trl=workload.trl[args.settings :]), args.models, args.steps)
    start = time.perf_counter() - started - sum(step.seconds for step in steps[WARM_UP_STEPS:])

    import torch

    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    args.result.write_text(json.dumps({"device": device, "peak_gib": peak, "start_seconds": start, "steps": steps}))
    sys.stdout.flush()
    os._exit(0)  # vLLM is slow to shut down.


if __name__ == "__main__":
    main()
