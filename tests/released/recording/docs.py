"""Records the programs of the released manual, its examples, and the names that its reference pages promise."""

import gzip
import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path

import typer
from markdown_it import MarkdownIt

import flash

FIXTURES = Path(sys.argv[1])
ROOT = Path(flash.__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "TRAINING.md", *sorted(ROOT.glob("docs/*.md"))]


def options(command, name):
    """Of a command and of each below it."""
    found = {name: [word for one in command.params for word in one.opts + one.secondary_opts if word[0] == "-"]}
    for word, below in getattr(command, "commands", {}).items():
        found |= options(below, f"{name} {word}")
    return found


blocks = {}
inline = set()
for page in PAGES:
    for block in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        if block.type in ("fence", "code_block"):
            language = block.info if block.type == "fence" else "indented"
            blocks[f"{page.name}:{block.map[0] + 1}"] = {"language": language, "text": block.content}
        spans = [part.content for part in block.children or () if part.type == "code_inline"]
        inline |= {span for span in spans if re.match(r"flash(-server)? ", span)}

text = "".join(page.read_text() for page in PAGES)
api_page = (ROOT / "docs/api.md").read_text()
client = import_module("flash.client").Client
methods = {name: one for name, one in inspect.getmembers(client, inspect.isfunction) if f"`{name}(" in api_page}
names = {module: import_module(module).__all__ for module in ("flash.envs", "flash.client")}
for module in ["flash.envs.evaluations", *(f"flash.core.{one}" for one in ("wire", "accounts", "errors"))]:
    defined = [name for name, one in vars(import_module(module)).items() if getattr(one, "__module__", "") == module]
    names[module] = [name for name in defined if re.search(rf"`{name}[`(]|\b{name}\(\.\.\.\)", text)]
for method in methods.values():
    for module, name in re.findall(
        r"(flash\.core\.(?:wire|accounts|deployments|quote|checkup))\.(\w+)", str(inspect.signature(method))
    ):
        names[module] = sorted({*names.get(module, []), name})

examples = sorted(file for file in ROOT.glob("examples/**/*") if file.is_file() and file.suffix != ".pyc")
record = {
    "blocks": blocks,
    "inline_commands": sorted(inline),
    "examples": {str(file.relative_to(ROOT)): file.read_text() for file in examples},
    "options": options(typer.main.get_command(import_module("flash.cli.main").app), "flash"),
    "client_methods": {name: list(inspect.signature(one).parameters) for name, one in methods.items()},
    "names": names,
    "routes": sorted(set(re.findall(r"^\| `([A-Z]+ /\S+)` \|", api_page, re.MULTILINE))),
    "variables": sorted(set(re.findall(r"\bFLASH_[A-Z_]*[A-Z]\b", text))),
}
(FIXTURES / "docs.json.gz").write_bytes(gzip.compress(json.dumps(record, indent=1).encode(), mtime=0))
