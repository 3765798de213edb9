"""Chooses the files of an environment that ship. docs/reference/packaging.md gives the rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flash.common.archive import ArchiveCounter, ArchiveMember
from flash.common.exclusions import Walk
from flash.common.gitignore import GitIgnore
from flash.common.package_contents import ALLOW_LIST, ENTRY_FILE, ENTRY_NOTE, ENVIRONMENT_LIMITS, parse_entry_note
from flash.core.errors import InputError
from flash.data.splits import HELD_OUT_SPLITS
from flash.envs.conventions import CONTRACT_FILE, EVALUATIONS_FILE
from flash.envs.packaging.imports import local_imports

DATA_FOLDERS = ("dataset", "datasets")

_BESIDE_A_FILE = (
    *(EVALUATIONS_FILE, CONTRACT_FILE, "README.md", "TRAINING.md", *DATA_FOLDERS),
    *(f"{split}.{kind}" for split in ("train", *HELD_OUT_SPLITS) for kind in ("jsonl", "json")),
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
    walk = Walk(root)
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
