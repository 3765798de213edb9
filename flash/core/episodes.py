"""The episodes that checkpoints store, read back in their groups."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic_core import from_json

from flash.core.archive import size_text
from flash.core.errors import ConflictError, first_line
from flash.core.messages import Message

_STEP = b'{"step": '


class PlayedTurn(BaseModel):
    tokens: Annotated[int, BeforeValidator(lambda tokens: len(tokens) if isinstance(tokens, list) else tokens)]
    """How many were sampled."""
    cut_off: bool


class Played(BaseModel):
    messages: list[Message] = []
    """Those after the prompt."""
    turns: list[PlayedTurn] = []
    out_of_room: bool = False
    reward: float | None = None
    turn_rewards: list[float] | None = None
    advantages: list[float] | None = None
    """For GRPO, the weight that each turn was trained with. Older runs did not store it."""
    kl: float | None = None
    """For OPD, its distance from the teacher, a token."""
    error: str | None = None
    """How the scorer failed. With a `reward` too, the answer crashed it, and that reward is the lowest."""


class Group(BaseModel):
    """What was sampled for one row."""

    row: str
    input: str
    episodes: list[Played]


class Rollouts(BaseModel):
    step: int
    """0 while no checkpoint has stored any."""
    last_step: int
    """The last of which episodes are stored."""
    groups: list[Group]


def read_step(file: IO[bytes], step: int, most_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """A step's entries, from a checkpoint's file. With `most_bytes`, it reads at most 100 times that to find them."""
    kept = passed = 0
    try:
        with gzip.open(file) as lines:
            while line := lines.readline(most_bytes + 1 if most_bytes else -1):
                # The step comes first, which saves parsing the others'.
                number = int(line[len(_STEP) : 30].replace(b"}", b",").partition(b",")[0])
                if number > step:
                    return
                kept, passed = kept + len(line) * (number == step), passed + max(len(line), 1000)
                if most_bytes and (max(kept, len(line)) > most_bytes or passed > 100 * most_bytes):
                    limit = size_text(most_bytes)
                    raise ConflictError(f"these episodes are too large to show ({limit}); use `flash runs samples`")
                if number == step:
                    yield _parsed(line)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise ConflictError(f"the stored episodes cannot be read: {first_line(error)}") from None


def in_groups(entries: Iterable[dict[str, Any]]) -> list[Group]:
    """A step holds each row once, and a row's episodes follow each other."""
    rows = groupby(entries, lambda entry: (entry.get("row", ""), entry.get("input", "")))
    try:
        return [Group.model_validate({"row": row, "input": text, "episodes": [*some]}) for (row, text), some in rows]
    except ValidationError as error:
        raise ConflictError(f"the stored episodes cannot be read: {error.errors()[0]['msg']}") from None


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return from_json(line)
    except ValueError:  # An environment may have said half of a surrogate pair, which no answer can carry.
        return from_json(json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace"))
