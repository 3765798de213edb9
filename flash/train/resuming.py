"""Refuses to resume a run whose model or rows have changed: its verdict would credit that change to training."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from flash.core.errors import InputError
from flash.core.ids import Manifest
from flash.core.record import RECORD_FILE, Inputs, read_record
from flash.core.spec import RunSpec
from flash.core.verdict import Outcome
from flash.core.wire import TRAINED_FILE
from flash.train.checkpoint import State
from flash.train.data import Data

_ADVICE = "Put that back and resume again, or start a new run"


def row_digests(data: Data) -> dict[str, str]:
    """By a name for each part. Training rows count in their order, which decides the steps."""
    return {
        "training rows": _digest(row.example.content for row in data.rows),
        "held-out cases": _digest(sorted(row.example.content for row in data.cases + data.choosing)),
    }


def require_same_inputs(spec: RunSpec, now: Inputs, trained: set[str], checkpoint: Path) -> None:
    """`trained` are the keys of this attempt's training rows, and of its ancestors'."""
    entries = read_record(checkpoint / RECORD_FILE) if (checkpoint / RECORD_FILE).exists() else []
    earlier = next((entry for entry in entries if isinstance(entry, Inputs)), None)
    changes = []
    if earlier:
        changes += _changed_files("the model's", earlier.model, now.model, spec.model)
        changes += _changed_files("the teacher's", earlier.teacher, now.teacher, spec.train.teacher_model or "")
    if spec.environment.id:  # A dataset's rows are in the run's package, and cannot change.
        if earlier and earlier.rows:
            changes += [f"the environment's {part}" for part in earlier.rows if earlier.rows[part] != now.rows[part]]
        elif set((checkpoint / TRAINED_FILE).read_text().split()) != trained:
            changes.append("the environment's training rows")
    if changes:
        raise InputError(f"the run cannot be resumed: {' and '.join(changes)} changed since its checkpoint. {_ADVICE}")


def scores_before(state: State, data: Data) -> dict[str, Outcome]:
    """By the cases' ids."""
    if state.format > 1:
        return state.before
    # Format 1 knew cases by their place, and did not say whose limit had cut an answer off.
    owner = "user" if data.spec.user_set("max_completion_tokens") else "flash"
    is_settled = owner == "flash" and data.spec.environment.reward == "exact" and not data.spec.thinking
    return {
        data.case_ids[int(number)]: one if is_settled or not one.cut_off else one.model_copy(update={"limit": owner})
        for number, one in state.before.items()
        if int(number) in data.case_ids
    }


def _changed_files(whose: str, earlier: Manifest, now: Manifest, source: str) -> list[str]:
    # Another machine's cache of the hub may hold more files, which were not read.
    names = earlier.keys() | now.keys() if Path(source).is_absolute() else earlier.keys() & now.keys()
    changed = sorted(name for name in names if earlier.get(name) != now.get(name))
    return [f"{whose} {', '.join(changed)}"] if changed else []


def _digest(contents: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(contents).encode()).hexdigest()
