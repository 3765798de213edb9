"""What git ignores in a folder, whether or not it is in a repository."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from flash.common.text import read_text


class _Rule(NamedTuple):
    """A line of a .gitignore. pathspec matches each name: on whole paths it differs from git, as for `!folder`."""

    depth: int
    """Of the folder that it is written for."""
    globs: list[re.Pattern[str] | None]
    """None stands for `**`."""
    folders_only: bool
    ignores: bool

    def matches(self, parts: Sequence[str], is_folder: bool) -> bool:
        last = self.globs[-1]
        if (self.folders_only and not is_folder) or not (last and last.search(parts[-1])):
            return False
        return _fits(self.globs, parts[self.depth :])


class GitIgnore:
    """The ignored paths. Ask from the top down: as in git, what lies in an ignored folder is never looked at."""

    def __init__(self, entry: Path) -> None:
        root = entry.parent
        self._rules = {root.parent: _outer_rules(entry)} if root != root.parent else {root: []}
        # Git ignores nothing that it tracks.
        tracked = [root / name for name in _git(root, "ls-files", "-z").split("\0") if name]
        self._tracked = {*tracked, *(folder for file in tracked for folder in file.parents)}
        self._entered: set[Path] = set()

    def __contains__(self, path: Path) -> bool:
        rule = _ignoring_rule(self._rules_in(path.parent), path, path.is_dir())
        ignored = path.parent in self._entered or rule is not None
        if ignored and path in self._tracked:
            self._entered.add(path)  # Only for the sake of the tracked files in it.
            return False
        return ignored

    def _rules_in(self, folder: Path) -> list[_Rule]:
        if folder not in self._rules:
            self._rules[folder] = self._rules_in(folder.parent) + _read_rules(folder / ".gitignore", folder)
        return self._rules[folder]


def _outer_rules(entry: Path) -> list[_Rule]:
    """Those of the enclosing repository, less any that would ignore the entry file, and so the folder as a whole."""
    root = entry.parent
    top = next((folder for folder in entry.parents if (folder / ".git").exists()), None)
    if top is None:
        return []
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
    personal = _git(top, "config", "--path", "core.excludesFile").strip() or usual
    private = _git(top, "rev-parse", "--git-path", "info/exclude").strip() or ".git/info/exclude"
    rules = _read_rules(top / personal, top) + _read_rules(top / private, top)
    for path in [*reversed(entry.parents), entry][len(top.parts) :]:
        if path.parent != root:
            rules += _read_rules(path.parent / ".gitignore", path.parent)
        while rule := _ignoring_rule(rules, path, path != entry):
            rules = [other for other in rules if other is not rule]
    return rules


def _ignoring_rule(rules: list[_Rule], path: Path, is_folder: bool) -> _Rule | None:
    """The last rule that matches, unless that is a negation."""
    last = next((rule for rule in reversed(rules) if rule.matches(path.parts, is_folder)), None)
    return last if last and last.ignores else None


def _read_rules(file: Path, folder: Path) -> list[_Rule]:
    rules = []
    for line in read_text(file, str(file)).split("\n") if file.is_file() else []:
        pattern = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
        if line.startswith("#") or not pattern.strip("/"):
            continue
        names = pattern.strip("/").split("/")
        if "/" not in pattern.rstrip("/"):
            names.insert(0, "**")
        if names[-1] == "**":
            names.append("*")
        with contextlib.suppress(ValueError, re.error):  # Git, too, passes over a malformed line.
            globs = [None if name == "**" else _glob(name) for name in names]
            rules.append(_Rule(len(folder.parts), globs, pattern.endswith("/"), not line.startswith("!")))
    return rules


def _glob(name: str) -> re.Pattern[str]:
    for pattern in GitIgnoreSpec.from_lines([f"/{name}"]).patterns:
        if regex := getattr(pattern, "regex", None):
            return regex
    raise ValueError(name)


def _fits(globs: Sequence[re.Pattern[str] | None], parts: Sequence[str]) -> bool:
    if not globs or not parts:
        return not globs and not parts
    if globs[0] is None:
        return any(_fits(globs[1:], parts[start:]) for start in range(len(parts)))
    return bool(globs[0].search(parts[0])) and _fits(globs[1:], parts[1:])


def _git(folder: Path, *arguments: str) -> str:
    """Nothing where there is no git or no repository."""
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        return os.fsdecode(subprocess.run(command, cwd=folder, capture_output=True, timeout=60, check=True).stdout)
    except (OSError, subprocess.SubprocessError):
        return ""
