"""Frees the artifact store of old checkpoints, of files that nothing refers to, and of uploads that were cut off."""

from flash.server.artifacts import references
from flash.server.control_plane import ControlPlane
from flash.server.periodic import IntervalTimer
from flash.server.runs import retention

EVERY_SECONDS = 2
DRAFTS_EVERY_SECONDS = 3600
AT_ONCE = 100


class GarbageCollector:
    """Deletes a batch at each step."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._files = IntervalTimer(plane.clock)
        self._drafts = IntervalTimer(plane.clock)

    def step(self) -> None:
        if self._files.has_passed(EVERY_SECONDS):
            done = retention.prune(self._plane, AT_ONCE) + references.collect(self._plane, AT_ONCE)
            if done < AT_ONCE:  # Otherwise there may be more, and the next turn goes on.
                self._files.restart()
        if self._drafts.has_passed(DRAFTS_EVERY_SECONDS):
            self._drafts.restart()
            self._plane.artifacts.clear_drafts(self._plane.clock() - references.WRITING_LASTS)
            retention.finish_deletions(self._plane)
