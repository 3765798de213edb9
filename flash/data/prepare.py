"""Chooses a run's training and held-out rows. No torch: the CLI runs this too, before submitting."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from flash.chat.renderer import Renderer
from flash.chat.round_trip import Feature, refusal
from flash.chat.templates.chat_template import uses_tools
from flash.chat.vision import NO_VISION
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.verdict import PREFERENCE_ACCURACY
from flash.core.wording import counted
from flash.data.defaults import with_sizes
from flash.data.location import LocatedError, first_few
from flash.data.preferences import as_pairs, require_both_labels, reward_suite
from flash.data.splits.held_out import Splitter
from flash.data.splits.leakage import clusters
from flash.data.tables.examples import ExampleTable
from flash.data.tables.rows import Row, RowTable
from flash.data.task import Example, Task
from flash.data.text.pieces import PieceEncoder, document_of
from flash.data.text.split import DocumentSplitter
from flash.data.text.task import TextTask
from flash.data.tokenizing import RowEncoder, Tokenizing, context_limit
from flash.data.warnings import row_warnings, size_warnings, warmup_warnings
from flash.plan.schedule import count_steps
from flash.spec.schema import RunSpec


@dataclass(frozen=True)
class PreparedData:
    """What a run trains on and is judged on, and what became of the other rows."""

    spec: RunSpec
    """With the lengths and the rows a step that follow from these rows."""
    rows: RowTable
    """In file order."""
    held_out: list[Row]
    suites: dict[str, list[Row]]
    """The cases of an `evaluations.py`."""
    choosing: list[Row]
    """The validation cases, which choose the best checkpoint. Their rows are among those set aside."""
    clusters: dict[int, str]
    """By a case's number, the name that it shares with the cases that are related to it."""
    has_reward: bool
    scorer: str
    """A digest of the code and the parameters that the scores depend on."""
    context: int
    """The most tokens that a row or an episode may have."""
    dropped: dict[str, int]
    """Training rows that cannot be used, by reason."""
    dropped_tokens: int
    """What the rows that are too long would have trained."""
    set_aside: int
    """Training rows that became held-out cases, or are related to one."""
    not_sampled: int
    """Training rows beyond `max_examples`."""
    eval_rows: int
    """How many rows were given to hold out. The cases are chosen from them."""
    steps: int
    warnings: list[str]
    images: bool
    """Whether a row has an image, or the environment may reply with one."""
    image_replies: bool

    @property
    def cases(self) -> list[Row]:
        return self.held_out + [row for rows in self.suites.values() for row in rows]

    @cached_property
    def case_ids(self) -> dict[int, str]:
        """By each case's number. Cases that differ only in their prompts are told apart in the order of those."""
        seen: Counter[str] = Counter()
        ids = {}
        for example in sorted((row.example for row in self.cases + self.choosing), key=lambda one: repr(one.prompt)):
            content = example.content
            ids[example.number] = f"{content}-{seen[content]}" if seen[content] else content
            seen[content] += 1
        return ids

    @property
    def metric(self) -> str:
        if self.spec.info.preferences:
            return PREFERENCE_ACCURACY
        if self.has_reward:
            return self.spec.environment.reward or "reward"
        return "kl" if self.spec.info.objective == "kl" else "loss"

    @property
    def sampled_cases(self) -> list[Row]:
        """Those whose answers are sampled and scored."""
        return self.cases if self.has_reward else self.cases[len(self.held_out) :]

    def summary(self) -> str:
        rows = counted(len(self.rows), "training row")
        if self.spec.environment.text:
            rows = f"{counted(self.rows.example_count(), 'document')} in {counted(len(self.rows), 'piece')}"
        more = f"; {counted(len(self.choosing), 'more case')} choose the best checkpoint" if self.choosing else ""
        return f"{rows}, {counted(len(self.cases), 'held-out case')}, {counted(self.steps, 'step')}{more}"


def prepare(
    spec: RunSpec,
    task: Task,
    renderer: Renderer,
    trained_by_ancestors: set[str],
    split_by_input: bool = False,
    examples: ExampleTable | None = None,
) -> PreparedData:
    """`choose_rows`, with the warnings and refusals that need the model's own template."""
    if task.is_raw_text:
        return choose_rows(spec, task, renderer, trained_by_ancestors, examples=examples)
    if cause := refusal(renderer, "answers") or (spec.thinking and refusal(renderer, "reasoning")):
        raise InputError(cause)
    data = choose_rows(spec, task, renderer, trained_by_ancestors, split_by_input, examples)
    _require_calls(data, renderer)
    data.warnings.extend(row_warnings(spec, data.rows.examples(), renderer))
    sampled = spec.has_rollouts or (task.has_reward and data.held_out)
    every_example = chain(data.rows.examples(), (row.example for row in data.held_out))
    shown = next((example for example in every_example if example.tools), None) if sampled else None
    if shown and spec.train.structured_outputs:
        cause = "the model is shown tools, which it could never call, since structured outputs constrain every turn"
        raise LocatedError(shown.where, f"{cause}; remove the tools or train.structured_outputs")
    return data


def _require_calls(data: PreparedData, renderer: Renderer) -> None:
    """Refuses a template that fails at tool calls, if a row has such calls. Only then are the rows read for it."""
    uses: dict[Feature, Callable[[Example], bool]] = {
        "tool calls": lambda one: uses_tools([*one.prompt, *one.answer, *one.rejected], one.tools),
        "parallel tool calls": lambda one: any(
            len(turn.get("tool_calls", ())) > 1 for turn in (*one.prompt, *one.answer, *one.rejected)
        ),
    }
    for feature, is_used in uses.items():
        if cause := refusal(renderer, feature):
            examples = chain(data.rows.examples(), (row.example for row in data.cases))
            if example := next(filter(is_used, examples), None):
                raise LocatedError(example.where, cause)


def choose_rows(
    spec: RunSpec,
    task: Task,
    renderer: Tokenizing,
    trained_by_ancestors: set[str],
    split_by_input: bool = False,
    examples: ExampleTable | None = None,
) -> PreparedData:
    """Split and tokenize a task's examples, and size the run. `examples` are those, if they have been read already."""
    if examples is None:
        examples = ExampleTable.of(task.read())
    with_image = examples.first_with("has_images")
    if not task.image_observations:  # Or the task would read its rows again to find out, and hold them.
        task.first_image = with_image.where if with_image else None
    if task.first_image and not renderer.takes_images:
        cause = "it sets image_observations" if task.image_observations else "the row has an image"
        raise LocatedError(task.first_image, f"{cause}, but {NO_VISION}")
    if faulty := examples.first_with("has_fault"):
        raise LocatedError(faulty.where, str(faulty.fault))
    if isinstance(task, TextTask):
        return _choose_pieces(spec, task, renderer, trained_by_ancestors, examples)
    splitter = Splitter(spec, examples, renderer, trained_by_ancestors, split_by_input)
    warnings = splitter.warnings
    has_verdict = spec.train.eval_examples != 0
    held_out = splitter.verdict_cases(task.has_reward) if has_verdict else []
    suites = splitter.suite_cases() if has_verdict else {}
    choosing = splitter.validation_cases() if spec.train.eval_every else []
    pool = splitter.pool

    encoder = RowEncoder(spec, renderer, held_out=False)
    if spec.train.max_examples:
        pool = random.Random(derive_seed(spec.seed, "rows")).sample(pool, len(pool))
    rows = encoder.table(examples, pool, spec.train.max_examples or len(pool))
    warnings += encoder.drop_warnings("training row")
    if not rows:
        raise InputError("\n".join(["no rows are left to train on", *warnings]))
    dropped = {reason: len(locations) for reason, locations in encoder.dropped.items()}

    if split_by_input:
        trained = rows.keys()
        held_out = splitter.unrelated_to(trained, held_out)
        suites = {name: splitter.unrelated_to(trained, suite) for name, suite in suites.items()}
    cases = [*held_out, *choosing, *(row for suite in suites.values() for row in suite)]
    related = clusters(splitter.leakage, [row.example for row in cases]) if cases else {}
    if spec.info.preferences:
        require_both_labels(rows)
        held_out = as_pairs(held_out, related)[: spec.train.eval_examples]
        choosing = as_pairs(choosing, related)
        cases = held_out + choosing
        if spec.train.eval_every and not choosing:
            raise InputError(
                f"{spec.train.validation_cause} sets a tenth of the rows aside, "
                "and needs good and bad answers among them"
            )
    if choosing and not held_out:
        raise InputError(
            f"{spec.train.validation_cause} needs held-out cases, and none of the held-out rows can be used"
        )
    if spec.info.preferences and held_out and (reward := spec.environment.reward):
        suite = reward_suite(held_out, reward, first_number=len(examples))
        if len(suite) < 2:
            raise InputError(f"environment.reward: `{reward}` cannot compare with the good answers; remove the key")
        suites[reward] = list(suite.values())
        related |= {case.example.number: related[number] for number, case in suite.items()}
    spec = with_sizes(spec, renderer, rows, cases, task.multi_turn, overlong="too long" in dropped)
    steps = count_steps(spec, len(rows))
    return PreparedData(
        spec=spec,
        rows=rows,
        held_out=held_out,
        suites=suites,
        choosing=choosing,
        clusters=related,
        has_reward=task.has_reward,
        scorer=task.scorer,
        context=context_limit(spec, renderer.positions),
        dropped=dropped,
        dropped_tokens=encoder.too_long_tokens,
        set_aside=len(splitter.train) - len(pool),
        not_sampled=len(pool) - len(rows) - sum(dropped.values()),
        eval_rows=len(splitter.eval),
        steps=steps,
        warnings=warnings + size_warnings(spec, len(held_out), bool(suites), steps),
        images=bool(task.first_image),
        image_replies=task.image_observations,
    )


def _choose_pieces(
    spec: RunSpec, task: TextTask, renderer: Tokenizing, trained_by_ancestors: set[str], documents: ExampleTable
) -> PreparedData:
    """For raw text. The rows and the cases are pieces, and the other counts are of documents."""
    splitter = DocumentSplitter(spec, task, documents, trained_by_ancestors)
    if not splitter.train:
        raise InputError("no text is left to train on: every document is empty")
    has_verdict = spec.train.eval_examples != 0
    judged = splitter.verdict_documents() if has_verdict else []
    validating = splitter.validation_documents() if spec.train.eval_every else []
    pool = splitter.pool
    size = min(spec.train.max_examples or len(pool), len(pool))
    trained = random.Random(derive_seed(spec.seed, "rows")).sample(pool, size)

    encoder = PieceEncoder(spec, task, documents, renderer)
    rows = encoder.table(trained)
    held_out = encoder.cases(judged)
    if len(held_out) < 2:
        held_out = []
    choosing = encoder.cases(validating)
    if choosing and not held_out:
        raise InputError(
            f"{spec.train.validation_cause} needs held-out documents, and none can be had; add an eval_dataset"
        )
    names = splitter.clusters(judged) | splitter.clusters(validating)
    related = {row.example.number: names[document_of(row.example.number, documents)] for row in held_out + choosing}

    empty = [document for document in documents if document.drop_reason]
    dropped = Counter(str(document.drop_reason) for document in empty if not document.held_out)
    warnings = splitter.warnings + encoder.warnings()
    if empty:
        warnings.append(f"{counted(len(empty), 'empty document')} skipped: {first_few([one.where for one in empty])}")
    if has_verdict:
        warnings += splitter.size_warnings(len({related[row.example.number] for row in held_out}))
    spec = with_sizes(spec, renderer, rows, held_out + choosing, multi_turn=False, overlong=False)
    steps = count_steps(spec, len(rows))
    return PreparedData(
        spec=spec,
        rows=rows,
        held_out=held_out,
        suites={},
        choosing=choosing,
        clusters=related,
        has_reward=False,
        scorer=task.scorer,
        context=context_limit(spec, renderer.positions),
        dropped=dict(dropped),
        dropped_tokens=0,
        set_aside=len(splitter.train) - len(pool),
        not_sampled=len(pool) - size,
        eval_rows=len(splitter.eval),
        steps=steps,
        warnings=warnings + warmup_warnings(spec, steps),
        images=False,
        image_replies=False,
    )
