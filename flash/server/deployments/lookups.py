"""Lets requests to models that arrive together share their queries. For the loop alone."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from anyio import to_thread

from flash.server.control_plane import ControlPlane

T = TypeVar("T")


class Lookups:
    """A request joins only a query that has not begun, so a revoked key or a moved name still acts at once."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._running: dict[tuple[Any, ...], asyncio.Task[Any]] = {}
        self._next: dict[tuple[Any, ...], asyncio.Task[Any]] = {}

    async def find(self, query: Callable[..., T], *arguments: str) -> T:
        """`query(server, *arguments)`, in a thread."""
        if (key := (query, *arguments)) not in self._next:
            self._next[key] = asyncio.create_task(self._run(key))
        return await asyncio.shield(self._next[key])  # One caller's hanging up must not cost the others.

    async def _run(self, key: tuple[Any, ...]) -> Any:
        if earlier := self._running.get(key):
            await asyncio.wait([earlier])
        self._running[key] = self._next.pop(key)
        try:
            return await to_thread.run_sync(key[0], self._plane, *key[1:])
        finally:
            del self._running[key]
