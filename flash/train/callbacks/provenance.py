"""Hands a run's provenance on to the runs and the evaluations that use its checkpoints."""

from pathlib import Path

from flash.core.provenance import NO_PROVENANCE, PROVENANCE_FILE, Provenance, read_provenance
from flash.spec.schema import RunSpec
from flash.train.callbacks.base import Callback
from flash.train.checkpoints.saver import PendingCheckpoint


def provenance_of(spec: RunSpec, starting_adapter: Path) -> Provenance:
    """That of the run's start, with what the run itself adds."""
    inherited = read_provenance(starting_adapter)
    judges = set(inherited.judges)
    if spec.environment.judge and spec.info.objective == "reward":
        judges.add(spec.environment.judge.model)
    outside_start = inherited.outside_start or bool(spec.train.peft_adapter)
    return Provenance(outside_start=outside_start, judges=tuple(sorted(judges)))


class ProvenanceWriter(Callback):
    """Adds the file to each checkpoint."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance

    def on_save(self, checkpoint: PendingCheckpoint) -> None:
        if self._provenance != NO_PROVENANCE:
            checkpoint.add_text(PROVENANCE_FILE, self._provenance.model_dump_json())
