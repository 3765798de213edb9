"""`flash env eval`."""

from typing import Annotated

import typer

from flash.cli.commands.models.deployments import MaxTokens, Target, Temperature
from flash.cli.options import Json


def evaluate(
    target: Target,
    params: Annotated[
        list[str] | None, typer.Option("--param", metavar="KEY=VALUE", help="An argument for load_environment.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Score the rows of dataset/NAME.jsonl.")] = None,
    suite: Annotated[str | None, typer.Option(metavar="NAME", help="Only this suite of evaluations.py.")] = None,
    max_cases: Annotated[int | None, typer.Option(min=1, help="Of each suite: a seeded sample.")] = None,
    temperature: Temperature = 0,
    max_tokens: MaxTokens = 512,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Cases at once.")] = 1,
    no_upload: Annotated[bool, typer.Option("--no-upload", help="Accepted; results are never uploaded.")] = False,
    project: Annotated[str | None, typer.Option(help="Accepted; results belong to no project.")] = None,
    json: Json = False,
) -> None:
    """Score a deployed model through its endpoint, on its run's held-out cases. The environment runs here."""
    if bad := next((text for text in params or [] if "=" not in text), None):
        raise typer.BadParameter(f"write KEY=VALUE, not `{bad}`", param_hint="--param")
    from flash.cli.commands.env.evaluation import Evaluation, show
    from flash.cli.commands.models.deployments import deployed_as
    from flash.cli.connection import connect
    from flash.cli.output import console

    client = connect()
    settings = {"temperature": temperature, "max_tokens": max_tokens}
    evaluation = Evaluation(client, deployed_as(client, target)[0], settings, concurrency)
    result = evaluation.run(params or [], split, suite, max_cases)
    console.print_json(result) if json else show(result)
    if not result["ok"]:
        raise typer.Exit(1)
