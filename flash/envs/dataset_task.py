"""The environment that needs no Python: a data file, column names and a stock reward."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

from flash.core.errors import InputError
from flash.core.messages import Reply, answer_of, images_of
from flash.core.wording import counted
from flash.data.formats.columns import ColumnFinder, Columns, NoColumnError
from flash.data.formats.conversations import Conversation, to_conversation
from flash.data.formats.error_cells import ERROR_CELL, has_error_in_prompt, is_error_cell
from flash.data.formats.images import ImageLoader, file_loader, looks_like_image
from flash.data.formats.messages import with_system
from flash.data.formats.ratings import Ratings, Rejection, Table
from flash.data.formats.repeats import Repeats
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers import read_records
from flash.data.task import EpisodeSession, Example, Opening, Score, Step, Task, TriedAnswer
from flash.envs.rewards import REWARDS, reference_flaw
from flash.spec.schema import EnvironmentSpec

_PART_OF_THE_QUESTION = ("context", "passage", "document", "choices", "options", "instruction")


@dataclass
class OneAnswer:
    """An episode of a single turn."""

    example: Example
    response: str = ""

    def start(self) -> Opening:
        return Opening(self.example.prompt, self.example.tools)

    def step(self, reply: Reply, tokens: list[int]) -> Step:
        self.response = answer_of(reply.message)
        return Step([], done=True)

    def close(self) -> None:
        """Nothing is held open."""


class DatasetTask(Task):
    """Examples from data files, scored by a stock reward."""

    def __init__(self, spec: EnvironmentSpec, train: Sequence[Path], eval: Sequence[Path], supervised: bool) -> None:
        super().__init__(train[0].name)
        self._spec = spec
        self._files = {False: train, True: eval}  # By whether they are held out.
        self._supervised = supervised
        self._finder = ColumnFinder(spec.input, spec.output)
        self._ratings = Ratings(self._table)
        self._repeats = Repeats(self._table, self._ratings)
        self.has_reward = spec.reward is not None
        self.reward_advice = "set environment.reward"
        self.concurrency = 1 if spec.reward == "math" else 0  # Comparing two formulas can take seconds.

    def read(self) -> Iterator[Example]:
        numbers = count()
        for held_out, files in self._files.items():
            for file in files:
                for example in self._read(file, numbers):
                    example.held_out = held_out
                    yield example

    def session(self, example: Example) -> EpisodeSession:
        return OneAnswer(example)

    def score(self, sessions: Sequence[EpisodeSession]) -> list[Score]:
        return [Score(self._compare(one.example, one.response)) for one in cast(Sequence[OneAnswer], sessions)]

    def try_answers(self, rows: Sequence[tuple[Example, list[str]]], seconds: float) -> Iterator[TriedAnswer]:
        deadline = time.monotonic() + seconds
        for example, made_up in rows:
            for index, answer in [(None, example.expected or ""), *enumerate(made_up)]:
                started = time.monotonic()
                score = Score(self._compare(example, answer))
                yield TriedAnswer(example.number, index, score, time.monotonic() - started)
            if time.monotonic() > deadline:
                return

    def close(self) -> None:
        """Nothing is held open."""

    def _compare(self, example: Example, response: str) -> float:
        expected = example.expected
        assert self._spec.reward and expected is not None
        return REWARDS[self._spec.reward](response, expected)

    def _records(self, file: Path) -> Iterator[Record]:
        hints = self._finder.likely_names
        for where, fields, fault in read_records(file, note=self._note, columns=hints, encoding=self._spec.encoding):
            yield Record(where, self._finder.with_nested(fields), fault)

    def _table(self) -> Table:
        for file in chain(*self._files.values()):
            with suppress(InputError):  # A fault of the file, or of a row, is reported when its turn comes.
                for record in self._records(file):
                    with suppress(InputError):
                        yield record.fields, self._finder.find(record.fields)

    def _read(self, file: Path, numbers: Iterator[int]) -> Iterator[Example]:
        """A row may lack a column that others have. It is an error only when no row has it."""
        first: Record | None = None
        has_input = has_output = False
        unused: tuple[str, ...] = ()
        rejections: Counter[Rejection] = Counter()
        load = file_loader(file)
        for record in self._records(file):
            number = next(numbers)
            where, fields, fault = record
            if fault:
                yield Example.unreadable(number, where, fault)
                continue
            first = first or record
            try:
                columns = self._finder.find(fields)
            except NoColumnError:
                yield Example(number, where, "", [], [], drop_reason="empty input")
                continue
            except InputError as error:
                raise LocatedError(where, str(error)) from None
            if not has_input:
                unused = columns.unused
            example = self._example(number, record, columns, load, rejections)
            has_input = True
            is_log = example.answer or example.drop_reason not in (None, "empty input", "empty output")
            has_output |= bool(columns.output or example.fault or (is_log and not self._spec.output))
            yield example
        if first:
            self._note_columns(SourceLocation(first.where.file), unused, rejections)
        if first and not has_input:
            missing = self._finder.missing("input", first.fields)
            raise LocatedError(first.where, str(missing)) from missing
        if first and not has_output and (self._supervised or self._spec.reward or self._spec.output):
            raise LocatedError(first.where, str(self._finder.missing("output", first.fields)))

    def _note_columns(self, file: SourceLocation, unused: Sequence[str], rejections: Counter[Rejection]) -> None:
        """Which columns mark answers as bad, and which play no part."""
        for (column, doubt), rows in rejections.items():
            if not doubt:
                self._note(file, f"training does not use {counted(rows, 'answer')} that `{column}` marks as bad")
        if doubt := next((one.doubt for one in rejections if one.doubt), None):
            self._note(file, f"training does not use an answer whose mark is in doubt: {doubt}")
        marks = {name for column, _ in rejections for name in (column, column.partition(".")[0])}
        if others := [name for name in unused if name not in marks]:
            self._note(file, f"columns that training does not use: {', '.join(others)}")

    def _rejection(self, fields: dict[str, Any], columns: Columns, chat: Conversation) -> Rejection | None:
        """By the row's own mark, or by another row's. Rejected answers in its history become context only."""
        if not chat.answer:
            return None
        in_history = self._repeats.mask_history(chat)
        own = self._ratings.rejection(fields, columns, answer_is_logged=chat.reference is not None)
        return own or in_history or self._repeats.of_row(fields, columns)

    def _example(
        self, number: int, record: Record, columns: Columns, load: ImageLoader, rejections: Counter[Rejection]
    ) -> Example:
        """`rejections` counts the row, if its answer is rejected."""
        file = record.where.file
        lacks_output = is_error_cell(record.fields.get(columns.output or ""), file)
        needs_output = self._supervised or self._spec.reward
        if has_error_in_prompt(record.fields, columns, file) or (lacks_output and needs_output):
            return Example(number, record.where, "", [], [], drop_reason=ERROR_CELL)
        if lacks_output:
            self._note(SourceLocation(file), f"training does not use an output that is {ERROR_CELL}")
        try:
            chat = to_conversation(record.fields, columns, load)
            rejection = self._rejection(record.fields, columns, chat)
            if rejection and self._needs_answer(chat):
                rejection.require_certain()
        except InputError as error:
            return Example.unreadable(number, record.where, str(error))
        # One turn is sampled and compared: the assistant's last. SFT also learns from those before it.
        spoken = chat.last_turn is not None
        last = chat.last_turn or 0
        warning = None
        answer = chat.answer[last : last + 1] if spoken else []
        if spoken and last + 1 < len(chat.answer):
            if self._supervised or self._spec.reward or chat.answer[-1]["role"] == "assistant":
                warning = "what follows the assistant's last turn is not used"
            else:
                last = len(chat.answer)
                answer = []
        prompt = with_system(chat.prompt, self._spec.system) + chat.answer[:last]
        example = Example(number, record.where, chat.input, prompt, answer, tools=chat.tools, earlier_turns=last)
        example.reference = chat.reference
        example.warning = warning or self._warning(record.fields, columns, chat)
        if results := [message for message in prompt if "images" in message and message["role"] == "tool"]:
            example.variant = repr(images_of(results))
        if rejection:
            rejections[rejection] += 1
        if rejection or lacks_output:
            example.answer = []
        if not example.input:
            has_no_user = bool(prompt) and all(message["role"] != "user" for message in prompt)
            example.drop_reason = "a conversation with no user turn" if has_no_user else "empty input"
        elif rejection and self._needs_answer(chat):
            example.drop_reason = rejection.reason
        elif self._spec.reward and self._needs_answer(chat) and chat.is_unwanted:
            example.drop_reason = (
                "nothing to train on" if self._supervised else "a reference that is marked as not to train"
            )
        elif self._spec.reward:
            example.drop_reason = reference_flaw(self._spec.reward, example.expected)
        return example

    def _needs_answer(self, chat: Conversation) -> bool:
        """To imitate it or to score against it. Otherwise the prompt of a rejected answer is as good as any."""
        return self._supervised or bool(self._spec.reward and not chat.reference)

    def _warning(self, fields: dict[str, Any], columns: Columns, chat: Conversation) -> str | None:
        """What the row may mean that training does not see."""
        for name in columns.unused:
            if name.casefold() in _PART_OF_THE_QUESTION and fields[name]:
                return f"the column `{name}` is not shown to the model; join it to `{columns.input}` if it should be"
            if looks_like_image(fields[name]) and not images_of(chat.prompt + chat.answer):
                return f"the image in `{name}` is not shown to the model; name the column `image` if it should be"
        graded = self._ratings.scale(fields, columns) if columns.unused and chat.answer else None
        if graded:
            return f"`{graded}` is a scale, so remove its low rows yourself: high or low, the answer counts as good"
        if self._spec.system and chat.prompt and chat.prompt[0]["role"] == "system":
            return "the row's own system prompt is used in place of environment.system"
        output = fields.get(columns.output or "")
        is_list = isinstance(output, list) and not any(isinstance(one, dict) for one in output)
        if is_list and self._spec.reward in ("exact", "contains"):
            return f"the output is a list, which `{self._spec.reward}` compares as one JSON text, not as choices"
        return None
