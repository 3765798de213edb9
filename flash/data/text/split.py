"""Chooses the documents that are held out. A document is never on both sides, nor are its near-duplicates."""

from collections.abc import Collection
from functools import cached_property

from flash.core.alerts import MOST_VALIDATION_CASES
from flash.core.errors import InputError
from flash.core.wording import counted
from flash.data.location import first_few
from flash.data.splits.held_out import DEFAULT_CASES, MAX_TRIES
from flash.data.tables.examples import ExampleTable
from flash.data.text.overlap import OverlapIndex
from flash.data.text.task import TextTask
from flash.spec.schema import RunSpec

FEWEST_TO_SPLIT = 10
# Of the training text. Documents differ so much in length that a tenth of them may be most of it.
USUAL_SHARE = 0.25
MOST_SHARE = 0.5
# With fewer, even equal gains leave zero inside the interval.
FEWEST_FOR_A_RESULT = 7


class DocumentSplitter:
    """Documents are tried in the order of their keys, so the run's seed and the files' names play no part."""

    def __init__(self, spec: RunSpec, task: TextTask, documents: ExampleTable, inherited: set[str]) -> None:
        """`inherited` are the keys that earlier runs trained on."""
        self._asked = spec.train.eval_examples
        self._validation_cause = spec.train.validation_cause
        self._task = task
        self._documents = documents
        self._keys = documents.keys
        self._inherited = inherited
        is_held_out = documents.column("held_out")
        usable = [number for number, is_empty in enumerate(documents.column("is_dropped")) if not is_empty]
        self.train = [number for number in usable if not is_held_out[number]]
        self.eval = [number for number in usable if is_held_out[number]]
        self._is_given = True in is_held_out
        self._left = set(self.train)
        self.warnings: list[str] = []

    @property
    def pool(self) -> list[int]:
        """The documents that are left to train on."""
        return sorted(self._left)

    def verdict_documents(self) -> list[int]:
        """Those that were given to hold out, or else some of the training documents."""
        if self._is_given:
            return self._given()
        if self._asked:
            return self._hold_out(self._asked, MOST_SHARE)
        return self._hold_out(min(self._tenth(), DEFAULT_CASES), USUAL_SHARE)

    def validation_documents(self) -> list[int]:
        """Those that choose the best checkpoint."""
        found = self._hold_out(min(self._tenth(), self._asked or DEFAULT_CASES, MOST_VALIDATION_CASES), USUAL_SHARE)
        if not found:
            need = f"needs at least {FEWEST_TO_SPLIT} that are unrelated, and that no earlier run trained on"
            raise InputError(f"{self._validation_cause} sets a tenth of the documents aside, and {need}")
        return found

    def clusters(self, numbers: Collection[int]) -> dict[int, str]:
        """For each of these documents, a name that it shares with its near-duplicates, also through others."""
        names: dict[int, str] = {}
        unnamed = set(numbers)
        for first in sorted(numbers, key=self._keys.__getitem__):
            waiting = unnamed & {first}
            while waiting:
                number = waiting.pop()
                names[number] = self._keys[first]
                unnamed.remove(number)
                waiting |= self._index.related(number) & unnamed
        return names

    def size_warnings(self, clusters: int) -> list[str]:
        """About a verdict that rests on so many independent documents."""
        advice = "split long ones into several files, such as chapters, or add an eval_dataset"
        if not clusters and self._is_given:
            return ["there will be no verdict: too little of eval_dataset can be used"]
        if not clusters:
            rule = "documents are held out whole, with their near-duplicates"
            have = counted(len(self.train), "document")
            return [f"there will be no verdict: {rule}, and of {have} too few can be spared; {advice}"]
        if clusters < FEWEST_FOR_A_RESULT:
            few = f"with only {counted(clusters, 'independent document')} held out"
            advice = "split eval_dataset into more" if self._is_given else f"raise train.eval_examples, {advice}"
            return [f"{few}, the verdict gives the loss, but a clear change takes {FEWEST_FOR_A_RESULT}; {advice}"]
        if self._asked and clusters < self._asked:
            return [f"train.eval_examples asks for {self._asked:,} documents, but only {clusters:,} can be had"]
        return []

    @cached_property
    def _index(self) -> OverlapIndex:
        return OverlapIndex(lambda: self._task.texts(self.train + self.eval), self._keys)

    def _tenth(self) -> int:
        return max(2, len(self.train) // 10) if len(self.train) >= FEWEST_TO_SPLIT else 0

    def _hold_out(self, wanted: int, share: float) -> list[int]:
        """Each takes its near-duplicates out of training, up to `share` of the text."""
        if not wanted or len(self._left) < 2:
            return []
        left_before = set(self._left)
        room = share * self._size(self._left)
        passed: set[int] = set()
        found: list[int] = []
        tries = MAX_TRIES * wanted
        for number in sorted(self._left, key=self._keys.__getitem__):
            if len(found) == wanted or not tries:
                break
            if number in passed or number not in self._left or self._keys[number] in self._inherited:
                continue
            tries -= 1
            related = self._index.related(number)
            size = self._size(related & self._left)
            if size > room or self._was_trained(related):
                if len(related) > 2 and self._size([number]) <= room:
                    passed |= related  # A large group of copies would be found again from each of them.
                continue
            room -= size
            self._left -= related
            found.append(number)
        if len(found) < 2:
            self._left = left_before
            return []
        return found

    def _given(self) -> list[int]:
        """The user's own test set stays whole where it can: it is the near-duplicates that are not trained on."""
        offered = {self._keys[number] for number in self.train}
        distinct = {self._keys[number]: number for number in self.eval}
        room = MOST_SHARE * self._size(self._left)
        found: list[int] = []
        leaked: list[int] = []
        for key, number in sorted(distinct.items()):
            if len(found) == (self._asked or DEFAULT_CASES):
                break
            related = self._index.related(number)
            size = self._size(related & self._left)
            if key in offered or size > room or self._was_trained(related):
                leaked.append(number)
                continue
            room -= size
            self._left -= related
            found.append(number)
        why = "this run, or one that it builds on, trains on the same text"
        self._warn(leaked, "held-out document", f"left out of the verdict, since {why}")
        taken = [number for number in self.train if number not in self._left]
        self._warn(taken, "training document", "set aside, since a held-out document shares its text")
        return found

    def _size(self, numbers: Collection[int]) -> int:
        return sum(map(self._index.characters.__getitem__, numbers))

    def _was_trained(self, numbers: Collection[int]) -> bool:
        return any(self._keys[number] in self._inherited for number in numbers)

    def _warn(self, numbers: list[int], noun: str, what: str) -> None:
        if numbers:
            locations = first_few([self._documents[number].where for number in sorted(numbers)[:4]])
            self.warnings.append(f"{counted(len(numbers), noun)} {what}: {locations}")
