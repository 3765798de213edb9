"""Episodes and held-out cases, for a person to read."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flash.cli.output import console
from flash.cli.output.runs import mishap_of
from flash.core.errors import NotFoundError
from flash.core.messages import Message, answer_of
from flash.core.verdict import LOWER_IS_BETTER, Case, Outcome
from flash.core.wire import Run
from flash.core.wording import counted
from flash.results.rollouts import Group, LoggedEpisode, in_groups, read_step

_CHANGES = ("better", "worse", "same", "unscored", "unfinished")

Lines = Iterator[tuple[str, str]]


def show_step(run: Run, step: int, episodes: Path, only: int | None, limit: int, json: bool) -> None:
    """A step's rollouts from a checkpoint's file of `episodes`: every group, or `only` one."""
    with episodes.open("rb") as file:
        entries = list(read_step(file, step))
    groups = dict(enumerate(in_groups(entries, run.algorithm), 1))
    if only and only not in groups:
        raise NotFoundError(f"--group: step {step} has {counted(len(groups), 'group')}")
    if json:
        places = [(at, episode) for at, group in groups.items() for episode in group.episodes]
        pairs = zip(entries, places, strict=True)
        return console.print_json(
            [_sample(one, groups[at], played) for one, (at, played) in pairs if only in (None, at)]
        )
    chosen = [(at, *one) for at, group in groups.items() if only in (None, at) for one in enumerate(group.episodes, 1)]
    for at, number, episode in islice(chosen, limit or None):
        group = groups[at]
        if number == 1:
            signal = f": no signal, since {group.no_signal}" if group.no_signal else ""
            console.say(f"step {step}, group {at} of {len(groups)}, {group.row}{signal}", "bold")
            _print(_prompt_lines(group))
        console.say(f"  episode {number}: {_scores(episode)}", "bold")
        _print(_episode_lines(episode))
    if 0 < limit < len(chosen):
        console.say(f"{limit} of {len(chosen)} episodes; --limit 0 shows all, and --group N another group.")


def show_cases(cases: Path, metric: str, change: str, limit: int, json: bool) -> None:
    """Those in a verdict's file of `cases` that changed in that way, the largest change first."""
    every = [Case.model_validate_json(line) for line in cases.read_bytes().splitlines()]
    gains = sorted(((_gain(case, metric), case) for case in every), key=lambda pair: -abs(pair[0] or 0))
    chosen = [(gain, case) for gain, case in gains if change in ("all", *_kinds(case, gain))]
    if json:
        return console.print_json([case.model_dump() | {"gain": gain} for gain, case in chosen])
    for gain, case in islice(chosen, limit or None):
        _show_case(case, _kinds(case, gain), metric)
    counts = Counter(kind for gain, case in gains for kind in _kinds(case, gain))
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in _CHANGES if counts[kind])
    if counts["crashed"]:
        tally += f"; in {counts['crashed']} of them an answer crashed the scorer"
    more = f" {limit} of {len(chosen)} shown; --limit 0 shows all." if 0 < limit < len(chosen) else ""
    console.say(f"Of {counted(len(every), 'case')}: {tally}.{more}")


def _show_case(case: Case, kinds: list[str], metric: str) -> None:
    scores = f"{console.number(case.before.score)} -> {console.number(case.after.score)}"
    quoted = [*_prompt_lines(case), *_outcome_lines("before", case.before), *_outcome_lines("after", case.after)]
    if case.best:
        scores += f" ({console.number(case.best.score)} at the best step)"
        quoted += _outcome_lines("best", case.best)
    console.say(f"{', '.join(kinds)}: {f'suite {case.suite}' if case.suite else metric} {scores}", "bold")
    _print(quoted)


def _sample(entry: dict[str, Any], group: Group, episode: LoggedEpisode) -> dict[str, Any]:
    """The stored entry, with what is stored once for its group."""
    prompt = group.prompt_of(episode)
    return entry | {"prompt": prompt, "expected": group.expected, "reason": episode.reason, "parts": episode.parts}


def _prompt_lines(asked: Group | Case) -> Lines:
    if asked.prompt and asked.prompt != [{"role": "user", "content": asked.input}]:
        yield "prompt", _transcript(asked.prompt)
    else:
        yield "input", asked.input
    if asked.expected is not None:
        yield "expected", asked.expected


def _scores(episode: LoggedEpisode) -> str:
    has_only_kl = episode.reward is None and episode.kl is not None
    scores = [] if has_only_kl else [f"reward {console.number(episode.reward)}"]
    if advantages := episode.advantages:
        shown = advantages if len(set(advantages)) > 1 else advantages[:1]
        scores.append(f"advantage {' then '.join(f'{advantage:+.3g}' for advantage in shown)}")
    return ", ".join(scores + ([] if episode.kl is None else [f"kl {console.number(episode.kl)}"]))


def _episode_lines(episode: LoggedEpisode) -> Lines:
    if episode.prompt:
        yield "prompt", _transcript(episode.prompt)
    yield from _message_lines(episode.messages)
    yield from (("cut off", f"turn {number}") for number, turn in enumerate(episode.turns, 1) if turn.cut_off)
    yield from _reward_lines(episode)
    if episode.error:
        yield "unscored" if episode.reward is None else "crashed", episode.error


def _reward_lines(scored: LoggedEpisode | Outcome) -> Lines:
    if scored.parts:
        yield "parts", console.named_numbers(scored.parts)
    if scored.reason:
        yield "reason", scored.reason


def _transcript(messages: Iterable[Message]) -> str:
    return "\n".join(f"{role}: {text}" for role, text in _message_lines(messages))


def _message_lines(messages: Iterable[Message]) -> Lines:
    for message in messages:
        if "reasoning_content" in message:
            yield "thinking", message["reasoning_content"]
        if message["content"] or "tool_calls" not in message:
            yield message["role"], message["content"]
        if "tool_calls" in message:
            yield "call", answer_of(message)


def _outcome_lines(label: str, outcome: Outcome) -> Lines:
    said = _transcript(outcome.messages) if outcome.messages else outcome.answer
    texts = [] if said is None else [said]
    mishap = mishap_of(outcome)
    if mishap:
        texts.append(f"({mishap})")
    if texts:
        yield label, "\n".join(texts)
    if outcome.prompt:
        yield "  prompt", _transcript(outcome.prompt)
    yield from ((f"  {name}", text) for name, text in _reward_lines(outcome))


def _gain(case: Case, metric: str) -> float | None:
    """None where the verdict takes it to be unknown."""
    if case.before.score is None or case.after.score is None or _is_unfinished(case):
        return None
    gain = case.after.score - case.before.score
    return -gain if metric in LOWER_IS_BETTER and not case.suite else gain


def _is_unfinished(case: Case) -> bool:
    return "flash" in (case.before.limit, case.after.limit)


def _kinds(case: Case, gain: float | None) -> list[str]:
    """One of `_CHANGES`. An answer that crashed the scorer has a score, so such a case is `crashed` as well."""
    if gain is None:
        change = "unfinished" if _is_unfinished(case) else "unscored"
    else:
        change = "better" if gain > 0 else "worse" if gain < 0 else "same"
    return [change, "crashed"] if case.before.crashed or case.after.crashed else [change]


def _print(lines: Iterable[tuple[str, str]]) -> None:
    for label, value in lines:
        console.labelled(f"  {label:<11}", "dim", value.replace("\n", "\n" + " " * 13))
    console.say()
