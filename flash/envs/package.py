"""Packs an environment's code and data into one archive. A run keeps its own, whatever happens to the files later."""

import gzip
import tarfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from flash.core.errors import InputError
from flash.core.spec import EnvironmentSpec
from flash.envs.imports import local_imports

ENTRY_FILE = "environment.py"
CONTRACT_FILE = "TRAINING_CONTRACT.md"
DEFAULT_DATASETS = ("dataset/train.jsonl", "dataset/train.json", "train.jsonl", "train.json")
MOST_FILES = 5000
MOST_BYTES = 256 * 2**20

_SKIPPED_NAMES = ("__pycache__", "venv", "node_modules", "credentials", "secrets")
_SECRET_PATTERNS = ("*.env", "*.pem", "*.key", "*.pfx", "*.p12", "credentials*", "id_rsa*", "id_*dsa*", "id_ed25519*")


class Layout(NamedTuple):
    """Where the files that a spec names lie in its package."""

    entry: Path | None
    train_file: Path | None
    eval_file: Path | None

    @classmethod
    def of(cls, spec: EnvironmentSpec, root: Path) -> "Layout":
        def place(folder: str, path: str | None) -> Path | None:
            return root / folder / Path(path).name if path else None

        entry = spec.id if not spec.id or spec.id.endswith(".py") else ENTRY_FILE
        return cls(place("code", entry), place("train", spec.dataset), place("eval", spec.eval_dataset))


def pack(spec: EnvironmentSpec, archive: Path) -> None:
    """The same files always give the same bytes, so an unchanged environment is stored once."""
    layout = Layout.of(spec, Path())
    members = _code_files(Path(spec.id)) if spec.id else {}
    for place, source in ((layout.train_file, spec.dataset), (layout.eval_file, spec.eval_dataset)):
        if place and source:
            if not Path(source).is_file():
                raise InputError(f"{source} is not a file; a dataset is one .jsonl, .json, .csv or .tsv file")
            members[place] = Path(source)
    with (
        archive.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for place, file in sorted(members.items()):
            info = tarfile.TarInfo(place.as_posix())
            info.size = file.stat().st_size
            with file.open("rb") as content:
                tar.addfile(info, content)


def unpack(archive: Path, root: Path) -> None:
    try:
        with tarfile.open(archive) as tar:
            tar.extractall(root, filter="data")
    except tarfile.TarError as error:
        raise InputError(f"the environment's package cannot be unpacked: {error}") from None


def _code_files(path: Path) -> dict[Path, Path]:
    if path.is_dir() and (path / ENTRY_FILE).is_file():
        root, chosen = path, list(path.iterdir())
    elif path.is_file() and path.suffix == ".py":
        root = path.parent
        beside = [root / name for name in ("dataset", "datasets", "train.jsonl", "train.json", CONTRACT_FILE)]
        chosen = [path, *local_imports(path), *beside]
    else:
        raise InputError(f"environment.id: {path} is neither a .py file nor a folder with an {ENTRY_FILE}")
    files, size = {}, 0
    for file in _walk(set(chosen)):
        files["code" / file.relative_to(root)] = file
        size += file.stat().st_size
        if len(files) > MOST_FILES or size > MOST_BYTES:
            raise InputError(
                f"environment.id: {root} holds more than {MOST_FILES:,} files or {MOST_BYTES // 2**20} MiB; "
                "give the environment a folder of its own, and name large data with environment.dataset"
            )
    return files


def _walk(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if path.name.startswith(".") or path.name in _SKIPPED_NAMES or path.is_symlink():
            continue
        if path.is_dir() and not (path / "pyvenv.cfg").exists():
            yield from _walk(path.iterdir())
        elif path.is_file() and (path.suffix == ".py" or not any(fnmatch(path.name, p) for p in _SECRET_PATTERNS)):
            yield path
