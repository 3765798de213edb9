"""Frees the artifact store of old checkpoints, of files that nothing holds, and of uploads that were cut off."""

from flash.server.artifacts import references
from flash.server.control_plane import ControlPlane
from flash.server.runs import retention
from flash.server.scheduler.pacing import Pace

EVERY_SECONDS = 2
DRAFTS_EVERY_SECONDS = 3600
AT_ONCE = 100


class GarbageCollector:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane, self._files, self._drafts = plane, Pace(plane.clock), Pace(plane.clock)

    def step(self) -> None:
        if self._files.allows(EVERY_SECONDS):
            done = retention.prune(self._plane, AT_ONCE) + references.collect(self._plane, AT_ONCE)
            if done < AT_ONCE:  # Otherwise there may be more, and the next turn goes on.
                self._files.succeeded()
        if self._drafts.allows(DRAFTS_EVERY_SECONDS):
            self._drafts.succeeded()
            self._plane.artifacts.clear_drafts(self._plane.clock() - references.WRITING_LASTS)
            retention.finish_deletions(self._plane)
