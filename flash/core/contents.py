"""What an environment's archive and a run's package must hold, and the digest of an environment."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from flash.core.access_tokens import without_tokens
from flash.core.archive import Limits, Member, read_archive
from flash.core.errors import InputError

ENTRY_FILE = "environment.py"
# Holds the name of the entry file, where that is another.
ENTRY_NOTE = ".flash-entry"
CODE, TRAIN, EVAL = "code", "train", "eval"

ENVIRONMENT_LIMITS = Limits(
    "the environment",
    packed=64 * 2**20,
    unpacked=256 * 2**20,
    entries=5000,
    advice="give it a folder of its own, and keep large data elsewhere, named by environment.dataset",
)
PACKAGE_LIMITS = Limits("the run's package", 8 * 2**30, 8 * 2**30, entries=20_000, advice="use a part of the data")


class Contents(NamedTuple):
    entry: str
    digest: str
    files: list[str]
    size: int


def check_environment(file: IO[bytes]) -> Contents:
    return _survey(read_archive(file, ENVIRONMENT_LIMITS))


def check_package(file: IO[bytes], has_code: bool, entry: str = ENTRY_FILE) -> str | None:
    """Returns the digest of the environment in a run's package. `entry` holds where the package has no note of it."""
    folders = (CODE, TRAIN, EVAL) if has_code else (TRAIN, EVAL)

    def code() -> Iterator[Member]:
        for member in read_archive(file, PACKAGE_LIMITS):
            folder, _, name = member.name.partition("/")
            if folder not in folders or not name:
                raise InputError(f"the run's package holds {member.name!r}, outside {'/, '.join(folders)}/")
            if folder == CODE:
                yield member._replace(name=name)

    if has_code:
        return _survey(code(), entry).digest
    next(code(), None)  # With no code to stop at, this reads it all.
    return None


def as_code(environment: IO[bytes]) -> Iterator[Member]:
    """The files of an environment's archive, under their names in a run's package."""
    for member in read_archive(environment, ENVIRONMENT_LIMITS):
        yield member._replace(name=f"{CODE}/{member.name}")


def parse_entry_note(note: bytes) -> str:
    entry = note.decode(errors="replace").strip()
    if "/" in entry or not entry.endswith(".py") or len(entry) > 255:
        raise InputError(f"{ENTRY_NOTE} must hold the name of a .py file that lies beside it")
    return entry


def _survey(members: Iterable[Member], entry: str = ENTRY_FILE) -> Contents:
    """The digest covers the entry and each file's name, executable bit and bytes, but not how they were packed."""
    files, size = [], 0
    for member in members:
        if member.name == ENTRY_NOTE:
            entry = parse_entry_note(next(member.blocks, b""))
            continue
        content = hashlib.sha256()
        for block in without_tokens(member.name, member.blocks):
            content.update(block)
        files.append((member.name, member.executable, content.hexdigest()))
        size += member.size
    files.sort()
    names = [name for name, _, _ in files]
    if entry not in names:
        raise InputError(f"the environment has no {entry} at its root; pack it with `tar -czf env.tar.gz -C FOLDER .`")
    digest = hashlib.sha256(json.dumps([entry, files], separators=(",", ":")).encode()).hexdigest()
    return Contents(entry, digest, names, size)
