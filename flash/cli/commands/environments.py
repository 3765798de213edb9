"""`flash env`."""

import os
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from flash.cli.connection import connect
from flash.cli.options import Json, MaxTokens, Target, Temperature, Yes, confirm_deleting, group
from flash.cli.output import console
from flash.core.errors import FlashError, NotFoundError, did_you_mean
from flash.core.wording import counted
from flash.spec.algorithms import ALGORITHMS

app = group("Start, check, push and pull environments, and score a deployed model on one.")

EnvironmentId = Annotated[str, typer.Argument(metavar="ID", help="NAME or NAME@DIGEST, as `flash env list` shows.")]
Params = Annotated[
    list[str] | None, typer.Option("--param", metavar="KEY=VALUE", help="An argument for load_environment.")
]


@app.command()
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
        return console.print_json({"path": folder.resolve(), "files": list(texts)})
    console.say(f"Wrote {', '.join(texts)} to {folder.resolve()}")
    console.say(f"  Check it:  flash env test {shlex.quote(str(folder))}")
    console.say(f"  Train it:  flash train {shlex.quote(str(folder / 'spec.toml'))}")


@app.command()
def test(
    path: Annotated[
        str, typer.Argument(metavar="[PATH]", help="An environment's folder, .py file or id; a spec; or a data file.")
    ] = ".",
    params: Params = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Read dataset/NAME.jsonl as the rows.")] = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="|".join(ALGORITHMS), help="Also check what this algorithm needs.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A spec's key, as in environment.input=text.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Score every reference answer, however long it takes.")] = False,
    json: Json = False,
) -> None:
    """Read every row and try the reward, without a model."""
    from flash.cli.output.environments import report_as_json, show_report
    from flash.cli.preflight.environment import check_in_place, find_subject

    if algorithm not in (None, *ALGORITHMS):
        raise typer.BadParameter(f"it must be one of {', '.join(ALGORITHMS)}", param_hint="--algorithm")
    _require_pairs(params)
    settings = [f"environment.params.{text}" for text in [*(params or []), *([f"split={split}"] if split else [])]]
    environment, written_for = find_subject(path, [*settings, *(overrides or [])])
    with console.status("reading the rows and trying the reward"):
        report = check_in_place(environment, algorithm or written_for, Path(path), every)
    if json:
        console.print_json(report_as_json(report))
    else:
        show_report(report)
    if not report.ok:
        raise typer.Exit(1)


@app.command("eval")
def evaluate(
    target: Target,
    params: Params = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Score the rows of dataset/NAME.jsonl.")] = None,
    suite: Annotated[str | None, typer.Option(metavar="NAME", help="Only this suite of evaluations.py.")] = None,
    max_cases: Annotated[int | None, typer.Option(min=1, help="At most this many of each suite, sampled.")] = None,
    temperature: Temperature = 0,
    max_tokens: MaxTokens = 512,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Cases at once.")] = 1,
    no_upload: Annotated[bool, typer.Option("--no-upload", help="Ignored: results are never uploaded.")] = False,
    project: Annotated[str | None, typer.Option(help="Ignored: results belong to no project.")] = None,
    json: Json = False,
) -> None:
    """Score a deployed model through its endpoint, on its run's held-out cases. The environment runs here."""
    from flash.cli.deployments import deployed_as
    from flash.cli.evaluation import DeploymentEvaluation, show

    _require_pairs(params)
    client = connect()
    settings = {"temperature": temperature, "max_tokens": max_tokens}
    evaluation = DeploymentEvaluation(client, deployed_as(client, target)[0], settings, concurrency)
    result = evaluation.run(params or [], split, suite, max_cases)
    console.result(result, json, show)
    if not result["ok"]:
        raise typer.Exit(1)


@app.command()
def push(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder with an environment.py, or a .py file.")] = ".",
    name: Annotated[str | None, typer.Option("--name", metavar="N", help="Default: its folder's or file's.")] = None,
    project: Annotated[str | None, typer.Option("--project", metavar="P", help="A label for this version.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would ship; send nothing.")] = False,
    json: Json = False,
) -> None:
    """Store an environment under a name and its digest."""
    from flash.cli.output.environments import show_left_out
    from flash.client.submission import default_name
    from flash.common.archive import size_text
    from flash.core.ids import environment_name, short_id
    from flash.envs.packaging.package import pack_environment
    from flash.envs.packaging.selection import select_files

    source = Path(os.path.expanduser(path)).resolve()
    name = default_name(source) if name is None else environment_name(name)
    selection = select_files(source)
    show_left_out(selection.left_out)
    with TemporaryDirectory(prefix="flash-") as scratch:
        archive = Path(scratch, "code.tar.gz")
        contents = pack_environment(selection, archive)
        if not dry_run:
            connect().push_environment(name, archive, project)
    pinned = f"{name}@{contents.digest}"
    if json:
        facts = {"id": name, "pinned": pinned, **contents._asdict()}
        return console.print_json(facts | {"left_out": selection.left_out, "dry_run": dry_run})
    summary = f"{short_id(pinned)}: {counted(len(contents.files), 'file')}, {size_text(contents.size)}"
    if dry_run:
        for file in contents.files:
            console.say(f"  {file}")
        console.say(f"Would push {summary}. Dry run: nothing was sent.")
    else:
        console.say(f"Pushed {summary}. Name it in a spec:")
        console.say(f'  [environment]\n  id = "{short_id(pinned)}"  # or "{name}" for its newest version')


@app.command()
def pull(
    reference: EnvironmentId,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="Only this file of it.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="PATH", help="Default: its name, in this folder.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace files that differ.")] = False,
    json: Json = False,
) -> None:
    """Download a pushed environment, or one file of it."""
    from flash.cli.preflight.inputs import fetch_environment
    from flash.cli.pulled_files import place_files, place_folder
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
            file = Path(file).as_posix()
            names = [file]
            if file not in fetched.files:
                raise NotFoundError(f"{label} has no file `{file}`{did_you_mean(file, fetched.files)}")
            if target.is_dir() or (output or "").endswith("/"):
                target /= Path(file).name
            place_files({target: fetched.root / file}, target.parent, force)
    sentence = f"Wrote {file or counted(len(names), 'file')} of {label} to {target}"
    console.result(environment.model_dump() | {"path": target, "files": names}, json, sentence)


@app.command("list")
def list_environments(json: Json = False) -> None:
    """List pushed environments, newest first."""
    from flash.cli.output.environments import show_environments

    console.result(connect().environments(), json, show_environments)


@app.command()
def delete(
    reference: EnvironmentId,
    project: Annotated[str | None, typer.Option("--project", metavar="P", help="Only this project's.")] = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete a version, or all versions of a name. Runs keep their copies."""
    from flash.core.ids import EnvironmentRef, short_id

    wanted = EnvironmentRef.parse(reference)
    client = connect()
    found = client.environment(reference if wanted.digest else wanted.name)
    what = short_id(found.pinned) if wanted.digest else f"every version of {wanted.name}"
    what += f" in the project {project}" if project else ""
    confirm_deleting(what, yes)
    deleted = client.delete_environment(reference, project)
    versions = [one.pinned for one in deleted]
    console.result({"id": wanted.name, "deleted": versions}, json, f"Deleted {', '.join(map(short_id, versions))}")


def _require_pairs(params: list[str] | None) -> None:
    if bad := next((text for text in params or [] if "=" not in text), None):
        raise typer.BadParameter(f"write KEY=VALUE, not `{bad}`", param_hint="--param")
