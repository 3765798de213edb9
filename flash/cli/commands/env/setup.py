"""`flash env setup`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Json
from flash.core.errors import FlashError


def setup(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where to write it.")] = Path(),
    single_turn: Annotated[bool, typer.Option("--single-turn", help="One prompt, one answer. The default.")] = False,
    multi_turn: Annotated[bool, typer.Option("--multi-turn", help="A conversation with the environment.")] = False,
    tools: Annotated[bool, typer.Option("--tools", help="The model calls Python functions.")] = False,
    reasoning: Annotated[bool, typer.Option(help="Train with thinking on.")] = False,
    project: Annotated[str | None, typer.Option(metavar="NAME", help="A label for the specs.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,  # Nothing is ever asked.
    json: Json = False,
) -> None:
    """Write a small environment, with rows and specs, that trains as it is."""
    from flash.cli.output import console
    from flash.envs.scaffolds import scaffold

    if single_turn and (multi_turn or tools):
        raise typer.BadParameter("choose one of --single-turn, --multi-turn and --tools")
    texts = scaffold("tools" if tools else "multi_turn" if multi_turn else "single_turn", reasoning, project)
    files = {folder / name: text.encode() for name, text in texts.items()}
    if taken := [str(file) for file, data in files.items() if file.exists() and file.read_bytes() != data]:
        raise FlashError(f"nothing was written, since that would replace {', '.join(taken)}; name another folder")
    for file, data in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    if json:
        console.print_json({"path": folder.resolve(), "files": list(texts)})
        return
    console.say(f"Wrote {', '.join(texts)} to {folder.resolve()}")
    console.say(f"  Check it:  flash env test {shlex.quote(str(folder))}")
    console.say(f"  Train it:  flash train {shlex.quote(str(folder / 'spec.toml'))}")
