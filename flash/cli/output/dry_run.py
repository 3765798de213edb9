"""Shows a checked run's rows as the model will see them, and accounts for every row."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from flash.chat.renderer import Renderer
from flash.cli.output import console
from flash.core.images import size_of
from flash.core.sample import Image, Sample
from flash.core.wording import counted
from flash.data.defaults import describe_derived
from flash.data.preferences import count_labels, labels_of
from flash.data.prepare import PreparedData
from flash.data.tables.rows import Row
from flash.data.text.pieces import document_of
from flash.spec.schema import RunSpec

SHOWN_ROWS = 3
# Each part of a long conversation repeats all that came before it.
SHOWN_PARTS = 5


def dry_run_as_json(data: PreparedData, renderer: Renderer) -> dict[str, Any]:
    """The counts and the sample rows of `flash train --dry-run --json`."""
    samples: list[dict[str, Any]] = []
    for row in data.rows[:SHOWN_ROWS]:
        spans = [span for part in row.passes for span in _spans(part, renderer)]
        trained = [text for text, has_loss in spans if has_loss]
        samples.append({"text": "".join(text for text, _ in spans), "trained": trained})
        if data.spec.info.preferences:
            samples[-1]["good"] = labels_of(row.example)
    images = data.rows.image_lengths()
    return {
        "rows": len(data.rows),
        **({"documents": data.rows.example_count()} if data.spec.environment.text else {}),
        "dropped": data.dropped,
        "set_aside": data.set_aside,
        "not_sampled": data.not_sampled,
        "eval_rows": data.eval_rows,
        "cases": len(data.cases),
        "steps": data.steps,
        "tokens": sum(data.rows.sizes("tokens")),
        "trained_tokens": sum(data.rows.sizes("trained")),
        "images": len(images),
        "image_tokens": sum(images),
        "dropped_tokens": data.dropped_tokens,
        "samples": samples,
    }


def show_dry_run(spec: RunSpec, data: PreparedData, renderer: Renderer) -> None:
    """The first rows with their loss mask, and then the counts."""
    tokens = sum(data.rows.sizes("tokens"))
    trained_tokens = sum(data.rows.sizes("trained"))
    images = data.rows.image_lengths()
    for row in data.rows[:SHOWN_ROWS]:
        passes = row.passes
        for number, sample in enumerate(passes[:SHOWN_PARTS], 1):
            part = f", part {number} of {len(passes)} (the template rewrites earlier turns)" if passes[1:] else ""
            if spec.info.preferences:
                good, bad = ("chosen", "rejected") if passes[1:] else ("good", "bad")
                part = f", {good if labels_of(row.example)[number - 1] else bad}"
            console.say(f"{row.example.where}{part}", "bold")
            for text, trained in _spans(sample, renderer):
                console.say(f"⟦{text}⟧" if trained else text, "green" if trained else "dim", end="")
            console.say("\n")
    console.say(f"{spec.algorithm} on {spec.model}: {data.summary()}")
    if spec.has_rollouts:
        console.say(f"{tokens:,} prompt tokens; the answers that are sampled from them are trained")
    else:
        console.say(f"{tokens:,} tokens an epoch, of which {trained_tokens:,} are trained (those in ⟦brackets⟧)")
    if spec.info.preferences:
        good_count, bad_count = count_labels(data.rows)
        start = spec.train.init_from_adapter or "the base model"
        console.say(
            f"{good_count:,} good and {bad_count:,} bad answers, held to {start} with beta = {spec.train.beta:g}"
        )
    if images:
        pictures = counted(len(images), "image")
        console.say(f"{sum(images):,} of the tokens stand for {pictures}, at most {max(images):,} each")
    held_out, choosing = len(data.held_out), len(data.choosing)
    noun = "rows"
    if spec.environment.text:
        held_out, choosing = (_documents_in(cases, data) for cases in (data.held_out, data.choosing))
        noun = "documents"
    is_related = data.set_aside > held_out + choosing
    aside = "held out, or related to a held-out case" if is_related else "held out"
    unused = {**data.dropped, aside: data.set_aside, "beyond max_examples": data.not_sampled}
    if listed := [f"{count:,} {reason}" for reason, count in unused.items() if count]:
        console.say(f"{noun.capitalize()} not trained on: {', '.join(listed)}")
    if data.eval_rows > held_out:
        used = f"{held_out:,} of {data.eval_rows:,}"
        console.say(f"The verdict uses {used} held-out {noun} (train.eval_examples)")
    if spec.train.quantization == "4bit":
        console.say("The frozen base is stored in 4 bits (QLoRA)")
    console.say(f"Settings: {_main_settings(spec)}")
    if spec.train.derived:
        console.say(f"Chosen by Flash: {describe_derived(spec)}")
    console.say("Dry run: nothing was submitted.")


def _main_settings(spec: RunSpec) -> str:
    """Those that size the run, whether the spec names them or not."""
    keys = ["max_steps" if spec.train.max_steps else "epochs"]
    if not spec.train.init_from_adapter:  # That adapter keeps its own rank.
        keys.append("lora_rank")
    if spec.has_rollouts:
        keys.append("group_size")
    return ", ".join(f"{key} = {getattr(spec.train, key)}" for key in keys)


def _documents_in(cases: list[Row], data: PreparedData) -> int:
    return len({document_of(case.example.number, data.rows.source) for case in cases})


def _spans(sample: Sample, renderer: Renderer) -> Iterator[tuple[str, bool]]:
    """Text, and whether it carries loss."""
    kinds: dict[int, bool | Image] = dict.fromkeys(sample.trained, True)
    kinds |= {at: image for image in sample.images for at in range(image.at, image.at + image.length)}
    for kind, places in groupby(range(len(sample.tokens)), key=lambda at: kinds.get(at, False)):
        if isinstance(kind, Image):
            width, height = size_of(kind.data)
            yield f"[image {width}x{height}: {kind.length:,} tokens]", False
        else:
            yield renderer.as_seen([sample.tokens[at] for at in places]), kind
