"""Imports a user's code, calls it (it may be `async` or tied to the main thread), and describes how it failed."""

import asyncio
import dis
import importlib.util
import inspect
import os
import re
import signal
import site
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from flash.core.errors import InputError, did_you_mean
from flash.envs.conventions import OWN_PARAMETERS

needs_main_thread = threading.Event()

_OURS = str(Path(__file__).parent)
_CREATING = threading.Lock()

_NEVER_FORWARDED = ("records", "contract_text")


def import_file(path: Path) -> ModuleType:
    """Import a file as a top-level module, once."""
    module = sys.modules.get(path.stem)
    if module and getattr(module, "__file__", None) == str(path):
        return module
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    assert module_spec and module_spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def find_factory(entry: Path) -> Callable[..., Any]:
    """The entry file's `load_environment`, or a stand-in where it has only `reward_funcs`."""
    for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        site.addsitedir(folder)  # Some installed libraries work through .pth files.
    sys.path.insert(0, str(entry.parent))
    module = import_file(entry)
    if callable(getattr(module, "load_environment", None)):
        return module.load_environment
    if hasattr(module, "reward_funcs"):
        return lambda: module
    raise InputError(f"{entry.name} must define load_environment(), which returns the environment")


def build(factory: Callable[..., Any], name: str, params: dict[str, Any], offered: dict[str, str]) -> Any:
    """Call the factory with the spec's parameters, and with those of the paths `offered` that it takes."""
    declared, takes_any = parameters_of(factory)
    for key in params:
        if key not in (*declared, *OWN_PARAMETERS) and not takes_any:
            hint = did_you_mean(key, declared)
            raise InputError(f"environment.params.{key}: load_environment() in {name} has no such parameter{hint}")
    given = {key: value for key, value in (params | offered).items() if key not in _NEVER_FORWARDED}
    given = {key: value for key, value in given.items() if key in declared or takes_any}
    try:
        return call(factory, **given)
    except TypeError as error:
        # A factory that hands on its **kwargs may not expect what Flash adds to them.
        added = [key for key in OWN_PARAMETERS if key in given and key not in declared]
        if not any(f"unexpected keyword argument '{key}'" in str(error) for key in added):
            raise
        return call(factory, **{key: value for key, value in given.items() if key not in added})


def parameters_of(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names that a function takes, and whether it takes any other too."""
    parameters = inspect.signature(function).parameters.values()
    named = [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return named, any(one.kind is one.VAR_KEYWORD for one in parameters)


def unread_parameters(factory: Callable[..., Any], params: dict[str, Any], root: Path) -> list[str]:
    """The parameters that the factory never looks at, or that go into **kwargs and are named nowhere in the code."""
    code = getattr(inspect.unwrap(factory), "__code__", None)
    if code is None or "locals" in code.co_names:
        return []
    read = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:  # Newer Pythons load two names in one instruction.
            read.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    parameters = inspect.signature(factory).parameters
    rest = next((one.name for one in parameters.values() if one.kind is one.VAR_KEYWORD), None)

    def is_read(key: str) -> bool:
        if key in parameters:
            return key in read
        word = re.compile(rf"(?<!\w){re.escape(key)}(?!\w)")
        return rest in read and any(word.search(file.read_text(errors="replace")) for file in root.rglob("*.py"))

    return [key for key in params if key not in OWN_PARAMETERS and not is_read(key)]


def defines(environment: Any, method: str) -> bool:
    """Whether the user wrote this method, rather than inheriting it from an SDK."""
    found = getattr(environment, method, None)
    return callable(found) and not str(getattr(found, "__module__", "")).startswith(("flash.", "freesolo."))


def is_freesolo(environment: Any) -> bool:
    """Whether its class comes from the Freesolo SDK."""
    return any(kind.__module__.startswith("freesolo.") for kind in type(environment).__mro__)


def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a user's function, and wait for its result if it is `async`."""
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
    """Remember an error which shows that the user's code is tied to the main thread."""
    if "same thread" in str(error):  # As sqlite3 puts it.
        needs_main_thread.set()


def watch_for_signals() -> None:
    """Notice a reward that sets an alarm. That fails in a thread, and many rewards then quietly return 0."""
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
