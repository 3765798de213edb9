"""What an environment's archive and a run's package must hold, and the digest of an environment."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from flash.common.archive import ArchiveLimits, ArchiveMember, read_archive
from flash.common.secret_scanning import FoundSecret, SecretScanner
from flash.core.errors import InputError

ENTRY_FILE = "environment.py"
# Holds the name of the entry file, where that is another.
ENTRY_NOTE = ".flash-entry"
# Lists the files that ship although they look like secrets, a path a line.
ALLOW_LIST = ".flash-allow"
CODE = "code"
TRAIN = "train"
EVAL = "eval"
# A PEFT adapter that the run starts from.
INIT = "init"

ENVIRONMENT_LIMITS = ArchiveLimits(
    "the environment",
    packed=64 * 2**20,
    unpacked=256 * 2**20,
    entries=5000,
    advice="give it a folder of its own, and keep large data elsewhere, named by environment.dataset",
)
MOST_NAMED_FILES = 10
_IN_CODE = "Take it out, put it in a variable, and name that variable in [environment] secrets"
PACKAGE_LIMITS = ArchiveLimits(
    "the run's package", 8 * 2**30, 8 * 2**30, entries=20_000, advice="use a part of the data"
)
ROWS_LIMITS = ArchiveLimits("their archive", 2**30, 2 * 2**30, entries=16, advice="the run goes on without it")
"""For the tokenized rows that are uploaded beside a package."""


class Contents(NamedTuple):
    """What an environment's archive holds."""

    entry: str
    digest: str
    files: list[str]
    size: int


def check_environment(file: IO[bytes]) -> Contents:
    """Refuses an archive that is malformed, or that holds a key."""
    return _survey(read_archive(file, ENVIRONMENT_LIMITS))


def check_package(
    file: IO[bytes], has_code: bool, entry: str = ENTRY_FILE, is_pushed: bool = False, has_adapter: bool = False
) -> str | None:
    """Returns the digest of the environment in a run's package. `entry` holds where the package has no note of it.

    One that `is_pushed` was searched for keys then, and rules that came later must not lock it out.
    """
    folders = [CODE] * has_code + [TRAIN, EVAL] + [INIT] * has_adapter

    def code() -> Iterator[ArchiveMember]:
        found = set()
        for member in read_archive(file, PACKAGE_LIMITS):
            folder, _, name = member.name.partition("/")
            found.add(folder)
            if folder not in folders or not name:
                raise InputError(f"the run's package holds {member.name!r}, outside {'/, '.join(folders)}/")
            if folder == CODE:
                yield member._replace(name=name)
        if has_adapter and INIT not in found:
            raise InputError(f"train.init_from_adapter: a PEFT adapter's files belong under {INIT}/ in the package")

    if has_code:
        return _survey(code(), entry, search=not is_pushed).digest
    next(code(), None)  # With no code to stop at, this reads it all.
    return None


def as_code(environment: IO[bytes]) -> Iterator[ArchiveMember]:
    """The files of an environment's archive, under their names in a run's package."""
    for member in read_archive(environment, ENVIRONMENT_LIMITS):
        yield member._replace(name=f"{CODE}/{member.name}")


def parse_entry_note(note: bytes) -> str:
    """The entry file's name in an ENTRY_NOTE."""
    entry = note.decode(errors="replace").strip()
    if "/" in entry or not entry.endswith(".py") or len(entry) > 255:
        raise InputError(f"{ENTRY_NOTE} must hold the name of a .py file that lies beside it")
    return entry


def parse_allow_list(text: bytes) -> set[str]:
    """The paths in it, relative to the environment's root."""
    return {line.strip().removeprefix("./") for line in text.decode("utf-8-sig", errors="replace").splitlines()}


def _survey(members: Iterable[ArchiveMember], entry: str = ENTRY_FILE, search: bool = True) -> Contents:
    """The digest covers the entry and each file's name, executable bit and bytes, but not how they were packed."""
    files = []
    size = 0
    tokens: dict[str, FoundSecret] = {}
    allowed: set[str] = set()
    for member in members:
        if member.name == ENTRY_NOTE:
            entry = parse_entry_note(next(member.blocks, b""))
            continue
        content = hashlib.sha256()
        scanner = SecretScanner() if search and member.name not in allowed else None
        for number, block in enumerate(member.blocks):
            content.update(block)
            if scanner:
                scanner.feed(block)
            if member.name == ALLOW_LIST and number == 0:  # A block has room for every path of an environment.
                allowed = parse_allow_list(block)
                tokens = {name: token for name, token in tokens.items() if name not in allowed}
        token = scanner.finish() if scanner else None
        if token:
            tokens[member.name] = token
        if len(tokens) == MOST_NAMED_FILES:  # A file full of keys is slow to search.
            break
        files.append((member.name, member.executable, content.hexdigest()))
        size += member.size
    refuse_tokens(tokens, "the environment's folder", _IN_CODE)
    files.sort()
    names = [name for name, _, _ in files]
    if entry not in names:
        raise InputError(f"the environment has no {entry} at its root; pack it with `tar -czf env.tar.gz -C FOLDER .`")
    digest = hashlib.sha256(json.dumps([entry, files], separators=(",", ":")).encode()).hexdigest()
    return Contents(entry, digest, names, size)


def refuse_tokens(tokens: dict[str, FoundSecret], folder: str, remedy: str) -> None:
    """Raises if any file holds one. `folder` is where their ALLOW_LIST belongs."""
    if not tokens:
        return
    lines = [f"{name} line {token.line}: this looks like {token.kind}" for name, token in tokens.items()]
    advice = f"{remedy}. To ship a file as it is, write its path on a line of {ALLOW_LIST} in {folder}"
    raise InputError("\n".join([*lines, advice]))
