"""The loop of a sweep: take the contenders to the next rung, score them, and in the end judge the winner."""

from collections.abc import Callable
from contextlib import closing

from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.events import Ranked
from flash.core.machines import Device
from flash.core.states import Reason
from flash.core.sweep import RungScore, Sweep, Trial
from flash.core.wording import counted
from flash.engine.distributed.executor import ONE_PROCESS, Executor
from flash.plan.halving import Standing, rungs_for, standing_of, steps_left
from flash.train.callbacks.base import TrainingRun
from flash.train.callbacks.best_checkpoint import mean_score
from flash.train.held_out import publish_verdict, score_before
from flash.train.loop import train_until
from flash.train.reporter import Reporter
from flash.train.setup import Setup
from flash.train.sweep.trials import TrialRunner
from flash.train.trainer import DivergedError


def run_sweep(
    workspace: Workspace,
    device: Device,
    reporter: Reporter,
    should_stop: Callable[[], bool],
    executor: Executor = ONE_PROCESS,
) -> Reason:
    """One attempt at a sweep, from its start or from its stored standing."""
    setup = Setup(workspace, device, reporter, should_stop, executor)
    assert setup.assignment.sweep
    with closing(setup.open_task()) as task, closing(TrialRunner(setup, task)) as runner:
        return _Halving(setup.assignment.sweep, runner, reporter, should_stop).run()


class _Halving:
    def __init__(self, sweep: Sweep, runner: TrialRunner, reporter: Reporter, should_stop: Callable[[], bool]) -> None:
        self._sweep = sweep
        self._runner = runner
        self._reporter = reporter
        self._should_stop = should_stop
        self._rungs = rungs_for(len(sweep.trials))
        self._metric = sweep.metric = runner.data.metric
        self._objective = runner.data.spec.info.objective
        sweep.cases = len(runner.data.choosing)

    def run(self) -> Reason:
        entrants = ", then ".join(str(rung.trials) for rung in self._rungs)
        self._reporter.info(f"Trials: {entrants}, by their {self._metric} on {self._sweep.cases:,} validation cases")
        while (standing := self._rank()).rung < len(self._rungs):
            trial = next(one for one in standing.contenders if len(one.scores) <= standing.rung)
            if self._should_stop() or not self._advance(trial, standing.rung):
                return Reason.CANCELLED
        if not standing.contenders:
            advice = "Try lower values of train.learning_rate; `flash runs log` has each trial's warnings"
            raise InputError(f"every trial diverged, or could not be scored on most validation cases. {advice}")
        (winner,) = standing.contenders
        self._reporter.info(f"The winner is {winner.run}: {winner.label}")
        with self._runner.turn(self._runner.runs[winner.run]) as run:
            publish_verdict(run, score_before(run))
        return Reason.COMPLETED

    def _advance(self, trial: Trial, rung: int) -> bool:
        """Trains it to the rung, and scores it there. False if it was asked to stop first."""
        runs = self._runner.runs
        own = runs[trial.run]
        own.reporter.other_steps = sum(one.step for one in runs.values()) - own.step
        own.reporter.all_steps = self._sweep.steps or 0
        with self._runner.turn(own) as run:
            try:
                if not train_until(run, self._rungs[rung].step(own.data.steps), self._should_stop):
                    return False
                run.save()
                score = _validation_score(run)
            except DivergedError:
                score = None
            objective = _recent_objective(run)
        trial.score = score
        where = f"{trial.run} ({trial.label}), step {own.step}/{own.data.steps}"
        if score is None:
            trial.diverged = True
            trial.stopped_at = own.step
            self._reporter.warn(f"{where}: it diverged, or most of its cases have no score, so it loses")
        else:
            trial.scores.append(RungScore(step=own.step, score=score, objective=objective))
            self._reporter.info(f"{where}: {self._metric} {score:.4g}")
        return True

    def _rank(self) -> Standing:
        """Brings the standing up to date with the scores, and reports it."""
        sweep = self._sweep
        standing = standing_of(sweep.trials, self._metric, self._objective)
        stopped = []
        for trial in (one for one in sweep.trials if not one.diverged):
            if trial in standing.contenders:
                trial.stopped_at = None
            elif trial.stopped_at is None:
                trial.stopped_at = self._runner.runs[trial.run].step
                stopped.append(trial)
        if stopped and standing.rung:
            self._tell_of_stopped(stopped, standing)
        if standing.rung == len(self._rungs) and standing.contenders:
            sweep.best = standing.contenders[0].run
        runs = self._runner.runs
        contenders = [(runs[trial.run].data.steps, runs[trial.run].step) for trial in standing.contenders]
        sweep.steps = sum(one.step for one in runs.values()) + steps_left(self._rungs, standing.rung, contenders)
        self._reporter.send(Ranked(sweep=sweep.model_copy(deep=True)))
        return standing

    def _tell_of_stopped(self, stopped: list[Trial], standing: Standing) -> None:
        labels = "; ".join(trial.label for trial in stopped)
        self._reporter.info(f"Stopped {counted(len(stopped), 'trial')}: {labels}")
        ahead = {trial.scores[standing.rung - 1].score for trial in standing.contenders}
        if any(trial.score in ahead for trial in stopped):
            self._reporter.info(f"Some validation scores were equal, so the training {self._objective} decided")


def _recent_objective(run: TrainingRun) -> float | None:
    """Over the steps that the alerts keep, which a resume restores."""
    return mean_score([step.get(run.spec.info.objective) for step in run.state.watch.recent])


def _validation_score(run: TrainingRun) -> float | None:
    if best := run.state.best_now:  # This step has just been scored.
        return best.score
    return mean_score(run.components.evaluator.score_choosing_cases())
