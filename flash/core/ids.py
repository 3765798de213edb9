"""Run ids, checkpoint and environment references, file digests and derived seeds."""

import hashlib
import re
import secrets
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import StringConstraints

from flash.core.errors import InputError

DIGEST_PATTERN = r"^[0-9a-f]{64}$"
Digest = Annotated[str, StringConstraints(pattern=DIGEST_PATTERN)]
# A bare name, so that a manifest can never write outside the folder that it is fetched into.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]
Manifest = dict[FileName, Digest]

LONGEST_NAME = 64
LONGEST_PROJECT = 500
SHORT_DIGEST = 12

_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{LONGEST_NAME - 1}}}(?<!\.py)")
_ENVIRONMENT = re.compile(rf"(?:(\w[\w.-]*)/(\w[\w.-]*)/)?({_NAME.pattern})(?:@([0-9a-f]{{4,64}}))?")
_GITHUB = re.compile(r"github:|git@github\.com:|(https?://)?(www\.)?github\.com/")
_RUN_ID = re.compile(r"run-[0-9a-f]{8}")
_REFERENCE = re.compile(rf"({_RUN_ID.pattern})(?:/(?:step-([0-9]+)|(final)|(best)))?")


class CheckpointRef(NamedTuple):
    """`RUN` (its latest checkpoint), `RUN/step-N`, `RUN/final` or `RUN/best`."""

    run: str
    step: int | None = None
    final: bool = False
    best: bool = False

    @classmethod
    def parse(cls, text: str) -> "CheckpointRef":
        match = _REFERENCE.fullmatch(text)
        if not match:
            raise InputError(
                f"`{text}` does not name a checkpoint; write RUN, RUN/best or RUN/step-N, as in run-1a2b3c4d/step-5"
            )
        return cls(match[1], int(match[2]) if match[2] else None, bool(match[3]), bool(match[4]))


class EnvironmentRef(NamedTuple):
    """`NAME` (its newest version), `NAME@DIGEST`, or Freesolo's `org/project/name`."""

    name: str
    digest: str = ""
    """Or the start of one."""
    org: str = ""
    """Only kept, since a key decides the organisation."""
    project: str = ""

    @classmethod
    def parse(cls, text: str) -> "EnvironmentRef":
        if is_github(text):
            raise InputError("Flash does not fetch environments from GitHub; clone the repository and name its folder")
        match = _ENVIRONMENT.fullmatch(text)
        if not match:
            raise InputError(
                f"`{text}` does not name a pushed environment; write NAME, or NAME@DIGEST with at least 4 of its digits"
            )
        org, project, name, digest = match.groups(default="")
        return cls(name, digest, org, project)

    def __str__(self) -> str:
        if self.digest:
            return f"{self.name}@{self.digest}"
        return f"{self.org}/{self.project}/{self.name}" if self.project else self.name


def environment_name(text: str) -> str:
    """`text`, if an environment may have that name."""
    if not _NAME.fullmatch(text):
        raise InputError(
            f"`{text[:100]}` cannot be an environment's name: use up to {LONGEST_NAME} letters, digits, `-`, `_` "
            "and `.`, beginning with a letter or digit and not ending in .py"
        )
    return text


def short_id(pinned: str) -> str:
    """`NAME@DIGEST`, with the digest cut for display."""
    name, _, digest = pinned.partition("@")
    return f"{name}@{digest[:SHORT_DIGEST]}"


def is_local(environment_id: str) -> bool:
    """Once a spec is loaded, its paths are absolute."""
    return Path(environment_id).is_absolute()


def is_github(text: str) -> bool:
    """Whether it is the address of a repository there."""
    return _GITHUB.match(text) is not None


def is_checkpoint_ref(text: str) -> bool:
    """Whether CheckpointRef can parse it."""
    return _REFERENCE.fullmatch(text) is not None


def is_run_id(text: str) -> bool:
    """Whether it has the form of one."""
    return _RUN_ID.fullmatch(text) is not None


def new_run_id() -> str:
    """A random one."""
    return f"run-{secrets.token_hex(4)}"


def file_digest(path: Path) -> str:
    """Its SHA-256, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """Every random choice is a function of the run's seed and its place in the run, so none needs saving."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{purpose}:{number}".encode()).digest()[:4])
