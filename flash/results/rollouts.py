"""The episodes that checkpoints store, read back in their groups."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic_core import from_json

from flash.common.archive import size_text
from flash.core.errors import ConflictError, first_line
from flash.core.messages import Message
from flash.core.reward_parts import Parts
from flash.spec.algorithms import objective_of

_STEP = b'{"step": '


class LoggedTurn(BaseModel):
    """One sampled turn of an episode."""

    tokens: Annotated[int, BeforeValidator(lambda tokens: len(tokens) if isinstance(tokens, list) else tokens)]
    """How many were sampled."""
    cut_off: bool


class LoggedEpisode(BaseModel):
    """One rollout, as a checkpoint stores it."""

    prompt: list[Message] | None = None
    """Only where it is not its group's."""
    messages: list[Message] = []
    """Those after the prompt."""
    turns: list[LoggedTurn] = []
    out_of_room: bool = False
    reward: float | None = None
    parts: Parts = {}
    """Of the reward, by name."""
    reason: str | None = None
    """What the reward said of it."""
    turn_rewards: list[float] | None = None
    advantages: list[float] | None = None
    """For GRPO, the weight that each turn was trained with."""
    kl: float | None = None
    """For OPD, its distance from the teacher, a token."""
    error: str | None = None
    """How the scorer failed. With a `reward` too, the answer crashed it, and that reward is the lowest."""


class Group(BaseModel):
    """What was sampled for one row."""

    row: str
    input: str
    prompt: list[Message] | None = None
    """The messages that its episodes began with. Checkpoints of format 1 have neither this nor `expected`."""
    expected: str | None = None
    """The row's reference answer."""
    no_signal: str | None = None
    """Why it teaches nothing, if that is so."""
    episodes: list[LoggedEpisode]

    def prompt_of(self, episode: LoggedEpisode) -> list[Message] | None:
        """The messages that one of its episodes began with."""
        return self.prompt if episode.prompt is None else episode.prompt


class Rollouts(BaseModel):
    """The episodes of one step."""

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
                kept += len(line) if number == step else 0
                passed += max(len(line), 1000)
                if most_bytes and (max(kept, len(line)) > most_bytes or passed > 100 * most_bytes):
                    limit = size_text(most_bytes)
                    raise ConflictError(f"these episodes are too large to show ({limit}); use `flash runs samples`")
                if number == step:
                    yield _parsed(line)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise ConflictError(f"the stored episodes cannot be read: {first_line(error)}") from None


def in_groups(entries: Iterable[dict[str, Any]], algorithm: str | None = None) -> list[Group]:
    """A row's episodes follow each other, and only the first has `expected`. `algorithm` is for `no_signal`."""
    groups: list[list[dict[str, Any]]] = []
    for entry in entries:
        is_same_row = groups and all(entry.get(key) == groups[-1][0].get(key) for key in ("row", "input"))
        if "expected" in entry or not is_same_row:
            groups.append([])
        groups[-1].append(entry)
    try:
        return [_group(group, algorithm) for group in groups]
    except ValidationError as error:
        raise ConflictError(f"the stored episodes cannot be read: {error.errors()[0]['msg']}") from None


def _group(entries: list[dict[str, Any]], algorithm: str | None) -> Group:
    """Its first entry holds what all have in common."""
    first, *others = entries
    episodes = [first | {"prompt": None}, *others]
    group = Group.model_validate({"row": "", "input": ""} | first | {"episodes": episodes})
    if objective_of(algorithm) == "reward":
        group.no_signal = _why_no_advantage(group.episodes)
    elif objective_of(algorithm) == "kl":
        group.no_signal = _why_not_distilled(group.episodes)
    return group


def _why_no_advantage(episodes: list[LoggedEpisode]) -> str | None:
    scored = [episode for episode in episodes if episode.reward is not None]
    rewards = {episode.reward for episode in scored}
    advantages = [advantage for episode in scored for advantage in episode.advantages or ()]
    has_signal = any(advantages) if advantages else len(rewards) > 1
    crashes = sum(bool(episode.error) for episode in scored)
    if has_signal:
        return None
    if not scored:
        return "no answer could be scored"
    if crashes == len(episodes):
        return "every answer crashed the scorer"
    if crashes == len(scored):
        return "every answer crashed the scorer or is unscored"
    if len(scored) == 1:
        return "only one answer has a score"
    if len(rewards) > 1:
        return "no turn did better than the others at its place"
    if crashes:
        return f"{crashes:,} of {len(episodes):,} answers crashed the scorer, and the others scored no higher"
    return "its rewards are all alike"


def _why_not_distilled(episodes: list[LoggedEpisode]) -> str | None:
    turns = [turn for episode in episodes for turn in episode.turns]
    return "every answer was cut off" if turns and all(turn.cut_off for turn in turns) else None


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return from_json(line)
    except ValueError:  # An environment may have said half of a surrogate pair, which no answer can carry.
        return from_json(json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace"))
