"""Which of a run's verdicts belongs to a checkpoint, and why a run has none."""

from flash.core.verdict import Verdict
from flash.core.wire import Checkpoint, Run


def verdict_on(run: Run, checkpoint: Checkpoint) -> Verdict | None:
    """Only the last step and `RUN/best` are judged."""
    if checkpoint.final or run.verdict is None:
        return run.verdict
    best = run.verdict.best
    return best if best and best.step == checkpoint.step else None


def why_no_verdict(run: Run) -> str | None:
    """The text of the run's warning `no_verdict`."""
    return next((alert.text for alert in run.warnings if alert.code == "no_verdict"), None)


def every_caveat(verdict: Verdict) -> list[str]:
    """Its own and then its suites', for where the suites are not listed one by one."""
    of_suites = [f"{suite.metric}: {caveat}" for suite in verdict.suites for caveat in suite.caveats]
    return [*verdict.caveats, *of_suites]
