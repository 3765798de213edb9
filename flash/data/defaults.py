"""Chooses the values that a spec leaves to Flash: its lengths, its rows a step and its learning rate."""

import json
from collections.abc import Sequence

from flash.chat.templates.chat_template import QUESTION, TemplateRefusedError
from flash.chat.tokenizing.turns import TokenizeRequest
from flash.common.workspace import Workspace
from flash.core.messages import answer_of
from flash.core.profile import ModelShape
from flash.core.wire import ADAPTER_FILES
from flash.data.tables.rows import Row, RowTable, Sizes
from flash.data.tokenizing import Tokenizing, context_limit
from flash.plan.defaults import default_learning_rate, default_rows_per_step
from flash.plan.work import TYPICAL_TURNS
from flash.spec.schema import RunSpec

# A completion has room for this share of the references, so that one odd row does not set the price.
REFERENCE_QUANTILE = 0.99


def with_sizes(
    spec: RunSpec, renderer: Tokenizing, rows: RowTable, cases: Sequence[Row], multi_turn: bool, overlong: bool
) -> RunSpec:
    """The spec with its open lengths and its batch size chosen. `overlong` says that some row was over any limit.

    Lengths only grow beyond their usual values: a good answer may be much longer than its reference.
    """
    train = spec.train
    ceiling = context_limit(spec, renderer.positions)
    longest = max([rows.longest(), *(row.longest for row in cases)])
    values = {}
    if spec.has_rollouts:
        wanted = min(room_for(_long_reference(rows, renderer)), ceiling - longest)
        completion = train.max_completion_tokens
        if "max_completion_tokens" in spec.undecided:
            completion = max(completion, wanted)
        values["max_completion_tokens"] = completion
        longest += completion * (2 * TYPICAL_TURNS if multi_turn else 1)
    values["max_context_tokens"] = max(train.max_context_tokens, ceiling if overlong else min(longest, ceiling))
    return with_rows_per_step(spec.with_derived(values), len(rows))


def with_rows_per_step(spec: RunSpec, rows: int) -> RunSpec:
    """The spec with a default batch size for so many training rows."""
    size = spec.rows_per_step
    if not spec.train.max_steps:  # Otherwise smaller steps would only see less.
        size = default_rows_per_step(spec.algorithm, spec.train.epochs * rows, size)
    return spec.with_derived({"batch_size": size, "prompts_per_step": size})


def with_learning_rate(spec: RunSpec, model: ModelShape, steps: int, workspace: Workspace) -> RunSpec:
    """The spec with a default learning rate for this model, adapter and number of steps."""
    alpha = spec.train.lora_alpha
    if spec.train.init_from_adapter:
        alpha = json.loads((workspace.init / ADAPTER_FILES[0]).read_bytes())["lora_alpha"]
    rate = default_learning_rate(spec.algorithm, model, alpha, steps, spec.rows_per_step)
    return spec.with_derived({"learning_rate": rate})


def describe_derived(spec: RunSpec) -> str:
    """The values that Flash chose, for a message."""
    return ", ".join(f"{key} = {getattr(spec.train, key):g}" for key in spec.train.derived or ())


def room_for(reference_tokens: int) -> int:
    """The tokens to allow for an answer like the reference, with a sentence around it."""
    return int(reference_tokens * 1.25) + 64


def _long_reference(rows: RowTable, renderer: Tokenizing) -> int:
    """The tokens of one of the longest turns that the rows give as answers."""
    turns = sorted(
        (len(answer_of(turn)) + len(turn.get("reasoning_content", "")), index, position)
        for index, example in enumerate(rows.examples())
        for position, turn in enumerate(example.answer)
        if turn["role"] == "assistant"
    )
    if not turns:
        return 0
    _, index, position = turns[int(REFERENCE_QUANTILE * len(turns))]
    (tokenized,) = renderer.tokenize([TokenizeRequest([QUESTION, rows[index].example.answer[position]], (), 0, None)])
    return 0 if isinstance(tokenized, TemplateRefusedError) else Sizes.of(tokenized).trained
