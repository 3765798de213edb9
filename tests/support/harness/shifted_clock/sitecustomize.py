"""On PYTHONPATH, it gives servers and workers a test's clock, and holds trainers at their start. See internet.py."""

import os
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ.get("TEST_CLOCK", ""))


def _ahead():
    return float((FOLDER / "ahead").readlink().name)


if "flash.worker" in sys.orig_argv:
    _monotonic = time.monotonic
    time.monotonic = lambda: _monotonic() + _ahead()
elif "flash.server" in sys.orig_argv:
    from datetime import datetime, timedelta

    from flash.server.db import columns

    class _Shifted(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(seconds=_ahead())

    columns.datetime = _Shifted
elif "flash.train" in sys.orig_argv:
    (FOLDER / f"trainer-{os.getpid()}").touch()
    while (FOLDER / "hold").exists():
        time.sleep(0.1)
