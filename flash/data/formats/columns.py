"""Finds out what each of a row's columns is for."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from flash.core.errors import InputError, did_you_mean
from flash.data.formats.request_logs import MESSAGES, request_columns

_CONVERSATIONS = ("messages", "conversations", "conversation")
_USUAL = {
    "input": ("input", "prompt", "question", "instruction", "problem", "query", *_CONVERSATIONS),
    "output": ("output", "completion", "answer", "response"),
}
IMAGE_COLUMNS = ("image", "images")
_LAST_RESORTS = ("solution", "target")
_PAIRS = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "preferred_output": "non_preferred_output",
}
_ABSENT = object()


class Columns(NamedTuple):
    """Each role's column, as the row spells it."""

    input: str
    output: str | None
    context: list[str]
    """What Alpaca's `instruction` is about."""
    is_conversation: bool
    extras: dict[str, str]
    """`system`, `tools`, `history` and the like."""
    unused: tuple[str, ...]

    @property
    def is_chat(self) -> bool:
        """Whether it has one of the formats that chat logs and KTO data have, as against a plain table."""
        return self.is_conversation or (self.input.casefold() == "prompt" and self.has_usual_output)

    @property
    def has_usual_output(self) -> bool:
        return (self.output or "").casefold() in _USUAL["output"]


class NoColumnError(InputError):
    """The row lacks a column. If other rows have it, that row is merely empty."""

    def __init__(self, fault: str, advice: str = "") -> None:
        """The advice is for a spec. A command that takes none gives its own."""
        super().__init__(f"{fault}; {advice}" if advice else fault)
        self.fault = fault


class ColumnFinder:
    """Finds the input, output and other columns of a row, by the spec's names or by the usual ones."""

    def __init__(self, input: str | None = None, output: str | None = None, lenient: bool = False) -> None:
        """`lenient` is for rows that the user's own code reads whole: the first usual name will do."""
        self._named = {"input": input, "output": output}
        self._lenient = lenient
        self._find = lru_cache(maxsize=256)(self._assign_roles)
        self.likely_names = {name.casefold() for name in (input, output, *_USUAL["input"], *_USUAL["output"]) if name}
        self._dotted = [name for name in (input, output) if name and "." in name]
        self._requests = (input.removesuffix(MESSAGES),) if input else ("request", "input")
        self.likely_names |= {name.partition(".")[0].casefold() for name in self._dotted}

    def with_nested(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The row, with a column for each dotted name that reaches into it. A column of that very name comes first."""
        for name in self._requests:
            if name in fields and (parts := request_columns(name, fields[name])):
                fields = fields | parts
        for name in self._dotted:
            if _member(fields, name) is _ABSENT:
                value: Any = fields
                for part in name.split("."):
                    value = _member(value, part)
                if value is not _ABSENT:
                    fields = fields | {name: value}
        return fields

    def find(self, names: Iterable[str]) -> Columns:
        return self._find(tuple(names))

    def missing(self, role: str, names: Iterable[str]) -> NoColumnError:
        named = self._named[role]
        names = _dotted_names(names) if isinstance(names, dict) and named in self._dotted else list(map(str, names))
        listed = ", ".join(names)
        if named:
            hint = did_you_mean(named, names)
            return NoColumnError(f"environment.{role} is `{named}`, but the columns are {listed}{hint}")
        if pair := pair_columns(tuple(names)):
            return NoColumnError(
                "these are preference pairs",
                f'set algorithm = "dpo", or for the better ones alone {role} = "{pair[0]}"',
            )
        log = next((name for name in names if name.casefold() in _CONVERSATIONS), None)
        if role == "output" and log:
            return NoColumnError(
                f"in `{log}`, the assistant never answers the user",
                'add its turns, or name the column that holds them with output = "..." under [environment]',
            )
        text = next((name for name in names if name.casefold() == "text"), None)
        raw = f'. To train on all of `{text}` as raw text, set text = "{text}" there' if text else ""
        return NoColumnError(
            f"none of the columns ({listed}) has a usual name for the {role}",
            f'say which it is with {role} = "..." under [environment]{raw if role == "input" else ""}',
        )

    def _assign_roles(self, names: tuple[str, ...]) -> Columns:
        folded: dict[str, list[str]] = {}
        for name in names:
            folded.setdefault(str(name).strip().casefold(), []).append(name)
        taken = {name.casefold() for name in self._named.values() if name}
        free = folded.keys() - taken
        inputs = [name for name in _USUAL["input"] if name in free]
        outputs = [name for name in _USUAL["output"] if name in free]
        output = self._choose("output", outputs or [name for name in _LAST_RESORTS if name in free][:1], folded)
        context = []
        if "instruction" in inputs and not self._named["input"] and not (self._lenient and "input" in inputs):
            context = [name for usual in ("input", "context") if usual not in taken for name in folded.get(usual, ())]
            inputs = [name for name in inputs if name != "input"]
        if output is None and not self._lenient:  # Logs often repeat their first message in a `prompt` column.
            inputs = [name for name in inputs if name in _CONVERSATIONS] or inputs
        chosen = self._choose("input", inputs, folded)
        request = chosen.removesuffix(MESSAGES) if chosen else self._requests[0]
        is_request = request + MESSAGES in names
        if is_request:
            chosen = request + MESSAGES
        if chosen is None:
            raise self.missing("input", names)
        if chosen == output:
            raise InputError(f"`{chosen}` cannot be both the input and the output")
        extras: dict[str, str] = {
            usual: folded[usual][0]
            for usual in ("system", "system_prompt", "tools", "functions", "history", *IMAGE_COLUMNS)
            if usual in folded and folded[usual][0] not in (chosen, output)
        }
        if is_request:
            extras |= {key: f"{request}.{key}" for key in ("tools", "functions") if f"{request}.{key}" in names}
        used = {chosen, request, output, *context, *extras.values()}
        used |= {name.partition(".")[0] for name in self._dotted}
        unused = tuple(str(name) for name in names if name not in used)
        is_conversation = chosen.rpartition(".")[2].strip().casefold() in _CONVERSATIONS
        return Columns(chosen, output, context, is_conversation, extras, unused)

    def _choose(self, role: str, usual: list[str], folded: dict[str, list[str]]) -> str | None:
        if named := self._named[role]:
            found = folded.get(named.casefold(), [])
            found = [named] if named in found else found
        else:  # A column that is called `input` or `output` leaves no doubt.
            found = [name for one in ([role] if role in usual else usual) for name in folded[one]]
        if len(found) > 1 and not self._lenient:
            raise InputError(
                f"both `{found[0]}` and `{found[1]}` could be the {role}; "
                f'choose with {role} = "..." under [environment]'
            )
        return next(iter(found), None)


def rejected_column(names: Iterable[str]) -> str | None:
    """The column of the worse answer, if the row is a preference pair."""
    pair = pair_columns(tuple(names))
    return pair[1] if pair else None


@lru_cache(maxsize=256)
def pair_columns(names: tuple[str, ...]) -> tuple[str, str] | None:
    """The columns of the better answer and the worse, if the row is a preference pair."""
    folded = {str(name).casefold(): name for name in names}
    for chosen, rejected in _PAIRS.items():
        if chosen in folded and rejected in folded:
            return folded[chosen], folded[rejected]
    return None


def _member(value: Any, name: str) -> Any:
    """Of an object, by a key in any letter case, or of a list, by its index. A table's cell holds these as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return _ABSENT
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    if not isinstance(value, dict):
        return _ABSENT
    if name in value:
        return value[name]
    return next((item for key, item in value.items() if str(key).casefold() == name.casefold()), _ABSENT)


def _dotted_names(fields: dict[str, Any]) -> list[str]:
    names = []
    for name, value in fields.items():
        inner = _dotted_names(value) if isinstance(value, dict) else []
        names += [f"{name}.{one}" for one in inner] or [str(name)]
    return names
