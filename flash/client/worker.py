"""The client that a worker's token opens. It reaches one attempt, and only while that attempt lasts."""

from flash.client.connection import Connection
from flash.core.events import Event, Orders, Report
from flash.core.wire import Assignment


class WorkerClient(Connection):
    artifacts = "/worker/artifacts"
    _sent = 0

    def assignment(self) -> Assignment:
        return Assignment(**self.call("GET", "/worker/assignment"))

    def report(self, events: list[Event]) -> Orders:
        body = Report(first=self._sent, events=events).model_dump(mode="json")
        orders = Orders(**self.call("POST", "/worker/reports", json=body))
        self._sent += len(events)
        return orders
