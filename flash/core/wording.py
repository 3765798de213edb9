"""Small pieces of messages."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(places: Sequence[object]) -> str:
    return "; ".join(map(str, places[:3])) + ("; ..." if len(places) > 3 else "")
