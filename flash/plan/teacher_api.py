"""What a teacher behind an API is asked in a run, and what that costs."""

import math
from typing import NamedTuple

from flash.common.model_api.endpoint import Prices
from flash.plan.work import TYPICAL_TURNS, Work
from flash.spec.schema import TrainSpec

CONCURRENCY = 8
# Assumed. The machine waits meanwhile.
CALL_SECONDS = 1
UNPRICED = "without train.teacher_input_usd_per_million, the teacher's API counts as free, also for gpu.max_cost_usd"


class TeacherUsage(NamedTuple):
    """How many calls, the tokens that they read, and their price."""

    number: float = 0
    tokens: float = 0
    usd: float = 0


def prices_of(train: TrainSpec) -> Prices:
    """Those of the teacher's API."""
    return Prices(train.teacher_input_usd_per_million, train.teacher_output_usd_per_million)


def price(train: TrainSpec, read: float, written: float = 1) -> float:
    """Of tokens. Not every server can be asked to write none, so a call writes one."""
    return prices_of(train).of(read, written)


def teacher_usage(work: Work, from_step: int = 0) -> TeacherUsage:
    """Those of the steps that are left, and of the verdict. At worst, each turn is a call with all that came before."""
    if not work.spec.train.teacher_url:
        return TeacherUsage()
    profile = work.profile
    turns = _turns(work)
    trained = work.rows_after(from_step) * work.group
    passes = work.held_out_passes(from_step)
    held_out = (passes + bool(from_step)) * teacher_scored_cases(work)  # The start is scored at the end.
    prompts = trained * profile.rows.tokens + held_out * profile.cases.tokens
    number = turns * (trained + held_out)
    tokens = turns * prompts + number * work.episode_tokens * (turns + 1) / (2 * turns)
    return TeacherUsage(number, tokens, price(work.spec.train, tokens, number))


def teacher_scored_cases(work: Work) -> int:
    """The held-out cases that the teacher scores: none where there is a reward."""
    return 0 if work.spec.has_reward else work.profile.cases.count


def waiting_seconds(work: Work, episodes: int) -> float:
    """How long the machine waits for the API to score these episodes."""
    if not work.spec.train.teacher_url:
        return 0
    return CALL_SECONDS * math.ceil(episodes * _turns(work) / (work.spec.train.teacher_concurrency or CONCURRENCY))


def _turns(work: Work) -> int:
    return TYPICAL_TURNS if work.profile.multi_turn else 1
