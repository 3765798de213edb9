"""`--require-gain`: fails a command unless the run's gain is clearly above a bar, and no suite got worse."""

from flash.core.errors import FlashError, InputError
from flash.core.states import RunState
from flash.core.wire import Run
from flash.results.run_verdicts import every_caveat, why_no_verdict


def require_cases(eval_examples: int | None) -> None:
    if eval_examples == 0:
        raise InputError("--require-gain needs a verdict, and train.eval_examples = 0 turns that off")


def require_gain(run: Run, bar: float) -> str:
    """Judged by the interval's lower bound, so that luck on a few cases cannot pass. Returns what to tell."""
    verdict = run.verdict
    if run.state is not RunState.DONE or not verdict:
        cause = "ended without a verdict" if run.state is RunState.DONE else f"has no verdict: it is {run.state}"
        reason = why_no_verdict(run)
        raise FlashError(f"--require-gain: {run.id} {cause}" + (f": {reason}" if reason else ""))
    bound = f"the lower bound of the gain in {verdict.metric}, {verdict.low:+.4g},"
    caveats = "".join(f"\n  - {caveat}" for caveat in every_caveat(verdict))
    if not verdict.low > bar:
        raise FlashError(f"--require-gain: {bound} is not above {bar:g}{caveats}")
    if verdict.regressions:
        raise FlashError(f"--require-gain: {bound} is above {bar:g}, but it is not enough: {verdict.label}{caveats}")
    return f"Passed: {bound} is above {bar:g}.{caveats}"
