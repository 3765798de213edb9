"""A run's events, as server-sent events. Any replica can take a stream up from its cursor."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Annotated

import anyio
from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from flash.core.accounts import Scope
from flash.core.errors import FlashError, TooFastError
from flash.core.states import is_settled
from flash.core.wire import RunEvent
from flash.server.api.auth import KeyAuth, Reader, ThePlane, authenticated_router, token_of
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import LogRow
from flash.server.runs.history import view_event
from flash.server.runs.views import find_run

POLL_SECONDS = 0.25
# Proxies close a silent stream. The key is checked again as often, since it may have been revoked.
KEEP_ALIVE_SECONDS = 10
BATCH = 500
# For each organisation, at each replica. Each asks the database four times a second.
MOST_STREAMS = 100

_STREAM = {
    "description": "Each `data:` line is a JSON object with `cursor`, `time`, `kind` and `data`.",
    "content": {"text/event-stream": {}},
}

router = authenticated_router("/runs")


@router.get("/{run_id}/events", response_class=Response, responses={200: _STREAM})
def stream_events(
    plane: ThePlane,
    caller: Reader,
    request: Request,
    run_id: str,
    cursor: Annotated[int, Query(ge=0, lt=2**63, description="That of the last event that was read.")] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**63, description="In place of `cursor`.")] = None,
    follow: Annotated[bool, Query(description="Whether to wait for more, until the run is over.")] = True,
) -> Response:
    """A run's events, the last of which is `end`. A stream that closes without it is to be opened again."""
    org = caller.org
    streams: Counter[str] = request.app.state.streams
    if follow and streams[org] >= MOST_STREAMS:
        raise TooFastError(f"`{org}` is at its limit of {MOST_STREAMS} open streams; close one, or use follow=false")
    start = cursor if last_event_id is None else last_event_id
    first = _after(plane, org, run_id, start)  # An unknown run is an error, not an empty stream.

    async def stream(events: list[RunEvent], cursor: int) -> AsyncIterator[str]:
        checked_at = time.monotonic()
        while True:
            if events:
                yield "".join(map(_encode, events))
                cursor = events[-1].cursor
            if (events and events[-1].kind == "end") or plane.stopping.is_set() or (len(events) < BATCH and not follow):
                return
            await anyio.sleep(0 if len(events) == BATCH else POLL_SECONDS)
            try:
                if time.monotonic() - checked_at > KEEP_ALIVE_SECONDS:
                    await anyio.to_thread.run_sync(KeyAuth(Scope.READ).admit, plane, token_of(request))
                    checked_at = time.monotonic()
                    yield ": waiting\n\n"
                events = await anyio.to_thread.run_sync(_after, plane, org, run_id, cursor)
            except (FlashError, SQLAlchemyError):
                return  # Whoever opens it again is told why.

    async def counted() -> AsyncIterator[str]:
        streams[org] += 1
        try:
            async for text in stream(first, start):
                yield text
        finally:
            streams[org] -= 1

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(counted(), headers=headers, media_type="text/event-stream")


def _encode(event: RunEvent) -> str:
    # Not by fastapi.sse, which also breaks a line at U+2028 and U+0085, and so a log's JSON in the middle of a string.
    return f"id: {event.cursor}\nevent: {event.kind}\ndata: {event.model_dump_json()}\n\n"


def _after(plane: ControlPlane, org: str, run_id: str, cursor: int) -> list[RunEvent]:
    later = select(LogRow).where(LogRow.run_id == run_id, LogRow.id > cursor).order_by(LogRow.id).limit(BATCH)
    with plane.reads.begin() as session:
        run = find_run(session, org, run_id)
        events = [view_event(row) for row in session.scalars(later)]
        may_be_over = len(events) < BATCH and run.state.ended  # Only then are its attempts worth a query.
        if may_be_over and is_settled(run.state, (one.state for one in run.attempts)):
            data = {"state": run.state, "reason": run.reason, "message": run.message}
            last = events[-1].cursor if events else cursor
            events.append(RunEvent(cursor=last, time=run.ended_at or plane.clock(), kind="end", data=data))
        return events
