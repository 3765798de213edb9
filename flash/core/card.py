"""The model card of an export: its base, its spec and its verdict. It quotes no rows, and no folder of its author's."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from flash.core.run_verdicts import every_caveat, verdict_on
from flash.core.verdict import Verdict
from flash.core.wire import Checkpoint, Run

CARD_FILE = "README.md"
# By this line an export knows a card that it may replace.
CARD_MARK = "<!-- Written by `flash models export`. -->"
_PATHS = ("id", "dataset", "eval_dataset", "teacher_model")


def loading_call(folder: str, weights: Path, merged: bool) -> str:
    """`weights` are the adapter's. With a model's text decoder alone, PEFT would find no place for nested ones."""
    with weights.open("rb") as file:
        is_nested = b".language_model." in file.read(2**12)
    whole = f"transformers.AutoModelFor{'ImageTextToText' if is_nested else 'CausalLM'}.from_pretrained"
    if merged:
        return f"{whole}({folder})"
    if is_nested:
        return f"peft.PeftModel.from_pretrained({whole}(BASE), {folder})"
    return f"peft.AutoPeftModelForCausalLM.from_pretrained({folder})"


def model_card(run: Run, checkpoint: Checkpoint, weights: Path, merged: bool) -> str:
    head: dict[str, Any] = {"library_name": "transformers" if merged else "peft", "pipeline_tag": "text-generation"}
    if not PurePath(run.model).is_absolute():
        head |= {"base_model": run.model, "base_model_relation": "finetune" if merged else "adapter"}
    head["tags"] = ["lora", run.algorithm]
    base = _code(_short(run.model)) + (f" at revision {_code(checkpoint.revision)}" if checkpoint.revision else "")
    what = f"{base} with a LoRA adapter merged into it" if merged else f"A LoRA adapter for {base}"
    steps = f"step {checkpoint.step} of {run.steps}" if run.steps else f"step {checkpoint.step}"
    thinking = bool(run.spec.get("thinking"))
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in head.items()), "---"]),
        CARD_MARK,
        f"# {checkpoint.id}",
        f"{what}, trained with {run.algorithm.upper()} by Flash. This is {steps}.",
        f"Load it with `{loading_call('PATH', weights, merged)}`.",
        f"It was trained with `enable_thinking={thinking}`.",
        "## Verdict",
        _verdict(run, checkpoint),
        "## Spec",
        _block(json.dumps(_public(run.spec), indent=2, ensure_ascii=False)),
    ]
    return "\n\n".join(parts) + "\n"


def _verdict(run: Run, checkpoint: Checkpoint) -> str:
    if run.verdict is None:
        return "The run has no verdict on held-out cases."
    own = verdict_on(run, checkpoint)
    if own is None:
        whose = "before training and after its last step, not this one"
    else:
        whose = "before and after training" if checkpoint.final else "before training and at this step"
    verdict = own or run.verdict
    parts = [f"The same held-out cases, {whose}:", _table(verdict)]
    caveats = [f"- {_code(caveat)}" for caveat in every_caveat(verdict)]  # As code, since users name the suites.
    if caveats:
        parts += ["Caveats:", "\n".join(caveats)]
    return "\n\n".join(parts)


def _table(verdict: Verdict) -> str:
    lines = ["| metric | cases | before | after | gain | its 95% interval | result |", "|---" * 7 + "|"]
    for one in (verdict, *verdict.suites):
        metric = _code(one.metric).replace("|", "\\|")
        figures = f"{one.before:.4g} | {one.after:.4g} | {one.gain:+.4g} | {one.low:+.4g} to {one.high:+.4g}"
        lines.append(f"| {metric} | {one.cases:,} | {figures} | {one.label} |")
    return "\n".join(lines)


def _public(spec: dict[str, Any]) -> dict[str, Any]:
    """Without what tells only of its author's account and machines."""
    shown = {key: value for key, value in spec.items() if key not in ("gpu", "project", "wandb")}
    for table in ("environment", "train"):
        own = {key: value for key, value in spec.get(table, {}).items() if key not in ("secrets", "teacher_url")}
        shown[table] = {key: _short(value) if key in _PATHS else value for key, value in own.items()}
    return shown | {"model": _short(spec["model"])}


def _short(name: str) -> str:
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _code(text: str) -> str:
    ticks, line = _ticks(text, 1), " ".join(text.split())
    return f"{ticks} {line} {ticks}" if "`" in text else f"`{line}`"


def _block(text: str) -> str:
    return f"{(ticks := _ticks(text, 3))}json\n{text}\n{ticks}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
