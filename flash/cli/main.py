"""The root command. Commands import what they need when they run, so that `flash --help` is quick."""

import gc
import io
import signal
import sys
from typing import Annotated

import typer

from flash import __version__
from flash.cli.commands import (
    accounts,
    environments,
    evaluate,
    models,
    overview,
    predict,
    runs,
    server,
    sweep,
    train,
    worker,
)
from flash.cli.options import Json, flags, group
from flash.cli.output import console
from flash.common.addresses import align_proxy_variables
from flash.common.scratch import temporary_files_in_scratch
from flash.core.errors import FlashError

app = group("Train a LoRA adapter from a small TOML spec, and see whether the model got better.")
app.command("train")(train.train)
app.command("sweep")(sweep.sweep)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("dashboard")(overview.dashboard)
app.command("gpus")(overview.gpus)
app.command("usage")(overview.usage)
app.add_typer(environments.app, name="env")
app.add_typer(runs.app, name="runs")
app.add_typer(models.app, name="models")
app.add_typer(server.app, name="server")
app.add_typer(worker.app, name="worker")
app.command("doctor")(overview.doctor)
app.command("login")(accounts.login)
app.command("logout")(accounts.logout)
app.command("whoami")(accounts.whoami)
app.add_typer(accounts.projects, name="projects")
app.add_typer(accounts.keys, name="keys")
app.add_typer(accounts.orgs, name="orgs")


@app.command()
def version(json: Json = False) -> None:
    """Show the version."""
    print(f'{{"version": "{__version__}"}}' if json else f"flash {__version__}")


@app.command(hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def traces() -> None:
    """Tells a user of Freesolo's command where its traces are."""
    raise FlashError("traces are kept by Freesolo's platform. Export them there, and name the file as your `dataset`")


def _version_and_exit(asked: bool) -> None:
    if asked:
        version()
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", "-V", help="Show the version.", callback=_version_and_exit)] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with each error.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show a followed run's whole log.")] = False,
) -> None:
    flags.debug = debug
    flags.verbose = verbose


def main() -> None:
    """The `flash` program."""
    gc.set_threshold(50_000)  # Imports and rows make many small objects, and no cycles to collect.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that lacks a character still gets the rest.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that temporary files and processes are cleared away.
    align_proxy_variables()
    try:
        with temporary_files_in_scratch():  # Rows are copied there, and must not stay after a `kill -9`.
            app(prog_name="flash")
    except (FlashError, OSError) as error:
        if flags.debug:
            raise
        console.error(str(error))
        sys.exit(1)
