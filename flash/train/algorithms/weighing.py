"""Plays a step's groups and has each turned into Samples once: early if the GPU is idle, and otherwise at the end."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from flash.core.sample import Sample
from flash.data.tokenizing import Row
from flash.train.algorithms import Early
from flash.train.rollouts.episode import Episode
from flash.train.rollouts.generator import RolloutConfig, RolloutGenerator


class _HasSamples(Protocol):
    @property
    def samples(self) -> list[Sample]: ...


T = TypeVar("T", bound=_HasSamples)


def play_and_weigh(
    rollouts: RolloutGenerator,
    rows: Sequence[Row],
    rules: RolloutConfig,
    seed: int,
    weigh: Callable[[list[list[Episode]]], list[T]],
    early: Early | None,
) -> tuple[list[Episode], list[T]]:
    """All the episodes, and what `weigh` made of each group."""
    weighed: dict[int, T] = {}

    def take(groups: dict[int, list[Episode]]) -> list[Sample]:
        weighed.update(zip(groups, weigh(list(groups.values())), strict=True))
        return [sample for number in groups for sample in weighed[number].samples]

    def meanwhile(finished: dict[int, list[Episode]]) -> bool:
        assert early
        chosen = _about_a_pack({at: group for at, group in finished.items() if at not in weighed}, early.tokens)
        if chosen:
            early.train(take(chosen))
        return bool(chosen)

    episodes, size = rollouts.play(rows, rules, seed, meanwhile if early else None), rules.group_size
    take({at: episodes[at * size : (at + 1) * size] for at in range(len(rows)) if at not in weighed})
    return episodes, [weighed[at] for at in range(len(rows))]


def _about_a_pack(groups: dict[int, list[Episode]], limit: int) -> dict[int, list[Episode]]:
    """The environment's replies wait for it, so it is no more than that. Less than half would not repay its pass."""
    chosen: dict[int, list[Episode]] = {}
    total = 0
    for number, group in groups.items():
        prompt = len(group[0].row.prompt)
        size = prompt + sum(len(t.prompt) + len(t.completion.tokens) - prompt for e in group for t in e.turns[-1:])
        if 2 * total >= limit and total + size > limit:
            break
        chosen[number], total = group, total + size
    return chosen if 2 * total >= limit else {}
