"""Holds the quote's memory and step time against real runs on one GPU, on shapes that it is not fitted to."""

import argparse
import sys

from benchmarks.common.tables import markdown
from benchmarks.speed.case import Case
from benchmarks.speed.runner import Result, add_options, run_cases
from benchmarks.speed.workloads import Workload, by_name

# Neither `calibrate` nor `python -m benchmarks` has these models. No constant may be fitted to them.
UNFITTED = by_name(
    Workload("sft-3.5-2b", "sft", 48, lognormal=(5.7, 0.6), model="qwen3.5-2b", warm_up=2),
    Workload("grpo-3.5-2b", "grpo", 16, 8, 384, 192, model="qwen3.5-2b"),
    Workload("sft-3.5-experts", "sft", 32, lognormal=(6.5, 0.5), model="moe-3.5-4-layers", warm_up=2),
    Workload("sft-360m", "sft", 32, lognormal=(4.5, 0.5), model="smollm2-360m-instruct", warm_up=10, steps=20),
    Workload("grpo-1.7b", "grpo", 32, 8, 256, 256, model="smollm2-1.7b-instruct"),
    Workload("sft-8b", "sft", 1, longest=32_768, model="qwen3-8b"),
)
CASES = UNFITTED | by_name(
    Workload("grpo-45gib", "grpo", 8, 8, 512, 256, model="qwen3-8b", gpu_gib=45),
    Workload("grpo-24gib", "grpo", 8, 4, 384, 256, gpu_gib=24),
    Workload("sft-verdict-24gib", "sft", 16, longest=1024, model="qwen3-8b", cases=32, warm_up=5, steps=2, gpu_gib=24),
    Workload("sft-4bit-24gib", "sft", 16, lognormal=(6.1, 0.7), model="qwen3-14b", in_4_bits=True, gpu_gib=24),
    Workload("grpo-4bit-24gib", "grpo", 8, 4, 384, 256, model="qwen3-8b", in_4_bits=True, gpu_gib=24),
    Workload("sft-128k-80gb", "sft", 1, longest=131_072, model="qwen3-8b-128k", steps=1, gpu_gib=79.6),
)
_PLAN_FLAGS = ("compile", "recompute", "sleep", "one_copy", "offload")


def _row(name: str, result: Result | None) -> list[object]:
    if not result or "quoted_seconds" not in result:
        return [name, "the GPU is of no listed class" if result else "failed"]
    plan = result["plan"]
    how = ", ".join([f"{plan['pack_tokens']:,}", *(key for key in _PLAN_FLAGS if plan[key])])
    quoted = result["quoted_seconds"]
    cells: list[object] = [name, how, f"{quoted:.3f}", f"{result['seconds']:.3f}", f"{result['seconds'] / quoted:.2f}"]
    if "peak_gib" not in result:
        return cells
    peak = result["peak_gib"] - result["taken_gib"]
    return [*cells, f"{result['planned_gib']:.1f}", f"{peak:.1f}", f"{peak / result['planned_gib']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(UNFITTED), metavar="CASE", help=f"of {', '.join(CASES)}")
    add_options(parser)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(CASES)}")
    common = {"models": args.models, "overrides": tuple(args.set), "compile": None, "profiled": args.profile}
    cases = [Case(CASES[name].tiny() if args.tiny else CASES[name], **common) for name in args.cases]
    results = run_cases(cases, args, "planner.json", watch_memory=True)
    headings = ("case", "plan", "quoted s", "step s", "ratio", "planned GiB", "peak GiB", "ratio")
    print(markdown(headings, (_row(case.workload.name, results[case.name]) for case in cases)))
    sys.exit(not all(results[case.name] for case in cases))


if __name__ == "__main__":
    main()
