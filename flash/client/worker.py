"""The client that a worker's token opens. It reaches one attempt, and only while that attempt lasts."""

import json
from collections.abc import Sequence
from pathlib import Path

from flash.client.connection import Connection
from flash.client.responses import checked
from flash.core.deployments import DesiredAdapters, ServingHeartbeat
from flash.core.events import Event, ReportReply
from flash.core.gang import CheckIn, GangState
from flash.core.wire import Assignment, NextAttempt


def report_body(first: int, events: Sequence[Event | bytes], **fields: object) -> bytes:
    """A Report's JSON. An event may be given as its own, by a caller that has had to measure it."""
    parts = (one if isinstance(one, bytes) else one.model_dump_json().encode() for one in events)
    head = json.dumps({"first": first, **fields}).encode()
    return b'%b,"events":[%b]}' % (head.removesuffix(b"}"), b",".join(parts))


class WorkerClient(Connection):
    """One method for each route under /worker."""

    artifacts = "/worker/artifacts"
    _sent = 0

    def assignment(self) -> Assignment:
        return Assignment(**self.call("GET", "/worker/assignment"))

    def report(self, events: Sequence[Event | bytes], wants_limits: bool = False) -> ReportReply:
        reply = self.send_report(report_body(self._sent, events, wants_limits=wants_limits))
        self._sent += len(events)
        return reply

    def send_report(self, body: bytes) -> ReportReply:
        headers = {"Content-Type": "application/json"}
        return ReportReply(**self.call("POST", "/worker/reports", content=body, headers=headers))

    def send_heartbeat(self, stock: ServingHeartbeat) -> DesiredAdapters:
        return DesiredAdapters(**self.call("POST", "/worker/stock", json=stock.model_dump()))

    def check_in(self, check_in: CheckIn) -> GangState:
        return GangState(**self.call("POST", "/worker/gang", json=check_in.model_dump(mode="json")))

    def next_attempt(self) -> NextAttempt:
        return NextAttempt(**self.call("POST", "/worker/polls"))

    def download_cache(self, versions: str, file: Path) -> bool:
        """Whether there is one. Like its upload it is tried once, since a run can do without."""
        with self._http.stream("GET", f"/worker/caches/{versions}") as response, file.open("wb") as out:
            if response.status_code in (204, 404):  # It has none, or has just dropped it.
                return False
            out.writelines(checked(response).iter_bytes())
        return True

    def upload_cache(self, versions: str, file: Path, digest: str) -> None:
        with file.open("rb") as content:
            checked(self._http.put(f"/worker/caches/{versions}/{digest}", content=content))
