"""Shows a checked run's rows as the model will see them, and accounts for every row."""

from collections.abc import Iterator
from itertools import groupby

from flash.chat.renderer import Renderer
from flash.cli.output import console
from flash.cli.preflight.run import Checked
from flash.core.images import size_of
from flash.core.quote import Caps
from flash.core.sample import Image, Sample
from flash.core.wording import counted
from flash.data.defaults import describe_derived

SHOWN_ROWS = 3
# Each part of a long conversation repeats all that came before it.
SHOWN_PARTS = 5


def show_dry_run(checked: Checked, caps: Caps | None, json: bool) -> None:
    data = checked.data
    shown = data.rows[:SHOWN_ROWS]
    tokens = sum(data.rows.sizes("tokens"))
    trained_tokens = sum(data.rows.sizes("trained"))
    images = data.rows.image_lengths()
    warnings = checked.warnings + data.warnings
    for warning in data.warnings:
        console.warn(warning)
    if json:
        rows = [[stretch for part in row.passes for stretch in _stretches(part, checked.renderer)] for row in shown]
        samples = [
            {"text": "".join(text for text, _ in row), "trained": [text for text, trained in row if trained]}
            for row in rows
        ]
        counts = {"rows": len(data.rows), "dropped": data.dropped, "set_aside": data.set_aside}
        counts |= {
            "not_sampled": data.not_sampled,
            "eval_rows": data.eval_rows,
            "cases": len(data.cases),
            "steps": data.steps,
        }
        counts |= {"tokens": tokens, "trained_tokens": trained_tokens, "warnings": warnings, "notes": checked.notes}
        counts |= {"images": len(images), "image_tokens": sum(images)}
        counts |= {"dropped_tokens": data.dropped_tokens, "caps": caps.model_dump() if caps else None}
        console.print_json({"state": "dry_run", **counts, "samples": samples, "spec": checked.spec.to_tables()})
        return
    for row in shown:
        passes = row.passes
        for number, sample in enumerate(passes[:SHOWN_PARTS], 1):
            part = f", part {number} of {len(passes)} (the template rewrites earlier turns)" if passes[1:] else ""
            console.say(f"{row.example.where}{part}", "bold")
            for text, trained in _stretches(sample, checked.renderer):
                console.out.print(console.text(f"⟦{text}⟧", "green") if trained else console.text(text, "dim"), end="")
            console.say("\n")
    console.say(f"{checked.spec.algorithm} on {checked.spec.model}: {data.summary()}")
    if checked.spec.has_rollouts:
        console.say(f"{tokens:,} prompt tokens; the answers that are sampled from them are trained")
    else:
        console.say(f"{tokens:,} tokens an epoch, of which {trained_tokens:,} are trained (those in ⟦brackets⟧)")
    if images:
        console.say(
            f"{sum(images):,} of the tokens stand for {counted(len(images), 'image')}, at most {max(images):,} each"
        )
    unused = {**data.dropped, "held out": data.set_aside, "beyond max_examples": data.not_sampled}
    if listed := [f"{count:,} {reason}" for reason, count in unused.items() if count]:
        console.say(f"Rows not trained on: {', '.join(listed)}")
    if data.eval_rows > len(data.held_out):
        console.say(
            f"The verdict uses {len(data.held_out):,} of {data.eval_rows:,} held-out rows (train.eval_examples)"
        )
    if checked.spec.train.derived:
        console.say(f"Chosen by Flash: {describe_derived(checked.spec)}")
    console.say("Dry run: nothing was submitted.")


def _stretches(sample: Sample, renderer: Renderer) -> Iterator[tuple[str, bool]]:
    """Text, and whether it carries loss."""
    kinds: dict[int, bool | Image] = dict.fromkeys(sample.trained, True)
    kinds |= {at: image for image in sample.images for at in range(image.at, image.at + image.length)}
    for kind, places in groupby(range(len(sample.tokens)), key=lambda at: kinds.get(at, False)):
        if isinstance(kind, Image):
            yield "[image {}x{}: {:,} tokens]".format(*size_of(kind.data), kind.length), False
        else:
            yield renderer.as_seen([sample.tokens[at] for at in places]), kind
