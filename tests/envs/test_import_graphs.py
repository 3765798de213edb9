"""A single file ships with exactly what it imports. Python itself says what that is."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flash.envs.packaging.package import pack_environment, unpack
from flash.envs.packaging.selection import entry_in, select_files
from tests.support.harness.control_plane import World
from tests.support.harness.tasks import write_files

# Runs the entry and evaluations.py, every `later` function, and every file of each package that gets imported.
# It prints all that Python's own finder located in the folder.
ORACLE = """
import builtins, json, os, sys, types
from importlib.machinery import PathFinder

root, entry = sys.argv[1:]
sys.path.insert(0, root)
sys.modules["here"] = types.ModuleType("here")  # What a relative import at the root is relative to.
sys.modules["here"].__path__ = [root]
found, done, waiting, builtins.functions = set(), set(), [entry, "evaluations.py"], []

class Watcher:
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path)
        place = spec and (spec.origin or list(spec.submodule_search_locations)[0])
        if place and place.startswith(root):
            found.add(place := os.path.relpath(place, root))
            for folder, _, files in os.walk(os.path.join(root, place.split("/")[0])):
                waiting.extend(os.path.relpath(os.path.join(folder, file), root) for file in sorted(files))
        return spec

sys.meta_path.insert(2, Watcher)
while waiting or functions:
    if functions:
        functions.pop()()
    elif (file := waiting.pop()) not in done and os.path.exists(path := os.path.join(root, file)):
        done.add(file)
        try:
            exec(open(path).read(), {"__package__": os.path.dirname(file).replace("/", ".")})
        except SyntaxError:
            pass
print(json.dumps({"found": sorted(found), "run": sorted(done)}))
"""
HEAD = """
import importlib, importlib as tools
from importlib import import_module, import_module as load
fetch = importlib.import_module
__package__ = __package__ or "here"
"""
ABSOLUTE = (
    *("import {a}", "import os, {a} as x", "import {a}.{b}", "from {a} import {b}", "from {a}.{b} import x"),
    *("import_module('{a}')", "tools.import_module('{a}.{b}')", "load(name='{a}')", "fetch('{a}')"),
    *("load('.{b}', package='{a}')", "__import__('{a}')", "__import__('{a}', fromlist=['{b}'])"),
    *("load(f'{a}.{{\"{b}\"}}')", "x = 'import {a}'  # import {b}"),
)
RELATIVE = (
    *("from . import {a}", "from .{a} import {b}", "load('.{a}', __package__)"),
    *("__import__('{a}', globals(), None, [], 1)", "__import__('', globals(), None, ['{a}'], level=1)"),
)
NAMES = ["a", "b", "c", "d", "e"]
SHAPES = ("{a}.py", "{a}.py", "{a}/__init__.py", "{a}/{b}.py", "{a}/{b}/__init__.py", "{a}/{b}/{a}.py")


@st.composite
def graphs(draw):
    random = draw(st.randoms(use_true_random=True))

    def source(file, most):
        text = HEAD
        for _ in range(random.randint(0, most)):
            relative = random.random() < 0.4
            forms = RELATIVE + ("from .. import {a}",) * (file.count("/") == 2) if relative else ABSOLUTE
            first = random.choice(NAMES if relative else [*NAMES, "colorsys"])
            line = random.choice(forms).format(a=first, b=random.choice(NAMES))
            text += f"def later():\n try:\n  {line}\n except (ImportError, SyntaxError):\n  pass\n"
            text += random.choice(["later()\n", "functions.append(later)\n"])
        return text

    # The standard library has a `colorsys`, which beats a folder without __init__.py.
    names = [
        random.choice(SHAPES).format(a=random.choice([*NAMES, "colorsys"]), b=random.choice(NAMES))
        for _ in range(random.randint(3, 14))
    ]
    files = {name: "def broken(" if random.random() < 0.08 else source(name, 2) for name in names}
    entry = random.choice(["environment.py", "task.py", "a.py"])
    for name in [entry, *["evaluations.py"] * (random.random() < 0.5)]:
        files[name] = source(name, 3)
    return entry, files


def imported(root, entry):
    command = [sys.executable, "-I", "-S", "-B", "-c", ORACLE, root, entry]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("server"))


@settings(max_examples=80, phases=[Phase.generate])  # A graph comes from one seed, so it cannot be shrunk.
@given(graphs())
def test_nothing_is_missing_and_nothing_unreached_ships(world, graph):
    entry, files = graph
    with TemporaryDirectory() as scratch:
        home, away, archive = (Path(scratch).resolve() / name for name in ("home", "away", "archive"))
        pack_environment(select_files(write_files(home, files) / entry), archive)
        pinned = world.push(archive.read_bytes()).json()["pinned"]
        archive.write_bytes(world.user.get(f"/envs/{pinned}/package").content)
        unpack(archive, away)

        expected = imported(home, entry)
        assert imported(away, entry_in(away)) == expected
        reached = {place.split("/")[0] for place in expected["found"] + expected["run"]}
        assert {path.name for path in away.iterdir()} - {".flash-entry"} == reached
