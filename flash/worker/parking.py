"""A rented machine whose work is done while the control plane is away stops itself, and hands over at its next start.

What the control plane lacks is kept in a folder that outlasts the stop: whole reports, and files by their digests.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from flash.client.worker import WorkerClient, report_body
from flash.common.workspace import Workspace
from flash.core.events import Ended, Event, Log, OfTrial, Saved, unwrapped
from flash.core.states import Reason
from flash.core.wire import OPTIMIZER_FILE
from flash.worker.outbox import Batch
from flash.worker.uploads import WithFiles, folder_of

# Left free for the reports, which are written after the files.
SPARE_BYTES = 64 * 2**20
_TOKEN = "token"
_FILES = "files"
_BEFORE_FILES = "reports"
_AFTER_FILES = "last-reports"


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

    def keep_files(self, workspace: Workspace, events: Sequence[Event]) -> list[Event]:
        """Returns the events to report for them. The latest go first, so a small disk costs only early checkpoints."""
        (self._draft / _FILES).mkdir(parents=True)
        kept: list[Event] = []
        has_later_checkpoint: set[str | None] = set()
        for told in reversed(events):
            trial, event = unwrapped(told)
            is_superseded = isinstance(event, Saved) and trial in has_later_checkpoint
            if isinstance(event, Saved):
                has_later_checkpoint.add(trial)
                event = _without_optimizer_state(event) if is_superseded else event
            if isinstance(event, WithFiles) and not self._move(folder := folder_of(workspace, trial, event), event):
                text = f"{folder.name} did not fit on the disk that a stopped machine keeps"
                event = Log(level="warning", text=text)
                if not is_superseded:
                    kept.append(Ended(reason=Reason.UPLOAD_FAILED, message=text))
            kept.append(told.model_copy(update={"event": event}) if isinstance(told, OfTrial) else event)
        return kept[::-1]

    def seal(
        self, token: str, before_files: Sequence[Batch], after_files: Sequence[Batch], unheard_seconds: float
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

    def _move(self, folder: Path, event: WithFiles) -> bool:
        """Whether there was room."""
        size = sum((folder / name).stat().st_size for name in event.files)
        if size + SPARE_BYTES > shutil.disk_usage(self._draft).free:
            return False
        for name, digest in event.files.items():
            shutil.move(folder / name, self._draft / _FILES / digest)
        return True


def _without_optimizer_state(saved: Saved) -> Saved:
    """The control plane keeps only that of a run's latest checkpoint."""
    return saved.model_copy(
        update={"files": {name: one for name, one in saved.files.items() if name != OPTIMIZER_FILE}}
    )
