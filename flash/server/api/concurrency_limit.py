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
    """Limits a slow route, which has a `caller` or a `worker`, to AT_ONCE threads for each of those."""
    of_this_loop = RunVar[WeakValueDictionary[str, CapacityLimiter]]("limiters")

    @wraps(route)
    async def queued(**arguments: Any) -> T:
        limiters = of_this_loop.get(None)
        if limiters is None:
            limiters = WeakValueDictionary()
            of_this_loop.set(limiters)
        owner = arguments["worker"].run if "worker" in arguments else arguments["caller"].org
        limiter = limiters.setdefault(owner, CapacityLimiter(AT_ONCE))
        return await to_thread.run_sync(partial(route, **arguments), limiter=limiter)

    return queued
