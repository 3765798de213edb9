"""Holds the quote's memory and step time against real runs on one GPU.

The peak is the driver's own figure for the whole GPU, read from outside every 20 ms.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.flash_side import run_steps, set_up
from benchmarks.random_model import write_models
from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS, Workload, speed
from flash.core.machines import Offer
from flash.plan.fit import usable_bytes
from flash.plan.gpus import identify
from flash.plan.memory import GIB
from flash.plan.quote import make_quote
from flash.train.planning import CONTEXT_BYTES

STEPS = WARM_UP_STEPS + 3


class Case(NamedTuple):
    workload: Workload
    planned_steps: int = 1000
    """Enough for compiling to pay, unless it is small."""
    gpu_gib: float | None = None
    """The rest of the GPU is taken away, so that a plan beyond this really runs out of memory."""


CASES = {
    case.workload.name: case
    for case in (
        Case(WORKLOADS["sft"]),
        Case(Workload("sft-8b", "sft", rows=1, longest=32_768, model="qwen3-8b")),
        Case(WORKLOADS["long"]),
        Case(Workload("grpo-0.6b", "grpo", 32, 8, 256, 256, model="qwen3-0.6b"), planned_steps=10),
        Case(Workload("grpo-8b", "grpo", 8, 8, 512, 256, model="qwen3-8b"), planned_steps=10, gpu_gib=45),
        Case(Workload("grpo-24gib", "grpo", 8, 4, 384, 256), gpu_gib=24),
        Case(WORKLOADS["distil"], planned_steps=10),
        Case(Workload("grpo-qwen3.5", "grpo", 16, 8, 512, 128, model="qwen3.5-4b"), planned_steps=10),
        Case(Workload("sft-experts", "sft", rows=32, longest=1024, model="moe-6-layers")),
    )
}


def _take_away(gpu_gib: float) -> int:
    """Allocated past torch, as another program would."""
    size = int(torch.cuda.mem_get_info()[0] + CONTEXT_BYTES - usable_bytes(gpu_gib))
    if ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size)):
        raise MemoryError(f"{size} bytes could not be taken from the GPU")
    return size


def _run_case(case: Case, models: Path, out: Path, ready: Any, turn: Any) -> None:
    try:
        import_module("vllm")
    finally:
        ready.wait()
    turn.acquire()
    gpu = identify(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] / GIB)
    assert gpu, "the GPU must be of a listed class"
    taken = _take_away(case.gpu_gib) if case.gpu_gib else 0
    bench = set_up(case.workload, models, STEPS, case.planned_steps)
    offer = Offer(provider="local", gpu=gpu.name, count=1, memory_gib=case.gpu_gib or gpu.memory_gib)
    quote = make_quote(bench.spec, bench.profile, [offer])
    steps = run_steps(case.workload, bench, STEPS)
    result = {"spec": bench.spec.to_tables(), "profile": bench.profile.model_dump(), "quote": quote.model_dump()}
    measured = {"plan": asdict(bench.parts.backend.model.plan), "steps": steps, "seconds": speed(steps)[0]}
    torchs = {"reserved_gib": torch.cuda.max_memory_reserved() / GIB, "taken_gib": taken / GIB}
    out.write_text(json.dumps(result | measured | torchs))
    sys.stdout.flush()
    os._exit(0)  # vLLM is slow to shut down.


def _watch(process: Any, turn: Any, readings: Path) -> float:
    """The GPU's peak in GiB while the process has its turn."""
    with readings.open("w") as file:
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "20"]
        with subprocess.Popen(query, stdout=file) as watcher:
            turn.release()
            process.join()
            watcher.terminate()
    return max(map(int, readings.read_text().split())) / 1024


def _line(name: str, result: dict[str, Any] | None) -> str:
    if result is None:
        return f"| {name} | failed |"
    plan = result["plan"]
    memory = result["quote"]["memory_gib"]
    seconds = result["quote"]["step_seconds"]
    how = ", ".join([f"{plan['pack_tokens']:,}", *(key for key in ("compile", "recompute", "sleep") if plan[key])])
    peak = f"{memory:.1f} | {result['peak_gib']:.1f} | {result['peak_gib'] / memory:.2f}"
    return f"| {name} | {how} | {peak} | {seconds:.2f} | {result['seconds']:.2f} | {result['seconds'] / seconds:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--models", type=Path, default=Path("build/models"))
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    models = args.models.resolve()
    one = args.out / "case.json"
    ready = context.Barrier(len(args.cases) + 1)
    turns = {name: context.Semaphore(0) for name in args.cases}
    # They import side by side, and touch the GPU only in their turn.
    processes = {n: context.Process(target=_run_case, args=(CASES[n], models, one, ready, turns[n])) for n in turns}
    for process in processes.values():
        process.start()
    write_models((shape for name in args.cases for shape in CASES[name].workload.shapes), models)
    ready.wait()
    results: dict[str, dict[str, Any] | None] = {}
    for name, process in processes.items():
        one.unlink(missing_ok=True)
        peak = _watch(process, turns[name], args.out / "readings.txt")
        result = json.loads(one.read_text()) if one.exists() else None
        results[name] = result and result | {"peak_gib": peak - result["taken_gib"]}
        (args.out / "planner.json").write_text(json.dumps(results))
    print("| case | plan | planned GiB | peak GiB | ratio | quoted s | step s | ratio |\n" + "|---" * 8 + "|")
    print("\n".join(_line(name, result) for name, result in results.items()))


if __name__ == "__main__":
    main()
