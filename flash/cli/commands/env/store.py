"""`flash env push`, `pull`, `list` and `delete`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Json, Yes, confirm_deleting
from flash.core.errors import NotFoundError, did_you_mean

EnvironmentId = Annotated[str, typer.Argument(metavar="ID", help="NAME or NAME@DIGEST, as `flash env list` shows.")]


def push(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder with an environment.py, or a .py file.")] = ".",
    name: Annotated[str | None, typer.Option("--name", metavar="N", help="Default: its folder's or file's.")] = None,
    project: Annotated[str | None, typer.Option("--project", metavar="P", help="A label for this version.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would ship; send nothing.")] = False,
    json: Json = False,
) -> None:
    """Store an environment under a name and its digest."""
    from tempfile import TemporaryDirectory

    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.preflight.inputs import show_left_out
    from flash.client.submission import default_name
    from flash.common.archive import size_text
    from flash.core.ids import environment_name, short_id
    from flash.envs.packaging.package import pack_environment
    from flash.envs.packaging.selection import select_files

    source = Path(os.path.expanduser(path)).resolve()
    name = default_name(source) if name is None else environment_name(name)
    selection = select_files(source)
    show_left_out(selection)
    with TemporaryDirectory(prefix="flash-") as scratch:
        contents = pack_environment(selection, archive := Path(scratch, "code.tar.gz"))
        if not dry_run:
            connect().push_environment(name, archive, project)
    pinned = f"{name}@{contents.digest}"
    if json:
        facts = {"id": name, "pinned": pinned, **contents._asdict()}
        console.print_json(facts | {"left_out": selection.left_out, "dry_run": dry_run})
        return
    summary = f"{short_id(pinned)}: {_counted(len(contents.files), 'file')}, {size_text(contents.size)}"
    if dry_run:
        for file in contents.files:
            console.say(f"  {file}")
        console.say(f"Would push {summary}. Dry run: nothing was sent.")
    else:
        console.say(f"Pushed {summary}. Name it in a spec:")
        console.say(f'  [environment]\n  id = "{short_id(pinned)}"  # or "{name}" for its newest version')


def pull(
    reference: EnvironmentId,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="Only this file of it.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="PATH", help="Default: its name, in this folder.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace files that differ.")] = False,
    json: Json = False,
) -> None:
    """Write a pushed environment, or one file of it."""
    from tempfile import TemporaryDirectory

    from flash.cli.commands.env.pulled_files import place_files, place_folder
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.preflight.inputs import fetch_environment
    from flash.core.ids import short_id

    environment = connect().environment(reference)
    target = Path(os.path.expanduser(output or ".")).resolve()
    label = short_id(environment.pinned)
    with TemporaryDirectory(prefix="flash-") as scratch:
        fetched = fetch_environment(environment, Path(scratch))
        if file is None:
            names = fetched.files
            target = target if output else target / environment.id
            place_folder(fetched.root, target, force)
        else:
            names = [file := Path(file).as_posix()]
            if file not in fetched.files:
                raise NotFoundError(f"{label} has no file `{file}`{did_you_mean(file, fetched.files)}")
            if target.is_dir() or (output or "").endswith("/"):
                target /= Path(file).name
            place_files({target: fetched.root / file}, target.parent, force)
    if json:
        console.print_json(environment.model_dump() | {"path": target, "files": names})
    else:
        console.say(f"Wrote {file or _counted(len(names), 'file')} of {label} to {target}")


def list_environments(json: Json = False) -> None:
    """List pushed environments, newest first."""
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.common.archive import size_text
    from flash.core.ids import short_id

    environments = connect().environments()
    if json:
        console.print_json(environments)
    elif not environments:
        console.say("No environments yet. Push one with `flash env push PATH`.")
    else:
        rows = [
            [
                *(short_id(one.pinned), one.project or "-", one.file_count, size_text(one.size)),
                f"{one.pushed_at.astimezone():%b %d %H:%M}",
            ]
            for one in environments
        ]
        console.print_table(["environment", "project", "files", "size", "pushed"], rows)


def delete(
    reference: EnvironmentId,
    project: Annotated[str | None, typer.Option("--project", metavar="P", help="Only this project's.")] = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete a version, or all versions of a name. Runs keep their copies."""
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.core.ids import EnvironmentRef, short_id

    wanted = EnvironmentRef.parse(reference)
    client = connect()
    found = client.environment(reference if wanted.digest else wanted.name)
    what = short_id(found.pinned) if wanted.digest else f"every version of {wanted.name}"
    what += f" in the project {project}" if project else ""
    confirm_deleting(what, yes)
    deleted = client.delete_environment(reference, project)
    if json:
        console.print_json({"id": wanted.name, "deleted": [one.pinned for one in deleted]})
    else:
        console.say(f"Deleted {', '.join(short_id(one.pinned) for one in deleted)}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
