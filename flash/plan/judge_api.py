"""What a judge is asked in a run, what that costs, and how long the machine waits for it."""

import math
from typing import NamedTuple

from flash.common.model_api.endpoint import Prices
from flash.plan.work import Work
from flash.spec.jobs import InferenceSpec
from flash.spec.schema import JudgeSpec

# Assumed: Flash's instructions around the rubric, one answer's grade, and the judge's speed.
INSTRUCTION_TOKENS = 220
TAG_TOKENS = 25
CHARACTERS_PER_TOKEN = 4
GRADE_TOKENS = 80
CALL_SECONDS = 1
TOKENS_PER_SECOND = 80
# Unless the spec has a limit, a reply has this room to reason, and this much more for each answer's grade.
ROOM_TO_REASON = 1024
ROOM_FOR_GRADE = 256
UNPRICED_JUDGE = "without environment.judge.input_usd_per_million, the judge counts as free, also for gpu.max_cost_usd"


class JudgeUsage(NamedTuple):
    """How many calls, their tokens, and their price."""

    calls: float = 0
    read: float = 0
    written: float = 0
    usd: float = 0
    most_usd: float = 0
    """If every reply runs to its limit, as a reasoning model's may."""


def judge_prices(judge: JudgeSpec) -> Prices:
    """Those in the spec."""
    return Prices(judge.input_usd_per_million, judge.output_usd_per_million)


def most_written(judge: JudgeSpec, answers: int) -> int:
    """The limit of a reply that grades so many answers."""
    return judge.max_completion_tokens or ROOM_TO_REASON + ROOM_FOR_GRADE * answers


def judge_usage(work: Work, from_step: int = 0) -> JudgeUsage:
    """That of the steps that are left, and of the verdict. Each row is taken to have a reference."""
    judge = work.spec.environment.judge
    if not judge:
        return JudgeUsage()
    profile = work.profile
    together = _together(work, judge)
    in_steps = _rows_left(work, from_step) * work.group / together
    held_out = _passes(work, from_step) * profile.sampled_cases
    calls = in_steps + held_out
    answers = in_steps * together + held_out
    rubric = INSTRUCTION_TOKENS + len(judge.rubric) / CHARACTERS_PER_TOKEN
    read = calls * rubric + in_steps * profile.rows.tokens + held_out * profile.cases.tokens
    read += (calls + answers) * (work.episode_tokens + TAG_TOKENS)
    most = in_steps * most_written(judge, together) + held_out * most_written(judge, 1)
    written = min(answers * GRADE_TOKENS, most)
    prices = judge_prices(judge)
    return JudgeUsage(calls, read, written, prices.of(read, written), prices.of(read, most))


def step_judging_seconds(work: Work) -> float:
    """How long the machine waits for a step's grades."""
    judge = work.spec.environment.judge
    if not (judge and work.spec.has_rollouts):
        return 0
    return _seconds(judge, work.sampled_rows * work.group, _together(work, judge))


def held_out_judging_seconds(work: Work) -> float:
    """The same for one pass over the held-out cases."""
    judge = work.spec.environment.judge
    return _seconds(judge, work.profile.sampled_cases, together=1) if judge else 0


def _passes(work: Work, from_step: int) -> float:
    """How many times the held-out cases are judged."""
    if isinstance(work.spec, InferenceSpec):
        return len(work.spec.models)
    passes = work.held_out_passes(from_step)
    return passes + bool(from_step)  # The start's answers are judged at the end, so a resumed run has both before it.


def _together(work: Work, judge: JudgeSpec) -> int:
    """The answers in one of a step's calls."""
    return work.group if judge.mode == "rank" else 1


def _rows_left(work: Work, from_step: int) -> int:
    if not work.spec.has_rollouts:
        return 0
    if work.spec.train.dynamic_sampling:
        return max(0, work.steps - from_step) * work.sampled_rows
    return work.rows_after(from_step)


def _seconds(judge: JudgeSpec, answers: int, together: int) -> float:
    one_call = CALL_SECONDS + together * GRADE_TOKENS / TOKENS_PER_SECOND
    return one_call * math.ceil(answers / together / judge.concurrency)
