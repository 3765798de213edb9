"""Retries whose waits take no time."""

import threading
import time

from flash.common import retries


class SkippedWaits:
    """Records them. A thread that an earlier test has left retrying keeps real time, or it would use up this one's."""

    def __init__(self, monkeypatch):
        self.waits = []
        self._strays = set(threading.enumerate()) - {threading.current_thread()}
        monkeypatch.setattr(retries, "time", self)

    def sleep(self, seconds):
        if threading.current_thread() in self._strays:
            time.sleep(seconds)
        else:
            self.waits.append(seconds)

    def monotonic(self):
        return time.monotonic() if threading.current_thread() in self._strays else sum(self.waits)
