"""One attempt at a run: set up, measure, train, measure again."""

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.vocabulary import translator_for
from flash.common.caches import rows_of_trainer
from flash.common.redaction import masked_record
from flash.common.workspace import Workspace
from flash.core.errors import ScoringError
from flash.core.events import Derived, Judged, Metrics, Stepped, Warned
from flash.core.ids import derive_seed
from flash.core.machines import Device
from flash.core.states import Reason
from flash.core.wire import CASES_FILE, EPISODES_FILE, Assignment
from flash.data.defaults import describe_derived, with_learning_rate
from flash.data.prepare_cache import cached_prepare
from flash.data.tables.arrow import release_memory
from flash.data.task import Task
from flash.engine.backend import ALONE, Crew
from flash.engine.model.policy import Policy
from flash.envs.loading import open_task
from flash.plan.schedule import is_choosing_step, is_save_step, rows_of_step
from flash.spec.schema import RunSpec
from flash.spec.validation import stored_spec, with_derived_tables
from flash.train.callbacks.alerts import Alerts
from flash.train.callbacks.audit import KEPT_TURNS, Witness
from flash.train.callbacks.best_checkpoint import BestCheckpoint
from flash.train.callbacks.rollout_log import RolloutLog
from flash.train.checkpoints import state as checkpoint
from flash.train.checkpoints.audit_record import Recorder
from flash.train.checkpoints.fingerprints import Fingerprints
from flash.train.checkpoints.probe import Prober
from flash.train.checkpoints.prompt_files import write_prompt_files
from flash.train.checkpoints.resume import require_same_inputs, row_digests, scoring_digest
from flash.train.checkpoints.saver import Saver, manifest
from flash.train.evaluation.evaluator import Outcomes
from flash.train.evaluation.held_out import HeldOutScoring
from flash.train.evaluation.verdicts import NoVerdictError
from flash.train.exits import CapError
from flash.train.reporter import Reporter
from flash.train.setup import assemble, require_device
from flash.train.teachers.api.client import TeacherClient
from flash.train.teachers.api.meter import Meter
from flash.train.teachers.api.teacher import ApiTeacher, require_no_images

_LOGGED = ("loss", "reward", "kl", "held_out", "aligned", "turns", "grad_norm", "sampler_gap", "tokens_per_second")


def run_attempt(
    workspace: Workspace, device: Device, reporter: Reporter, should_stop: Callable[[], bool], crew: Crew = ALONE
) -> Reason:
    assignment = Assignment.model_validate_json(workspace.assignment.read_bytes())
    spec = stored_spec(assignment.spec)
    reporter.info(f"Device: {require_device(device)}")
    if crew.size > 1:
        share = "a part of the weights (FSDP2)" if crew.sharded else "a copy of the model (data parallel)"
        reporter.info(f"Ranks: {crew.size}, each with {share}")
    reporter.progress("reading the data")
    secrets = workspace.read_secrets()
    # An environment is given all that this file holds, and the teacher's key is not for it.
    if spec.train.teacher_api_key_env:
        workspace.write_secrets({name: secrets[name] for name in spec.environment.secrets})
    with closing(open_task(spec, workspace)) as task:
        return _Attempt(spec, assignment, workspace, device, task, reporter, crew, secrets, should_stop).run()


class _Attempt:
    def __init__(
        self,
        spec: RunSpec,
        assignment: Assignment,
        workspace: Workspace,
        device: Device,
        task: Task,
        reporter: Reporter,
        crew: Crew,
        secrets: dict[str, str],
        should_stop: Callable[[], bool],
    ) -> None:
        self._spec, self._workspace, self._reporter, self._should_stop = spec, workspace, reporter, should_stop
        self._secrets = list(secrets.values())
        self._journal = RolloutLog(workspace.root / EPISODES_FILE, self._secrets)
        self._saver, self._has_ranks = Saver(workspace, self._journal, reporter), crew.size > 1
        student = _located(ModelSource.of(spec), assignment, workspace)
        renderer = Renderer.load(student, assignment.submitted_at.date(), spec.thinking)
        inherited = workspace.trained_by_ancestors()
        self._resumed = checkpoint.read_state(workspace.resume) if assignment.resume else None
        self._split_by_input = bool(self._resumed and self._resumed.split_by_input)
        self._data = cached_prepare(spec, task, renderer, workspace, rows_of_trainer(workspace), self._split_by_input)
        release_memory()
        self._trained = inherited | self._data.rows.keys()
        self._scoring_digest = scoring_digest(self._data)
        reporter.info(f"Data: {self._data.summary()}")
        for warning in self._data.warnings:
            reporter.warn(warning)
        write_prompt_files(workspace.prompt_files, self._data, student, renderer, self._secrets)

        source, today = ModelSource.of_teacher(spec, assignment.teacher), assignment.submitted_at.date()
        teacher: Policy | ApiTeacher | None = None
        translator = None
        if source and spec.train.teacher_url:
            teacher = self._call_teacher(_located(source, assignment, workspace), assignment, renderer, secrets)
            translator = teacher.translator

        reporter.progress("loading the model")
        self._step = self._saved_step = self._resumed.step if self._resumed else 0
        self._policy = crew.load(_load_policy, spec, assignment, workspace, device, crew)
        if source and not teacher:
            teacher = crew.load(_load_teacher, source, assignment, workspace, device, crew)
            if translator := translator_for(renderer, teacher.source, today, self._data.images):
                reporter.info("Teacher: it has another tokenizer, so answers are aligned by their text")
        teacher_files = source and _located(source, assignment, workspace)
        assignment = self._derive_the_rest(assignment)
        spec = self._spec
        rows = row_digests(self._data)
        self._recorder = Recorder(Fingerprints(assignment, workspace, self._step, student, teacher_files, rows))
        first_step, start = self._step + 1, workspace.init if assignment.init else None
        settings = (first_step, assignment.shrink, crew, start, translator)
        self._parts = assemble(spec, self._data, task, renderer, self._policy, teacher, reporter, *settings)
        self._prober = Prober(renderer, self._parts.evaluator.forward, crew)
        state = self._resumed or checkpoint.TrainerState(step=0, before={})
        self._watch = Alerts(spec, self._data.steps, reporter, state.watch)
        self._chooser = BestCheckpoint(self._parts.evaluator, self._watch, state.standing)
        self._witness = None
        if rollouts := self._parts.rollouts:
            self._witness = Witness(rollouts.sampler, self._policy, renderer, crew, self._secrets, self._recorder.add)
            rollouts.sampler, self._witness.version, self._witness.kept = self._witness, self._step, self._step
        best = self._policy.stored_weights(workspace.best) if assignment.best else None
        self._held_out = HeldOutScoring(self._parts.evaluator, self._policy, self._recorder, self._witness, best)
        if self._resumed:
            require_same_inputs(spec, self._recorder.at_set_up(), workspace.resume)
            checkpoint.restore_optimizer(workspace.resume, self._policy, self._parts.trainer.optimizer)
            reporter.info(f"Resuming from the checkpoint of step {self._step}")

    def _derive_the_rest(self, assignment: Assignment) -> Assignment:
        """The CLI has done so for its runs. The server stores the values, so that every attempt has the same."""
        undecided = self._spec.undecided
        self._spec = with_learning_rate(self._data.spec, self._policy.shape, self._data.steps, self._workspace)
        if self._spec.train.derived:
            self._reporter.info(f"Chosen by Flash: {describe_derived(self._spec)}")
        if not undecided:
            return assignment
        values = {key: getattr(self._spec.train, key) for key in undecided}
        self._reporter.send(Derived(train=values))
        return assignment.model_copy(update={"spec": with_derived_tables(assignment.spec, values)})

    def _call_teacher(
        self, source: ModelSource, assignment: Assignment, student: Renderer, secrets: dict[str, str]
    ) -> ApiTeacher:
        require_no_images(self._data.images)
        self._reporter.progress("calling the teacher")
        train, meter = self._spec.train, Meter(assignment.purse, self._workspace.assignment.stat().st_mtime)
        caller = TeacherClient(
            train, secrets.get(train.teacher_api_key_env or ""), self._reporter, meter, self._should_stop
        )
        teacher = ApiTeacher(caller, source, student, assignment.submitted_at.date())
        why = "it has another tokenizer" if teacher.takes_ids else "it takes no token ids"
        how = f"; {why}, so answers are aligned by their text" if teacher.translator else ""
        self._reporter.info(f"Teacher: {caller.name} at {caller.url}{how}")
        return teacher

    def run(self) -> Reason:
        try:
            return self._train_and_judge()
        finally:
            self._saver.finish()  # An error in a later step must not cost the checkpoint that was begun.
            self._recorder.close()

    def _train_and_judge(self) -> Reason:
        before = self._held_out.before(self._resumed, self._workspace)
        if self._data.choosing and not self._resumed:
            self._chooser.measure(0)
        self._recorder.begin("training")
        while self._step < self._data.steps:
            if self._should_stop():
                self._save(before)
                return Reason.CANCELLED
            try:
                self._train_one_step()
            except (ScoringError, CapError):
                self._save(before)  # A step that failed has changed nothing yet.
                raise
            self._saver.check()
            if self._step == self._data.steps:
                try:
                    self._close_record()
                finally:
                    self._save(before)
            elif is_save_step(self._spec.train, self._step) or self._chooser.best_at(self._step):
                self._save(before)
        self._saver.finish()
        if self._spec.train.eval_examples != 0:
            self._publish_verdict(before)
        return Reason.COMPLETED

    def _close_record(self) -> None:
        self._recorder.begin("the last save")
        if self._witness:
            self._witness.kept, spec = self._step, self._spec
            rows = self._data.rows.shortest(KEPT_TURNS) if spec.has_rollouts else self._data.sampled_cases
            tokens, seed = self._parts.evaluator.limits.first_tokens, derive_seed(spec.seed, "witness")
            self._witness.draw(rows, tokens, spec.train.temperature, seed)

    def _train_one_step(self) -> None:
        rows, steps = self._data.rows, self._data.steps
        self._reporter.progress("training", self._step, steps)
        chosen = [rows[index] for index in rows_of_step(self._spec, len(rows), self._step + 1)]
        metrics = self._parts.trainer.step(self._step + 1, chosen)
        self._step += 1
        self._journal.record(self._step, self._parts.trainer.episodes, self._recorder.last_round)
        self._recorder.add(self._parts.trainer.update)
        if self._witness:
            self._witness.version = self._step
        self._watch.stepped(self._step, metrics, len(chosen), len(self._parts.trainer.episodes))
        try:
            if is_choosing_step(self._spec.train, self._step, steps):
                metrics["held_out"] = self._chooser.measure(self._step)
                if self._chooser.best_at(self._step):
                    self._held_out.best_weights = self._policy.copy_of_weights()
        finally:  # The step is taken, whatever becomes of its score.
            self._reporter.send(Stepped(step=self._step, steps=steps, metrics=metrics))
            self._reporter.detail(f"step {self._step}/{steps}  {_format(metrics)}")

    def _save(self, before: Outcomes) -> None:
        if self._step == self._saved_step:
            return
        self._saved_step = self._step
        state = masked_record(checkpoint.TrainerState(step=self._step, before=before), self._secrets)
        state.scoring = self._scoring_digest
        state.split_by_input = self._split_by_input
        state.watch, state.standing = deepcopy((self._watch.memory, self._chooser.standing))
        optimizer, probe = self._parts.trainer.optimizer, self._prober.take()
        record = self._recorder.take(self._step)
        if self._witness:
            self._witness.kept = self._step
        snapshot = partial(checkpoint.snapshot, state, self._policy, optimizer, self._trained, probe, record)
        self._saver.begin(self._step, self._step == self._data.steps, snapshot, self._chooser.best_at(self._step))
        if self._has_ranks:  # When another fails, torchrun ends this one at once.
            self._saver.finish()

    def _publish_verdict(self, before: Outcomes) -> None:
        try:
            verdict, cases = self._held_out.judge(before, self._step, self._chooser.standing.best)
        except NoVerdictError as error:
            self._reporter.send(Warned(code="no_verdict", step=self._step, text=str(error)[:1000], keys=[]))
            return
        self._watch.held_out_compared(self._step, 0, verdict)
        folder = self._workspace.verdict
        folder.mkdir()
        lines = (masked_record(case, self._secrets).model_dump_json() + "\n" for case in cases)
        (folder / CASES_FILE).write_text("".join(lines), encoding="utf-8")
        self._recorder.take()(folder)
        self._reporter.send(Judged(verdict=verdict, files=manifest(folder)))
        for one in (verdict, *verdict.suites):
            self._reporter.detail(one.summary())


def _located(source: ModelSource, assignment: Assignment, workspace: Workspace) -> ModelSource:
    """An uploaded folder is read from the worker's copy. The worker puts the user's path back in every message."""
    return replace(source, name=str(workspace.model(source.name))) if source.name in assignment.folders else source


def _load_policy(spec: RunSpec, assignment: Assignment, workspace: Workspace, device: Device, crew: Crew) -> Policy:
    policy = Policy.load(_located(ModelSource.of(spec), assignment, workspace), device, at=crew.loads_at)
    if assignment.resume or assignment.init:
        policy.load_adapter(workspace.resume if assignment.resume else workspace.init, trainable=True)
    else:
        policy.add_adapter(spec.train, derive_seed(spec.seed, "adapter"))
    policy.adapter.active_peft_config.base_model_name_or_path = spec.model  # PEFT would name the worker's copy.
    return policy


def _load_teacher(
    source: ModelSource, assignment: Assignment, workspace: Workspace, device: Device, crew: Crew
) -> Policy:
    teacher = Policy.load(_located(source, assignment, workspace), device, at=crew.loads_at)
    if assignment.teacher:
        teacher.load_adapter(workspace.teacher, trainable=False)
    return teacher


def _format(metrics: Metrics) -> str:
    shown = {name: value for name in _LOGGED if (value := metrics.get(name)) is not None}
    return "  ".join(f"{name} {value:{',.0f' if value >= 1000 else '.4g'}}" for name, value in shown.items())
