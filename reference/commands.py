"""Every command with its arguments and options, from the definitions that `--help` prints."""

import argparse
from collections.abc import Iterator
from enum import EnumType
from typing import Any, get_args, get_type_hints

from typer.main import get_command

from flash.cli.main import app
from flash.server.main import argument_parser
from reference.markdown import either, table


def commands(command: Any = None, name: str = "flash") -> dict[str, Any]:
    """By full name, with the groups. Click's classes are private to Typer, so they go untyped."""
    command = command or get_command(app)
    found = {name: command}
    for word, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            found |= commands(inner, f"{name} {word}")
    return found


def command_sections() -> Iterator[str]:
    """A heading, the help and a table of options for each command."""
    for name, command in commands().items():
        shown = [one for one in command.params if not one.hidden]
        usage = [name, *(_argument(one) for one in shown if one.param_type_name == "argument")]
        yield f"{'#' * max(len(name.split()), 2)} `{' '.join(usage)}`\n"
        yield f"{' '.join(command.help.split())}\n"
        hints = get_type_hints(command.callback) if shown else {}
        explained = [one for one in shown if one.name != "json" and (one.help or one.param_type_name == "option")]
        if explained:
            yield table(["", "default", "meaning"], [_row(one, hints[one.name]) for one in explained])
    yield from _server_section(argument_parser())


def _server_section(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## `{parser.prog}`\n"
    yield f"{parser.description}\n"
    rows = []
    for option in parser._actions:
        value = "" if option.nargs == 0 else f" {option.dest.upper()}"
        if option.dest != "help":
            rows.append([f"`{option.option_strings[0]}{value}`", str(option.help)])
    yield table(["", "meaning"], rows)


def _argument(argument: Any) -> str:
    name = (argument.metavar or argument.name.upper()).removeprefix("[")
    if name.count("[") != name.count("]"):
        name = name.removesuffix("]")
    return name if argument.required else f"[{name}]"


def _row(parameter: Any, hint: Any) -> list[str]:
    kind = next(iter(get_args(hint)), hint)  # Of `int | None`, `int`.
    meaning = parameter.help or ""
    default = parameter.default
    if isinstance(kind, EnumType):
        meaning += f" One of {either([f'`{choice}`' for choice in list[Any](kind)])}."
    if parameter.param_type_name == "argument":
        return [f"`{_argument(parameter)}`", "" if default is None else f"`{default}`", meaning]
    value = parameter.metavar or {int: "N", float: "X"}.get(kind, parameter.name.upper())
    names = ", ".join(
        f"`{name}`" if parameter.is_flag else f"`{name} {value}`"
        for name in [*parameter.opts, *parameter.secondary_opts]
    )
    if parameter.is_flag:
        default = parameter.opts[0] if default else None
    if parameter.multiple:
        meaning += " Can be repeated."
    if parameter.required:
        return [names, "required", meaning]
    return [names, "" if default in (None, "") else f"`{default}`", meaning]
