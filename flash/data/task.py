"""An environment as the trainer and the checks see it, whichever form the user wrote it in."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from flash.core.errors import InputError
from flash.core.messages import Message, Reply, Tool, answer_of, images_of
from flash.data.location import LocatedError, SourceLocation

# About a million tokens, and over a hundred characters for each token of the longest context.
MAX_TEXT_CHARS = 4_000_000
TOO_MUCH_TEXT = f"over the limit of {MAX_TEXT_CHARS:,} characters of text"
# Rows are read and checked in pages of one size, so that an environment server can reuse a page's episodes.
ROWS_AT_ONCE = 2000
KEY_CHARS = 16

OTHER_ROWS = "has other rows, or another order, each time it loads; seed whatever makes them"


@dataclass(slots=True)
class Example:
    """One row of a task, as messages that are not yet tokenized."""

    number: int
    """Its index among all the task's examples."""
    where: SourceLocation
    input: str
    """With a few words for each of the row's images, which tell it from other images."""
    prompt: list[Message]
    answer: list[Message]
    """The reference answer, which ends with the assistant's turn; empty where the row has none."""
    tools: Sequence[Tool] = ()
    earlier_turns: int = 0
    """How many messages at the end of `prompt` SFT learns from too, as it does for a logged conversation."""
    variant: str = ""
    """What tells it from others, where most rows have the same input."""
    columns: str = ""
    """A digest of the whole row, where an environment's code may read any of it."""
    reference: str | None = None
    """What a stock reward compares, where that is not the answer itself."""
    held_out: bool = False
    suite: str | None = None
    """The suite of `evaluations.py` that it is a case of."""
    drop_reason: str | None = None
    """Why the row is dropped."""
    warning: str | None = None
    """A data warning: what part of the row goes unused."""
    fault: str | None = None
    """Why the row cannot be read. This stops a run."""
    rejected: Sequence[Message] = ()
    """For DPO and KTO, a bad answer to the same prompt. `answer` is then the good one, if the row has one."""

    @classmethod
    def unreadable(cls, number: int, where: SourceLocation, fault: str) -> "Example":
        return cls(number, where, "", [], [], fault=fault)

    @property
    def expected(self) -> str | None:
        return self.reference or (answer_of(self.answer[-1]) if self.answer else None)

    @property
    def folded_input(self) -> str:
        """The same for rows that ask the same thing, whatever their letter case, spacing or system prompt."""
        return " ".join(self.input.casefold().split()) + self.variant

    @property
    def key(self) -> str:
        return _digest(self.folded_input)

    @property
    def content(self) -> str:
        """A digest of what it asks and of its right answer. Its location and its prompt's wording play no part."""
        rejected = map(answer_of, self.rejected)
        return _digest(repr([self.suite, self.input, self.variant, self.columns or self.expected, *rejected]))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=KEY_CHARS // 2).hexdigest()


def within_limit(example: Example) -> Example:
    """The example, or a small one that is dropped if it has too much text. Images do not count."""
    size = len(repr(example.tools)) if example.tools else 0
    for message in (*example.prompt, *example.answer, *example.rejected):
        size += len(message["content"])
        if len(message) > 2:
            size += len(repr([value for key, value in message.items() if key != "content"]))
    if max(size, len(example.input), len(example.reference or "")) <= MAX_TEXT_CHARS:
        return example
    emptied = replace(example, prompt=[], answer=[], tools=(), earlier_turns=0, reference=None, rejected=())
    return replace(emptied, input=example.input[:MAX_TEXT_CHARS], drop_reason=TOO_MUCH_TEXT)


class Opening(NamedTuple):
    """How an episode begins."""

    prompt: list[Message]
    tools: Sequence[Tool]


class Step(NamedTuple):
    """The environment's side of a turn."""

    messages: list[Message]
    done: bool
    tool_errors: int = 0


class Score(NamedTuple):
    """An episode's reward, or why it has none."""

    value: float | None
    error: str | None = None
    turns: list[float] | None = None
    """A reward for each of the assistant's turns, where the environment gave them; empty if they were unusable."""
    crashed: bool = False
    """The answer itself caused `error`, and `value` is the lowest score."""
    reason: str | None = None
    parts: Mapping[str, float | None] = {}
    """By name. They are shown, and play no part in training."""
    parts_problem: str | None = None
    """Why some of them cannot be shown."""
    is_declined: bool = False
    """Whether the reward returned None, which leaves the episode unscored on purpose."""

    @property
    def failure(self) -> str | None:
        """The error, unless that is the answer's fault."""
        return None if self.crashed else self.error


class TriedAnswer(NamedTuple):
    """One answer that a check has tried on one row."""

    number: int
    answer: int | None
    """Its index among the made-up answers, or None for the row's reference."""
    score: Score
    seconds: float
    hung: bool = False


class LostError(InputError):
    """Through no fault of its own, an episode's state is gone. It has to begin again."""


class EpisodeSession(Protocol):
    """One episode, on the environment's side. A call raises InputError if the environment fails."""

    def start(self) -> Opening: ...

    def step(self, reply: Reply, tokens: list[int]) -> Step: ...

    def close(self) -> None: ...


class Task(ABC):
    """A source of examples, episodes and rewards: a dataset or an `environment.py`."""

    has_reward = False
    reward_advice = "define score_response, score_episode or reward_funcs"
    scorer = ""
    """A digest of the code and the parameters that its scores depend on."""
    multi_turn = False
    scores_groups = False
    """Whether the reward wants all of a row's episodes in one call."""
    concurrency = 0
    """How many turns, and how many scorings, may be under way at once. At 0 they are too quick to be worth a thread."""
    unread_parameters: Sequence[str] = ()
    is_judged = False
    """Whether a model grades the answers, and so needs no reference to tell a wrong one."""
    image_observations = False
    """Whether its replies may hold images."""
    is_raw_text = False
    """Whether its examples stand for documents, and have no messages."""

    def __init__(self, source: str) -> None:
        self.source = SourceLocation(source)
        """The file that stands for it in messages."""
        self.notes: list[str] = []
        """What reading the files skipped or assumed."""

    @abstractmethod
    def read(self) -> Iterator[Example]:
        """Every example in turn, training rows first, without holding them."""

    @abstractmethod
    def session(self, example: Example) -> EpisodeSession: ...

    @abstractmethod
    def score(self, sessions: Sequence[EpisodeSession]) -> list[Score]:
        """Score ended episodes of one example."""

    @abstractmethod
    def try_answers(self, rows: Sequence[tuple[Example, list[str]]], seconds: float) -> Iterator[TriedAnswer]:
        """Score each row's reference and made-up answers, beginning no further row once `seconds` have passed."""

    def loads_alike(self) -> bool:
        """Whether loading it again gives the same rows."""
        return True

    @abstractmethod
    def close(self) -> None: ...

    @cached_property
    def examples(self) -> list[Example]:
        return list(self.read())

    @cached_property
    def train(self) -> list[Example]:
        return [example for example in self._readable() if not example.held_out]

    @cached_property
    def eval(self) -> list[Example] | None:
        """None where the user named no held-out rows."""
        return [example for example in self._readable() if example.held_out and not example.suite] or None

    @cached_property
    def first_image(self) -> SourceLocation | None:
        """What shows that the model will be given images, if it will."""
        if self.image_observations:
            return self.source
        return next((one.where for one in self.examples if images_of(one.prompt) or images_of(one.answer)), None)

    def _readable(self) -> list[Example]:
        if faulty := next((example for example in self.examples if example.fault), None):
            raise LocatedError(faulty.where, str(faulty.fault))
        return self.examples

    def _note(self, where: SourceLocation, text: str) -> None:
        line = f"{where}: {text}"
        if line not in self.notes:
            self.notes.append(line)


def made_up_turn(message: Message) -> tuple[Reply, list[int]]:
    """A message that no model sampled, as a reply with about as many ids as it would have tokens."""
    text = answer_of(message)
    return Reply(message, text), list(text.encode()[::4])
