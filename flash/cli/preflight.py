"""Checks a run on the user's machine, from the very package that a worker would get."""

import logging
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from flash.chat.renderer import Renderer
from flash.chat.source import ModelSource
from flash.chat.vocabulary import require_same_tokens
from flash.cli import console
from flash.cli.embedded import connect
from flash.cli.inputs import gather_inputs
from flash.core.lineage import trace_lineage
from flash.core.sample import Sample
from flash.core.spec import RunSpec
from flash.core.wire import TRAINED_FILE
from flash.core.workspace import Workspace
from flash.envs.loading import open_task
from flash.train.data import Data, Row, prepare

SHOWN_ROWS = 3


@dataclass(frozen=True)
class Checked:
    spec: RunSpec
    """With its models and checkpoints pinned."""
    data: Data
    renderer: Renderer


def check(spec: RunSpec, workspace: Workspace, spec_folder: Path) -> Checked:
    logging.disable(logging.WARNING)  # The libraries' advice is about work that only the trainer does.
    spec, init, teacher = trace_lineage(spec, lambda reference: connect().checkpoint(reference))
    for checkpoint, folder in ((init, workspace.init), (teacher, workspace.teacher)):
        if checkpoint:
            connect().download_checkpoint(checkpoint, folder, [TRAINED_FILE])
    spec = gather_inputs(spec, workspace, spec_folder)
    with closing(open_task(spec, workspace)) as task:
        source = ModelSource.of(spec).pinned()
        renderer = Renderer.load(source)
        data = prepare(spec, task, renderer, workspace.trained_by_ancestors())
    train = spec.train
    if teacher_source := ModelSource.of_teacher(spec, teacher):
        teacher_source = teacher_source.pinned()
        require_same_tokens(renderer, teacher_source)
        train = train.model_copy(update={"teacher_revision": teacher_source.revision})
    return Checked(spec.model_copy(update={"revision": source.revision, "train": train}), data, renderer)


def show_dry_run(checked: Checked, json: bool) -> None:
    data = checked.data
    shown = [_stretches(row, checked.renderer) for row in data.rows[:SHOWN_ROWS]]
    tokens = sum(row.tokens for row in data.rows)
    trained_tokens = sum(len(sample.trained) for row in data.rows for sample in row.samples)
    for warning in data.warnings:
        console.warn(warning)
    if json:
        samples = [
            {"text": "".join(text for text, _ in row), "trained": [text for text, trained in row if trained]}
            for row in shown
        ]
        counts = {"rows": len(data.rows), "dropped": data.dropped, "set_aside": data.set_aside}
        counts |= {"not_sampled": data.not_sampled, "cases": len(data.held_out), "steps": data.steps}
        counts |= {"tokens": tokens, "trained_tokens": trained_tokens, "warnings": data.warnings}
        console.print_json({"state": "dry_run", **counts, "samples": samples, "spec": checked.spec.to_tables()})
        return
    for row, stretches in zip(data.rows, shown, strict=False):
        console.say(row.example.where, "bold")
        for text, trained in stretches:
            console.out.print(console.text(f"⟦{text}⟧", "green") if trained else console.text(text, "dim"), end="")
        console.say("\n")
    console.say(f"{checked.spec.algorithm} on {checked.spec.model}: {data.summary()}")
    if checked.spec.has_rollouts:
        console.say(f"{tokens:,} prompt tokens; the answers that are sampled from them are trained")
    else:
        console.say(f"{tokens:,} tokens an epoch, of which {trained_tokens:,} are trained (those in ⟦brackets⟧)")
    unused = {**data.dropped, "held out": data.set_aside, "beyond max_examples": data.not_sampled}
    if listed := [f"{count:,} {reason}" for reason, count in unused.items() if count]:
        console.say(f"Rows not trained on: {', '.join(listed)}")
    console.say("Dry run: nothing was submitted.")


def _stretches(row: Row, renderer: Renderer) -> list[tuple[str, bool]]:
    """The row as the model sees it, in stretches that carry loss or do not."""
    stretches = []
    for sample in row.samples or [Sample(row.prompt, [], [])]:
        trained = set(sample.trained)
        for is_trained, places in groupby(range(len(sample.tokens)), key=trained.__contains__):
            stretches.append((renderer.as_seen([sample.tokens[place] for place in places]), is_trained))
    return stretches
