"""The client that a worker's token opens. It reaches one attempt, and only while that attempt lasts."""

from collections.abc import Sequence

from flash.client.connection import Connection
from flash.core.events import Event, Orders
from flash.core.wire import Assignment


class WorkerClient(Connection):
    artifacts = "/worker/artifacts"
    _sent = 0

    def assignment(self) -> Assignment:
        return Assignment(**self.call("GET", "/worker/assignment"))

    def report(self, events: Sequence[Event | bytes]) -> Orders:
        """An event may be given as its JSON, by a caller that has had to measure it."""
        parts = (one if isinstance(one, bytes) else one.model_dump_json().encode() for one in events)
        body = b'{"first":%d,"events":[%b]}' % (self._sent, b",".join(parts))
        answer = self.call("POST", "/worker/reports", content=body, headers={"Content-Type": "application/json"})
        self._sent += len(events)
        return Orders(**answer)
