"""The environment that needs no Python: a data file, column names and a stock reward."""

from dataclasses import replace
from pathlib import Path

from flash.core.errors import InputError
from flash.core.spec import EnvironmentSpec
from flash.envs.api import as_text, is_conversation, target_messages
from flash.envs.columns import Columns, find_columns, no_column
from flash.envs.readers import Record, read_records
from flash.envs.rewards import REWARDS, reference_flaw
from flash.envs.task import Example, Score, clean_answer, clean_messages, with_system

# A row means something else without these, and nothing here would show them to the model.
_UNSUPPORTED_COLUMNS = ("tools", "image", "images")


class DatasetTask:
    def __init__(self, spec: EnvironmentSpec, train_file: Path, eval_file: Path | None, needs_output: bool) -> None:
        self._spec, self._needs_output = spec, needs_output or spec.reward is not None
        self.train = self._read(train_file, 0)
        self.eval = self._read(eval_file, len(self.train)) if eval_file else None

    def score(self, example: Example, response: str) -> Score:
        assert self._spec.reward and example.expected is not None
        return Score(float(REWARDS[self._spec.reward](response, example.expected)))

    def close(self) -> None:
        """Nothing is held open."""

    def _read(self, path: Path, first: int) -> list[Example]:
        records = read_records(path)
        columns = find_columns(records, self._spec)
        if "instruction" in map(str.casefold, columns.names) and self._spec.input is None:
            raise InputError(
                f"{records[0].file}: both `instruction` and `{columns.input}` could be the input; "
                'join them in one column, or choose with input = "..." under [environment]'
            )
        examples = [self._example(first + number, record, columns) for number, record in enumerate(records)]
        if self._needs_output and columns.output is None and not any(example.answer for example in examples):
            raise no_column("output", columns.names, records[0].file)
        return examples

    def _example(self, number: int, record: Record, columns: Columns) -> Example:
        where, fields = record
        if unsupported := next((name for name in _UNSUPPORTED_COLUMNS if fields.get(name)), None):
            raise InputError(f"{where}: this version of Flash does not train on `{unsupported}`")
        given = fields.get(columns.input)
        logged = False
        if is_conversation(given) or (columns.input == "messages" and isinstance(given, list)):
            prompt = clean_messages(given, where)
            logged = columns.output is None and bool(prompt) and prompt[-1]["role"] == "assistant"
        else:
            prompt = [{"role": "user", "content": as_text(given)}]
        reference = [prompt.pop()] if logged else target_messages(fields.get(columns.output or ""))
        text = "\n".join(message["content"] for message in prompt if message["role"] == "user").strip()
        own_system = as_text(fields.get("system")) if "system" not in columns[:2] else ""
        prompt = with_system(prompt, own_system or self._spec.system)
        example = Example(number, where, text, prompt, clean_answer(reference, where), trains_prompt=logged)
        if not text:
            return replace(example, flaw="empty input")
        if self._spec.reward:
            return replace(example, flaw=reference_flaw(self._spec.reward, example.expected))
        return example
