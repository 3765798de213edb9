"""Ties the calls to a teacher's, a judge's or an evaluated model's API to their job: its cap, its log and its stop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flash.common.model_api.client import CallingRun
from flash.common.model_api.meter import Meter
from flash.core.events import Spent
from flash.envs.judge.client import Judge
from flash.train.reporter import Reporter


def teachers_caller(reporter: Reporter, meter: Meter, should_stop: Callable[[], bool]) -> CallingRun:
    """Its calls may hold up the trainer's own thread, so they show progress."""
    caller = _caller("teacher", reporter, meter, should_stop)
    return replace(caller, on_progress=reporter.tick, on_spend=lambda usd: reporter.send(Spent(teacher_usd=usd)))


def connect_judge(judge: Judge, reporter: Reporter, meter: Meter, should_stop: Callable[[], bool]) -> None:
    """Call it before a model is loaded, since a fault in the judge shows at once."""
    reporter.progress("calling the judge")
    caller = _caller("judge", reporter, meter, should_stop)
    caller = replace(caller, on_spend=lambda usd: reporter.send(Spent(judge_usd=usd)))
    judge.api.caller = replace(caller, on_progress=reporter.tick)
    judge.require_up()
    judge.api.caller = caller  # Later calls are made in other threads, and what waits for those shows the progress.
    reporter.info(f"Judge: {judge.spec.model} at {judge.api.url}")


def models_caller(reporter: Reporter, meter: Meter, earlier_usd: float) -> CallingRun:
    """For one of an evaluation's APIs. Its fee is reported in one sum with that of the earlier ones."""
    caller = _caller("model", reporter, meter, lambda: False)
    return replace(caller, on_spend=lambda usd: reporter.send(Spent(teacher_usd=earlier_usd + usd)))


def _caller(role: str, reporter: Reporter, meter: Meter, should_stop: Callable[[], bool]) -> CallingRun:
    return CallingRun(meter=meter, should_stop=should_stop, on_retry=partial(_tell_retry, role, reporter))


def _tell_retry(role: str, reporter: Reporter, line: str) -> None:
    reporter.warn_once(f"the {role}'s API failed a call, which is tried again; the log has the causes")
    reporter.detail(line)
