"""Chooses the cases of the verdict and of its suites, and those that choose the best checkpoint."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice

from flash.core.alerts import MOST_VALIDATION_CASES
from flash.core.errors import InputError
from flash.core.wording import counted
from flash.data.location import first_few
from flash.data.preferences import labels_of
from flash.data.splits.leakage import DuplicateIndex, LeakageIndex, RelatedRows
from flash.data.tables.examples import ExampleTable
from flash.data.tables.rows import Row
from flash.data.tokenizing import RowEncoder, Tokenizing
from flash.spec.schema import RunSpec

DEFAULT_CASES = 500
# Where nearly every row is related to too many others, the search gives up after this many tries for each case.
MAX_TRIES = 40
_RELATED = "a near-duplicate with the same answer, or a part of the same conversation"


class Splitter:
    """Splits off held-out cases. Each takes its related rows out of training, until half of the rows are gone.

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
        self._rows_per_case = 2 if spec.info.preferences == "marks" else 1
        """A good answer and a bad one are scored as a pair."""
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
    def leakage(self) -> LeakageIndex:
        return LeakageIndex(self._examples, with_all_answers=self._rows_per_case > 1)

    @property
    def pool(self) -> list[int]:
        """The rows that are left to train on."""
        return [number for number in self.train if number in self._left]

    def verdict_cases(self, has_reward: bool) -> list[Row]:
        """The test cases: the rows that were given to hold out, or else some of the training rows."""
        if self.eval:
            return self._given_cases(self.eval, "held-out row", needs_answer=not has_reward)
        asked = self._spec.train.eval_examples
        usual = min(len(self.train) // 10, DEFAULT_CASES * self._rows_per_case)
        return self._hold_out(self._inherited, usual if asked is None else asked * self._rows_per_case)

    def suite_cases(self) -> dict[str, list[Row]]:
        """The cases of each suite of `evaluations.py`, by its name."""
        suites = {}
        in_suites = (number for number, suite in enumerate(self._suites) if suite)
        for name, numbers in groupby(in_suites, self._suites.__getitem__):
            if cases := self._given_cases(list(numbers), f"`{name}` case", needs_answer=False):
                suites[name] = cases
            else:
                self.warnings.append(f"the suite `{name}` is not run: a verdict takes at least two cases")
        return suites

    def validation_cases(self) -> list[Row]:
        """Taken from the training rows, so that the verdict has the same cases with and without `eval_every`."""
        wanted = min(len(self.train) // 10, self._spec.train.eval_examples or DEFAULT_CASES, MOST_VALIDATION_CASES)
        judged = {self._keys[number] for number in self._held_out}
        self._fewest_left = len(self._left) - len(self._left) // 2
        left = set(self._left)
        cases = self._hold_out(self._inherited | judged, wanted)
        if self._inherited and 2 * len(cases) < wanted:
            self._left = left
            cases = self._hold_out(judged, wanted)
            warning = "the cases that choose the best checkpoint were trained on by a run that this one builds on"
            self.warnings.append(warning)
        if not cases:
            need = "needs at least 20 usable ones"
            raise InputError(f"{self._spec.train.validation_cause} sets a tenth of the training rows aside, and {need}")
        return cases

    def unrelated_to(self, trained: set[str], cases: list[Row]) -> list[Row]:
        """Those of `cases` that no row with a `trained` key gives away. All of them, unless the split was by input."""
        groups = self.leakage.groups([case.example.number for case in cases], len(cases))
        return [case for case, group in zip(cases, groups, strict=True) if not self._overlaps(group, trained)]

    def _hold_out(self, seen: set[str], wanted: int) -> list[Row]:
        if not wanted:
            return []
        leakage = DuplicateIndex(self._examples, self.pool) if self._by_input else self.leakage
        encoder = RowEncoder(self._spec, self._renderer, held_out=True)
        left_before = set(self._left)
        distinct = self._one_of_each_key(self.pool)
        candidates = (number for number in distinct if number in self._left and self._keys[number] not in seen)
        cases: list[Row] = []
        room = self._room_for_marks(wanted)
        for group in leakage.groups(islice(candidates, MAX_TRIES * wanted), 2 * wanted):
            if len(cases) == wanted or len(self._left) == self._fewest_left:
                break
            if group.number not in self._left or self._overlaps(group, seen) or not self._has_room_for(group):
                continue
            members = self._one_of_each_key(number for number in group.conversation if number in self._left)
            if self._rows_per_case > 1:
                members = self._one_of_each_mark(members, group)
            examples = (leakage.as_case(self._examples[number]) for number in members)
            found = encoder.rows(filter(None, examples), wanted - len(cases))
            marks = [mark for row in found for mark in labels_of(row.example)] if room else []
            if found and not (len(set(marks)) == 1 and room[marks[0]] <= 0):
                cases += found
                room.subtract(marks)
                self._left.difference_update(group.rows)
        if len(cases) < 2:
            self._left = left_before
            return []
        return cases

    def _room_for_marks(self, wanted: int) -> Counter[bool]:
        """For KTO, as many good answers as bad ones: a lone one that finds no partner is neither trained nor scored."""
        if self._rows_per_case == 1:
            return Counter()
        marks = Counter(mark for one in self._examples.at(self.pool) for mark in labels_of(one))
        each = min(wanted, marks[True], marks[False]) // 2
        return Counter({True: each, False: each})

    def _given_cases(self, numbers: list[int], noun: str, needs_answer: bool) -> list[Row]:
        """The user's own test set stays whole where it can: it is the related rows that are not trained on."""
        encoder = RowEncoder(self._spec, self._renderer, held_out=True)
        wanted = (self._spec.train.eval_examples or DEFAULT_CASES) * self._rows_per_case
        left_before = set(self._left)
        leaked: list[int] = []
        cases: list[Row] = []
        for group in self.leakage.groups(self._distinct_and_unseen(numbers, noun), 2 * wanted):
            if len(cases) == wanted:
                break
            case = self.leakage.as_case(self._examples[group.number])
            if not case or self._overlaps(group, self._inherited) or not self._has_room_for(group):
                leaked.append(group.number)
            elif rows := encoder.rows([case], 1, needs_answer):
                cases += rows
                self._left.difference_update(group.rows)
        self.warnings += encoder.drop_warnings(noun)
        if leaked:
            locations = self._first_few(leaked)
            why = f"training has {_RELATED}"
            self.warnings.append(f"{counted(len(leaked), noun)} left out of the verdict, since {why}: {locations}")
        if len(cases) < 2 or self._by_input:
            self._left = left_before
        if taken := left_before - self._left:
            locations = self._first_few(sorted(taken))
            why = f"a {noun} is {_RELATED}"
            self.warnings.append(f"{counted(len(taken), 'training row')} set aside, since {why}: {locations}")
        return cases if len(cases) > 1 else []

    def _distinct_and_unseen(self, numbers: list[int], noun: str) -> Iterable[int]:
        keys = self._keys
        is_dropped = self._examples.column("is_dropped")
        offered = {keys[number] for number in self.train if not is_dropped[number]}
        # A sample of a file may well be tested on the rest of it.
        is_sample = self._spec.train.max_examples and all(keys[number] in offered for number in numbers)
        seen = self._inherited if is_sample else self._inherited | offered
        unseen = sorted((number for number in numbers if keys[number] not in seen), key=keys.__getitem__)
        if overlap := len(numbers) - len(unseen):
            why = "this run, or one that it builds on, has that input among its training rows"
            self.warnings.append(f"{counted(overlap, noun)} left out of the verdict: {why}")
        # A repeat gets the same answer, so it is no further evidence.
        examples = self._examples.at(unseen)
        distinct = {
            hash(repr((one.folded_input, one.prompt, one.answer, one.rejected))): one.number for one in examples
        }
        if repeats := len(unseen) - len(distinct):
            self.warnings.append(f"{counted(repeats, f'repeated {noun}')} left out of the verdict")
        return distinct.values()

    def _has_room_for(self, group: RelatedRows) -> bool:
        return len(self._left) - sum(row in self._left for row in group.rows) >= self._fewest_left

    def _overlaps(self, group: RelatedRows, keys: set[str]) -> bool:
        return any(self._keys[row] in keys for row in group.rows)

    def _one_of_each_key(self, numbers: Iterable[int]) -> Iterator[int]:
        key_of = self._keys.__getitem__
        return (next(repeats) for _, repeats in groupby(sorted(numbers, key=key_of), key=key_of))

    def _one_of_each_mark(self, members: Iterable[int], group: RelatedRows) -> Iterator[int]:
        """For each of these prompts a good answer and a bad one, as far as it has them."""
        keys = {self._keys[number] for number in members}
        repeats = sorted(number for number in group.rows if number in self._left and self._keys[number] in keys)
        usable = (one for one in self._examples.at(repeats) if not one.drop_reason)
        return iter({(one.key, bool(one.answer)): one.number for one in usable}.values())

    def _first_few(self, numbers: list[int]) -> str:
        """A fourth location shows that there are more."""
        return first_few([self._examples[number].where for number in numbers[:4]])
