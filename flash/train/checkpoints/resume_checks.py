"""Refuses to resume a run whose model or rows have changed: its verdict would credit that change to training."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from flash import __version__
from flash.core.audit_record import RECORD_FILE, Inputs, read_record
from flash.core.errors import InputError
from flash.core.ids import Manifest
from flash.data.prepare import PreparedData
from flash.spec.schema import RunSpec

_ADVICE = "Put that back and resume again, or start a new run"


def row_digests(data: PreparedData) -> dict[str, str]:
    """By a name for each part. Training rows count in their order, which decides the steps."""
    return {
        "training rows": _digest(example.content for example in data.rows.examples()),
        "held-out cases": _digest(sorted(row.example.content for row in data.cases + data.choosing)),
    }


def require_same_inputs(spec: RunSpec, now: Inputs, checkpoint: Path) -> None:
    """Holds this attempt's inputs against those in the checkpoint's record."""
    entries = read_record(checkpoint / RECORD_FILE) if (checkpoint / RECORD_FILE).exists() else []
    earlier = next((entry for entry in entries if isinstance(entry, Inputs)), None)
    if earlier is None:  # Format 1, whose start is scored again in any case.
        return
    changes = _changed_files("the model's", earlier.model, now.model, spec.model)
    changes += _changed_files("the teacher's", earlier.teacher, now.teacher, spec.train.teacher_model or "")
    if spec.environment.id:  # A dataset is in the run's package.
        changes += [f"the environment's {part}" for part in earlier.rows if earlier.rows[part] != now.rows[part]]
    if changes:
        raise InputError(f"the run cannot be resumed: {' and '.join(changes)} changed since its checkpoint. {_ADVICE}")


def scoring_digest(data: PreparedData) -> str:
    """Of all else that the scores from before training depend on. Prompts may well differ from load to load."""
    cases = sorted(repr((data.case_ids[row.example.number], row.prompt, row.tokens)) for row in data.cases)
    return _digest([__version__, *cases])


def _changed_files(whose: str, earlier: Manifest, now: Manifest, source: str) -> list[str]:
    # Another machine's cache of the hub may hold more files, which were not read.
    names = earlier.keys() | now.keys() if Path(source).is_absolute() else earlier.keys() & now.keys()
    changed = sorted(name for name in names if earlier.get(name) != now.get(name))
    return [f"{whose} {', '.join(changed)}"] if changed else []


def _digest(contents: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(contents).encode()).hexdigest()
