"""Sets an attempt up: reads its rows, loads its models, and resumes from its checkpoint if it has one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.teacher_tokens import translator_for
from flash.common.caches import rows_of_trainer
from flash.common.model_api.meter import Meter
from flash.common.secrets import without_placeholders
from flash.common.workspace import Workspace
from flash.core.adapter_config import HEAD
from flash.core.errors import InputError
from flash.core.events import Derived
from flash.core.ids import derive_seed
from flash.core.machines import Device
from flash.core.profile import ModelShape
from flash.core.wire import Assignment
from flash.core.wording import on_machines
from flash.data.defaults import describe_derived, with_learning_rate
from flash.data.prepare import PreparedData
from flash.data.prepare_cache import cached_prepare
from flash.data.tables.arrow import release_memory
from flash.data.task import Task
from flash.data.uploaded_rows import unpack_rows
from flash.engine.distributed.executor import Executor
from flash.engine.model.peft_import import import_adapter
from flash.engine.model.policy import DEFAULT_ADAPTER, Policy
from flash.envs.judge.client import Judge
from flash.envs.judge.task import JudgedTask
from flash.envs.loading import open_task
from flash.spec.jobs import stored_job
from flash.spec.schema import RunSpec
from flash.spec.validation import stored_spec, with_derived_tables
from flash.train.api_calls import connect_judge
from flash.train.callbacks.base import TrainingRun
from flash.train.callbacks.registry import make_callbacks
from flash.train.checkpoints.fingerprints import Fingerprints
from flash.train.checkpoints.prompt_files import write_prompt_files
from flash.train.checkpoints.resume_checks import require_same_inputs, row_digests
from flash.train.checkpoints.saver import Saver
from flash.train.checkpoints.state import TrainerState, read_state
from flash.train.components import Engine, TeacherModel, components_on, open_engine
from flash.train.head_choice import needs_head_adapter
from flash.train.planning import require_device
from flash.train.reporter import Reporter
from flash.train.row_schedule import RowSchedule
from flash.train.teachers.api.client import TeacherClient
from flash.train.teachers.api.teacher import ApiTeacher, require_no_images


@dataclass(frozen=True)
class Loaded:
    """An attempt's rows and models."""

    task: Task
    data: PreparedData
    renderer: Renderer
    secrets: list[str]
    policy: Policy
    student: ModelSource
    teacher: TeacherModel | ApiTeacher | None
    teacher_source: ModelSource | None
    starting_adapter: Path | None


@dataclass
class Setup:
    """From the files that the worker laid out to a `TrainingRun`."""

    workspace: Workspace
    device: Device
    reporter: Reporter
    should_stop: Callable[[], bool]
    executor: Executor

    def __post_init__(self) -> None:
        self.assignment = Assignment.model_validate_json(self.workspace.assignment.read_bytes())
        self._spec = stored_job(self.assignment.kind, self.assignment.spec).run_spec
        self._secrets = self.workspace.read_secrets()
        self._meter = Meter(self.assignment.purse, self.workspace.assignment.stat().st_mtime)
        self._date = self.assignment.submitted_at.date()
        self.reporter.info(f"Device: {require_device(self.device)}")
        if self.executor.size > 1:
            share = "a part of the weights (FSDP2)" if self.executor.sharded else "a copy of the model (data parallel)"
            self.reporter.info(f"Ranks: {self.executor.size}{on_machines(self.executor.nodes)}, each with {share}")

    def open_task(self) -> Task:
        self.reporter.progress("reading the data")
        # An environment is given all that this file holds, and the teacher's key is not for it.
        if self._spec.train.teacher_api_key_env:
            self.workspace.write_secrets({name: self._secrets[name] for name in self._spec.environment.secret_names})
        return open_task(self._spec, self.workspace)

    def build(self, task: Task) -> TrainingRun:
        assignment = self.assignment
        state = read_state(self.workspace.resume) if assignment.resume else TrainerState(step=0, before={})
        loaded = self.load(task, state)
        data = loaded.data
        spec = derive_the_rest(assignment, data, loaded.policy.shape, self.workspace, self.reporter)
        fingerprints = self.fingerprints(loaded, state.step)
        engine = self.open_engine(loaded, spec, first_step=state.step + 1)
        if assignment.resume:
            require_same_inputs(spec, fingerprints.at_set_up(), self.workspace.resume)
            engine.backend.load_optimizer(self.workspace.resume)
            self.reporter.info(f"Resuming from the checkpoint of step {state.step}")
        return start_run(loaded, engine, spec, state, fingerprints, self.reporter)

    def load(self, task: Task, state: TrainerState) -> Loaded:
        """Reads the rows, and loads the model and the teacher."""
        workspace = self.workspace
        assignment = self.assignment
        secrets = without_placeholders(self._secrets.values())
        student = self._located(ModelSource.of(self._spec))
        renderer = Renderer.load(student, self._date, self._spec.thinking)
        data = self._prepare(task, renderer, state)
        write_prompt_files(workspace.prompt_files, data, student, renderer, secrets, self.reporter)

        if isinstance(task, JudgedTask):
            self._connect_judge(task.judge)
        teacher_source = ModelSource.of_teacher(self._spec, assignment.teacher)
        teacher_source = teacher_source and self._located(teacher_source)
        teacher: TeacherModel | ApiTeacher | None = None
        if teacher_source and self._spec.train.teacher_url:  # First, since a fault in it shows at once.
            teacher = self._connect_teacher(teacher_source, renderer, data)
        self.reporter.progress("loading the model")
        starting_adapter = workspace.init if assignment.init or self._spec.train.peft_adapter else None
        adapter = workspace.resume if assignment.resume else starting_adapter
        policy = self._load_policy(student, adapter, renderer)
        if teacher_source and not teacher:
            teacher = self._load_teacher(teacher_source, renderer, data)
        return Loaded(task, data, renderer, secrets, policy, student, teacher, teacher_source, starting_adapter)

    def fingerprints(self, loaded: Loaded, from_step: int) -> Fingerprints:
        """Begins to hash what was loaded."""
        rows = row_digests(loaded.data)
        return Fingerprints(self.assignment, self.workspace, from_step, loaded.student, loaded.teacher_source, rows)

    def open_engine(self, loaded: Loaded, spec: RunSpec, first_step: int) -> Engine:
        """Plans the machine's memory for `spec`, and starts the sampler."""
        return open_engine(
            spec,
            loaded.data,
            loaded.task,
            loaded.renderer,
            loaded.policy,
            loaded.teacher,
            self.reporter,
            first_step=first_step,
            shrink=self.assignment.shrink,
            executor=self.executor,
        )

    def _prepare(self, task: Task, renderer: Renderer, state: TrainerState) -> PreparedData:
        cache = rows_of_trainer(self.workspace)
        data = self._uploaded_rows(task, renderer, state)
        data = data or cached_prepare(self._spec, task, renderer, self.workspace, cache, state.split_by_input)
        release_memory()
        self.reporter.info(f"Data: {data.summary()}")
        for warning in data.warnings:
            self.reporter.warn(warning)
        return data

    def _uploaded_rows(self, task: Task, renderer: Renderer, state: TrainerState) -> PreparedData | None:
        if not self.assignment.rows:
            return None
        try:
            data = unpack_rows(self._spec, task, renderer, self.workspace, state.split_by_input)
        except InputError as error:
            self.reporter.info(f"Rows: tokenizing them here, since the uploaded ones cannot be used: {error}")
            return None
        self.reporter.detail("Rows: using the uploaded tokens")
        return data

    def _load_policy(self, source: ModelSource, adapter: Path | None, renderer: Renderer) -> Policy:
        """The head is adapted too where its row for the end of a turn was never trained."""
        base = self.executor.make(_load_base, source, self.device, self.executor)
        if self._spec.train.peft_adapter:
            import_adapter(self.workspace.packed_adapter, base, self.workspace.init)
        # Decided here, since the other ranks of a sharded run have no weights yet.
        with_head = not self._spec.environment.text and needs_head_adapter(base, renderer)
        adapter = self.executor.share(adapter)
        policy = self.executor.load(with_adapter, base, self._spec, adapter, self.assignment.adapts_experts, with_head)
        if with_head:
            end = renderer.tokenizer.convert_ids_to_tokens(renderer.template.end_of_turn)
            fact = f"{end}, which ends a turn, was never trained in this model"
            if policy.adapts_head:
                self.reporter.info(f"Head: it is adapted too, since {fact}")
            else:
                advice = f"start a new adapter, with `{HEAD}` among train.lora_targets or without that key"
                self.reporter.warn(f"{fact}, so it may not learn to stop; {advice}")
        return policy

    def _connect_judge(self, judge: Judge) -> None:
        connect_judge(judge, self.reporter, self._meter, self.should_stop)
        if judge.spec.mode == "rank":
            self.reporter.info("Judge: it ranks each group, so `reward` stays at 0.5; watch `reward/score`")

    def _connect_teacher(self, source: ModelSource, student: Renderer, data: PreparedData) -> ApiTeacher:
        require_no_images(data.images)
        self.reporter.progress("calling the teacher")
        key = self._secrets.get(self._spec.train.teacher_api_key_env or "")
        client = TeacherClient(self._spec.train, key, self.reporter, self._meter, self.should_stop)
        teacher = ApiTeacher(client, source, student, self._date)
        why = "it has another tokenizer" if teacher.takes_ids else "it takes no token ids"
        how = f"; {why}, so answers are aligned by their text" if teacher.translator else ""
        self.reporter.info(f"Teacher: {client.name} at {client.url}{how}")
        return teacher

    def _load_teacher(self, source: ModelSource, student: Renderer, data: PreparedData) -> TeacherModel:
        adapter = self.executor.share(self.workspace.teacher if self.assignment.teacher else None)
        policy = self.executor.load(_load_teacher, source, adapter, self.device, self.executor)
        translator = translator_for(student, source, self._date, data.images)
        if translator:
            self.reporter.info("Teacher: it has another tokenizer, so answers are aligned by their text")
        return TeacherModel(policy, translator)

    def _located(self, source: ModelSource) -> ModelSource:
        """An uploaded folder is read from the worker's copy. The worker puts the user's path back in every message."""
        if source.name in self.assignment.folders:
            return self.executor.make(_in_workspace, source, self.workspace)
        return source


def _in_workspace(source: ModelSource, workspace: Workspace) -> ModelSource:
    return replace(source, name=str(workspace.model(source.name)))


def derive_the_rest(
    assignment: Assignment, data: PreparedData, shape: ModelShape, workspace: Workspace, reporter: Reporter
) -> RunSpec:
    """The CLI has done so for its runs. The server stores the values, so that every attempt has the same."""
    spec = with_learning_rate(data.spec, shape, data.steps, workspace)
    if spec.train.derived:
        reporter.info(f"Chosen by Flash: {describe_derived(spec)}")
    if values := {key: getattr(spec.train, key) for key in stored_spec(assignment.spec).undecided}:
        reporter.send(Derived(train=values))
        assignment.spec = with_derived_tables(assignment.spec, values)
    return spec


def start_run(
    loaded: Loaded, engine: Engine, spec: RunSpec, state: TrainerState, fingerprints: Fingerprints, reporter: Reporter
) -> TrainingRun:
    """The run, or the trial, whose inputs `fingerprints` takes. The engine holds its weights and its optimizer."""
    data = loaded.data
    workspace = fingerprints.workspace
    components = components_on(
        engine, spec, data, loaded.task, loaded.renderer, reporter, loaded.starting_adapter, state.reference
    )
    run = TrainingRun(
        spec=spec,
        data=data,
        workspace=workspace,
        reporter=reporter,
        secrets=loaded.secrets,
        renderer=loaded.renderer,
        components=components,
        fingerprints=fingerprints,
        state=state,
        schedule=RowSchedule(spec, data, state.rows),
        saver=Saver(workspace, reporter, state.step, workspace.trained_by_ancestors() | data.rows.keys()),
        best_weights=loaded.policy.stored_weights(workspace.best) if workspace.best.is_dir() else None,
    )
    run.callbacks.extend(make_callbacks(run))
    return run


def with_adapter(
    policy: Policy,
    spec: RunSpec,
    adapter: Path | None,
    with_experts: bool,
    with_head: bool,
    name: str = DEFAULT_ADAPTER,
) -> Policy:
    """With the saved `adapter`, or else a new one as the spec describes it."""
    if adapter:
        policy.load_adapter(adapter, trainable=True, name=name)
    else:
        policy.add_adapter(
            spec.train, derive_seed(spec.seed, "adapter"), name, with_experts=with_experts, with_head=with_head
        )
    policy.peft.peft_config[name].base_model_name_or_path = spec.model  # PEFT would name the worker's copy.
    return policy


def _load_base(source: ModelSource, device: Device, executor: Executor) -> Policy:
    return Policy.load(source, device, at=executor.loads_at)


def _load_teacher(source: ModelSource, adapter: Path | None, device: Device, executor: Executor) -> Policy:
    teacher = _load_base(source, device, executor)
    if adapter:
        teacher.load_adapter(adapter, trainable=False)
    return teacher
