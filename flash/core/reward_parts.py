"""The named parts of a reward, and its reason. Both are users' text, so their number and length are bounded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import mean

CURVE_PREFIX = "reward/"
MOST_PARTS = 32
LONGEST_NAME = 64
LONGEST_REASON = 4000

Parts = dict[str, float | None]
"""By name. None where a part does not apply, or is not a finite number."""


def distinct_names(names: Iterable[str]) -> list[str]:
    """Each as one short line. A name that is taken gets a number, as in `length_2`."""
    taken: list[str] = []
    for name in map(_one_line, names):
        candidate = name
        number = 1
        while candidate in taken:
            number += 1
            candidate = f"{name}_{number}"
        taken.append(candidate)
    return taken


def mean_parts(every: Iterable[Mapping[str, float | None]]) -> Parts:
    """Each part's mean over the answers that have a number for it. Of too many names, the commonest are kept."""
    values: dict[str, list[float]] = defaultdict(list)
    for parts in every:
        for name, value in parts.items():
            values[name] += [] if value is None else [value]
    commonest = set(sorted(values, key=lambda name: -len(values[name]))[:MOST_PARTS])
    # Unlike fmean, mean cannot overflow.
    return {name: mean(numbers) if numbers else None for name, numbers in values.items() if name in commonest}


def _one_line(name: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name[:LONGEST_NAME])
    return " ".join(printable.split()) or "unnamed"
