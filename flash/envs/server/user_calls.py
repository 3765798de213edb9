"""Calls a user's function, which may be `async` or tied to the main thread, and describes how it failed."""

import asyncio
import inspect
import signal
import threading
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from flash.core.errors import InputError

needs_main_thread = threading.Event()

_OURS = str(Path(__file__).parent)
_CREATING = threading.Lock()


def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = function(*arguments, **keywords)
    if not inspect.iscoroutine(result):
        return result
    if needs_main_thread.is_set() and threading.current_thread() is threading.main_thread():
        return _main_runner().run(result)
    with _CREATING:
        loop = _shared_loop()
    return asyncio.run_coroutine_threadsafe(_without_exit(result), loop).result()


def after_the_loop(function: Callable[[], None]) -> None:
    """Call it once the loop of the async methods is free, so that a blocked loop shows as a frozen process."""
    if _shared_loop.cache_info().currsize:
        _shared_loop().call_soon_threadsafe(function)
    else:
        function()


def describe(error: BaseException) -> str:
    """The user's part of the traceback, with paths as they are in the user's folder."""
    note_thread_trouble(error)
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if not frame.filename.startswith((_OURS, "<")) and "/concurrent/futures/" not in frame.filename
    ]
    text = str(error) if isinstance(error, InputError) else "".join(summary.format())
    if isinstance(error, ModuleNotFoundError):
        text += "If it is a library, list it under [environment] as pip = [...]"
    elif isinstance(error, KeyError) and summary.stack and "environ" in (summary.stack[-1].line or ""):
        text += f"An environment gets only the variables that [environment] lists, as in secrets = [{error}]"
    return text.replace(f"{Path.cwd()}/", "").rstrip().encode(errors="replace").decode()


def note_thread_trouble(error: BaseException) -> None:
    if "same thread" in str(error):  # As sqlite3 puts it.
        needs_main_thread.set()


def watch_for_signals() -> None:
    """Rewards often time themselves with an alarm. That fails in a thread, and many then quietly return 0."""
    install = signal.signal

    def watched(*arguments: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            needs_main_thread.set()
        return install(*arguments)

    signal.signal = watched  # type: ignore[assignment]


async def _without_exit(coroutine: Any) -> Any:
    try:
        return await coroutine
    except SystemExit as error:  # It would stop the loop for every other call.
        raise RuntimeError("sys.exit() was called") from error


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a user's client is bound to the loop in which it was first used."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@cache
def _main_runner() -> asyncio.Runner:
    return asyncio.Runner()
