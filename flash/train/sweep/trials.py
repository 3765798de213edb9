"""Puts one trial at a time on the shared engine. Each turn is a resume from its checkpoint, as a run's would be."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from flash.common.workspace import Workspace
from flash.core.sweep import Trial
from flash.core.wire import Assignment, TrialAssignment
from flash.data.defaults import with_rows_per_step
from flash.data.prepare import PreparedData
from flash.data.task import Task
from flash.engine.backend import Backend
from flash.engine.model.policy import DEFAULT_ADAPTER, Policy
from flash.plan.schedule import count_steps
from flash.spec.schema import RunSpec
from flash.spec.validation import stored_spec
from flash.train.callbacks.base import TrainingRun, Weights
from flash.train.callbacks.best_checkpoint import BestCheckpoint
from flash.train.checkpoints.resume_checks import require_same_inputs
from flash.train.checkpoints.state import BestScores, TrainerState, read_state
from flash.train.setup import Setup, derive_the_rest, start_run, with_adapter
from flash.train.sweep.parking import Parking
from flash.train.sweep.reporter import TrialReporter

_LENGTHS = ("max_context_tokens", "max_completion_tokens")


@dataclass
class TrialRun:
    """What is kept of a trial between its turns."""

    assignment: Assignment
    workspace: Workspace
    reporter: TrialReporter
    data: PreparedData
    """The sweep's rows, with the trial's own spec and steps."""
    adapter: str
    """The policy's adapter of its rank and alpha, which it shares with the other trials of that shape."""
    step: int


class TrialRunner:
    """Loads the rows, the base, the teacher and the sampler, once for all trials."""

    def __init__(self, setup: Setup, task: Task) -> None:
        assert setup.assignment.sweep
        self._setup = setup
        self._loaded = setup.load(task, TrainerState(step=0, before={}))
        self.data = self._loaded.data
        policy = self._loaded.policy
        self._starts: dict[str, Weights] = {DEFAULT_ADAPTER: policy.copy_of_weights()}
        """Each adapter's weights before training."""
        self._start_scores: BestScores | None = None
        assigned = {one.run: one for one in setup.assignment.trials}
        self.runs = {trial.run: self._prepare(trial, assigned[trial.run]) for trial in setup.assignment.sweep.trials}
        self._fingerprints = setup.fingerprints(self._loaded, from_step=0)
        policy.activate(DEFAULT_ADAPTER)  # It is the largest, so the memory is planned for it.
        steps_taken = sum(one.step for one in self.runs.values())
        self._engine = setup.open_engine(self._loaded, self.data.spec, first_step=steps_taken + 1)
        for one in self.runs.values():
            if one.step:
                require_same_inputs(one.data.spec, self._fingerprints.at_set_up(), one.workspace.resume)

    @contextmanager
    def turn(self, trial: TrialRun) -> Iterator[TrainingRun]:
        """The trial, ready for its next step. What it saves meanwhile is what its next turn begins from."""
        gc.collect()  # The last turn's optimizer is held by cycles, and this one needs its memory.
        workspace = trial.workspace
        state = read_state(workspace.resume) if trial.step else TrainerState(step=0, before={})
        engine = self._engine._replace(backend=self._backend_of(trial))
        loaded = replace(self._loaded, data=trial.data)
        inputs = replace(self._fingerprints, assignment=trial.assignment, workspace=workspace, from_step=state.step)
        run = start_run(loaded, engine, trial.data.spec, state, inputs, trial.reporter)
        parking = Parking(workspace)
        run.callbacks.extend([parking])
        try:
            if not state.step:
                self._score_start(run)
            yield run
        finally:
            run.pause()
            trial.step = run.state.step
        parking.finish()

    def close(self) -> None:
        self._fingerprints.close()

    def _prepare(self, trial: Trial, assigned: TrialAssignment) -> TrialRun:
        setup = self._setup
        assignment = setup.assignment.model_copy(update=dict(assigned))
        workspace = setup.workspace.trial(trial.run)
        workspace.root.mkdir(parents=True, exist_ok=True)
        reporter = TrialReporter(setup.reporter, trial.run, trial.label)
        rows = len(self.data.rows)
        spec = stored_spec(assigned.spec).with_derived({key: getattr(self.data.spec.train, key) for key in _LENGTHS})
        spec = with_rows_per_step(spec, rows)
        data = replace(self.data, spec=spec, steps=count_steps(spec, rows))
        spec = derive_the_rest(assignment, data, self._loaded.policy.shape, workspace, reporter)
        step = assigned.resume.step if assigned.resume else 0
        return TrialRun(assignment, workspace, reporter, replace(data, spec=spec), self._adapter_for(spec), step)

    def _adapter_for(self, spec: RunSpec) -> str:
        """All are added before the sampler starts, since vLLM may have to keep room for them."""
        name = _shape_of(spec)
        if name == _shape_of(self.data.spec):
            return DEFAULT_ADAPTER
        if name not in self._starts:
            policy = self._loaded.policy
            with_experts = self._setup.assignment.adapts_experts
            self._setup.executor.run(_add_adapter, policy, spec, with_experts, policy.adapts_head, name)
            self._starts[name] = policy.copy_of_weights()
        return name

    def _backend_of(self, trial: TrialRun) -> Backend:
        shared = self._engine.backend
        backend = Backend(shared.model, shared.executor, shared.sampler, trial.adapter)
        if trial.step:
            backend.load_state(trial.workspace.resume)
        else:
            backend.policy.activate(trial.adapter)
            backend.policy.set_weights(self._starts[trial.adapter])
        return backend

    def _score_start(self, run: TrainingRun) -> None:
        """Every trial starts as the same model, so only the first has it scored on the validation cases."""
        if self._start_scores is None:
            run.reporter.progress("scoring the validation cases")
            BestCheckpoint(run).on_train_begin()
            self._start_scores = run.state.standing
        run.state.standing = self._start_scores.model_copy(deep=True)


def _shape_of(spec: RunSpec) -> str:
    return f"rank-{spec.train.lora_rank}-alpha-{spec.train.lora_alpha}"


def _add_adapter(policy: Policy, spec: RunSpec, with_experts: bool, with_head: bool, name: str) -> None:
    """On each rank. It returns nothing, since a result would be sent to rank 0."""
    with_adapter(policy, spec, None, with_experts, with_head, name)
