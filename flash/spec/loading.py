"""Reads a spec from TOML files and `--set` overrides, remembering where each key was written."""

import contextlib
import glob
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flash.common.package_contents import ENTRY_FILE
from flash.common.text import CODE_FENCE, read_text
from flash.core.errors import InputError
from flash.core.ids import EnvironmentRef, is_checkpoint_ref, is_github
from flash.spec.schema import EnvironmentSpec, RunSpec, is_file_name, is_template_text
from flash.spec.validation import parse_spec

# These name a model on the hub, or a checkpoint, unless a folder of that name exists.
_MODEL_KEYS = ("model", "train.teacher_model")
_PATH_KEYS = ("environment.id", "environment.dataset", "environment.eval_dataset")
_RUBRIC = "environment.judge.rubric"
# These take text, even where it looks like a number.
_TEXT_KEYS = (
    *("revision", "project", "train.teacher_revision", *_MODEL_KEYS, *_PATH_KEYS),
    *("environment.input", "environment.output", "environment.system", "train.teacher_served_name"),
    *("environment.judge.model", _RUBRIC),
    *(
        "chat_template",
        "train.init_from_adapter",
        "environment.encoding",
        "environment.text",
        "wandb.project",
        "wandb.run_name",
        "wandb.entity",
    ),
)


def load_spec(path: Path, extras: Sequence[Path] = (), overrides: Sequence[str] = ()) -> RunSpec:
    """Merge `extras` over the spec at `path`, then apply `a.b=value` overrides. Paths come back absolute."""
    return _load({file: _read_toml(file) for file in (path, *extras)}, path, overrides)


def load_environment_spec(path: Path, environment: dict[str, Any], overrides: Sequence[str]) -> EnvironmentSpec:
    """An `[environment]` table alone, read as if it stood in the file `path`."""
    return _load({path: {"model": "none", "environment": environment}}, path, overrides).environment


def with_overrides(tables: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A copy of the tables with `a.b=value` overrides applied. No path is looked for."""
    merged: dict[str, Any] = {}
    for given in (tables, *map(_parse_override, overrides)):
        _merge(merged, given, "", {})
    return merged


def parse_grid(options: Sequence[str]) -> dict[str, list[Any]]:
    """By their dotted keys, the values of `--over a.b=1,2,3` options. Each is read as that of a `--set` is."""
    grid: dict[str, list[Any]] = {}
    for option in options:
        key, _, listed = (part.strip() for part in option.partition("="))
        values = [value.strip() for value in listed.split(",")]
        if not key or not all(values):
            raise InputError(f"--over {option}: write KEY=A,B,..., as in --over train.learning_rate=1e-4,3e-4,1e-3")
        if key in grid:
            raise InputError(f"--over {key}: the key is given twice; list all its values in one --over")
        grid[key] = [_parse_value(value, is_text=False) for value in values]
    return grid


def with_rubric_text(tables: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    """A spec's tables, with a judge's rubric in place of the name of its file."""
    match tables:
        case {"environment": {"judge": {"rubric": str(rubric)} as judge} as environment}:
            try:
                judge = {**judge, "rubric": _rubric_text(rubric, folders)}
            except InputError as error:
                raise InputError(f"{_RUBRIC}: {error}") from None
            return tables | {"environment": {**environment, "judge": judge}}
    return tables


def spec_beside(code: Path) -> tuple[Path, dict[str, Any]] | None:
    """A spec that lies with an environment and names it, and its `[environment]` table. spec.toml comes first."""
    folder = code if code.is_dir() else code.parent
    same = {folder.resolve(), (folder / ENTRY_FILE).resolve()}
    names = same if code.resolve() in same else {code.resolve()}
    for file in sorted(folder.glob("*.toml"), key=lambda file: (file.name != "spec.toml", file.name)):
        with contextlib.suppress(InputError):
            match _read_toml(file):
                case {"environment": {"id": str(named)} as table} if (folder / named).resolve() in names:
                    return file, dict(table)
    return None


def _load(files: dict[Path, dict[str, Any]], path: Path, overrides: Sequence[str]) -> RunSpec:
    tables: dict[str, Any] = {}
    origins: dict[str, str] = {}
    folders = {"--set": [Path.cwd(), path.parent]}
    for file, given in files.items():
        folders[str(file)] = [file.parent]
        _merge(tables, given, str(file), origins)
    for override in overrides:
        _merge(tables, _parse_override(override), "--set", origins)

    if isinstance(tables.get("train"), dict):  # In a copy of a run's spec, the values are now the user's.
        tables["train"].pop("derived", None)

    missing = []
    for dotted in (*_MODEL_KEYS, *_PATH_KEYS, "chat_template", "train.init_from_adapter"):
        table_name, _, key = dotted.rpartition(".")
        table = tables.get(table_name) if table_name else tables
        value = table.get(key) if isinstance(table, dict) else None
        if table and isinstance(value, str) and value.strip():
            try:
                table[key] = _locate_key(dotted, value, folders[origins[dotted]])
            except InputError as error:
                missing.append(f"{origins[dotted]}: {dotted}: {error}")
    if origin := origins.get(_RUBRIC):
        try:
            tables = with_rubric_text(tables, folders[origin])
        except InputError as error:
            missing.append(f"{origin}: {error}")
    spec = parse_spec(tables, lambda key: origins.get(key, str(path)))
    if missing:
        raise InputError("\n".join(missing))
    return spec


def locate_environment(value: str, folders: list[Path]) -> str:
    """The absolute path of a folder or file, or else the id of a pushed environment. What is on disk comes first."""
    # The first part decides, so that a mistyped envs/math/v2 does not pass for Freesolo's org/project/name.
    begins_here = any((folder / value.partition("/")[0]).exists() for folder in folders)
    is_path = value.startswith((".", "~")) or value.endswith((".py", "/")) or value.count("/") not in (0, 2)
    if begins_here or ((is_path or "://" in value) and not is_github(value)):
        return _locate(value, folders, is_model=False)
    return str(EnvironmentRef.parse(value))


def locate_model(value: str, folders: list[Path]) -> str:
    """The absolute path of a model's folder, or else the name as it is."""
    return _locate(value, folders, is_model=True)


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, str(path))
    if text.startswith("```"):
        raise InputError(f"{path} line 1: {CODE_FENCE}")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        advice = "; the file holds no-break spaces, which TOML allows only in quotes" if "\xa0" in text else ""
        raise InputError(f"{path}: not valid TOML: {error}{advice}") from None


def _parse_override(text: str) -> dict[str, Any]:
    dotted, equals, written = text.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys):
        raise InputError(f"--set {text}: write KEY=VALUE, as in --set train.epochs=3")
    if text != text.encode(errors="replace").decode():
        raise InputError(f"--set {dotted}: the value is not UTF-8 text")
    value = _parse_value(written, is_text=dotted.strip() in _TEXT_KEYS)
    for key in reversed(keys):
        value = {key: value}
    return value


def _parse_value(written: str, is_text: bool) -> Any:
    """As TOML if it is that; the shell has usually taken the quotes off a string."""
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = float(written) if re.fullmatch(r"\.[0-9]+|[0-9]+\.", written) else written
    return written if is_text and not isinstance(value, str) else value


def _merge(base: dict[str, Any], extra: dict[str, Any], origin: str, origins: dict[str, str], prefix: str = "") -> None:
    for key, value in extra.items():
        origins[prefix + key] = origin
        if isinstance(value, dict):
            if not isinstance(base.get(key), dict):
                base[key] = {}
            _merge(base[key], value, origin, origins, f"{prefix}{key}.")
        else:
            base[key] = value


def _locate_key(dotted: str, value: str, folders: list[Path]) -> str:
    if dotted == "environment.id":
        return locate_environment(value, folders)
    if dotted == "chat_template":
        return _locate_template(value, folders)
    if dotted == "train.init_from_adapter":
        return value if is_checkpoint_ref(value) else _locate_adapter(value, folders)
    if dotted in _PATH_KEYS and value.startswith("hf://"):
        return value
    is_glob = dotted in _PATH_KEYS and re.search(r"[*?[]", value)
    if is_glob and not any((folder / value).exists() for folder in folders):
        patterns = (str(Path(glob.escape(str(one.resolve())), os.path.expanduser(value))) for one in folders)
        if pattern := next(filter(_has_matches, patterns), None):
            return pattern
    return _locate(value, folders, is_model=dotted in _MODEL_KEYS)


def _locate_template(value: str, folders: list[Path]) -> str:
    """Jinja's own text and a name on the hub stay as they are."""
    if is_template_text(value):
        return value
    is_path = value.startswith((".", "/", "~")) or value.endswith((".jinja", ".jinja2", ".j2", ".txt"))
    if is_path or any(os.path.exists(folder / value) for folder in folders):  # noqa: PTH110 (a name may be too long)
        return _locate(value, folders, is_model=False)
    return value


def _rubric_text(value: str, folders: list[Path]) -> str:
    """The text itself, or that of the file which it names. A sentence may end in a file's name too."""
    is_there = any(os.path.isfile(folder / value) for folder in folders)  # noqa: PTH113 (a name may be too long)
    if is_there or is_file_name(value):
        file = _locate(value, folders, is_model=False)
        return read_text(Path(file), file).strip()
    return value


def _locate_adapter(value: str, folders: list[Path]) -> str:
    """What is no folder here is taken for a name on the hub."""
    is_path = value.startswith((".", "/", "~")) or "://" in value
    if is_path or any(os.path.isdir(folder / value) for folder in folders):  # noqa: PTH112 (a name may be too long)
        return _locate(value, folders, is_model=False)
    return value


def _has_matches(pattern: str) -> bool:
    return any(glob.iglob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no full path)


def _locate(value: str, folders: list[Path], is_model: bool) -> str:
    if "://" in value or value.startswith("github:"):
        raise InputError(f"Flash cannot fetch `{value}`; download it first")
    candidates = [(folder / os.path.expanduser(value)).resolve() for folder in folders]
    for candidate in candidates:
        if (candidate / "config.json" if is_model else candidate).exists():
            return str(candidate)
    if not is_model:
        raise InputError(f"{candidates[0]} does not exist")
    if value.startswith((".", "/", "~")):
        raise InputError(f"{candidates[0]} is not a model folder: it has no config.json")
    return value
