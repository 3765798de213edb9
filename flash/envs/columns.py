"""Finds the columns that hold a row's input and output."""

from collections.abc import Sequence
from typing import NamedTuple

from flash.core.errors import InputError, did_you_mean
from flash.core.spec import EnvironmentSpec
from flash.envs.readers import Record

_USUAL = {
    "input": ("input", "prompt", "question", "messages"),
    "output": ("output", "completion", "answer", "response"),
}


class Columns(NamedTuple):
    input: str
    output: str | None
    names: list[str]


def find_columns(records: Sequence[Record], spec: EnvironmentSpec) -> Columns:
    names = list(dict.fromkeys(str(name) for record in records for name in record.fields))
    where = records[0].file
    input_column = _find("input", spec.input, names, where)
    if input_column is None:
        raise no_column("input", names, where)
    output_column = _find("output", spec.output, names, where)
    if input_column == output_column:
        raise InputError(f"{where}: `{input_column}` cannot be both the input and the output")
    return Columns(input_column, output_column, names)


def no_column(role: str, names: list[str], where: str) -> InputError:
    return InputError(
        f"{where}: none of the columns ({', '.join(names)}) has a usual name for the {role}; "
        f'say which it is with {role} = "..." under [environment]'
    )


def _find(role: str, wanted: str | None, names: list[str], where: str) -> str | None:
    if wanted in names:
        return wanted
    by_folded = {name.casefold(): name for name in names}
    if wanted is None:
        return next((by_folded[name] for name in _USUAL[role] if name in by_folded), None)
    if wanted.casefold() not in by_folded:
        raise InputError(
            f"{where}: environment.{role} is `{wanted}`, but the columns are {', '.join(names)}"
            + did_you_mean(wanted, names)
        )
    return by_folded[wanted.casefold()]
