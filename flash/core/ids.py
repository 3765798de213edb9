"""Run ids, checkpoint references, file digests and derived seeds."""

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

_RUN_ID = re.compile(r"run-[0-9a-f]{8}")
_REFERENCE = re.compile(rf"({_RUN_ID.pattern})(?:/(?:step-([0-9]+)|(final)))?")


class CheckpointRef(NamedTuple):
    """`RUN` (its latest checkpoint), `RUN/step-N` or `RUN/final`."""

    run: str
    step: int | None = None
    final: bool = False

    @classmethod
    def parse(cls, text: str) -> "CheckpointRef":
        match = _REFERENCE.fullmatch(text)
        if not match:
            raise InputError(f"`{text}` does not name a checkpoint; write RUN or RUN/step-N, as in run-1a2b3c4d/step-5")
        return cls(match[1], int(match[2]) if match[2] else None, bool(match[3]))


def is_checkpoint_ref(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def is_run_id(text: str) -> bool:
    return _RUN_ID.fullmatch(text) is not None


def new_run_id() -> str:
    return f"run-{secrets.token_hex(4)}"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """Every random choice is a function of the run's seed and its place in the run, so none needs saving."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{purpose}:{number}".encode()).digest()[:4])
