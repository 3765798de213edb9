"""What a stopped machine keeps, and how it is handed over."""

import errno
import json

import pytest

from flash.common.workspace import Workspace
from flash.core.alerts import Best
from flash.core.errors import FlashError
from flash.core.events import Ended, Log, Saved
from flash.core.states import Reason
from flash.core.wire import OPTIMIZER_FILE
from flash.train.checkpoints.saver import manifest
from flash.worker import parking
from flash.worker.outbox import Outbox
from flash.worker.parking import ParkedWork


class Plane:
    """Counts each event once, as the server does, and loses its answers to the calls in `loses`."""

    def __init__(self, loses=()):
        self.events = []
        self.files = {}
        self._answers = (number not in loses for number in range(100))

    def upload(self, file, digest):
        self.files[digest] = file.read_text()
        self._answer()

    def send_report(self, body):
        report = json.loads(body)
        assert report["first"] <= len(self.events) <= report["first"] + len(report["events"])
        self.events += report["events"][len(self.events) - report["first"] :]
        assert all(set(one.get("files", {}).values()) <= self.files.keys() for one in self.events)
        self._answer()

    def _answer(self):
        if not next(self._answers):
            raise FlashError("the server is away")


def parked(folder, steps=2, best=None, asked=()):
    workspace = Workspace(folder / "attempt")
    saved = []
    for step in range(1, steps + 1):
        workspace.checkpoint(step).mkdir(parents=True)
        (workspace.checkpoint(step) / "adapter").write_text(f"adapter {step}")
        (workspace.checkpoint(step) / OPTIMIZER_FILE).write_text(f"optimizer {step}")
        saved.append(Saved(step=step, final=step == steps, files=manifest(workspace.checkpoint(step))))
        saved[-1].best = Best.model_construct(step=step, name="exact", score=1, cases=9) if step == best else None
    outbox = Outbox(None)
    for number in range(1500):
        outbox.put(Log(text=str(number)))
    work = ParkedWork(folder / "kept")
    backlog = outbox.take_back()
    for event in (*work.keep_files(workspace, saved, asked), Ended(reason=Reason.COMPLETED)):
        outbox.put(event)
    assert not work.exists()
    work.seal("token", backlog, outbox.take_back(), 700)
    return work


@pytest.mark.parametrize("lost", range(7))
def test_a_hand_over_that_is_cut_off_anywhere_goes_on_and_tells_each_thing_once(tmp_path, lost):
    work = parked(tmp_path)
    plane = Plane(loses={lost})
    with pytest.raises(FlashError):
        work.hand_over(plane)
    ParkedWork(tmp_path / "kept").hand_over(plane)
    told = [one.get("text") or one.get("step") or one["reason"] for one in plane.events]
    assert told == [*map(str, range(1500)), 1, 2, "completed"] and not work.exists()
    assert sorted(plane.files.values()) == ["adapter 1", "adapter 2", "optimizer 2"]


@pytest.mark.parametrize(
    ("fits", "asked", "steps", "reason"),
    [
        (3, [], [1, 3, 4], "completed"),
        (3, [2], [1, 2, 4], "completed"),
        (2, [2], [1, 4], "completed"),
        (1, [], [4], "upload_failed"),
    ],
)
def test_a_small_disk_costs_early_checkpoints_and_no_run_is_done_without_its_last_and_best(
    tmp_path, monkeypatch, fits, asked, steps, reason
):
    def move(file, to):
        folders.add(file.parent)
        if len(folders) > fits:
            raise OSError(errno.ENOSPC, "No space left on device")
        file.rename(to)

    folders = set()
    monkeypatch.setattr(parking.shutil, "move", move)
    plane = Plane()
    parked(tmp_path, steps=4, best=1, asked=asked).hand_over(plane)
    assert [one["step"] for one in plane.events if one["kind"] == "saved"] == steps
    assert plane.events[-1]["reason"] == reason
    assert any("could not be put on the disk" in one.get("text", "") for one in plane.events)
