"""Keeps one organisation's slow requests from taking the threads that all requests share."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

# Of one route, for each organisation or each run's worker, at each replica. Further requests wait their turn.
AT_ONCE = 8

T = TypeVar("T")


def with_concurrency_limit(route: Callable[..., T]) -> Callable[..., Awaitable[T]]:
    """For a route with a `caller` or a `worker` that lasts as long as its sender, or its input, makes it."""

    of_this_loop = RunVar[WeakValueDictionary[str, CapacityLimiter]]("lanes")

    @wraps(route)
    async def queued(**arguments: Any) -> T:
        if (lanes := of_this_loop.get(None)) is None:
            of_this_loop.set(lanes := WeakValueDictionary())
        owner = arguments["worker"].run if "worker" in arguments else arguments["caller"].org
        lane = lanes.setdefault(owner, CapacityLimiter(AT_ONCE))
        return await to_thread.run_sync(partial(route, **arguments), limiter=lane)

    return queued
