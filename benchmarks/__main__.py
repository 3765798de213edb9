"""Runs each workload through Flash, tuned TRL and tuned Unsloth, back to back on the same GPU.

The table also has what earlier calls left in the same --out folder.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import Case
from benchmarks.speed.report import comparison
from benchmarks.speed.runner import absolute, add_options, run_cases
from benchmarks.speed.workloads import COMPARED, WORKLOADS

SIDES = ("flash", "trl", "unsloth")


def _cases(asked: str, args: argparse.Namespace) -> Iterator[Case]:
    name, _, named_sides = asked.partition(":")
    sides = named_sides.split(",") if named_sides else args.side or SIDES[: 3 if args.unsloth else 2]
    if name not in WORKLOADS or set(sides) - set(SIDES):
        sys.exit(f"{asked}: the workloads are {', '.join(WORKLOADS)}, and the sides {', '.join(SIDES)}")
    if "unsloth" in sides and not (args.unsloth and (args.unsloth / "unsloth").is_dir()):
        sys.exit("--unsloth must name the folder in which Unsloth and its own TRL are installed")
    workload = WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name]
    workload = replace(workload, steps=args.steps, uneven_steps=args.steps) if args.steps else workload
    case = Case(workload, args.models, profiled=args.profile)
    for variant in ["", *args.also] if "flash" in sides else []:
        overrides = (*args.set, *variant.split())
        if not workload.has_rollouts:
            overrides = tuple(one for one in overrides if "max_off_policy_steps" not in one)
        yield replace(case, overrides=overrides)
    for tuning in workload.peers:
        if tuning.side in sides:
            yield replace(case, tuning=tuning, libraries=args.unsloth if tuning.side == "unsloth" else args.fla)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD[:SIDE,...]", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--side", action="append", choices=SIDES, help="for the workloads that name none; default all")
    parser.add_argument("--unsloth", type=absolute, help="the folder with Unsloth and its TRL")
    parser.add_argument("--fla", type=absolute, help="a folder with fla-core, for TRL alone, if it is not installed")
    parser.add_argument(
        "--also", action="append", default=[], metavar="'KEY=VALUE ...'", help="Flash again, with these"
    )
    parser.add_argument("--steps", type=int, help="timed steps after the warm-up; by default, the workload's")
    add_options(parser)
    args = parser.parse_args()
    cases = {case.name: case for asked in args.workloads or COMPARED for case in _cases(asked, args)}
    results = run_cases(list(cases.values()), args, "results.json")
    print(comparison([result for result in results.values() if result]))
    sys.exit(not all(results[name] for name in cases))


if __name__ == "__main__":
    main()
