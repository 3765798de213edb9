"""Chooses a run's training and held-out rows. No torch: the CLI runs this too, before submitting."""

import random
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from flash.chat.renderer import Renderer
from flash.chat.vision import NO_VISION
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.spec import RunSpec
from flash.core.watch import MOST_CHOOSING_CASES
from flash.core.wording import counted
from flash.envs.place import PlacedError
from flash.envs.task import Example, Task
from flash.plan.schedule import count_steps
from flash.train.cautions import about_rows, about_size
from flash.train.rows import Encoder, Row, Tokenizing

DEFAULT_CASES = 500


@dataclass(frozen=True)
class Data:
    rows: list[Row]
    """In file order."""
    held_out: list[Row]
    suites: dict[str, list[Row]]
    """The cases of an `evaluations.py`."""
    has_reward: bool
    context: int
    """The most tokens that a row or an episode may have."""
    dropped: dict[str, int]
    """Training rows that cannot be used, by reason."""
    set_aside: int
    """Training rows that became held-out cases, or repeat one."""
    not_sampled: int
    """Training rows beyond `max_examples`."""
    eval_rows: int
    """How many rows were given to hold out. The cases are chosen from them."""
    steps: int
    warnings: list[str]
    images: bool = False
    """Whether a row has an image, or the environment may reply with one."""
    image_replies: bool = False
    choosing: list[Row] = field(default_factory=list)
    """The cases that choose the best checkpoint. Their rows are among those set aside."""

    @property
    def cases(self) -> list[Row]:
        return self.held_out + [row for rows in self.suites.values() for row in rows]

    @property
    def sampled_cases(self) -> list[Row]:
        """Those whose answers are sampled and scored."""
        return self.cases if self.has_reward else self.cases[len(self.held_out) :]

    def summary(self) -> str:
        counts = (len(self.rows), "training row"), (len(self.cases), "held-out case"), (self.steps, "step")
        more = f"; {counted(len(self.choosing), 'more case')} choose the best checkpoint" if self.choosing else ""
        return ", ".join(counted(*count) for count in counts) + more


def prepare(spec: RunSpec, task: Task, renderer: Renderer, trained_by_ancestors: set[str]) -> Data:
    data = choose_rows(spec, task, renderer, trained_by_ancestors)
    data.warnings.extend(about_rows(spec, data.rows, renderer))
    sampled = spec.has_rollouts or (task.has_reward and data.held_out)
    if sampled and (shown := next((row.example for row in data.rows + data.held_out if row.example.tools), None)):
        if spec.train.structured_outputs:
            cause = "the model is shown tools, which it could never call with every turn held to a form"
            raise PlacedError(shown.where, f"{cause}; remove them or train.structured_outputs")
        renderer.call_parser()  # It refuses a model whose calls cannot be read.
    return data


def choose_rows(spec: RunSpec, task: Task, renderer: Tokenizing, trained_by_ancestors: set[str]) -> Data:
    if task.first_image and not renderer.takes_images:
        cause = "it sets image_observations" if task.image_observations else "the row has an image"
        raise PlacedError(task.first_image, f"{cause}, but {NO_VISION}")
    encoder, warnings = Encoder(spec, renderer, held_out=False), list[str]()
    pool, held_out = _split(spec, task, renderer, trained_by_ancestors) if task.eval is None else (task.train, [])
    pool, choosing = _set_aside_to_choose(spec, task, renderer, pool, trained_by_ancestors, warnings)

    shuffled = random.Random(derive_seed(spec.seed, "rows")).sample(pool, len(pool))
    rows = encoder.rows(shuffled if spec.train.max_examples else pool, spec.train.max_examples or len(pool))
    rows.sort(key=lambda row: row.example.number)
    warnings += encoder.account("training row")
    if not rows:
        raise InputError("\n".join(["no rows are left to train on", *warnings]))
    dropped = {reason: len(places) for reason, places in encoder.dropped.items()}
    not_sampled = len(pool) - len(rows) - sum(dropped.values())

    suites: dict[str, list[Row]] = {}
    if spec.train.eval_examples != 0:
        choose = partial(
            _choose_cases, spec, renderer, trained_by_ancestors | {row.example.key for row in rows}, warnings
        )
        held_out = held_out if task.eval is None else choose(task.eval, "held-out row", not task.has_reward)
        for name, cases in groupby((e for e in task.examples if e.suite), key=lambda example: str(example.suite)):
            if chosen := choose(list(cases), f"`{name}` case", False):
                suites[name] = chosen
            else:
                warnings.append(f"the suite `{name}` is not run: a verdict takes at least two cases")
    if choosing and not held_out:
        raise InputError("train.eval_every needs held-out cases, and none of the held-out rows can be used")
    steps = count_steps(spec, len(rows))
    warnings += about_size(spec, len(held_out), bool(suites), steps)
    counts = dropped, len(task.train) - len(pool), not_sampled, len(task.eval or ())
    images = bool(task.first_image), task.image_observations
    return Data(rows, held_out, suites, task.has_reward, encoder.context, *counts, steps, warnings, *images, choosing)


def _split(spec: RunSpec, task: Task, renderer: Tokenizing, seen: set[str]) -> tuple[list[Example], list[Row]]:
    asked = spec.train.eval_examples
    wanted = min(len(task.train) // 10, DEFAULT_CASES) if asked is None else asked
    return _hold_out(spec, task.train, renderer, seen, wanted)


def _set_aside_to_choose(
    spec: RunSpec, task: Task, renderer: Tokenizing, pool: list[Example], seen: set[str], warnings: list[str]
) -> tuple[list[Example], list[Row]]:
    """From the training rows, so that the verdict has the same cases with and without `eval_every`."""
    if not spec.train.eval_every:
        return pool, []
    wanted = min(len(task.train) // 10, spec.train.eval_examples or DEFAULT_CASES, MOST_CHOOSING_CASES)
    judged = {example.key for example in [*(task.eval or ()), *(one for one in task.examples if one.suite)]}
    rest, cases = _hold_out(spec, pool, renderer, seen | judged, wanted)
    if seen and 2 * len(cases) < wanted:
        rest, cases = _hold_out(spec, pool, renderer, judged, wanted)
        warnings.append("the cases that choose the best checkpoint were trained on by a run that this one builds on")
    if not cases:
        raise InputError("train.eval_every sets a tenth of the training rows aside, and needs at least 20 usable ones")
    return rest, cases


def _hold_out(
    spec: RunSpec, examples: list[Example], renderer: Tokenizing, seen: set[str], wanted: int
) -> tuple[list[Example], list[Row]]:
    """The inputs whose keys sort first, with their repeats. The run's seed and the row order play no part."""
    room = len(examples) // 2
    encoder = Encoder(spec, renderer, held_out=True)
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


def _choose_cases(
    spec: RunSpec,
    renderer: Tokenizing,
    seen: set[str],
    warnings: list[str],
    examples: list[Example],
    noun: str,
    needs_answer: bool,
) -> list[Row]:
    unseen = sorted((example for example in examples if example.key not in seen), key=lambda example: example.key)
    if len(unseen) < len(examples):
        overlap = counted(len(examples) - len(unseen), noun)
        warnings.append(f"{overlap} left out of the verdict: this run, or one that it builds on, trains on that input")
    # A repeat gets the same answer, so counting it would only make the interval look narrower than it is.
    distinct = {repr((example.folded_input, example.prompt, example.answer)): example for example in unseen}.values()
    if len(distinct) < len(unseen):
        warnings.append(f"{counted(len(unseen) - len(distinct), f'repeated {noun}')} left out of the verdict")
    encoder = Encoder(spec, renderer, held_out=True)
    cases = encoder.rows(distinct, spec.train.eval_examples or DEFAULT_CASES, needs_answer)
    warnings += encoder.account(noun)
    return cases if len(cases) > 1 else []
