"""Collects an attempt's record, and leaves it in each checkpoint and beside the verdict."""

from collections.abc import Callable
from pathlib import Path

from flash.core.audit_record import (
    RECORD_FILE,
    Entry,
    Inputs,
    SamplingRound,
    SavedAdapter,
    Update,
    tensor_digests,
    write_record,
)
from flash.core.wire import ADAPTER_FILES
from flash.train.checkpoints.fingerprints import Fingerprints


class Recorder:
    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self.at_set_up = fingerprints.take("set-up")
        """Every record begins with these, so that a resumed run can be held against them."""
        self._entries: list[Entry | Callable[[], Inputs]] = []
        self.last_round: SamplingRound | None = None

    def begin(self, phase: str) -> None:
        self._entries.append(self._fingerprints.take(phase))

    def add(self, entry: SamplingRound | Update) -> None:
        self._entries.append(entry)
        if isinstance(entry, SamplingRound):
            self.last_round = entry

    def take(self, step: int | None = None) -> Callable[[Path], None]:
        """All since the last time. With `step`, it is to be written into that checkpoint, after its adapter."""
        entries, self._entries = [self.at_set_up, *self._entries], []

        def write(folder: Path) -> None:
            kept = [] if step is None else [SavedAdapter(step=step, tensors=tensor_digests(folder / ADAPTER_FILES[1]))]
            write_record(folder / RECORD_FILE, [*(one() if callable(one) else one for one in entries), *kept])

        return write

    def close(self) -> None:
        self._fingerprints.close()
