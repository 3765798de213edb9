"""What can be done about a run that failed or was cancelled. The terminal and the dashboard both show this."""

from datetime import datetime

from sqlalchemy.orm import Session

from flash.common.tracebacks import cause_of, exception_of, is_outage
from flash.core.states import Reason, RunState, is_settled
from flash.core.wire import JobKind, Recovery
from flash.server.accounts.keys import find_org
from flash.server.billing.quotas import Quota
from flash.server.db.tables.runs import RunRow

_CAP_OPTIONS = {Reason.COST_CAP: " [--max-cost-usd X]", Reason.TIME_CAP: " [--max-wall-seconds N]"}
_CONDITIONS = {
    Reason.SCORING_FAILED: "Resume it once the reward, or what it calls, answers again.",
    Reason.OUT_OF_MEMORY: "Resume it if something else was using the memory; otherwise start a smaller run.",
    Reason.NO_MACHINE: "Resume it once a machine can be had.",
    Reason.UNREACHABLE: "Resume it on a network that lets SSH out.",
    Reason.DISK_FULL: "Resume it once the disk has room.",
    Reason.COST_CAP: "Its caps count from zero when it is resumed.",
    Reason.TIME_CAP: "Its caps count from zero when it is resumed.",
}


def has_recovery(run: RunRow) -> bool:
    """Whether advice is due. A serving job has none: the next request starts another. A trial's is its sweep's."""
    is_stopped = run.state in (RunState.FAILED, RunState.CANCELLED)
    return is_stopped and run.kind is not JobKind.SERVING and not run.trial_of


def recovery_of(session: Session, run: RunRow, saved_step: int, now: datetime) -> Recovery:
    """The advice for a stopped run. `saved_step` is that of its latest checkpoint, or 0."""
    message = run.message or ""
    exception = exception_of(message)
    is_fault_of_reward = run.reason is Reason.SCORING_FAILED and bool(exception) and not is_outage(exception)
    resume = None
    if run.reason is Reason.BAD_INPUT or is_fault_of_reward:
        advice = _start_anew(run, saved_step)
    elif run.reason is Reason.OVER_BUDGET and not _can_pay(session, run, now):
        advice = "It can be resumed once the monthly budget is raised, or the next month begins."
    else:
        condition = _CONDITIONS.get(run.reason or Reason.CANCELLED)
        if run.kind is JobKind.EVALUATION and run.reason is Reason.SCORING_FAILED:
            condition = "Resume it once the API or the reward answers again, or else start another."
        advice = " ".join(filter(None, [_where_it_resumes(run, saved_step), condition]))
        resume = f"flash runs resume {run.id}{_CAP_OPTIONS.get(run.reason or Reason.CANCELLED, '')}"
    return Recovery(cause=cause_of(message), advice=advice, resume=resume, saved_step=saved_step)


def _start_anew(run: RunRow, saved_step: int) -> str:
    is_reward = run.reason is Reason.SCORING_FAILED
    mend = "Mend the reward, try it with `flash env test`," if is_reward else "Mend that"
    advice = f"{mend} and start a new run: this one keeps its own copy of the spec, code, data and secrets."
    if saved_step:
        advice += f" To keep what it has learnt, add `--set train.init_from_adapter={run.id}/step-{saved_step}`."
    if saved_step and is_reward:  # It has worked before, and an outage can surface as any exception.
        advice += f" Only if the cause lay outside the code can `flash runs resume {run.id}` get past it."
    return advice


def _where_it_resumes(run: RunRow, saved_step: int) -> str:
    if run.kind is JobKind.EVALUATION:
        return "Resuming scores all its models again, with the keys that it was submitted with."
    if run.kind is JobKind.PREDICTION:
        return f"It can go on from row {(run.prediction or {}).get('done', 0) + 1:,}."
    if not is_settled(run.state, (attempt.state for attempt in run.attempts)):
        return "Its machine is stopping, and first saves the steps that it has taken, if any."
    if run.kind is JobKind.SWEEP:
        return "Each trial goes on from its latest checkpoint, and keeps its scores."
    if not saved_step:
        return "It has no checkpoint, so resuming starts it from the beginning."
    again = f" Steps up to {run.step:,} are taken again." if run.step > saved_step else ""
    return f"It can go on from its checkpoint of step {saved_step:,}.{again}"


def _can_pay(session: Session, run: RunRow, now: datetime) -> bool:
    """For a machine like its last. Where it has had none, for anything at all."""
    quota = Quota.of(session, find_org(session, run.org), now)
    if run.attempts:
        return quota.can_pay(run.attempts[-1].machine.placed)
    return quota.budget_usd is None or quota.spent_usd < quota.budget_usd
