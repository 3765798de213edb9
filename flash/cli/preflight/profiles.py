"""Gets the Profile of a spec for a quote, and keeps it so that the next quote is quick."""

import hashlib
import json
import logging
import sys
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from flash import __version__
from flash.chat.model_source import ModelSource
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.ids import file_digest
from flash.core.profile import ModelShape, Profile
from flash.core.wire import ADAPTER_FILES
from flash.data.defaults import with_learning_rate
from flash.data.prepare import PreparedData
from flash.data.statistics import make_profile
from flash.plan.catalog import catalog_shape
from flash.plan.model_shapes import adapter_parameters, shape_of_loaded
from flash.spec.schema import RunSpec, TrainSpec

ROUGH = "the rows are real, but with no tokenizer on this machine their tokens are guessed; --dry-run fetches it"


class _Kept(BaseModel):
    profile: Profile
    derived: dict[str, int | float]


def find_profile(spec: RunSpec, teacher: ModelSource | None, workspace: Workspace) -> tuple[RunSpec, Profile]:
    """Also the spec with its derived values. For a model of the catalog, nothing is downloaded."""
    file = profile_file(spec, workspace)
    kept = _read(file)
    source = ModelSource.of(spec)
    if kept and not kept.profile.estimated:
        return spec.with_derived(kept.derived), kept.profile
    nearby = source.downloaded() if (shape := catalog_shape(spec.model)) else source
    if kept and not nearby:
        return spec.with_derived(kept.derived), kept.profile

    from flash.chat.renderer import Renderer
    from flash.chat.token_estimate import TokenEstimator
    from flash.chat.vision import FAMILIES
    from flash.data.prepare import choose_rows
    from flash.data.tables.examples import ExampleTable
    from flash.envs.loading import open_task

    logging.disable(logging.WARNING)
    if nearby:
        import_transformers_alone(spec)
    with closing(open_task(spec, workspace)) as task:
        examples = ExampleTable.of(task.read())
        has_images = task.image_observations or examples.first_with("has_images")
        family = FAMILIES.get(shape.family.removesuffix("_text")) if shape and shape.tower_parameters else None
        if family and nearby and has_images and not any(Path(nearby.name).glob("*processor_config.json")):
            nearby = None  # Only its tokenizer has been fetched.
        renderer = Renderer.load(nearby, thinking=spec.thinking) if nearby else TokenEstimator(family)
        data = choose_rows(spec, task, renderer, workspace.trained_by_ancestors(), examples=examples)
        profile = profile_of(spec, teacher, workspace, data, renderer.positions, task.multi_turn)
    profile = profile if nearby else profile.model_copy(update={"estimated": ROUGH})
    spec = with_learning_rate(data.spec, profile.model, data.steps, workspace)
    keep_profile(file, profile, spec)
    return spec, profile


def import_transformers_alone(spec: RunSpec) -> None:
    """As in an installation without the trainer: torch would cost seconds and 370 MB, and counts no token."""
    if spec.trust_remote_code or "torch" in sys.modules:  # A model's own code may need it.
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers.utils import is_torch_available

        is_torch_available()  # It remembers the answer.
    finally:
        del sys.modules["torch"]


def profile_of(
    spec: RunSpec,
    teacher: ModelSource | None,
    workspace: Workspace,
    data: PreparedData,
    positions: int | None,
    multi_turn: bool,
) -> Profile:
    shape = _shape(ModelSource.of(spec))
    loaded = _shape(teacher) if teacher and not spec.train.teacher_url else None
    profile = make_profile(data, positions, multi_turn, shape, loaded)
    if not spec.train.init_from_adapter:
        return profile
    config = json.loads((workspace.init / ADAPTER_FILES[0]).read_bytes())
    inherited = TrainSpec(lora_rank=config["r"], lora_targets=config["target_modules"])
    return profile.model_copy(update={"adapter_parameters": adapter_parameters(shape, inherited)})


def profile_file(spec: RunSpec, workspace: Workspace) -> Path:
    """Named by all that the counts depend on: the package, the spec but for its [gpu], and any model folder."""
    folders = [Path(name) for name in (spec.model, spec.train.teacher_model) if name and Path(name).is_absolute()]
    files = [
        (str(file), file.stat().st_mtime_ns)
        for folder in folders
        for file in sorted(folder.glob("*"))
        if file.is_file()
    ]
    key = json.dumps([__version__, file_digest(workspace.package), spec.to_tables() | {"gpu": None}, files])
    return load_settings().data_dir / "profiles" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def keep_profile(file: Path, profile: Profile, spec: RunSpec) -> None:
    kept = _Kept(profile=profile, derived={key: getattr(spec.train, key) for key in spec.train.derived or ()})
    with suppress(OSError):  # It only saves time.
        file.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        file.write_text(kept.model_dump_json())


def _read(file: Path) -> _Kept | None:
    try:
        return _Kept.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None


def _shape(source: ModelSource) -> ModelShape:
    if shape := catalog_shape(source.name):
        return shape
    from transformers import AutoConfig

    config = source.load(AutoConfig)
    try:
        return shape_of_loaded(config)
    except InputError as error:
        raise InputError(f"the model `{source.name}` cannot be planned: {error}") from None
