"""One side of one workload. Its process imports its libraries, and then waits for its turn on the GPU."""

import json
import os
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.speed.workloads import Tuning, Workload

CASE_FILE = "case.pickle"
RESULT_FILE = "result.json"
"""Empty once the imports are done."""


@dataclass(frozen=True)
class Case:
    workload: Workload
    models: Path
    tuning: Tuning | None = None
    """None for Flash."""
    overrides: tuple[str, ...] = ()
    """As `flash train --set` takes them."""
    compile: bool | None = True
    """As a run of real length would choose. None leaves it to the planner."""
    profiled: bool = False
    libraries: Path | None = None
    """A folder that goes first on this side's path."""

    @property
    def side(self) -> str:
        return self.tuning.side if self.tuning else "flash"

    @property
    def name(self) -> str:
        tuned = [
            f"{key}={getattr(self.tuning, key)}"
            for key, usual in Tuning._field_defaults.items()
            if self.tuning and getattr(self.tuning, key) != usual
        ]
        return " ".join([self.workload.name, self.side, *tuned, *self.overrides])


def main(folder: Path) -> None:
    case: Case = pickle.loads((folder / CASE_FILE).read_bytes())
    side = import_module(f"benchmarks.speed.{case.side}_side")  # First, since Unsloth patches what is imported later.
    import torch

    from benchmarks.speed.clock import Clock, FinishedError
    from benchmarks.speed.smaller_gpu import take_away

    if case.workload.has_rollouts:
        with suppress(ImportError):  # A CPU samples without it.
            import_module("vllm.v1.worker.gpu_worker")
    (folder / RESULT_FILE).touch()
    if not sys.stdin.readline():
        return

    clock = Clock(case.workload.warm_up, case.workload.steps, case.profiled)
    result: dict[str, Any] = {"taken_gib": take_away(case.workload.gpu_gib)}
    with suppress(FinishedError):
        side.train(case, folder, clock, result)
    on_gpu = torch.cuda.is_available()
    result["device"] = torch.cuda.get_device_name() if on_gpu else "CPU"
    result["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None
    (folder / RESULT_FILE).write_text(json.dumps(result | {"steps": clock.steps, "profile": clock.profile}))
    sys.stdout.flush()
    os._exit(0)  # vLLM is slow to shut down.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
