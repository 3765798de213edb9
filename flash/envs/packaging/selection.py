"""Chooses the files of an environment that ship. docs/reference/packaging.md gives the rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from flash.common.archive import ArchiveCounter, ArchiveMember, name_fault
from flash.common.package_contents import (
    ALLOW_LIST,
    ENTRY_FILE,
    ENTRY_NOTE,
    ENVIRONMENT_LIMITS,
    parse_allow_list,
    parse_entry_note,
)
from flash.common.settings import load_settings
from flash.core.errors import InputError
from flash.data.splits import HELD_OUT_SPLITS
from flash.envs.conventions import CONTRACT_FILE, EVALUATIONS_FILE
from flash.envs.packaging.gitignore import GitIgnore
from flash.envs.packaging.imports import local_imports

DATA_FOLDERS = ("dataset", "datasets")
HOUSEKEEPING = "git's or Python's own"

_BESIDE_A_FILE = (
    *(EVALUATIONS_FILE, CONTRACT_FILE, "README.md", "TRAINING.md", *DATA_FOLDERS),
    *(f"{split}.{kind}" for split in ("train", *HELD_OUT_SPLITS) for kind in ("jsonl", "json")),
)
_SECRET = "looks like a secret"
_SECRET_FOLDERS = ("secrets", "credentials")
_SECRET_FILES = (
    *("*.env", "*.env.*", "*.pem", "*.key", "*.pfx", "*.p12", "credentials*", "secrets", "secrets.*"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
)


@dataclass(frozen=True)
class Selection:
    """The files of an environment that ship, and those that do not."""

    root: Path
    entry: str
    files: list[str]
    """Sorted. These and `entry` are relative to `root`."""
    left_out: dict[str, str] = field(default_factory=dict)
    """What would have shipped, and why it does not. A folder stands for all that is in it."""

    def members(self) -> Iterator[ArchiveMember]:
        if self.entry != ENTRY_FILE:
            note = f"{self.entry}\n".encode()
            yield ArchiveMember(ENTRY_NOTE, len(note), False, iter([note]))
        for name in self.files:
            yield ArchiveMember.of(name, self.root / name)


def select_files(path: Path) -> Selection:
    """What ships of a folder or a single .py file."""
    path = path.resolve()
    entry = _find_entry(path)
    root = entry.parent
    walk = _Walk(root)
    if root == walk.data_dir:
        raise InputError(f"{root} is Flash's own data folder (FLASH_DATA_DIR); keep the environment elsewhere")
    if reason := walk.reason_against(entry, imported=True):
        raise InputError(f"{entry} cannot ship: {reason}")
    starts = [entry, *(file for file in walk.files(root / EVALUATIONS_FILE) if file.suffix == ".py")]
    reached = local_imports(root, starts, lambda found: walk.files(found, imported=True))

    ignored = GitIgnore(entry)
    files = {entry}
    for child in root.iterdir():
        if child.name == ALLOW_LIST:
            files.update(walk.files(child))
        elif path.is_dir():
            exempt = child == entry or (child.name in DATA_FOLDERS and child.is_dir())
            files.update(walk.files(child, child in reached, None if exempt else ignored))
        elif child in reached or child.name in _BESIDE_A_FILE:
            files.update(walk.files(child, child in reached))
        elif child.suffix == ".toml" and child.name != "pyproject.toml" and not child.is_dir():
            files.update(walk.files(child, ignored=ignored))
    walk.left_out.pop(ENTRY_NOTE, None)
    names = sorted(file.relative_to(root).as_posix() for file in files)
    return Selection(root, entry.name, names, dict(sorted(walk.left_out.items())))


def check_limits(selection: Selection) -> None:
    """Check the limits on count and size, as the control plane applies them. Only an archive shows the packed size."""
    counter = ArchiveCounter(ENVIRONMENT_LIMITS._replace(subject=f"the environment in {selection.root}"))
    for member in selection.members():
        counter.add(member.name, member.size)


def entry_in(folder: Path) -> str:
    """The name of a folder's entry file."""
    note = folder / ENTRY_NOTE
    return parse_entry_note(note.read_bytes()) if note.is_file() else ENTRY_FILE


def _find_entry(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        if path.suffix != ".py":
            raise InputError(f"{path} is neither a .py file nor a folder with an {ENTRY_FILE}")
        return path
    entry = path / entry_in(path)
    if not entry.is_file():
        noted = "" if entry.name == ENTRY_FILE else f", which its {ENTRY_NOTE} names"
        raise InputError(f"{path} has no {entry.name}{noted}; name the folder that has one, or a .py file")
    return entry


class _Walk:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.data_dir = load_settings().data_dir
        self.left_out: dict[str, str] = {}
        listing = root / ALLOW_LIST
        self._allowed = {ALLOW_LIST, *parse_allow_list(listing.read_bytes())} if listing.is_file() else set()

    def files(self, path: Path, imported: bool = False, ignored: GitIgnore | None = None) -> Iterator[Path]:
        if not path.is_symlink() and not path.exists():
            return
        reason = self.reason_against(path, imported)
        if not reason and ignored and path in ignored:
            reason = "git ignores it"
        if reason:
            self.left_out[path.relative_to(self._root).as_posix()] = reason
        elif path.is_dir():
            for child in path.iterdir():
                yield from self.files(child, imported, ignored)
        else:
            yield path

    def reason_against(self, path: Path, imported: bool) -> str | None:
        relative = path.relative_to(self._root)
        name = path.name.lower()
        if path.is_symlink():
            return "symbolic link"
        if fault := name_fault(relative.as_posix()):
            return fault
        if name in ("__pycache__", ".git", ".gitignore"):
            return HOUSEKEEPING
        if path.is_dir():
            reason = self._reason_against_folder(path, imported)
        elif not path.is_file():
            reason = "not a regular file"
        elif relative.as_posix() in self._allowed:
            return None
        else:
            # Of an imported package called `secrets`, the code ships, but not what lies beside the code.
            among_secrets = any(part.lower() in _SECRET_FOLDERS for part in relative.parent.parts)
            secret = among_secrets or any(fnmatchcase(name, pattern) for pattern in _SECRET_FILES)
            reason = _SECRET if secret and path.suffix != ".py" else None
        return reason or ("hidden, so it may hold secrets" if name.startswith(".") else None)

    def _reason_against_folder(self, folder: Path, imported: bool) -> str | None:
        if folder == self.data_dir or (folder / "flash.db").is_file():
            return "Flash's own data"
        by_name = folder.name in ("venv", "node_modules") and not (folder / "__init__.py").is_file()
        if by_name or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir():
            return "installed packages"
        return _SECRET if folder.name.lower() in _SECRET_FOLDERS and not imported else None
