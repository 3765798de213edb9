"""Runs the checks of an environment, and shows what they found."""

import os
import re
import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flash.cli.output import console
from flash.cli.preflight.inputs import resolve_environment, show_left_out
from flash.common.package_contents import ENTRY_FILE
from flash.common.secrets import find_secrets
from flash.core.errors import InputError
from flash.core.wording import counted
from flash.data.location import LocatedError, SourceLocation
from flash.data.readers import is_data_file
from flash.data.sources import data_files
from flash.data.task import within_limit
from flash.envs.checks import check_task
from flash.envs.checks.report import CheckReport
from flash.envs.loading import make_task
from flash.envs.packaging.package import PackageLayout
from flash.envs.packaging.selection import check_limits
from flash.spec.loading import load_environment_spec, load_spec, spec_beside
from flash.spec.schema import EnvironmentSpec

_FRAME = re.compile(r'File "([^"/][^"]*)", line ([0-9]+)')


def find_subject(given: str, overrides: list[str]) -> tuple[EnvironmentSpec, str | None]:
    """The environment that `given` stands for, and the algorithm if it is a spec."""
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() == ".toml":
        spec = load_spec(path, overrides=overrides)
        return spec.environment, spec.algorithm
    is_data = (
        any(map(is_data_file, path.iterdir())) and not any(path.glob("*.py")) if path.is_dir() else is_data_file(path)
    )
    key = "dataset" if is_data or given.startswith("hf://") else "id"
    if key == "dataset" and any(text.startswith("environment.params.") for text in overrides):
        raise InputError(f"--param and --split are for an environment.py, and {given} is data")
    if key == "id" and path.exists() and (beside := spec_beside(path)):
        console.note(f"Using [environment] of {beside[0]}", "dim")  # It may name parameters, libraries and secrets.
        return load_environment_spec(*beside, overrides), None
    return load_environment_spec(Path("PATH"), {key: given}, overrides), None


def check_in_place(
    spec: EnvironmentSpec, algorithm: str | None, given: Path, every_reference: bool = False
) -> CheckReport:
    """Data files are read where they lie. Code runs from a copy of just the files that would ship."""
    report, source = CheckReport(), SourceLocation(given.name or ENTRY_FILE)
    with TemporaryDirectory(prefix="flash-") as scratch:
        try:
            secrets = find_secrets(spec.secrets, [Path.cwd(), given if given.is_dir() else given.parent])
            entry, too_large = _stage(spec.id, Path(scratch)) if spec.id else (None, None)
            named = ((spec.dataset, "train"), (spec.eval_dataset, "eval"))
            layout = PackageLayout(
                entry, *(data_files(reference, split) if reference else [] for reference, split in named)
            )
            source = SourceLocation(entry.name) if entry else source
            with closing(make_task(spec, layout, algorithm == "sft", secrets)) as task:
                report = check_task(task, map(within_limit, task.read()), algorithm, every_reference)
            if too_large:
                report.stop(source, too_large)
        except LocatedError as error:
            report.stop(error.where, error.cause)
        except InputError as error:
            frames = _FRAME.findall(str(error))  # The innermost that is the user's own.
            report.stop(SourceLocation(frames[-1][0], int(frames[-1][1])) if frames else source, str(error))
    return report


def require_trainable(report: CheckReport, force: bool) -> list[str]:
    """For a run: refuse what could not work. Returns the other problems, as warnings."""
    fatal = [str(problem) for problem in report.problems if problem.stops_training]
    if fatal and not (force and report.readable):
        if not report.readable:  # Dropped rows may be why none is left.
            fatal += [str(problem) for problem in report.problems if problem.counted_by_run]
        raise InputError("\n".join([*fatal, *(["To train all the same, add --force."] if report.readable else [])]))
    return [str(problem) for problem in report.problems if not problem.counted_by_run]


def report_as_json(report: CheckReport) -> dict[str, Any]:
    problems = [
        {"file": where.file, "line": where.line, "message": message, "severity": severity, "stops_training": stops}
        for where, message, severity, stops, _ in report.problems
    ]
    return {"ok": report.ok, **vars(report), "problems": problems}


def show_report(report: CheckReport) -> None:
    if report.rows:
        parts = [counted(report.rows, "training row")]
        parts += [counted(report.held_out, "held-out row")] if report.held_out else []
        parts += [f"{counted(cases, 'case')} in the suite `{name}`" for name, cases in report.suites.items()]
        images = f", with {counted(report.images, 'image')}" if report.images else ""
        console.say(f"Read {', '.join(parts)}{images}.")
    for note in report.notes:
        console.say(note, "dim")
    if report.reference_reward is not None:
        scored = f"{report.references_scored:,} of {counted(report.references, 'reference answer')}"
        rest = " Add --all to score every one." if report.references_scored < report.references and report.ok else ""
        console.say(f"Scored {scored}: {console.number(report.reference_reward)} on average.{rest}")
    if report.wrong_reward is not None:
        console.say(f"Scored wrong answers on a sample of the rows: {console.number(report.wrong_reward)} on average.")
    for answers, means in (("reference", report.reference_parts), ("wrong", report.wrong_parts)):
        if means:
            console.say(f"The reward's parts for the sample's {answers} answers: {console.named_numbers(means)}.")
    for problem in sorted(report.problems, key=lambda problem: problem.severity != "warning"):
        style = "yellow" if problem.severity == "warning" else "bold red"
        console.out.print(console.text(f"{problem.severity}: ", style) + console.text(problem))
    errors = sum(problem.severity == "error" for problem in report.problems)
    warnings = f", with {counted(len(report.problems), 'warning')}" if report.problems else ""
    console.say(*((f"Failed: {counted(errors, 'error')}.", "bold red") if errors else (f"Passed{warnings}.", "green")))


def _stage(reference: str, scratch: Path) -> tuple[Path, str | None]:
    """The copy's entry file, and why the environment is too large to ship, if it is."""
    selection = resolve_environment(reference, scratch)
    show_left_out(selection)
    too_large = None
    try:
        check_limits(selection)
    except InputError as error:
        too_large = str(error)
    for name in selection.files:
        (copy := scratch / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(selection.root / name, copy)
    return scratch / "code" / selection.entry, too_large
