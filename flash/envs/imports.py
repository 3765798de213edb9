"""The local modules that a Python file needs."""

import ast
from collections.abc import Iterator
from pathlib import Path


def local_imports(entry: Path) -> set[Path]:
    """The modules and package folders beside `entry` that it reaches, directly or through each other."""
    reached: set[Path] = set()
    waiting = [entry]
    while waiting:
        for name in _imported_names(waiting.pop()):
            package, module = entry.with_name(name), entry.with_name(f"{name}.py")
            # Python's own order: a package, then a module, then a folder without __init__.py.
            found = module if module.is_file() and not (package / "__init__.py").is_file() else package
            if found not in reached and (found is module or found.is_dir()):
                reached.add(found)
                waiting += found.rglob("*.py") if found.is_dir() else [found]
    return reached


def _imported_names(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # Importing it will report this better.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
