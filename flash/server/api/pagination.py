"""Lists, a page at a time. The body is a bare list, and headers lead to the next page."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, Field, TypeAdapter
from pydantic_core import to_json
from sqlalchemy import Row, Select, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session

from flash.core.errors import InputError
from flash.server.api.auth import ThePlane
from flash.server.db.columns import UtcTime

LARGEST_PAGE = 1000
BATCH = 100

PAGED: dict[int | str, dict[str, Any]] = {
    200: {
        "headers": {
            "X-Next-Cursor": {"schema": {"type": "string"}, "description": "Where a page follows: its `cursor`."},
            "Link": {"schema": {"type": "string"}, "description": 'Where a page follows: its URL, as `rel="next"`.'},
        }
    }
}
_Time = Annotated[datetime, AfterValidator(lambda time: time.astimezone(UTC))]
_Number = Annotated[int, Field(ge=0, lt=2**31)]


@dataclass
class Pager:
    """Answers a request for a list with keyset pagination."""

    plane: ThePlane
    request: Request
    limit: int | None
    cursor: str | None

    def answer(
        self,
        query: Select[Any],
        order: Sequence[InstrumentedAttribute[Any]],
        view: Callable[[Session, Any], object],
        newest_first: bool = False,
    ) -> Response:
        """For a query of one table's rows, each of which is shown by `view`."""

        def view_page(session: Session, rows: Sequence[Row[Any]]) -> list[object]:
            return [view(session, row[0]) for row in rows]

        return self.answer_columns(query.add_columns(*order), order, view_page, newest_first)

    def answer_columns(
        self,
        query: Select[Any],
        order: Sequence[InstrumentedAttribute[Any]],
        view_page: Callable[[Session, Sequence[Row[Any]]], Sequence[object]],
        newest_first: bool = False,
    ) -> Response:
        """The columns of `order` must be selected, and together unique. Without a limit, all pages make one list."""
        query = query.order_by(*(column.desc() if newest_first else column for column in order))

        def fetch(after: tuple[Any, ...] | None, limit: int) -> tuple[bytes, tuple[Any, ...] | None]:
            rest = query.where(tuple_(*order) < after if newest_first else tuple_(*order) > after) if after else query
            with self.plane.reads.begin() as session:
                rows = session.execute(rest.limit(limit + 1)).all()
                last = tuple(getattr(rows[limit - 1], column.key) for column in order) if rows[limit:] else None
                return to_json(view_page(session, rows[:limit]), inf_nan_mode="null"), last

        def stream(page: bytes, last: tuple[Any, ...] | None) -> Iterator[bytes]:
            yield page[:-1]
            while last:
                page, last = fetch(last, BATCH)
                yield b"," + page[1:-1] if page != b"[]" else b""
            yield b"]"

        page, last = fetch(self._after(order), self.limit or BATCH)
        if last and not self.limit:
            return StreamingResponse(stream(page, last), media_type="application/json")
        return Response(page, media_type="application/json", headers=self._next_page_headers(last) if last else None)

    def _after(self, order: Sequence[InstrumentedAttribute[Any]]) -> tuple[Any, ...] | None:
        if not self.cursor:
            return None
        kinds = [_Time if isinstance(one.type, UtcTime) else _Number if one.key == "step" else str for one in order]
        try:
            return TypeAdapter(tuple[*kinds]).validate_json(base64.urlsafe_b64decode(f"{self.cursor}=="))  # type: ignore[valid-type]
        except (ValueError, OverflowError):
            raise InputError("cursor: this list did not give it; use the last page's X-Next-Cursor header") from None

    def _next_page_headers(self, last: tuple[Any, ...]) -> dict[str, str]:
        cursor = base64.urlsafe_b64encode(to_json(last)).decode().rstrip("=")
        query = self.request.url.include_query_params(cursor=cursor).query
        # Relative, so that it holds behind any proxy.
        return {"X-Next-Cursor": cursor, "Link": f'<?{query}>; rel="next"'}


async def _pager(
    plane: ThePlane,
    request: Request,
    limit: Annotated[int | None, Query(ge=1, le=LARGEST_PAGE, description="Without it, the whole list.")] = None,
    cursor: Annotated[str | None, Query(max_length=2000, description="From `X-Next-Cursor`.")] = None,
) -> Pager:
    return Pager(plane, request, limit, cursor)


ThePage = Annotated[Pager, Depends(_pager)]
