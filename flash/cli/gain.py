"""`--require-gain`: fails a command unless the run's gain is clearly above a bar."""

from flash.core.errors import FlashError, InputError
from flash.core.states import RunState
from flash.core.wire import Run


def require_cases(eval_examples: int | None) -> None:
    if eval_examples == 0:
        raise InputError("--require-gain needs a verdict, and train.eval_examples = 0 turns that off")


def require_gain(run: Run, bar: float) -> str:
    """Judged by the interval's lower bound, so that luck on a few cases cannot pass. Returns what to tell."""
    if run.state is not RunState.DONE or not (verdict := run.verdict):
        cause = "ended without a verdict" if run.state is RunState.DONE else f"has no verdict: it is {run.state}"
        raise FlashError(f"--require-gain: {run.id} {cause}")
    bound = f"the lower bound of the gain in {verdict.metric}, {verdict.low:+.4g},"
    if not verdict.low > bar:
        raise FlashError(f"--require-gain: {bound} is not above {bar:g}")
    return f"Passed: {bound} is above {bar:g}."
