"""Finds out what each of a row's columns is for."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from flash.core.errors import InputError, did_you_mean

_CONVERSATIONS = ("messages", "conversations", "conversation")
_USUAL = {
    "input": ("input", "prompt", "question", "instruction", "problem", "query", *_CONVERSATIONS),
    "output": ("output", "completion", "answer", "response"),
}
IMAGE_COLUMNS = ("image", "images")
_LAST_RESORTS = ("solution", "target")


class Columns(NamedTuple):
    """Each role's column, as the row spells it."""

    input: str
    output: str | None
    context: list[str]
    """What Alpaca's `instruction` is about."""
    is_conversation: bool
    extras: dict[str, str]
    """`system`, `tools`, `history` and the like."""
    unused: list[str]


class NoColumnError(InputError):
    """The row lacks a column. If other rows have it, that row is merely empty."""


class ColumnFinder:
    def __init__(self, input: str | None = None, output: str | None = None, lenient: bool = False) -> None:
        """`lenient` is for rows that the user's own code reads whole: the first usual name will do."""
        self._named, self._lenient = {"input": input, "output": output}, lenient
        self._find = lru_cache(maxsize=256)(self._work_out)
        self.likely_names = {name.casefold() for name in (input, output, *_USUAL["input"], *_USUAL["output"]) if name}

    def find(self, names: Iterable[str]) -> Columns:
        return self._find(tuple(names))

    def missing(self, role: str, names: Iterable[str]) -> NoColumnError:
        listed, named = ", ".join(names := list(map(str, names))), self._named[role]
        if named:
            return NoColumnError(
                f"environment.{role} is `{named}`, but the columns are {listed}" + did_you_mean(named, names)
            )
        if role == "output" and {"chosen", "rejected"} <= set(map(str.casefold, names)):
            return NoColumnError('these are preference pairs; to train on the better answers, set output = "chosen"')
        return NoColumnError(
            f"none of the columns ({listed}) has a usual name for the {role}; "
            f'say which it is with {role} = "..." under [environment]'
        )

    def _work_out(self, names: tuple[str, ...]) -> Columns:
        folded: dict[str, list[str]] = {}
        for name in names:
            folded.setdefault(str(name).strip().casefold(), []).append(name)
        taken = {name.casefold() for name in self._named.values() if name}
        inputs, outputs = ([n for n in _USUAL[role] if n in folded and n not in taken] for role in ("input", "output"))
        output = self._choose(
            "output", outputs or [name for name in _LAST_RESORTS if name in folded and name not in taken][:1], folded
        )
        context = []
        if "instruction" in inputs and not self._named["input"] and not (self._lenient and "input" in inputs):
            context = [name for usual in ("input", "context") if usual not in taken for name in folded.get(usual, ())]
            inputs = [name for name in inputs if name != "input"]
        if output is None and not self._lenient:  # Logs often repeat their first message in a `prompt` column.
            inputs = [name for name in inputs if name in _CONVERSATIONS] or inputs
        chosen = self._choose("input", inputs, folded)
        if chosen is None:
            raise self.missing("input", names)
        if chosen == output:
            raise InputError(f"`{chosen}` cannot be both the input and the output")
        extras: dict[str, str] = {
            usual: folded[usual][0]
            for usual in ("system", "system_prompt", "tools", "functions", "history", *IMAGE_COLUMNS, "label")
            if usual in folded and folded[usual][0] not in (chosen, output)
        }
        used = {chosen, output, *context, *(name for usual, name in extras.items() if usual != "label")}
        unused = [str(name) for name in names if name not in used]
        return Columns(chosen, output, context, chosen.strip().casefold() in _CONVERSATIONS, extras, unused)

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
