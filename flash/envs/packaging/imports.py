"""The local modules that Python files need, found without running them."""

import ast
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_IMPORTERS = ("import_module", "__import__")


def local_imports(root: Path, starts: Iterable[Path], files_in: Callable[[Path], Iterable[Path]]) -> set[Path]:
    """The modules and package folders in `root` that `starts` reach, directly or through each other.

    `files_in` gives what would ship of a module or folder. Only that is searched for more imports.
    """
    beside = {path.name: path for path in root.iterdir()}  # By exact name, as Python does on any file system.
    reached: set[Path] = set()
    seen: set[str] = set()
    waiting = list(starts)
    while waiting:
        file = waiting.pop()
        for name in set(_imported_names(file, at_root=file.parent == root)) - seen:
            seen.add(name)
            for found in _find(name, beside):
                reached.add(found)
                waiting += [path for path in files_in(found) if path.suffix == ".py"]
    return reached


def _find(name: str, beside: dict[str, Path]) -> list[Path]:
    """In Python's own order: a package, then a module, then a folder without __init__.py."""
    folder = beside.get(name)
    if folder and (folder / "__init__.py").is_file():
        return [folder]
    module = re.compile(rf"{re.escape(name)}(\.py|(\.[\w-]+)?\.so)")
    modules = [path for file, path in beside.items() if module.fullmatch(file) and path.is_file()]
    if name and modules:
        return modules
    return [folder] if folder and folder.is_dir() and not _is_shadowed(folder) else []


def _is_shadowed(folder: Path) -> bool:
    """A folder without __init__.py loses to a module anywhere on the path: `import wandb` does not mean its logs."""
    if folder.name in sys.stdlib_module_names:
        return True
    installed = PathFinder.find_spec(folder.name)
    # One that holds code ships all the same, since a worker may lack what is installed here.
    return bool(installed and installed.origin) and not any(folder.rglob("*.py"))


def _imported_names(file: Path, at_root: bool) -> Iterator[str]:
    """Top-level names only. Inside a package, a relative import stays within what ships anyway."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # Importing it will report this better.
    for level, module, members in _imports(nodes):
        if level == 0 or (level == 1 and at_root):
            yield from (name.partition(".")[0] for name in ([module] if module else members))


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[int, str, list[str]]]:
    """Each import as its leading dots, its module, and the names that it takes from that module."""
    aliases = _aliases(nodes)
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module or "", [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and _importer(node.func, aliases):
            name = _literal(_argument(node, 0, "name"))
            package = _literal(_argument(node, 1, "package"))
            if _importer(node.func, aliases) == "__import__":
                level = _argument(node, 4, "level")
                members = getattr(_argument(node, 3, "fromlist"), "elts", [])
                dots = level.value if isinstance(level, ast.Constant) and isinstance(level.value, int) else 0
                yield dots, name, [_literal(member) for member in members]
            elif name.startswith(".") and package:
                yield 0, package, []
            else:
                yield len(name) - len(name.lstrip(".")), name.lstrip("."), []


def _aliases(nodes: list[ast.AST]) -> dict[str, str]:
    """The names that stand for an importing function in this file."""
    aliases = {name: name for name in _IMPORTERS}
    for node in nodes:
        if isinstance(node, ast.alias) and node.name in _IMPORTERS and node.asname:
            aliases[node.asname] = node.name
    for node in nodes:
        if isinstance(node, ast.Assign):
            importer = _importer(node.value, aliases)
            aliases |= {target.id: importer for target in node.targets if importer and isinstance(target, ast.Name)}
    return aliases


def _importer(node: ast.expr, aliases: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute):
        return node.attr if node.attr in _IMPORTERS else None
    return aliases.get(node.id) if isinstance(node, ast.Name) else None


def _argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _literal(node: ast.expr | None) -> str:
    """A literal name; or the start of a computed one, if that settles its package, as in f"tasks.{name}"."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=[only]):
            return _literal(only)
        case ast.JoinedStr(values=[start, *_]) | ast.BinOp(left=start, op=ast.Add()):
            return _literal(start)[: _literal(start).rfind(".") + 1]
    return ""
