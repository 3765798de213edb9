"""One side of one workload, in a process of its own so that it has the card to itself."""

import argparse
import json
import os
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["flash", "trl"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("steps", type=int)
    parser.add_argument("models", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload].tiny() if args.tiny else WORKLOADS[args.workload]
    steps = import_module(f"benchmarks.{args.side}_side").measure(workload, args.models, args.steps)

    import torch

    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    args.result.write_text(json.dumps({"device": device, "peak_gib": peak, "steps": steps}))
    sys.stdout.flush()
    os._exit(0)  # vLLM is slow to shut down.


if __name__ == "__main__":
    main()
