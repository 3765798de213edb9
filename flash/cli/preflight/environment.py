"""Runs the checks of an environment."""

import os
import re
import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from flash.cli.output import console
from flash.cli.output.environments import show_left_out
from flash.cli.preflight.inputs import resolve_environment
from flash.cli.preflight.judge import check_with_judge, find_judge_key
from flash.common.package_contents import ENTRY_FILE, EVAL, TRAIN
from flash.common.secrets import find_secrets
from flash.core.errors import InputError
from flash.data.location import LocatedError, SourceLocation
from flash.data.readers import is_data_file
from flash.data.readers.document_file import is_document
from flash.data.task import within_limit
from flash.data.text.files import unread_files, with_text_key
from flash.envs.checks.report import CheckReport
from flash.envs.loading import make_task
from flash.envs.packaging.package import PackageLayout, files_to_pack
from flash.envs.packaging.selection import check_limits
from flash.spec.algorithms import objective_of, preferences_of
from flash.spec.loading import load_environment_spec, load_spec, spec_beside
from flash.spec.schema import EnvironmentSpec

_FRAME = re.compile(r'File "([^"/][^"]*)", line ([0-9]+)')


def find_subject(given: str, overrides: list[str]) -> tuple[EnvironmentSpec, str | None]:
    """The environment that `given` stands for, and the algorithm if it is a spec."""
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() == ".toml":
        spec = load_spec(path, overrides=overrides)
        return spec.environment, spec.algorithm
    key = "dataset" if _is_data(path) or given.startswith("hf://") else "id"
    if key == "dataset" and any(text.startswith("environment.params.") for text in overrides):
        raise InputError(f"--param and --split are for an environment.py, and {given} is data")
    beside = spec_beside(path) if key == "id" and path.exists() else None
    if beside:
        console.note(f"Using [environment] of {beside[0]}", "dim")  # It may name parameters, libraries and secrets.
        return load_environment_spec(*beside, overrides), None
    return load_environment_spec(Path("PATH"), {key: given}, overrides), None


def check_in_place(
    spec: EnvironmentSpec, algorithm: str | None, given: Path, every_reference: bool = False
) -> CheckReport:
    """Data files are read where they lie. Code runs from a copy of just the files that would ship."""
    report = CheckReport()
    source = SourceLocation(given.name or ENTRY_FILE)
    with TemporaryDirectory(prefix="flash-") as scratch:
        try:
            folders = [Path.cwd(), given if given.is_dir() else given.parent]
            secrets = find_secrets(spec.secrets, folders) | find_judge_key(spec, folders)
            entry, too_large = _stage(spec.id, Path(scratch)) if spec.id else (None, None)
            spec = with_text_key(spec, algorithm)
            console.warn(*unread_files(spec, algorithm))
            layout = PackageLayout(entry, files_to_pack(spec, TRAIN), files_to_pack(spec, EVAL))
            source = SourceLocation(entry.name) if entry else source
            if entry and preferences_of(algorithm):
                raise InputError(f"{algorithm} reads its rows from a data file: an environment.py has no bad answers")
            supervised = objective_of(algorithm) == "loss"
            with closing(make_task(spec, layout, supervised, secrets, preferences_of(algorithm))) as task:
                report = check_with_judge(task, map(within_limit, task.read()), algorithm, every_reference)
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
        if report.readable:
            fatal.append("To train all the same, add --force.")
        else:  # Dropped rows may be why none is left.
            fatal += [str(problem) for problem in report.problems if problem.counted_by_run]
        raise InputError("\n".join(fatal))
    return [str(problem) for problem in report.problems if not problem.counted_by_run]


def _is_data(path: Path) -> bool:
    if not path.is_dir():
        return is_data_file(path) or is_document(path)
    if any(map(is_data_file, path.iterdir())):
        return not any(path.glob("*.py"))
    return not any(path.rglob("*.py")) and any(is_document(file) for file in path.rglob("*") if file.stem != "README")


def _stage(reference: str, scratch: Path) -> tuple[Path, str | None]:
    """The copy's entry file, and why the environment is too large to ship, if it is."""
    selection = resolve_environment(reference, scratch)
    show_left_out(selection.left_out)
    too_large = None
    try:
        check_limits(selection)
    except InputError as error:
        too_large = str(error)
    for name in selection.files:
        copy = scratch / "code" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(selection.root / name, copy)
    return scratch / "code" / selection.entry, too_large
