"""A run with its verdict, and tables of runs, metrics and checkpoints."""

from datetime import UTC, datetime, timedelta

from flash.cli.output import console
from flash.cli.output.evaluation import show_evaluation
from flash.cli.output.sweep import show_trials
from flash.core.events import Metrics
from flash.core.machines import CPU, LOCAL_PROVIDERS
from flash.core.messages import answer_of
from flash.core.reward_parts import CURVE_PREFIX
from flash.core.states import RunState
from flash.core.verdict import Outcome, Verdict
from flash.core.wire import Attempt, Bill, Checkpoint, GpuTotal, JobKind, Run
from flash.core.wording import counted, dollars, duration, on_machines
from flash.spec.algorithms import objective_of

LONGEST_QUOTE = 200
RESULT_STYLES = {"better": "bold green", "worse": "bold red", "no clear change": "bold yellow"}
SCORER_FAILURES = {"reward_failures": "unscored", "reward_crashes": "crashed"}
_METRIC_HEADINGS = {
    "step": "step",
    "loss": "loss",
    "reward": "reward",
    "kl": "kl",
    "held_out": "held out",
    "entropy": "entropy",
    "aligned": "aligned tokens",
    "turns": "turns",
    "grad_norm": "grad norm",
    "sampler_gap": "log-prob gap",
    "off_policy_steps": "staleness",
    "groups": "groups",
    "groups_without_signal": "no-signal groups",
    "reward_failures": "unscored",
    "reward_crashes": "crashed",
    "tool_errors": "tool errors",
    "cut_off": "cut off",
    "tokens_per_second": "tokens/s",
}


def show_run(run: Run) -> None:
    """Its state, its machines, its warnings, what to do next, and its verdict."""
    elapsed = timedelta(seconds=round(((run.ended_at or datetime.now(UTC)) - run.created_at).total_seconds()))
    facts = [subject_of(run), *([f"step {steps_of(run)}"] if run.steps else [])]
    if run.kind is JobKind.EVALUATION:
        facts = [f"an evaluation of {counted(len(run.spec['models']), 'model')}"]
    if run.prediction:
        facts.append(f"{steps_of(run)} rows")
    facts += [*headline_metrics(run), str(elapsed), dollars(run.cost_usd)]
    apis = "APIs" if run.kind is JobKind.EVALUATION else "the teacher's API"
    fees = {apis: run.teacher_usd, "the judge": run.judge_usd}
    if paid := [f"{dollars(usd)} for {payee}" for payee, usd in fees.items() if usd]:
        facts[-1] = f"{dollars(run.cost_usd)} ({', '.join(paid)})"
    if len(run.attempts) > 1:
        facts.append(f"{len(run.attempts)} attempts")
    phase = f" ({run.progress.phase})" if run.progress and not run.state.ended else ""
    console.labelled(f"{run.id} {run.state}{phase}: ", "bold", ", ".join(facts))
    if run.waiting:
        console.say(f"Waiting for a machine: {run.waiting}", "yellow")
    _warn_of_machine(run)
    for attempt in run.attempts:
        if attempt.provider not in LOCAL_PROVIDERS:
            console.say(f"  attempt {attempt.number}: {_machine_of(attempt)}", "dim")
    _show_ending(run)
    for alert in run.warnings:
        console.say(f"Warning at step {alert.step:,}: {alert.text}.", "yellow")
    if best := run.best:
        start = "" if best.start is None else f", from {console.number(best.start)} before training"
        score = f"{best.name} {console.number(best.score)} on {best.cases:,} cases apart from the verdict's{start}"
        console.say(f"{run.id}/best is step {best.step:,}: {score}.", "" if best.beats_the_start else "yellow")
    if run.recovery:
        console.say(run.recovery.advice)
    for label, command in [*_next_steps(run), *([("Curves at W&B", run.wandb_url)] if run.wandb_url else [])]:
        console.say(f"  {label + ':':<18}{command}")
    if run.evaluation:
        show_evaluation(run.evaluation)
    if run.sweep:
        show_trials(run.sweep)
    if run.verdict:
        judged = run.sweep.best if run.sweep else run.id
        _show_examples(run.verdict)
        if run.sweep:
            console.say(f"The verdict on {judged}, from cases that chose nothing:", "bold")
        _show_verdict(run.verdict)
        if run.verdict.best:
            console.say(f"\nThe verdict on {judged}/best, step {run.verdict.best.step}:", "bold")
            _show_verdict(run.verdict.best)


def subject_of(run: Run) -> str:
    """What a run or a sweep trains."""
    subject = f"{run.algorithm} on {run.model}"
    if run.sweep:
        return f"a sweep of {len(run.sweep.trials)} trials of {subject}"
    return f"{subject}, a trial of {run.trial_of}" if run.trial_of else subject


def show_runs(runs: list[Run], is_filtered: bool, has_more: bool) -> None:
    """`flash runs list`."""
    rows = []
    for run in runs:
        model = run.model.rpartition("/")[2][:21]
        verdict = run.verdict.label if run.verdict else "-"
        submitted = f"{run.created_at.astimezone():%b %d %H:%M}"
        rows.append(
            [run.id, run.state, "sweep" if run.sweep else run.algorithm, model, steps_of(run), verdict, submitted]
        )
    advice = "No run matches." if is_filtered else "No runs yet. Start one with `flash train SPEC`."
    console.print_table(["run", "state", "algo", "model", "step", "verdict", "submitted"], rows, if_empty=advice)
    if has_more:
        console.note(f"Only the newest {len(runs):,} shown; --limit 0 shows all.", "dim")
    for run in runs:
        _warn_of_machine(run)


def _warn_of_machine(run: Run) -> None:
    if run.machine_problem:
        console.warn(f"the machine of {run.id} is out of the server's hands, and may go on: {run.machine_problem}")


def show_metrics(run: Run, steps: list[Metrics]) -> None:
    """`flash runs metrics`: a column for each metric that was measured."""
    if run.sweep:
        console.say(f"{run.id} is a sweep. Each of its trials has metrics of its own: flash runs metrics TRIAL")
        return show_trials(run.sweep)
    if not steps:
        return console.say(f"{run.id} has taken no step.")
    if run.best and run.best.start is not None:
        console.note(f"`held out` is the {run.best.name}. Step 0 is before training.", "dim")
        steps = [{"step": 0, "held_out": run.best.start}, *steps]
    measured = dict.fromkeys(name for step in steps for name, value in step.items() if value is not None)
    names = [name for name in _METRIC_HEADINGS if name in measured]
    names += [name for name in measured if name.startswith(CURVE_PREFIX)]
    rows = [[console.number(step.get(name), digits=3) for name in names] for step in steps]
    console.print_table([_METRIC_HEADINGS.get(name, name) for name in names], rows)


def show_checkpoints(run_id: str, checkpoints: list[Checkpoint]) -> None:
    """`flash runs checkpoint`."""
    rows = []
    for one in checkpoints:
        marks = [mark for mark, applies in (("final", one.final), ("best", one.best)) if applies]
        rows.append([one.id, f"{one.created_at.astimezone():%b %d %H:%M:%S}", " ".join(marks)])
    console.print_table(["checkpoint", "saved", ""], rows, if_empty=f"{run_id} has no checkpoint.")


def steps_of(run: Run) -> str:
    """As in `20/100`. A prediction counts its rows."""
    if run.prediction:
        return f"{run.prediction.done}/{run.prediction.rows}"
    return f"{run.step}/{run.steps}" if run.steps else "-"


def gpus_of(machine: Bill | GpuTotal) -> str:
    """As in `2 x H100`."""
    where = on_machines(machine.nodes) if isinstance(machine, Bill) else ""
    if machine.gpu in (None, CPU):
        return (machine.gpu or "-") + where
    return f"{machine.count} x {machine.gpu}{where}"


def headline_metrics(run: Run) -> list[str]:
    """The latest value of what the algorithm is trying to move, and how many answers the scorer failed on."""
    metrics = run.latest_metrics or {}
    if run.sweep and run.state.ended:  # They are those of whichever trial trained last.
        return []
    names = dict.fromkeys([objective_of(run.algorithm) or "loss", "reward"])
    values = [f"{name} {console.number(metrics[name])}" for name in names if metrics.get(name) is not None]
    return values + [f"{metrics[name]:,g} {word}" for name, word in SCORER_FAILURES.items() if metrics.get(name)]


def mishap_of(outcome: Outcome) -> str | None:
    """What kept an answer from being scored as any other."""
    error = f": {outcome.error}" if outcome.error else ""
    if outcome.crashed:
        return f"crashed the scorer{error}"
    if outcome.score is None:
        return f"unscored{error}"
    if outcome.limit == "flash":
        return "unfinished at Flash's limit"
    return "cut off" if outcome.cut_off else None


def _show_ending(run: Run) -> None:
    if run.recovery and run.recovery.cause:
        console.say(f"{run.reason}: {run.recovery.cause}", "bold red")
        console.say(run.message, "dim")
    elif run.message:
        console.say(f"{run.reason}: {run.message}", "red")


def _machine_of(attempt: Attempt) -> str:
    price = f" at {dollars(attempt.hourly_usd)} an hour, {dollars(attempt.cost_usd)}" if attempt.hourly_usd else ""
    ending = attempt.reason or attempt.state
    return f"{gpus_of(attempt)} at {attempt.provider}, {duration(attempt.seconds)}{price}, {ending}"


def _next_steps(run: Run) -> list[tuple[str, str]]:
    if run.algorithm == "serve":  # A serving job has no adapter, and is not resumed.
        return [("Read the log", f"flash runs log {run.id}"), ("See its models", "flash models deployments")]
    if run.state is RunState.DONE and run.kind is JobKind.TRAINING:
        best = [("Or the best one", f"flash models export {run.id}/best --to DIR")]
        is_earlier = run.best and run.best.step != run.step
        return [("Get the adapter", f"flash models export {run.id} --to DIR"), *(best if is_earlier else [])]
    if run.state is RunState.DONE and run.sweep:
        return [("Get the adapter", f"flash models export {run.sweep.best} --to DIR")]
    if run.trial_of:
        return [("See its sweep", f"flash runs status {run.trial_of}")]
    if not run.state.ended:
        return [("Follow it", f"flash runs status {run.id} -f"), ("Stop it", f"flash runs cancel {run.id}")]
    steps = [("Read the log", f"flash runs log {run.id}")] if run.state is RunState.FAILED else []
    if run.recovery and run.recovery.resume:
        steps.append(("Go on" if run.recovery.saved_step else "Resume it", run.recovery.resume))
    return steps


def _show_examples(verdict: Verdict) -> None:
    for case in verdict.examples:
        console.say()
        _quote("input", case.input)
        _quote("expected", case.expected)
        for label, outcome in (("before", case.before), ("after", case.after)):
            answer = _answer_text(outcome)
            _quote(label, answer)
            cause = outcome.error and outcome.error.strip().rpartition("\n")[2]  # A traceback ends with it.
            _quote(label if answer is None else "", mishap_of(outcome.model_copy(update={"error": cause})), "yellow")
    console.say()


def _show_verdict(verdict: Verdict) -> None:
    for one in (verdict, *verdict.suites):
        is_clouded = one.regressions and one.result == "better"
        summary = console.text(one.summary())
        summary.highlight_words([f"{one.label}."], "bold yellow" if is_clouded else RESULT_STYLES[one.result])
        console.terminal().print(summary)
        for caveat in one.caveats:
            console.say(f"  - {caveat}", "red" if caveat in one.regressions else "yellow")


def _quote(label: str, value: str | None, style: str = "") -> None:
    if value is not None:
        console.labelled(f"  {label:<10}", "dim", _one_line(value), style)


def _answer_text(outcome: Outcome) -> str | None:
    return " -> ".join(map(answer_of, outcome.messages)) if outcome.messages else outcome.answer


def _one_line(value: str) -> str:
    line = value.strip().replace("\n", "\\n") or "(empty)"
    return line if len(line) <= LONGEST_QUOTE else line[:LONGEST_QUOTE] + "..."
