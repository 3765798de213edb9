"""A Profile from the spec alone, for when nobody has counted the rows or their tokens."""

from flash.core.profile import ModelShape, Profile, RowStatistics
from flash.spec.schema import RunSpec

ASSUMED_ROWS = 1000
ASSUMED_CASES = 100
ASSUMED_ANSWER = 256
MOST_ROWS = 10**9


def estimated_profile(spec: RunSpec, model: ModelShape, teacher: ModelShape | None) -> Profile:
    """Rows are taken to fill half of their limit. The longest fills all of it, so that the memory will do."""
    train = spec.train
    limit = train.max_context_tokens - (train.max_completion_tokens if spec.has_rollouts else 0)
    count = min(train.max_examples, MOST_ROWS) or max(ASSUMED_ROWS, spec.rows_per_step)
    trained = 0 if spec.has_rollouts else limit
    rows = RowStatistics(
        count=count, tokens=limit / 2, squared=limit**2 / 3, trained=trained / 4, longest=limit, most_trained=trained
    )
    cases = ASSUMED_CASES if train.eval_examples is None else min(train.eval_examples, MOST_ROWS)
    sampled = cases if spec.has_rollouts or spec.has_reward else 0
    return Profile(
        model=model,
        teacher=teacher,
        rows=rows,
        cases=rows.model_copy(update={"count": cases}),
        sampled_cases=sampled,
        turn_tokens=train.max_completion_tokens if spec.has_rollouts else min(ASSUMED_ANSWER, limit) * bool(sampled),
        longest=train.max_context_tokens,
        estimated=f"no rows or tokens were counted, so it assumes {count:,} rows that fill half of their limit",
    )
