"""What a check found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flash.core.wording import first_few
from flash.envs.place import Place


class Problem(NamedTuple):
    where: Place
    message: str
    severity: Literal["error", "warning"]
    """An error fails `flash env test`."""
    stops_training: bool = False
    """Whether a run could not work, or could not learn. Other errors cost it only some episodes."""
    counted_by_run: bool = False
    """Whether a run says the same when it chooses its rows."""

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"


@dataclass
class Report:
    rows: int = 0
    """Training rows, whether they can be used or not."""
    held_out: int = 0
    suites: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    references: int = 0
    """Rows that have a reference answer which a reward could score."""
    references_scored: int = 0
    reference_reward: float | None = None
    wrong_reward: float | None = None
    readable: bool = False
    """Whether every row could be read."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(problem.severity == "warning" for problem in self.problems)

    def stop(self, where: Place, message: str) -> None:
        self.problems.append(Problem(where, message, "error", stops_training=True))

    def fail(self, where: Place, message: str, stops_training: bool = False) -> None:
        self.problems.append(Problem(where, message, "error", stops_training))

    def warn(self, where: Place, message: str, counted_by_run: bool = False) -> None:
        self.problems.append(Problem(where, message, "warning", counted_by_run=counted_by_run))


class Tally:
    """The first few places of one kind of problem, and how many there are."""

    def __init__(self, listed: int = 3) -> None:
        self.count, self._listed = 0, listed
        self._first: list[tuple[Place, str]] = []
        self._next: list[Place] = []

    def add(self, where: Place, message: str) -> None:
        self.count += 1
        if len(self._first) < self._listed:
            self._first.append((where, message))
        elif len(self._next) < 4:
            self._next.append(where)

    def entries(self) -> list[tuple[Place, str]]:
        if more := self.count - len(self._first):
            where, message = self._first[-1]
            head, line_break, rest = message.partition("\n")
            others = f"and {more:,} more like it: {first_few(self._next)}"
            return [*self._first[:-1], (where, f"{head} ({others}){line_break}{rest}")]
        return self._first
