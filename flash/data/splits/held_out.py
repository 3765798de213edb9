"""Chooses the cases of the verdict and of its suites, and those that choose the best checkpoint."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice

from flash.core.alerts import MOST_CHOOSING_CASES
from flash.core.errors import InputError
from flash.core.wording import counted
from flash.data.location import first_few
from flash.data.splits.relatives import RelatedRows, Relatives, Repeats
from flash.data.tables.examples import ExampleTable
from flash.data.tokenizing import Encoder, Row, Tokenizing
from flash.spec.schema import RunSpec

DEFAULT_CASES = 500
# Where nearly every row is related to too many others, the search gives up after this many tries for each case.
MOST_TRIES = 40
_RELATED = "a near-duplicate with the same answer, or a part of the same conversation"


class Splitter:
    """Each case takes its relatives out of the training rows, until half of those are gone.

    Cases are tried in the order of their keys, so the run's seed and the order of the rows play no part.
    """

    def __init__(
        self, spec: RunSpec, examples: ExampleTable, renderer: Tokenizing, inherited: set[str], by_input: bool
    ) -> None:
        """`inherited` are the keys that earlier runs trained on.

        `by_input` gives the training rows of a checkpoint of format 1, from which only repeats were taken out.
        """
        self._spec = spec
        self._examples = examples
        self._keys = examples.keys
        self._renderer = renderer
        self._inherited = inherited
        self._by_input = by_input
        is_held_out = examples.column("held_out")
        self._suites = examples.column("suite")
        self._held_out = [number for number, held_out in enumerate(is_held_out) if held_out]
        self.train = [number for number, held_out in enumerate(is_held_out) if not held_out]
        """The numbers of the rows that were given to train on."""
        self.eval = [number for number in self._held_out if not self._suites[number]]
        """And of those that were given to hold out."""
        self._left = set(self.train)
        self._fewest_left = len(self._left) - len(self._left) // 2
        self.warnings: list[str] = []

    @cached_property
    def relatives(self) -> Relatives:
        return Relatives(self._examples)

    @property
    def pool(self) -> list[int]:
        """The rows that are left to train on."""
        return [number for number in self.train if number in self._left]

    def verdict_cases(self, has_reward: bool) -> list[Row]:
        """Those that were given, or else some of the training rows."""
        if self.eval:
            return self._given_cases(self.eval, "held-out row", needs_answer=not has_reward)
        asked = self._spec.train.eval_examples
        return self._hold_out(self._inherited, min(len(self.train) // 10, DEFAULT_CASES) if asked is None else asked)

    def suite_cases(self) -> dict[str, list[Row]]:
        """By each suite's name."""
        suites = {}
        in_suites = (number for number, suite in enumerate(self._suites) if suite)
        for name, numbers in groupby(in_suites, self._suites.__getitem__):
            if cases := self._given_cases(list(numbers), f"`{name}` case", needs_answer=False):
                suites[name] = cases
            else:
                self.warnings.append(f"the suite `{name}` is not run: a verdict takes at least two cases")
        return suites

    def choosing_cases(self) -> list[Row]:
        """From the training rows, so that the verdict has the same cases with and without `eval_every`."""
        wanted = min(len(self.train) // 10, self._spec.train.eval_examples or DEFAULT_CASES, MOST_CHOOSING_CASES)
        judged = {self._keys[number] for number in self._held_out}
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

    def unrelated_to(self, trained: set[str], cases: list[Row]) -> list[Row]:
        """Those of `cases` that no row with a `trained` key gives away. All of them, unless the split was by input."""
        families = self.relatives.families([case.example.number for case in cases], len(cases))
        return [case for case, family in zip(cases, families, strict=True) if not self._meets(family, trained)]

    def _hold_out(self, seen: set[str], wanted: int) -> list[Row]:
        if not wanted:
            return []
        relatives = Repeats(self._examples, self.pool) if self._by_input else self.relatives
        encoder = Encoder(self._spec, self._renderer, held_out=True)
        left_before = set(self._left)
        distinct = self._one_of_each_key(self.pool)
        candidates = (number for number in distinct if number in self._left and self._keys[number] not in seen)
        cases: list[Row] = []
        for family in relatives.families(islice(candidates, MOST_TRIES * wanted), 2 * wanted):
            if len(cases) == wanted or len(self._left) == self._fewest_left:
                break
            if family.number not in self._left or self._meets(family, seen) or not self._has_room_for(family):
                continue
            members = self._one_of_each_key(number for number in family.conversation if number in self._left)
            examples = (relatives.as_case(self._examples[number]) for number in members)
            if found := encoder.rows(filter(None, examples), wanted - len(cases)):
                cases += found
                self._left.difference_update(family.rows)
        if len(cases) < 2:
            self._left = left_before
            return []
        return cases

    def _given_cases(self, numbers: list[int], noun: str, needs_answer: bool) -> list[Row]:
        """The user's own test set stays whole where it can: it is their relatives that are not trained on."""
        encoder = Encoder(self._spec, self._renderer, held_out=True)
        wanted = self._spec.train.eval_examples or DEFAULT_CASES
        left_before = set(self._left)
        given_away: list[int] = []
        cases: list[Row] = []
        for family in self.relatives.families(self._distinct_and_unseen(numbers, noun), 2 * wanted):
            if len(cases) == wanted:
                break
            case = self.relatives.as_case(self._examples[family.number])
            if not case or self._meets(family, self._inherited) or not self._has_room_for(family):
                given_away.append(family.number)
            elif row := encoder.row(case, needs_answer):
                cases.append(row)
                self._left.difference_update(family.rows)
        self.warnings += encoder.account(noun)
        if given_away:
            places = self._first_few(given_away)
            why = f"training has {_RELATED}"
            self.warnings.append(f"{counted(len(given_away), noun)} left out of the verdict, since {why}: {places}")
        if len(cases) < 2 or self._by_input:
            self._left = left_before
        if taken := left_before - self._left:
            places = self._first_few(sorted(taken))
            why = f"a {noun} is {_RELATED}"
            self.warnings.append(f"{counted(len(taken), 'training row')} set aside, since {why}: {places}")
        return cases if len(cases) > 1 else []

    def _distinct_and_unseen(self, numbers: list[int], noun: str) -> Iterable[int]:
        keys = self._keys
        has_flaw = self._examples.column("has_flaw")
        offered = {keys[number] for number in self.train if not has_flaw[number]}
        # A sample of a file may well be tested on the rest of it.
        is_sample = self._spec.train.max_examples and all(keys[number] in offered for number in numbers)
        seen = self._inherited if is_sample else self._inherited | offered
        unseen = sorted((number for number in numbers if keys[number] not in seen), key=keys.__getitem__)
        if overlap := len(numbers) - len(unseen):
            why = "this run, or one that it builds on, has that input among its training rows"
            self.warnings.append(f"{counted(overlap, noun)} left out of the verdict: {why}")
        # A repeat gets the same answer, so it is no further evidence.
        examples = self._examples.at(unseen)
        distinct = {hash(repr((one.folded_input, one.prompt, one.answer))): one.number for one in examples}
        if repeats := len(unseen) - len(distinct):
            self.warnings.append(f"{counted(repeats, f'repeated {noun}')} left out of the verdict")
        return distinct.values()

    def _has_room_for(self, family: RelatedRows) -> bool:
        return len(self._left) - sum(row in self._left for row in family.rows) >= self._fewest_left

    def _meets(self, family: RelatedRows, keys: set[str]) -> bool:
        return any(self._keys[row] in keys for row in family.rows)

    def _one_of_each_key(self, numbers: Iterable[int]) -> Iterator[int]:
        key_of = self._keys.__getitem__
        return (next(repeats) for _, repeats in groupby(sorted(numbers, key=key_of), key=key_of))

    def _first_few(self, numbers: list[int]) -> str:
        """A fourth place shows that there are more."""
        return first_few([self._examples[number].where for number in numbers[:4]])
