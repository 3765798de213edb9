"""Pushed environments, what is left out of one, and what its checks have found."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flash.cli.output import console
from flash.common.archive import size_text
from flash.core.ids import short_id
from flash.core.wire import EnvironmentVersion
from flash.core.wording import counted

if TYPE_CHECKING:
    from flash.envs.checks.report import CheckReport


def show_environments(environments: list[EnvironmentVersion]) -> None:
    """`flash env list`."""
    rows = []
    for one in environments:
        pushed = f"{one.pushed_at.astimezone():%b %d %H:%M}"
        rows.append([short_id(one.pinned), one.project or "-", one.file_count, size_text(one.size), pushed])
    advice = "No environments yet. Push one with `flash env push PATH`."
    console.print_table(["environment", "project", "files", "size", "pushed"], rows, if_empty=advice)


def show_left_out(left_out: Mapping[str, str]) -> None:
    """The files that do not ship with an environment, each given with its reason."""
    from flash.common.exclusions import left_out_lines

    for line in left_out_lines(left_out):
        console.note(line)


def report_as_json(report: "CheckReport") -> dict[str, Any]:
    """`flash env test --json`."""
    problems = [
        {"file": where.file, "line": where.line, "message": message, "severity": severity, "stops_training": stops}
        for where, message, severity, stops, _ in report.problems
    ]
    return {"ok": report.ok, **vars(report), "problems": problems}


def show_report(report: "CheckReport") -> None:
    """`flash env test`."""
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
        console.labelled(f"{problem.severity}: ", style, problem)
    errors = sum(problem.severity == "error" for problem in report.problems)
    warnings = f", with {counted(len(report.problems), 'warning')}" if report.problems else ""
    if errors:
        console.say(f"Failed: {counted(errors, 'error')}.", "bold red")
    else:
        console.say(f"Passed{warnings}.", "green")
