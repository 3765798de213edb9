"""Chooses and tokenizes a run's training and held-out rows. No torch: the CLI runs this too, before submitting."""

import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, islice

from flash.chat.renderer import Renderer
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.sample import Sample
from flash.core.spec import RunSpec
from flash.envs.task import Example, Task
from flash.plan.schedule import count_steps

DEFAULT_CASES = 500
FEW_CASES = 30


@dataclass(frozen=True)
class Row:
    example: Example
    prompt: list[int]
    samples: list[Sample]
    """The reference answer, ready to train on. Empty unless the run is SFT."""

    @property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples) or len(self.prompt)


@dataclass(frozen=True)
class Data:
    rows: list[Row]
    """In file order."""
    held_out: list[Row]
    dropped: dict[str, int]
    """Training rows that cannot be used, by reason."""
    set_aside: int
    """Training rows that became held-out cases, or repeat one."""
    not_sampled: int
    """Training rows beyond `max_examples`."""
    steps: int
    warnings: list[str]

    def summary(self) -> str:
        counts = (len(self.rows), "training row"), (len(self.held_out), "held-out case"), (self.steps, "step")
        return ", ".join(_count(*count) for count in counts)


class _Encoder:
    """Makes Rows, and keeps account of the examples that cannot become one."""

    def __init__(self, spec: RunSpec, renderer: Renderer) -> None:
        self._spec, self._renderer = spec, renderer
        self.dropped: dict[str, list[str]] = defaultdict(list)
        context = min(spec.train.max_context_tokens, renderer.positions or spec.train.max_context_tokens)
        own = context == spec.train.max_context_tokens
        self._limit_name = f"train.max_context_tokens = {context}" if own else f"the model's {context} positions"
        self._limit = context
        if spec.has_rollouts:
            self._limit -= spec.train.max_completion_tokens
            self._limit_name += f", less {spec.train.max_completion_tokens} for the completion"

    def rows(self, examples: Iterable[Example], most: int, needs_answer: bool = True) -> list[Row]:
        return list(islice((row for example in examples if (row := self.row(example, needs_answer))), most))

    def row(self, example: Example, needs_answer: bool = True) -> Row | None:
        supervised = not self._spec.has_rollouts
        flaw = example.flaw or ("empty output" if supervised and needs_answer and not example.answer else None)
        if not flaw:
            first = 0 if example.trains_prompt else len(example.prompt)
            try:
                prompt = self._renderer.prompt(example.prompt)
                samples = self._renderer.samples(example.prompt + example.answer, first) if supervised else []
            except InputError as error:
                raise InputError(f"{example.where}: {error}") from None
            if max([len(prompt), *(len(sample.tokens) for sample in samples)]) <= self._limit:
                return Row(example, prompt, samples)
        self.dropped[flaw or "too long"].append(example.where)
        return None

    def account(self, noun: str) -> list[str]:
        lines = []
        for reason, places in self.dropped.items():
            why = f"too long (over {self._limit_name})" if reason == "too long" else reason
            named = "; ".join(places[:3]) + ("; ..." if len(places) > 3 else "")
            lines.append(f"{_count(len(places), noun)} dropped, {why}: {named}")
        return lines


def prepare(spec: RunSpec, task: Task, renderer: Renderer, trained_by_ancestors: set[str]) -> Data:
    encoder, warnings = _Encoder(spec, renderer), []
    pool, held_out = _split(spec, task.train, renderer, trained_by_ancestors) if task.eval is None else (task.train, [])

    shuffled = random.Random(derive_seed(spec.seed, "rows")).sample(pool, len(pool))
    rows = encoder.rows(shuffled if spec.train.max_examples else pool, spec.train.max_examples or len(pool))
    rows.sort(key=lambda row: row.example.number)
    warnings += encoder.account("training row")
    if not rows:
        raise InputError("\n".join(["no rows are left to train on", *warnings]))
    dropped = {reason: len(places) for reason, places in encoder.dropped.items()}
    not_sampled = len(pool) - len(rows) - sum(dropped.values())

    if task.eval is not None and spec.train.eval_examples != 0:
        seen = trained_by_ancestors | {row.example.key for row in rows}
        held_out = _from_eval_file(spec, task.eval, renderer, seen, warnings)
    steps = count_steps(spec, len(rows))
    warnings += _cautions(spec, len(held_out), steps) + _reasoning_cautions(rows, renderer)
    set_aside = len(task.train) - len(pool)
    return Data(rows, held_out, dropped, set_aside, not_sampled, steps, warnings)


def _split(
    spec: RunSpec, examples: list[Example], renderer: Renderer, seen: set[str]
) -> tuple[list[Example], list[Row]]:
    """Hold out the inputs whose keys sort first, with their repeats. The run's seed and the row order play no part."""
    asked = spec.train.eval_examples
    wanted = min(len(examples) // 10, DEFAULT_CASES) if asked is None else asked
    room = len(examples) // 2
    encoder = _Encoder(spec, renderer)
    cases: list[Row] = []
    for key, group in groupby(sorted(examples, key=lambda example: example.key), key=lambda example: example.key):
        repeats = list(group)
        if len(cases) == wanted or not room:
            break
        if key not in seen and len(repeats) <= room and (row := encoder.row(repeats[0])):
            cases.append(row)
            room -= len(repeats)
    if len(cases) < 2:
        return examples, []
    keys = {row.example.key for row in cases}
    return [example for example in examples if example.key not in keys], cases


def _from_eval_file(
    spec: RunSpec, examples: list[Example], renderer: Renderer, seen: set[str], warnings: list[str]
) -> list[Row]:
    unseen = sorted((example for example in examples if example.key not in seen), key=lambda example: example.key)
    if len(unseen) < len(examples):
        overlap = _count(len(examples) - len(unseen), "held-out row")
        warnings.append(f"{overlap} left out of the verdict: this run, or one that it builds on, trains on that input")
    # A repeat gets the same answer, so counting it would only make the interval look narrower than it is.
    distinct = {repr((example.prompt, example.answer)): example for example in unseen}.values()
    if len(distinct) < len(unseen):
        warnings.append(f"{_count(len(unseen) - len(distinct), 'repeated held-out row')} left out of the verdict")
    encoder = _Encoder(spec, renderer)
    cases = encoder.rows(distinct, spec.train.eval_examples or DEFAULT_CASES, needs_answer=not spec.has_reward)
    warnings += encoder.account("held-out row")
    return cases if len(cases) > 1 else []


def _cautions(spec: RunSpec, cases: int, steps: int) -> list[str]:
    cautions, asked = [], spec.train.eval_examples
    if asked != 0 and not cases:
        cautions.append("there will be no verdict: too few rows to hold out; add rows or an eval_dataset")
    elif asked and cases < asked:
        cautions.append(f"train.eval_examples asks for {asked:,} held-out cases, but only {cases:,} can be had")
    elif 0 < cases < FEW_CASES and not asked:
        cautions.append(f"with only {cases} held-out cases, the verdict can show only a large change")
    if spec.train.warmup_steps >= steps:
        cautions.append(f"train.warmup_steps covers the whole run of {_count(steps, 'step')}")
    return cautions


def _reasoning_cautions(rows: list[Row], renderer: Renderer) -> list[str]:
    if renderer.always_reasons():
        return [
            "this model's template cannot turn reasoning off, and Flash does not separate reasoning from the answer: "
            "rewards see both, and SFT trains answers where the reasoning belongs"
        ]
    reasoned = [row.example.where for row in rows if row.samples and "<think>" in (row.example.expected or "")]
    if reasoned:
        return [
            f"thinking is off, so <think> is trained as answer text in {_count(len(reasoned), 'row')}: {reasoned[0]}"
        ]
    return []


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
