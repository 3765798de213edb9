"""`flash env test`."""

from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Json


def test(
    path: Annotated[
        str, typer.Argument(metavar="[PATH]", help="An environment's folder, .py file or id; a spec; or a data file.")
    ] = ".",
    params: Annotated[
        list[str] | None, typer.Option("--param", metavar="KEY=VALUE", help="An argument for load_environment.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Read dataset/NAME.jsonl as the rows.")] = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="sft|grpo|opd", help="Also check what this algorithm needs.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A spec's key, as in environment.input=text.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Score every reference answer, however long it takes.")] = False,
    json: Json = False,
) -> None:
    """Read every row and try the reward, without a model."""
    from flash.cli.output import console
    from flash.cli.preflight.environment import check_in_place, find_subject, report_as_json, show_report

    if algorithm not in (None, "sft", "grpo", "opd"):
        raise typer.BadParameter("it must be sft, grpo or opd", param_hint="--algorithm")
    if bad := next((text for text in params or [] if "=" not in text), None):
        raise typer.BadParameter(f"write KEY=VALUE, not `{bad}`", param_hint="--param")
    settings = [f"environment.params.{text}" for text in [*(params or []), *([f"split={split}"] if split else [])]]
    environment, written_for = find_subject(path, [*settings, *(overrides or [])])
    with console.err.status("reading the rows and trying the reward"):
        report = check_in_place(environment, algorithm or written_for, Path(path), every)
    if json:
        console.print_json(report_as_json(report))
    else:
        show_report(report)
    if not report.ok:
        raise typer.Exit(1)
