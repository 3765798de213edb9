"""Keeps private files and keys out of local documents, by an environment's rules: a model can repeat what it read."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from flash.common.archive import BLOCK_BYTES
from flash.common.exclusions import IGNORED, Walk, allowed_in, left_out_lines
from flash.common.gitignore import GitIgnore
from flash.common.package_contents import ALLOW_LIST, MOST_NAMED_FILES, refuse_tokens
from flash.common.secret_scanning import FoundSecret, SecretScanner
from flash.data.readers.data_file import UnpackLimitError, open_unzipped
from flash.data.readers.document_file import is_about_the_data, is_document

_WILDCARD = re.compile(r"[*?[]")


def private_documents(reference: str, files: Sequence[Path]) -> dict[Path, str]:
    """Of the files of a folder or glob, the documents that are left out, each with its reason."""
    names = _names(reference, files)
    if not names or Path(reference).is_file():
        return {}
    root = _folder_of(reference).resolve()
    walk = Walk(root)
    # With an entry that has no suffix, rules such as `data/` and `data/*` are passed over, and `*.draft.md` is not.
    ignored = GitIgnore(root / "any")

    @cache
    def reason_against(path: Path) -> str | None:
        if path == root:
            return None
        return reason_against(path.parent) or walk.reason_against(path, imported=False)

    @cache
    def is_ignored(path: Path) -> bool:
        return path != root and (is_ignored(path.parent) or path in ignored)

    reasons = {file: reason for file, name in names.items() if (reason := reason_against(root / name))}
    others = [file for file in names if file not in reasons]
    # Where git ignores them all, it is keeping data out of the repository, and singles out nothing as private.
    if not all(is_ignored(root / names[file]) or is_about_the_data(file.name) for file in others):
        reasons |= {file: IGNORED for file in others if is_ignored(root / names[file])}
    return reasons


def private_lines(reference: str, private: Mapping[Path, str]) -> list[str]:
    """Says what `private_documents` has found, and how to train on it all the same."""
    names = _names(reference, list(private))
    lines = left_out_lines({names[file]: reason for file, reason in private.items()})
    advice = f"To train on one, write its path on a line of {ALLOW_LIST} in {_folder_of(reference)}"
    return [f"{line}. {advice}" for line in lines]


def refuse_keys(reference: str, files: Sequence[Path]) -> None:
    """Raises if a document among the reference's files holds a key. Those on the Hub have left the machine already."""
    if reference.startswith("hf://"):
        return
    tokens = {}
    for file, name in _names(reference, files).items():
        if token := _first_token(file):
            tokens[name] = token
        if len(tokens) == MOST_NAMED_FILES:
            break
    refuse_tokens(tokens, str(_folder_of(reference)), "Take it out, since the model could learn it")


def _folder_of(reference: str) -> Path:
    """The folder itself, that of a file, or the one in which a glob begins."""
    path = Path(reference)
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not _WILDCARD.search(part), path.parts))


def _names(reference: str, files: Sequence[Path]) -> dict[Path, str]:
    """Each document's path in the reference's folder, less those that the user has allowed."""
    folder = _folder_of(reference)
    allowed = allowed_in(folder)
    names = {file: Path(os.path.relpath(file, folder)).as_posix() for file in files if is_document(file)}
    return {file: name for file, name in names.items() if name not in allowed}


def _first_token(file: Path) -> FoundSecret | None:
    scanner = SecretScanner()
    # A fault is reported when the file is read.
    with suppress(OSError, EOFError, zlib.error, UnpackLimitError), open_unzipped(file) as content:
        while block := content.read(BLOCK_BYTES):
            scanner.feed(block)
    return scanner.finish()
