"""A sweep's spec: a run's, with a grid of values for some of its `[train]` keys."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, ClassVar, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from flash.core.errors import InputError, did_you_mean
from flash.core.sweep import MOST_TRIALS, Value
from flash.core.wire import JobKind
from flash.spec.schema import AT_THE_END, RunSpec, TrainSpec
from flash.spec.validation import parse_spec, stored_spec

# These leave the base, the rows, the sampler and the meaning of a score as they are.
SWEPT_KEYS = (
    *("learning_rate", "lr_schedule", "warmup_steps", "weight_decay", "max_grad_norm", "lora_rank", "lora_alpha"),
    *("epochs", "max_steps", "batch_size", "prompts_per_step", "group_size"),
    *("beta", "kl_penalty_coef", "temperature", "entropy_quantile", "thinking_length_penalty_coef"),
)
# Where Flash chooses these, it does so for each trial: they follow its length and its adapter.
_DERIVED_FOR_EACH = ("learning_rate", "batch_size", "prompts_per_step")

Grid = dict[str, list[Value]]
Parse = Callable[[dict[str, Any]], RunSpec]


class SweepSpec(RunSpec):
    """In its own `[train]`, a swept key has the largest of its values, so a machine that suits it suits every trial."""

    kind: ClassVar[JobKind] = JobKind.SWEEP

    over: Grid
    """By dotted keys. There is a trial for each combination."""
    # No key of its tables, which say so by leaving `lora_alpha` out.
    alpha_follows_rank: SkipJsonSchema[bool] = Field(default=True, exclude=True)

    @classmethod
    def of(cls, spec: RunSpec, over: Mapping[str, Any]) -> Self:
        """A run's spec does not tell whether its `lora_alpha` was written, so one of twice the rank is the default."""
        tables = spec.to_tables()
        if spec.train.lora_alpha == 2 * spec.train.lora_rank:
            tables["train"].pop("lora_alpha", None)
        return cls.parse(
            tables | {"over": {key: list(one) if isinstance(one, tuple | range) else one for key, one in over.items()}}
        )

    @classmethod
    def parse(cls, tables: dict[str, Any], parse: Parse = parse_spec) -> Self:
        """Checks the grid, and each of its trials as a run."""
        tables = dict(tables)
        over = tables.pop("over", None)
        given = parse(tables)
        if problems := list(_grid_problems(over)) or list(_spec_problems(given, over)):
            raise InputError("\n".join(problems))
        train = tables.get("train", {}) | {"eval_every": given.train.eval_every or AT_THE_END}
        tables["train"] = train
        for values in _points(over):
            try:
                parse(_with_values(tables, values))
            except InputError as error:
                raise InputError(str(error).replace("spec: ", "--over ")) from None
        largest = parse(_with_values(tables, {key: max(values) for key, values in over.items()}))
        follows = "lora_alpha" not in train and "train.lora_alpha" not in over
        return cls.model_construct(None, **dict(largest), over=over, alpha_follows_rank=follows)

    @property
    def points(self) -> list[dict[str, Value]]:
        """Each trial's values. The last key changes fastest."""
        return _points(self.over)

    def trial_spec(self, values: Mapping[str, Value]) -> RunSpec:
        """That of a run of its own with these values."""
        tables = self.to_tables()
        del tables["over"]
        tables.pop("wandb", None)
        for key in _DERIVED_FOR_EACH:
            if key in (self.train.derived or ()):
                del tables["train"][key]
        return stored_spec(_with_values(tables, values))

    def to_tables(self) -> dict[str, Any]:
        tables = super().to_tables()
        if self.alpha_follows_rank:
            tables["train"].pop("lora_alpha", None)
        return tables


def _points(over: Grid) -> list[dict[str, Value]]:
    return [dict(zip(over, values, strict=True)) for values in product(*over.values())]


def _with_values(tables: dict[str, Any], values: Mapping[str, Value]) -> dict[str, Any]:
    own = {key.removeprefix("train."): value for key, value in values.items()}
    train = tables["train"] | own
    train["derived"] = [key for key in train.get("derived") or () if key in train and key not in own] or None
    return tables | {"train": train}


def _grid_problems(over: Any) -> Iterator[str]:
    if not isinstance(over, dict) or not over:
        yield "over: a sweep needs a grid, as in --over train.learning_rate=1e-4,3e-4,1e-3"
        return
    if len(over) > len(SWEPT_KEYS):
        yield f"over: it has {len(over):,} keys, and only {len(SWEPT_KEYS)} can be swept"
        return
    faults = {key: _key_fault(str(key)) or _values_fault(values) for key, values in over.items()}
    if any(faults.values()):
        yield from (f"--over {key}: {fault}" for key, fault in faults.items() if fault)
        return
    trials = math.prod(map(len, over.values()))
    if trials > MOST_TRIALS:
        yield f"--over: the grid has {trials:,} trials, and a sweep takes at most {MOST_TRIALS}"
    if trials == 1:
        yield "--over: one trial leaves nothing to choose; give values as A,B, or use `flash train --set`"


def _key_fault(key: str) -> str | None:
    swept = [f"train.{name}" for name in SWEPT_KEYS]
    if key in swept:
        return None
    choices = f"The keys that can be swept are under train: {', '.join(SWEPT_KEYS)}"
    table, _, name = key.partition(".")
    is_known = name in TrainSpec.model_fields if table == "train" else table in RunSpec.model_fields
    if is_known or name == "seed":
        return f"cannot be swept, since all trials share one machine, base, sampler, set of rows and seed. {choices}"
    return "unknown key" + (did_you_mean(f"train.{name or key}", swept) or f". {choices}")


def _values_fault(values: Any) -> str | None:
    if not isinstance(values, list) or not values or not all(isinstance(one, int | float | str) for one in values):
        return "should be a list of numbers or words"
    if len(values) > MOST_TRIALS:
        return f"it has {len(values):,} values, and a sweep takes at most {MOST_TRIALS} trials"
    repeated = [value for place, value in enumerate(values) if value in values[:place]]
    return f"{repeated[0]} is given twice" if repeated else None


def _spec_problems(spec: RunSpec, over: Grid) -> Iterator[str]:
    if spec.train.eval_examples == 0:
        yield "train.eval_examples: a sweep needs cases to choose on and to judge on, and 0 holds none out"
    if "train.epochs" in over and (spec.train.max_steps or "train.max_steps" in over):
        yield "--over train.epochs: it has no effect beside train.max_steps"
    if "train.temperature" in over and spec.info.objective == "kl" and not spec.has_reward:
        yield "--over train.temperature: the KL is measured at it, so the trials' scores could not be compared"
