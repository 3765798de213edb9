"""Finds what a page of the manual says that the product would not accept. Commands are parsed, and never run."""

import ast
import json
import re
import shlex
import tomllib
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import typer
from markdown_it import MarkdownIt
from pydantic import TypeAdapter

from flash.cli.main import app
from flash.core.errors import InputError
from flash.core.machines import CLOUDS
from flash.server.main import argument_parser
from flash.spec.loading import load_spec
from flash.spec.validation import parse_spec
from reference.keys import TABLES
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "TRAINING.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN = "run-1a2b3c4d"
_COMMAND = typer.main.get_command(app)
_SHELLS = ("sh", "bash", "console", "yaml")
# Where a command can begin, and all up to where it ends.
_CALL = re.compile(
    r"""(?:^|\$\(|\$ |run: |[|;&] |= *\()\s*(?:[A-Z_]+=\S*\s+)*((?:flash|flash-server|make|pytest|python3?)\s"""
    r"""(?:"[^"]*"|'[^']*'|[^|;&<>()\n])*)""",
    re.MULTILINE,
)
_DOCS_PATH = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.(?:md|png)(?:#[\w-]+)?")
_PLACEHOLDER = re.compile(r"[A-Z][A-Z_]*")
# Of other programs, and of the reader's own CI job.
_OTHERS_NAMES = {"PIP_EXTRA_INDEX_URL", "FLASH_GIT_URL", "worker_connections"}


class Fault(Exception):
    """A claim of a page does not hold."""


def faults(page):
    """A line for each claim of the page that does not hold."""
    for check, *arguments in claims(page):
        try:
            check(*arguments)
        except (Fault, InputError, ValueError, SyntaxError, ImportError) as error:
            yield f"{page.name}: `{arguments[0].strip()}`: {error}"


def claims(page):
    """Each is a check, with its arguments."""
    for block in _blocks(page):
        if block.type == "fence":
            if block.info in _SHELLS:
                yield from ((_call, call, True) for call in _CALL.findall(block.content.replace("\\\n", " ")))
            elif check := {"toml": _spec, "python": _python}.get(block.info):
                yield check, block.content
        for part in block.children or ():
            if part.type in ("link_open", "image"):
                yield _link, part.attrs.get("href") or part.attrs["src"], page
            elif part.type == "code_inline" and not (page.name == "from-trl.md" and part.content in _trls_names()):
                yield from _inline_claims(part.content)


def dead_references(text):
    """The paths under docs/ that a source file's text mentions, and that lead to no page or no heading."""
    for address in _DOCS_PATH.findall(re.sub(r'" / "', "/", text)):
        try:
            _link(address, ROOT / "README.md")
        except Fault:
            yield address


def _blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _inline_claims(text):
    if calls := _CALL.findall(text):
        yield from ((_call, call, False) for call in calls)
    elif key := re.fullmatch(r"(?:\[(\w+)\] |(\w+)\.)?(\w+)(?: = (.+))?", text):
        table, dotted, name, value = key.groups()
        tables = [one for one in TABLES if name in TABLES[one].model_fields]
        if table or (dotted in TABLES and name not in ("py", "txt", "csv", "jsonl", "json")):
            yield _key, text, [table or dotted], name, value
        elif value and tables:
            yield _key, text, tables, name, value
        elif "_" in name.strip("_"):
            yield _known, name
    elif option := re.match(r"--[a-z][a-z-]*", text):
        yield _known, option[0]


def _call(text, is_whole):
    """A command in a sentence need not be whole, and may show what is optional in brackets."""
    words = shlex.split(text if is_whole else re.sub(r"\[/[^]]*\]|[][]", "", text), comments=True)
    match words:
        case ["flash", *rest]:
            _flash(rest, is_whole)
        case ["flash-server", *rest]:
            try:
                argument_parser().parse_args(rest)
            except SystemExit:
                raise Fault("flash-server refuses it") from None
        case ["make", *rest]:
            targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
            _require(all(word in targets or "=" in word for word in rest), "no such target")
        case _:
            _script(words)


def _flash(words, is_whole):
    command = _COMMAND
    while hasattr(command, "commands"):
        while words and any(words[0] in option.opts for option in command.params):
            words = words[1:]
        if not words or words[0] in ("-h", "--help", "COMMAND"):
            return
        _require(words[0] in command.commands, f"no command {words[0]}")
        command = command.commands[words[0]]
        words = words[1:]
    if "--help" in words:
        return
    try:
        context = command.make_context(command.name, list(words))
    except typer.BadParameter as error:
        is_missing = type(error).__name__ == "MissingParameter"
        stands_in = any(_PLACEHOLDER.fullmatch(word) and word in error.message for word in words)
        _require(not is_whole if is_missing else stands_in or "does not exist" in error.message, error.format_message())
    except Exception as error:  # Typer keeps the class of its usage errors private.
        _require(not is_whole and "requires an argument" in str(error), error)
    else:
        _overrides(context.params.get("spec_file"), context.params.get("overrides") or ())


def _overrides(file, overrides):
    """With the spec itself, where that is one of the examples."""
    if not str(file).startswith("examples/"):
        for dotted, _, value in (one.partition("=") for one in overrides if one != "KEY=VALUE"):
            table, _, key = dotted.rpartition(".")
            _key(dotted, [table], key, value if re.fullmatch(r"[\d.e-]+|true|false", value) else None)
        return
    try:
        load_spec(ROOT / file, overrides=[re.sub(rf"={_PLACEHOLDER.pattern}\b", f"={RUN}", one) for one in overrides])
    except InputError as error:  # Public data is not part of the repository.
        _require(all(re.search("examples/data/.* does not exist", line) for line in str(error).splitlines()), error)


def _script(words):
    modules = [name for flag, name in pairwise(words) if flag == "-m" and words[0] != "pytest"]
    for name in modules:
        _require(find_spec(name), f"no module {name}")
    for word in words:
        if word.startswith(("tests/", "benchmarks/", "examples/")) and not word.startswith("examples/data/"):
            file, _, test = word.partition("::")
            _require((ROOT / file).exists() and (not test or test in (ROOT / file).read_text()), f"there is no {word}")
        elif word.startswith("--") and modules and modules[-1].startswith("benchmarks"):
            _known(word.partition("=")[0])


def _spec(text):
    """A part of a spec must be valid under some algorithm, once what is required has been added."""
    tables = tomllib.loads(text)
    errors = []
    for algorithm in [tables["algorithm"]] if "algorithm" in tables else ["sft", "grpo", "opd"]:
        whole = {"model": "a/b", "algorithm": algorithm, "environment": {"id": "env"}} | tables
        if "model" not in tables:
            environment = whole["environment"]
            whole["environment"] = environment if {"id", "dataset"} & set(environment) else {"id": "env"} | environment
            whole["train"] = ({"teacher_model": "a/b"} if algorithm == "opd" else {}) | tables.get("train", {})
        start = whole.get("train", {}).get("init_from_adapter", "")
        if _PLACEHOLDER.match(start):
            whole["train"]["init_from_adapter"] = _PLACEHOLDER.sub(RUN, start, count=1)
        try:
            return parse_spec(whole)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _key(_, tables, name, value):
    fields = [TABLES[table].model_fields.get(name) for table in tables if table in TABLES]
    _require(any(fields), "no such key")
    if value and not _PLACEHOLDER.fullmatch(value):
        given = json.dumps(tomllib.loads(f"value = {value}")["value"])
        TypeAdapter(fields[0].rebuild_annotation()).validate_json(given, strict=True)


def _python(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "flash":
            for one in node.names:
                module = __import__(node.module, fromlist=[one.name])  # As `from` does, it also finds a submodule.
                _require(hasattr(module, one.name), f"{node.module} has no {one.name}")


def _link(address, page):
    if "://" not in address:
        file, _, anchor = address.partition("#")
        target = page.parent / (file or page.name)
        _require(target.exists(), "no such file")
        _require(not anchor or anchor in _anchors(target), "no such heading")


@cache
def _anchors(page):
    blocks = _blocks(page)
    headings = [blocks[at + 1].content for at, block in enumerate(blocks) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _known(name):
    """An option, variable, key or field that is named on its own must at least be in the code."""
    words, prefixes = _code()
    plain = name.removeprefix("--").removeprefix("no-").replace("-", "_").lower()
    others = {*_OTHERS_NAMES, *(f"FLASH_{cloud.upper()}_URL" for cloud in CLOUDS)}
    is_known = name in others or any(plain.removeprefix(prefix) in words for prefix in ("", *prefixes))
    _require(is_known, "the code has no such name")


@cache
def _code():
    """Its words, and the prefixes of its settings."""
    files = [file for folder in ("flash", "benchmarks", "examples", "tests") for file in (ROOT / folder).rglob("*.py")]
    files += [ROOT / name for name in ("Makefile", "compose.yaml", "Dockerfile", "Dockerfile.worker")]
    files += (ROOT / "flash").rglob("*.sh")
    text = "".join(file.read_text() for file in files if file.name != "test_docs.py").lower()
    options = [option.replace("-", "_") for option in re.findall(r"--([\w-]+)", text)]
    return {*re.findall(r"\w+", text), *options}, re.findall(r'env_prefix="(\w+)"', text)


@cache
def _trls_names():
    """Which the guide for TRL's users may use."""
    trl, transformers = (Path(find_spec(name).origin).parent for name in ("trl", "transformers"))
    files = [*trl.glob("trainer/*_config.py"), trl / "trainer/grpo_trainer.py", transformers / "training_args.py"]
    return {word for file in files for word in re.findall(r"\w+", file.read_text())}


def _require(condition, message):
    if not condition:
        raise Fault(message)
