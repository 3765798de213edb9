"""Chooses the cases of the verdict and of its suites, and those that choose the best checkpoint."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice

from flash.core.errors import InputError
from flash.core.spec import RunSpec
from flash.core.watch import MOST_CHOOSING_CASES
from flash.core.wording import counted
from flash.envs.place import first_few
from flash.envs.task import Example, Task
from flash.train.rows import Encoder, Row, Tokenizing
from flash.train.split.relatives import Family, Relatives, Repeats

DEFAULT_CASES = 500
# Where nearly every row is related to too many others, the search gives up after this many tries for each case.
MOST_TRIES = 40
_RELATED = "a near-duplicate with the same answer, or a part of the same conversation"


class Splitter:
    """Each case takes its relatives out of the training rows, until half of those are gone.

    Cases are tried in the order of their keys, so the run's seed and the order of the rows play no part.
    """

    def __init__(self, spec: RunSpec, task: Task, renderer: Tokenizing, inherited: set[str], by_input: bool) -> None:
        """`inherited` are the keys that earlier runs trained on.

        `by_input` gives the training rows of a checkpoint of format 1, from which only repeats were taken out.
        """
        self._spec = spec
        self._task = task
        self._renderer = renderer
        self._inherited = inherited
        self._by_input = by_input
        self._left = {example.number for example in task.train}
        self._fewest_left = len(self._left) - len(self._left) // 2
        self.warnings: list[str] = []

    @cached_property
    def relatives(self) -> Relatives:
        return Relatives(self._task.examples)

    @property
    def pool(self) -> list[Example]:
        """The rows that are left to train on."""
        return [example for example in self._task.train if example.number in self._left]

    def verdict_cases(self) -> list[Row]:
        task, asked = self._task, self._spec.train.eval_examples
        if task.eval is not None:
            return self._given_cases(task.eval, "held-out row", needs_answer=not task.has_reward)
        return self._hold_out(self._inherited, min(len(task.train) // 10, DEFAULT_CASES) if asked is None else asked)

    def suite_cases(self) -> dict[str, list[Row]]:
        suites = {}
        for name, examples in groupby((one for one in self._task.examples if one.suite), lambda one: str(one.suite)):
            if cases := self._given_cases(list(examples), f"`{name}` case", needs_answer=False):
                suites[name] = cases
            else:
                self.warnings.append(f"the suite `{name}` is not run: a verdict takes at least two cases")
        return suites

    def choosing_cases(self) -> list[Row]:
        """From the training rows, so that the verdict has the same cases with and without `eval_every`."""
        task = self._task
        wanted = min(len(task.train) // 10, self._spec.train.eval_examples or DEFAULT_CASES, MOST_CHOOSING_CASES)
        judged = {example.key for example in task.examples if example.held_out}
        self._fewest_left = len(self._left) - len(self._left) // 2
        left = set(self._left)
        cases = self._hold_out(self._inherited | judged, wanted)
        if self._inherited and 2 * len(cases) < wanted:
            self._left = left
            cases = self._hold_out(judged, wanted)
            self.warnings.append(
                "the cases that choose the best checkpoint were trained on by a run that this one builds on"
            )
        if not cases:
            raise InputError(
                "train.eval_every sets a tenth of the training rows aside, and needs at least 20 usable ones"
            )
        return cases

    def unrelated_to(self, rows: list[Row], cases: list[Row]) -> list[Row]:
        """Those of `cases` that `rows` do not give away. It is all of them, unless the split was by input."""
        trained = {row.example.key for row in rows}
        families = self.relatives.families([case.example for case in cases], len(cases))
        return [case for case, family in zip(cases, families, strict=True) if not _meets(family, trained)]

    def _hold_out(self, seen: set[str], wanted: int) -> list[Row]:
        if not wanted:
            return []
        relatives = Repeats(self.pool) if self._by_input else self.relatives
        encoder = Encoder(self._spec, self._renderer, held_out=True)
        left_before = set(self._left)
        candidates = (one for one in _one_of_each_key(self.pool) if one.number in self._left and one.key not in seen)
        cases: list[Row] = []
        for family in relatives.families(islice(candidates, MOST_TRIES * wanted), 2 * wanted):
            if len(cases) == wanted or len(self._left) == self._fewest_left:
                break
            if family.example.number not in self._left or _meets(family, seen) or not self._has_room_for(family):
                continue
            members = _one_of_each_key(one for one in family.conversation if one.number in self._left)
            if found := encoder.rows(filter(None, map(relatives.as_case, members)), wanted - len(cases)):
                cases += found
                self._take_out(family)
        if len(cases) < 2:
            self._left = left_before
            return []
        return cases

    def _given_cases(self, examples: list[Example], noun: str, needs_answer: bool) -> list[Row]:
        """The user's own test set stays whole where it can: it is their relatives that are not trained on."""
        encoder = Encoder(self._spec, self._renderer, held_out=True)
        wanted = self._spec.train.eval_examples or DEFAULT_CASES
        left_before = set(self._left)
        given_away: list[Example] = []
        cases: list[Row] = []
        for family in self.relatives.families(self._distinct_and_unseen(examples, noun), 2 * wanted):
            if len(cases) == wanted:
                break
            case = self.relatives.as_case(family.example)
            if not case or _meets(family, self._inherited) or not self._has_room_for(family):
                given_away.append(family.example)
            elif row := encoder.row(case, needs_answer):
                cases.append(row)
                self._take_out(family)
        self.warnings += encoder.account(noun)
        if given_away:
            places = first_few([example.where for example in given_away])
            why = f"training has {_RELATED}"
            self.warnings.append(f"{counted(len(given_away), noun)} left out of the verdict, since {why}: {places}")
        if len(cases) < 2 or self._by_input:
            self._left = left_before
        if taken := left_before - self._left:
            places = first_few([example.where for example in self._task.train if example.number in taken])
            why = f"a {noun} is {_RELATED}"
            self.warnings.append(f"{counted(len(taken), 'training row')} set aside, since {why}: {places}")
        return cases if len(cases) > 1 else []

    def _distinct_and_unseen(self, examples: list[Example], noun: str) -> Iterable[Example]:
        offered = {example.key for example in self._task.train if not example.flaw}
        # A sample of a file may well be tested on the rest of it.
        is_sample = self._spec.train.max_examples and all(example.key in offered for example in examples)
        seen = self._inherited if is_sample else self._inherited | offered
        unseen = sorted((example for example in examples if example.key not in seen), key=lambda example: example.key)
        if overlap := len(examples) - len(unseen):
            why = "this run, or one that it builds on, has that input among its training rows"
            self.warnings.append(f"{counted(overlap, noun)} left out of the verdict: {why}")
        # A repeat gets the same answer, so it is no further evidence.
        distinct = {repr((example.folded_input, example.prompt, example.answer)): example for example in unseen}
        if repeats := len(unseen) - len(distinct):
            self.warnings.append(f"{counted(repeats, f'repeated {noun}')} left out of the verdict")
        return distinct.values()

    def _has_room_for(self, family: Family) -> bool:
        return len(self._left) - sum(row.number in self._left for row in family.rows) >= self._fewest_left

    def _take_out(self, family: Family) -> None:
        self._left.difference_update(row.number for row in family.rows)


def _meets(family: Family, keys: set[str]) -> bool:
    return any(row.key in keys for row in family.rows)


def _one_of_each_key(examples: Iterable[Example]) -> Iterator[Example]:
    by_key = groupby(sorted(examples, key=lambda example: example.key), key=lambda example: example.key)
    return (next(repeats) for _, repeats in by_key)
