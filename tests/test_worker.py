"""The worker's watch over a trainer that misbehaves."""

import threading
from types import SimpleNamespace

from flash.core.events import Orders
from flash.core.workspace import Workspace
from flash.worker import attempt


def test_a_trainer_that_outlives_its_kill_does_not_keep_the_attempt_open(tmp_path, monkeypatch):
    """As when it is stuck in the driver, or a process that it forked holds its pipe."""
    events, test_is_over = [], threading.Event()
    trainer = SimpleNamespace(is_over=test_is_over.is_set, kill=lambda: None)
    client = SimpleNamespace(report=lambda sent: events.extend(sent) or Orders(stop=False))
    monkeypatch.setattr(attempt, "TrainerProcess", lambda *_: trainer)
    monkeypatch.setattr(attempt, "KILL_SECONDS", 0)
    monkeypatch.setattr(attempt.Attempt, "_download", lambda _: None)
    worker = threading.Thread(target=attempt.Attempt(client, Workspace(tmp_path), stall_seconds=0).run)
    worker.start()
    worker.join(10)
    reasons = [event.reason for event in events]
    test_is_over.set()
    worker.join()
    assert reasons == ["stalled"]
