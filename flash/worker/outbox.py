"""Holds a worker's events until the control plane has them. Putting one in never waits, even in an outage."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from itertools import count
from typing import NamedTuple

from flash.client.worker import WorkerClient
from flash.common.json_depth import DEEPEST_JSON, is_deeper
from flash.common.redaction import masked
from flash.core.events import MOST_JSON_BYTES, Ended, Event, Judged, Log, OfTrial, Progress, ReportReply
from flash.core.verdict import Verdict
from flash.core.wording import counted

# The least between two reports, unless the first was full.
MIN_INTERVAL_SECONDS = 0.3
# Whatever pace is ordered: each report is a heartbeat, and the control plane takes a long silence for a lost worker.
MAX_INTERVAL_SECONDS = 60
EVENTS_PER_REPORT = 1000
BYTES_PER_REPORT = MOST_JSON_BYTES - 2048  # The rest is for the envelope and the commas.
MAX_VERDICT_DEPTH = DEEPEST_JSON - 16  # The rest is for the report around it.
# Beyond this, the oldest lines of output give way: the last ones tell why a trainer died.
MAX_OUTPUT_BYTES = 8 * 2**20
LINE_OVERHEAD = 200


class _Queued(NamedTuple):
    number: int
    json: bytes


class EventBatch(NamedTuple):
    """The events of one report, and the number of the first."""

    first: int
    events: list[bytes]


class Outbox:
    """Batches events into reports, with secrets masked. Of the progress events it keeps only the latest."""

    def __init__(self, client: WorkerClient) -> None:
        self.secrets: Collection[str] = ()
        self.orders = ReportReply(stop=False)
        """The control plane's latest."""
        self._client = client
        self._changed = threading.Condition()
        self._numbers = count()
        self._kept: deque[_Queued] = deque()
        self._output: deque[_Queued] = deque()
        self._progress: deque[_Queued] = deque(maxlen=1)
        self._output_bytes = self._dropped = 0
        self._has_ending = False
        self._phase: str | None = None
        self._has_new_phase = False
        self._latest = EventBatch(0, [])
        self._is_taken_back = False

    def put(self, event: Event) -> None:
        """Nothing counts after an ending."""
        json = _fitted(masked(event, self.secrets))
        with self._changed:
            if self._has_ending:
                return
            self._has_ending = isinstance(event, Ended)
            queued = _Queued(next(self._numbers), json)
            if isinstance(event, Progress):
                self._progress.append(queued)
                self._has_new_phase |= self._phase not in (None, event.phase)
                self._phase = event.phase
            elif isinstance(event, Log) and event.level == "output":
                self._output.append(queued)
                self._output_bytes += len(json) + LINE_OVERHEAD
                while self._output_bytes > MAX_OUTPUT_BYTES:
                    self._pop(self._output)
                    self._dropped += 1
            else:
                self._kept.append(queued)
            self._changed.notify()

    def deliver(self) -> None:
        """Until the ending is delivered. Raises if a report is refused, or an outage outlasts the client's patience."""
        while True:
            with self._changed:
                if self._is_taken_back:
                    return
                events = self._take().events
                is_behind = self._has_news()
                is_last = self._has_ending and not self._kept
            self.orders = self._client.report(events)  # It repeats these very events until they arrive.
            if is_last:
                return
            if not is_behind:
                self._wait()

    def take_back(self) -> list[EventBatch]:
        """The reports that are still to be sent; `deliver` sends no more. The first may have arrived already."""
        with self._changed:
            batches = [] if self._is_taken_back else [self._latest]
            self._is_taken_back = True
            while self._has_news():
                batches.append(self._take())
            return batches

    def _wait(self) -> None:
        began = time.monotonic()
        pace = min(self.orders.pace, MAX_INTERVAL_SECONDS)
        with self._changed:
            self._changed.wait_for(lambda: self._has_ending, MIN_INTERVAL_SECONDS)
            rest = pace - (time.monotonic() - began)
            self._changed.wait_for(lambda: self._has_news() or self._has_new_phase, rest)
            self._has_new_phase = False

    def _has_news(self) -> bool:
        return bool(self._kept or self._output)

    def _take(self) -> EventBatch:
        events = []
        if self._dropped:
            text = f"{counted(self._dropped, 'line')} of output dropped: the control plane could not take them in time"
            events.append(Log(level="warning", text=text).model_dump_json().encode())
        room = BYTES_PER_REPORT - sum(map(len, events))
        self._dropped = 0
        queues = self._kept, self._output, self._progress
        while len(events) < EVENTS_PER_REPORT and any(queues):
            oldest = min(filter(None, queues), key=lambda queue: queue[0].number)
            room -= len(oldest[0].json)
            if room < 0:
                break
            events.append(self._pop(oldest))
        self._latest = EventBatch(self._latest.first + len(self._latest.events), events)
        return self._latest

    def _pop(self, queue: deque[_Queued]) -> bytes:
        json = queue.popleft().json
        if queue is self._output:
            self._output_bytes -= len(json) + LINE_OVERHEAD
        return json


def _fitted(event: Event) -> bytes:
    """Its JSON, small enough for a report. Only a verdict can be too large, and cases.jsonl keeps its cases whole."""
    candidates = (one.model_dump_json().encode() for one in _ever_smaller(event))
    return next(json for json in candidates if len(json) <= BYTES_PER_REPORT)


def _ever_smaller(event: Event) -> Iterator[Event]:
    if isinstance(event, OfTrial):
        yield from (event.model_copy(update={"event": one}) for one in _ever_smaller(event.event))
        return
    if not isinstance(event, Judged) or not is_deeper(event.verdict.model_dump(), MAX_VERDICT_DEPTH):
        yield event
    if isinstance(event, Judged):
        count = len(event.verdict.suites)
        for halvings in range(count.bit_length() + 1):
            yield event.model_copy(update={"verdict": _without_examples(event.verdict, count >> halvings)})


def _without_examples(verdict: Verdict, most_suites: int) -> Verdict:
    # Those that the gate must see come first.
    suites = sorted(verdict.suites, key=lambda suite: suite.at_worst != "worse")[:most_suites]
    changes = {
        "examples": [],
        "suites": [_without_examples(suite, 0) for suite in suites],
        "best": verdict.best and _without_examples(verdict.best, most_suites),
    }
    return verdict.model_copy(update=changes)
