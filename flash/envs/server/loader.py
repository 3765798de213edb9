"""Imports an `environment.py` and calls its factory."""

import dis
import importlib.util
import inspect
import os
import re
import site
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from flash.core.errors import InputError, did_you_mean
from flash.data.conventions import OWN_PARAMETERS
from flash.envs.server.user_calls import call

_NEVER_FORWARDED = ("records", "contract_text")


def import_file(path: Path) -> ModuleType:
    if (module := sys.modules.get(path.stem)) and getattr(module, "__file__", None) == str(path):
        return module
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    assert module_spec and module_spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def find_factory(entry: Path) -> Callable[..., Any]:
    for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        site.addsitedir(folder)  # Some installed libraries work through .pth files.
    sys.path.insert(0, str(entry.parent))
    module = import_file(entry)
    if callable(factory := getattr(module, "load_environment", None)):
        return factory
    if hasattr(module, "reward_funcs"):
        return lambda: module
    raise InputError(f"{entry.name} must define load_environment(), which returns the environment")


def build(factory: Callable[..., Any], name: str, params: dict[str, Any], offered: dict[str, str]) -> Any:
    """`offered` are the paths that Flash found, for a factory that takes them."""
    declared, takes_any = parameters_of(factory)
    for key in params:
        if key not in (*declared, *OWN_PARAMETERS) and not takes_any:
            raise InputError(
                f"environment.params.{key}: load_environment() in {name} has no such parameter"
                + did_you_mean(key, declared)
            )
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
    """The names that it takes, and whether it takes any other too."""
    parameters = inspect.signature(function).parameters.values()
    named = [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return named, any(one.kind is one.VAR_KEYWORD for one in parameters)


def unread_parameters(factory: Callable[..., Any], params: dict[str, Any], root: Path) -> list[str]:
    """Those that the factory never looks at, or that go into **kwargs and are named nowhere in the code."""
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
    return any(kind.__module__.startswith("freesolo.") for kind in type(environment).__mro__)
