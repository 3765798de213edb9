"""Runs side by side. They rank only where they were judged on the same cases, and then with a paired interval."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import IO, Any

from pydantic import BaseModel, ValidationError

from flash.common.archive import size_text
from flash.core.errors import ConflictError
from flash.core.verdict import Case, Outcome, Result
from flash.core.wire import CASES_FILE, Run
from flash.results.paired_test import paired_test

MOST_RUNS = 8
# Shared among the runs, since the work grows with the number of pairs.
MOST_CASES = 40_000
MOST_FILE_BYTES = 256 * 2**20
MOST_CASE_BYTES = 16 * 2**20

OpenArtifact = Callable[[str], IO[bytes]]


class Pair(BaseModel):
    """Two runs' trained models on the same held-out cases."""

    a: str
    b: str
    metric: str
    cases: int
    open_cases: int
    """Those that are unscored or unfinished in either run. The interval holds however they would have gone."""
    gain: float
    """Of `b` over `a`. Above zero is better, also for metrics that fall as the model improves."""
    low: float
    high: float
    result: Result
    """Of `b` against `a`."""


class Comparison(BaseModel):
    """What sets some runs apart, and how they rank."""

    differences: dict[str, list[Any]]
    """By key, as `--set` names it, each run's value. `package` stands for the data and the environment's code."""
    pairs: list[Pair]
    """One for each two runs whose verdicts have the same digest."""
    cautions: list[str]
    """Why the runs' own verdicts may not be held against each other."""


def compare(runs: Sequence[Run], open_artifact: OpenArtifact) -> Comparison:
    """`open_artifact` opens a stored file by its digest."""
    cautions = list(_cautions(runs)) if len(runs) > 1 else []
    pairs = []
    for metric, alike in _judged_alike(runs):
        cases = {}
        for run in alike:
            try:
                cases[run.id] = _read_cases(run, metric, open_artifact, MOST_CASES // len(runs))
            except ConflictError as error:
                cautions.append(f"{run.id} is not ranked: {error}")
        for a, b in combinations(cases, 2):
            try:
                pairs.append(_pair(metric, a, b, cases))
            except ConflictError as error:
                cautions.append(f"{a} and {b} are not ranked: {error}")
    return Comparison(differences=_differences(runs), pairs=pairs, cautions=cautions)


def _differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    specs = [_keys(run.spec) | {"package": run.package} for run in runs]
    values = {key: [spec.get(key) for spec in specs] for spec in specs for key in spec}
    return {key: some for key, some in values.items() if any(one != some[0] for one in some)}


def _keys(spec: dict[str, Any]) -> dict[str, Any]:
    tables = {name: table for name, table in spec.items() if isinstance(table, dict)}
    inner = {f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()}
    return {key: value for key, value in spec.items() if key not in tables} | inner


def _cautions(runs: Sequence[Run]) -> Iterator[str]:
    if len({run.package for run in runs}) > 1:
        yield "these runs differ in their data or their environment's code (`package`)"
    if len({run.verdict.digest for run in runs if run.verdict and run.verdict.digest}) > 1:
        yield "verdicts that differ in their cases or in how those were scored do not rank their runs"
    for run in runs:
        if run.verdict is None:
            yield f"{run.id} is not ranked: it has no verdict"
        elif run.verdict.digest is None:
            yield f"{run.id} is not ranked: its verdict is from a release that kept no digest of the cases"


def _judged_alike(runs: Sequence[Run]) -> list[tuple[str, list[Run]]]:
    """Each group of runs that share a digest, with its metric."""
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        if run.verdict and run.verdict.digest:
            groups.setdefault((run.verdict.metric, run.verdict.digest), []).append(run)
    return [(metric, alike) for (metric, _), alike in groups.items() if len(alike) > 1]


def _read_cases(run: Run, metric: str, open_artifact: OpenArtifact, most_cases: int) -> list[Case]:
    """Those of the run's own verdict, in the order of their ids, and without their texts."""
    if CASES_FILE not in run.verdict_files:
        raise ConflictError("its cases were not stored")
    # A run without held-out cases is judged by its first suite.
    suite = metric.removeprefix("suite ") if metric.startswith("suite ") else None
    cases = []
    with open_artifact(run.verdict_files[CASES_FILE]) as file:
        for line in _bounded_lines(file, most_cases):
            try:
                case = Case.model_validate_json(line)
            except ValidationError as error:
                raise ConflictError(f"its cases cannot be read: {error.errors()[0]['msg']}") from None
            if case.suite == suite:
                after = Outcome(score=case.after.score, limit=case.after.limit, crashed=case.after.crashed)
                cases.append(Case(id=case.id, cluster=case.cluster, input="", expected=None, before=after, after=after))
    return sorted(cases, key=lambda case: case.id)


def _bounded_lines(file: IO[bytes], most_cases: int) -> Iterator[bytes]:
    total = 0
    for number, line in enumerate(iter(lambda: file.readline(MOST_CASE_BYTES + 1), b""), 1):
        total += len(line)
        if number > most_cases or total > MOST_FILE_BYTES or len(line) > MOST_CASE_BYTES:
            limits = f"{most_cases:,} cases, {size_text(MOST_FILE_BYTES)} in all and {size_text(MOST_CASE_BYTES)} each"
            raise ConflictError(f"its cases are over the limit for this many runs: {limits}")
        yield line


def _pair(metric: str, a: str, b: str, cases: dict[str, list[Case]]) -> Pair:
    ids = [case.id for case in cases[a]]
    if not all(ids) or ids != [case.id for case in cases[b]]:
        raise ConflictError("their stored cases do not pair by id")
    paired = [of_b.model_copy(update={"before": of_a.after}) for of_a, of_b in zip(cases[a], cases[b], strict=True)]
    try:
        verdict = paired_test(metric, paired)
    except (ValueError, OverflowError):  # A worker writes the file, and may be another program.
        raise ConflictError("their scores are not finite") from None
    if verdict is None:
        raise ConflictError("fewer than two cases were scored in both")
    open_cases = sum(_is_open(case.before) or _is_open(case.after) for case in paired)
    figures = verdict.model_dump(include={"metric", "cases", "gain", "low", "high", "result"})
    return Pair(a=a, b=b, open_cases=open_cases, **figures)


def _is_open(outcome: Outcome) -> bool:
    return outcome.limit == "flash" or (outcome.score is None and not outcome.crashed)
