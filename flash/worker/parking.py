"""A rented machine whose work is done while the control plane is away stops itself, and hands over at its next start.

What the control plane lacks is kept in a folder that outlasts the stop: whole reports, and files by their digests.
"""

import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from flash.client.worker import WorkerClient, report_body
from flash.common.workspace import Workspace
from flash.core.events import PARKING_SECONDS, Ended, Event, Log, OfTrial, Saved, unwrapped
from flash.core.states import Reason
from flash.core.wire import OPTIMIZER_FILE
from flash.worker.outbox import EventBatch
from flash.worker.uploads import WithFiles, folder_of

# Left free for the reports, which are written after the files.
SPARE_BYTES = 64 * 2**20
_TOKEN = "token"
_MOVING = "moving"
_FILES = "files"
_BEFORE_FILES = "reports"
_AFTER_FILES = "last-reports"


@dataclass
class _Part:
    event: WithFiles
    folder: Path
    is_superseded: bool = False
    is_dispensable: bool = False
    """The run can be done without it: it is neither the latest checkpoint nor the best."""
    is_asked_for: bool = False
    """The spec names its step."""


class ParkedWork:
    """What a stopped machine keeps for the control plane."""

    def __init__(self, kept_folder: Path) -> None:
        self._folder = kept_folder / "parked"  # The bootstrap looks for it too, and reads its token.
        self._draft = kept_folder / "draft"

    def exists(self) -> bool:
        return self._folder.exists()

    def token(self) -> str:
        """That of its attempt. A warm machine was launched with an earlier one's."""
        return (self._folder / _TOKEN).read_text()

    def keep_files(self, workspace: Workspace, events: Sequence[Event], asked_steps: Collection[int]) -> list[Event]:
        """Returns the events to report for them. What matters most goes first, as room and time may run out."""
        (self._draft / _FILES).mkdir(parents=True)
        parts = _parts_of(workspace, events, asked_steps)
        for part in parts.values():
            if part.is_superseded:
                (part.folder / OPTIMIZER_FILE).unlink(missing_ok=True)
        deadline = time.monotonic() + PARKING_SECONDS / 2
        kept = list(events)
        ends = len(kept)
        ending = []
        for index, part in sorted(parts.items(), key=_most_needed_first):
            has_time = not part.is_dispensable or time.monotonic() < deadline
            if has_time and self._move(part):
                kept[index] = _like(events[index], part.event)
                continue
            text = f"{part.folder.name} could not be put on the disk that a stopped machine keeps"
            kept[index] = _like(events[index], Log(level="warning", text=text))
            if not part.is_dispensable:
                ending = [Ended(reason=Reason.UPLOAD_FAILED, message=text)]
            if not part.is_superseded:  # What follows may rest on it.
                ends = index + 1
        return [*kept[:ends], *ending]

    def seal(
        self, token: str, before_files: Sequence[EventBatch], after_files: Sequence[EventBatch], unheard_seconds: float
    ) -> None:
        """Adds the reports. Only then is there anything to hand over."""
        for name, batches in {_BEFORE_FILES: before_files, _AFTER_FILES: after_files}.items():
            (self._draft / name).mkdir()
            for number, batch in enumerate(batches):
                body = report_body(batch.first, batch.events, parked_after=unheard_seconds)
                (self._draft / name / f"{number:09}").write_bytes(body)
        (self._draft / _TOKEN).write_text(token)
        self._draft.rename(self._folder)

    def hand_over(self, client: WorkerClient) -> None:
        """Each part is deleted once it has arrived, so a hand-over that is cut off goes on at the next start."""
        for name in (_BEFORE_FILES, _FILES, _AFTER_FILES):
            for file in sorted((self._folder / name).iterdir()):
                if name == _FILES:
                    client.upload(file, file.name)
                else:
                    client.send_report(file.read_bytes())
                file.unlink()
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._folder)

    def _move(self, part: _Part) -> bool:
        """Whether there was room."""
        try:
            size = sum((part.folder / name).stat().st_size for name in part.event.files)
            is_copied = part.folder.stat().st_dev != self._draft.stat().st_dev
            if is_copied and size + SPARE_BYTES > shutil.disk_usage(self._draft).free:
                return False
            for name, digest in part.event.files.items():
                shutil.move(part.folder / name, self._draft / _MOVING)
                (self._draft / _MOVING).replace(self._draft / _FILES / digest)
        except OSError:
            return False
        return True


def _parts_of(workspace: Workspace, events: Sequence[Event], asked_steps: Collection[int]) -> dict[int, _Part]:
    """By their places among the events."""
    parts = {}
    has_later: set[str | None] = set()
    has_later_best: set[str | None] = set()
    for index in reversed(range(len(events))):
        trial, event = unwrapped(events[index])
        if not isinstance(event, WithFiles):
            continue
        part = parts[index] = _Part(event, folder_of(workspace, trial, event))
        if isinstance(event, Saved):
            if trial in has_later:
                # The control plane keeps only the optimizer state of a run's latest checkpoint.
                files = {name: digest for name, digest in event.files.items() if name != OPTIMIZER_FILE}
                part.event = event.model_copy(update={"files": files})
                part.is_superseded = True
                part.is_dispensable = not event.best or trial in has_later_best
                part.is_asked_for = part.is_dispensable and event.step in asked_steps
            has_later.add(trial)
            if event.best:
                has_later_best.add(trial)
    return parts


def _most_needed_first(item: tuple[int, _Part]) -> tuple[bool, bool, int]:
    index, part = item
    return part.is_dispensable, not part.is_asked_for, -index


def _like(told: Event, event: Event) -> Event:
    """The event, for the same trial as `told`."""
    return told.model_copy(update={"event": event}) if isinstance(told, OfTrial) else event
