"""The environment of DPO and KTO: a data file of pairs, or of marked answers."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from flash.core.errors import InputError
from flash.core.messages import images_of, with_image_labels
from flash.data.formats.columns import NoColumnError, pair_columns
from flash.data.formats.conversations import to_conversation, user_text
from flash.data.formats.error_cells import ERROR_CELL, is_error_cell
from flash.data.formats.images import ImageLoader, file_loader
from flash.data.formats.messages import with_system
from flash.data.formats.preferences import Marks, PairReader, PreferenceRow, UnusableError, last_turn_of
from flash.data.formats.ratings import rates_another_column
from flash.data.location import LocatedError, SourceLocation
from flash.data.task import Example
from flash.envs.dataset_task import DatasetTask
from flash.envs.rewards import reference_flaw
from flash.spec.algorithms import Preferences
from flash.spec.schema import EnvironmentSpec

_PAIR_COLUMNS = "`chosen` and `rejected`, or `preferred_output` and `non_preferred_output`"


class PreferenceTask(DatasetTask):
    """Examples with a good answer, a bad one, or both. Its reward scores only a suite, beside the preferences."""

    def __init__(self, spec: EnvironmentSpec, train: Sequence[Path], eval: Sequence[Path], kind: Preferences) -> None:
        super().__init__(spec, train, eval, supervised=True)
        self.has_reward = False
        self._kind = kind
        self._pairs = PairReader(spec.input)

    def _read(self, file: Path, numbers: Iterator[int]) -> Iterator[Example]:
        load = file_loader(file)
        has_pairs = False
        for where, fields, fault in self._records(file):
            number = next(numbers)
            if fault:
                yield Example.unreadable(number, where, fault)
                continue
            try:
                if pair := pair_columns(tuple(fields)):
                    has_pairs = True
                    self._require_no_other_output(where, pair[0])
                    judged = self._pairs.read(fields, load)
                elif has_pairs and self._kind == "pairs":
                    raise UnusableError("an empty answer")
                else:
                    judged = self._marked(where, fields, load)
                yield self._example_of(number, where, judged)
            except UnusableError as error:
                yield Example(number, where, "", [], [], drop_reason=str(error))
            except LocatedError:
                raise
            except InputError as error:
                yield Example.unreadable(number, where, str(error))

    def _require_no_other_output(self, where: SourceLocation, chosen: str) -> None:
        output = self._spec.output
        if output and output.casefold() != chosen.casefold():
            raise LocatedError(
                where, f"environment.output is `{output}`, but a pair has its own answers; remove the key"
            )

    def _marked(self, where: SourceLocation, fields: dict[str, Any], load: ImageLoader) -> PreferenceRow:
        if self._kind == "pairs":
            raise LocatedError(
                where,
                f"dpo needs pairs, in {_PAIR_COLUMNS}, but the columns are {', '.join(map(str, fields))}. "
                'For single answers that are marked good or bad, set algorithm = "kto"',
            )
        try:
            columns = self._finder.find(fields)
        except NoColumnError as error:
            raise InputError(str(error)) from None
        chat = to_conversation(fields, columns, load)
        if not columns.output and not columns.is_conversation and not chat.answer:
            raise self._finder.missing("output", fields)
        if chat.reference is None and rates_another_column(columns):
            raise LocatedError(
                where,
                f"a mark is on what a model said, which `{columns.output}` may not be; "
                "keep only the column that was rated, and name it `response`",
            )
        is_good = self._marks.is_good(fields, columns.unused)
        judged = last_turn_of(chat)
        return judged if is_good else judged._replace(chosen=[], rejected=judged.chosen)

    @cached_property
    def _marks(self) -> Marks:
        try:
            marks = Marks(self._table())
        except InputError as error:
            raise LocatedError(self.source, str(error)) from None
        self._note(self.source, f"answers are marked good or bad by `{marks.column}`")
        return marks

    def _example_of(self, number: int, where: SourceLocation, judged: PreferenceRow) -> Example:
        if images_of(judged.prompt + judged.chosen + judged.rejected):
            raise LocatedError(where, "the row has an image, and dpo and kto train only on text")
        messages = judged.prompt + judged.chosen + judged.rejected
        if any(is_error_cell(message["content"], where.file) for message in messages):
            raise UnusableError(ERROR_CELL)
        asked = user_text(map(with_image_labels, judged.prompt))
        if not asked:
            raise UnusableError("empty input")
        prompt = with_system(judged.prompt, self._spec.system)
        example = Example(number, where, asked, prompt, judged.chosen, judged.tools, rejected=judged.rejected)
        if self._spec.reward and judged.chosen and not reference_flaw(self._spec.reward, example.expected):
            example.reference = example.expected
        return example
