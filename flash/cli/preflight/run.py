"""Checks a run on the user's machine, from the very package that a worker would get."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flash.chat.grammar import Grammar
from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.teacher_tokens import translator_for
from flash.cli.connection import choose_device
from flash.cli.preflight.adapter import check_peft_adapter
from flash.cli.preflight.cost import cache_profile, import_transformers_alone, profile_file, profile_of
from flash.cli.preflight.environment import require_trainable
from flash.cli.preflight.inputs import fetch_lineage, gather_inputs
from flash.cli.preflight.judge import check_with_judge, find_judge_key
from flash.cli.preflight.model import check_models
from flash.client.login import shared_url
from flash.common.addresses import reach_of
from flash.common.caches import rows_of_user
from flash.common.model_api.client import ApiDownError
from flash.common.model_api.meter import Meter
from flash.common.secrets import find_secrets
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.machines import only_local
from flash.core.profile import Profile
from flash.data.defaults import with_learning_rate
from flash.data.prepare import PreparedData
from flash.data.prepare_cache import cached_prepare
from flash.data.tables.arrow import release_memory
from flash.data.tables.examples import ExampleTable
from flash.envs.loading import open_task
from flash.plan.placement import FP8_NEEDS
from flash.plan.quote import guessed_sizes, without_vllm
from flash.plan.teacher_api import UNPRICED
from flash.spec.schema import RunSpec
from flash.train.reporter import Reporter
from flash.train.teachers.api.client import TeacherClient
from flash.train.teachers.api.teacher import ApiTeacher, require_no_images

TEACHER_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class CheckedRun:
    """A run that is ready to be submitted."""

    spec: RunSpec
    """With its models and checkpoints pinned."""
    data: PreparedData
    profile: Profile
    renderer: Renderer
    warnings: list[str]
    """From the checks of the environment. `data` has those that the run will repeat."""
    notes: list[str]


def check_run(spec: RunSpec, workspace: Workspace, spec_folder: Path, force: bool) -> CheckedRun:
    """Packs the run into `workspace`, checks its environment, tokenizes its rows and tries its teacher."""
    logging.disable(logging.WARNING)  # The libraries' advice is about work that only the trainer does.
    _require_gpu_for_fp8(spec)
    import_transformers_alone(spec)
    spec, _, teacher = fetch_lineage(spec, workspace)
    key = _find_teacher_key(spec, spec_folder)
    spec = gather_inputs(spec, workspace, spec_folder)
    workspace.write_secrets(workspace.read_secrets() | find_judge_key(spec.environment, [Path.cwd(), spec_folder]))
    with closing(open_task(spec, workspace)) as task:
        examples = ExampleTable.of(task.read())
        report = check_with_judge(task, examples, spec.algorithm, runs_elsewhere=_runs_elsewhere(spec))
        warnings = require_trainable(report, force)
        source = ModelSource.of(spec).pinned()
        renderer = Renderer.load(source, thinking=spec.thinking)
        cache = rows_of_user(load_settings().data_dir)
        data = cached_prepare(spec, task, renderer, workspace, cache, examples=examples)
        del examples  # `data` has them mapped from the cache.
        release_memory()
    workspace.write_secrets(workspace.read_secrets() | key)  # Only now, since the environment got all of them.
    file = profile_file(spec, workspace)
    spec = data.spec
    train = spec.train
    if train.structured_outputs:
        Grammar(train.structured_outputs, renderer.tokenizer, renderer.end_tokens, *renderer.turn_form).check()
    if teacher_source := ModelSource.of_teacher(spec, teacher):
        require_no_images(data.images and bool(train.teacher_url))
        teacher_source = _pinned_teacher(spec, teacher_source)
        translator_for(renderer, teacher_source, images=data.images)  # It refuses one that cannot read the student.
        train = train.model_copy(update={"teacher_revision": teacher_source.revision})
    pinned = spec.model_copy(update={"revision": source.revision, "train": train})
    shapes = check_models(pinned, teacher_source)
    profile = profile_of(pinned, shapes, workspace, data, renderer.positions, task.multi_turn)
    warnings = [*warnings, *guessed_sizes(profile)]
    if train.peft_adapter:
        warnings = [*warnings, *check_peft_adapter(workspace.packed_adapter, source)]
    pinned = with_learning_rate(pinned, profile.model, data.steps, workspace)
    cache_profile(file, profile, pinned)
    if teacher_source and train.teacher_url:
        warnings = [*warnings, *_try_teacher_api(spec, teacher_source, renderer, key)]
    return CheckedRun(pinned, data, profile, renderer, warnings, [*task.notes, *without_vllm(profile.model)])


def _runs_elsewhere(spec: RunSpec) -> bool:
    return bool(shared_url()) or not only_local(spec.gpu.named_providers or load_settings().default_providers)


def _require_gpu_for_fp8(spec: RunSpec) -> None:
    """Placement checks it too, but a dry run on this machine is never placed."""
    if spec.train.precision == "fp8" and not _runs_elsewhere(spec) and choose_device() == "cpu":
        raise InputError(f"{FP8_NEEDS}, and this run would train on a CPU")


def _find_teacher_key(spec: RunSpec, spec_folder: Path) -> dict[str, str]:
    name = spec.train.teacher_api_key_env
    return find_secrets([name], [Path.cwd(), spec_folder], "train.teacher_api_key_env") if name else {}


def _pinned_teacher(spec: RunSpec, source: ModelSource) -> ModelSource:
    if not spec.train.teacher_url:
        return source.pinned()
    try:
        return source if Path(source.name).is_absolute() else source.pinned()  # A folder needs no weights.
    except InputError as error:
        raise InputError(
            f"train.teacher_model: {error}\nFlash reads the teacher's tokenizer from there. "
            "The name that the API knows it by goes in train.teacher_served_name."
        ) from None


def _try_teacher_api(spec: RunSpec, source: ModelSource, student: Renderer, key: dict[str, str]) -> Iterator[str]:
    """Warnings. An API that is out of reach from here may not be so from another machine."""
    train = spec.train
    url = spec.train.teacher_url or ""
    if reach_of(url) == "public" and key and url.lower().startswith("http:"):
        yield "over http, the teacher's key travels unencrypted"
    if (key or reach_of(url) == "public") and train.teacher_input_usd_per_million is None:
        yield UNPRICED
    seconds = min(train.teacher_timeout_seconds or TEACHER_TIMEOUT_SECONDS, TEACHER_TIMEOUT_SECONDS)
    brief = train.model_copy(update={"teacher_timeout_seconds": seconds, "teacher_retries": 1})
    client = TeacherClient(brief, next(iter(key.values()), None), Reporter(lambda _: None), Meter())
    try:
        ApiTeacher(client, source, student)
    except ApiDownError as error:
        if error.is_unreachable and not _runs_elsewhere(spec):
            raise InputError(f"train.teacher_url: {error}") from None
        yield f"{error}. The run's own machine will try again before it loads the model"
