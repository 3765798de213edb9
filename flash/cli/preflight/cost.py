"""Estimates a run's price and time: for `flash train --cost`, and before a run that rents.

An estimate rests on the run's Profile (its token counts and its model's shape), which is cached for the next.
"""

import hashlib
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel, ValidationError

from flash import __version__
from flash.chat.model_source import ModelSource
from flash.cli.connection import choose_device, connect
from flash.cli.output import console
from flash.cli.output.quote import show_list_price
from flash.cli.preflight.inputs import fetch_lineage, gather_inputs
from flash.cli.preflight.model import Shapes, check_models, write_cached
from flash.client.login import shared_url
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.ids import file_digest
from flash.core.profile import Profile
from flash.core.quote import Caps, Quote
from flash.core.wire import ADAPTER_FILES
from flash.data.defaults import with_learning_rate
from flash.data.prepare import PreparedData
from flash.data.statistics import make_profile
from flash.plan.catalog import catalog_shape
from flash.plan.gpus import listed_offers
from flash.plan.inference_jobs import job_quote
from flash.plan.judge_api import UNPRICED_JUDGE
from flash.plan.model_shapes import adapter_parameters
from flash.plan.quantization import as_loaded
from flash.plan.quote import guessed_sizes, quoted_providers
from flash.plan.teacher_api import UNPRICED
from flash.spec.schema import RunSpec, TrainSpec

ESTIMATED = "the rows are real, but with no tokenizer on this machine their tokens are guessed; --dry-run fetches it"


class _CachedProfile(BaseModel):
    profile: Profile
    derived: dict[str, int | float]


def quote_spec(job: RunSpec, workspace: Workspace, spec_folder: Path) -> Quote:
    """From list prices if only clouds are named, or else from the server."""
    spec, _, teacher = fetch_lineage(job.run_spec, workspace)
    spec = gather_inputs(spec, workspace, spec_folder)
    spec, profile = _find_profile(spec, ModelSource.of_teacher(spec, teacher), workspace)
    profile = as_loaded(spec, profile, teacher)  # One from the cache may have been checked under another [gpu].
    return quote_profiled(job.with_run(spec), profile)


def quote_profiled(spec: RunSpec, profile: Profile) -> Quote:
    """The same for a job of any kind whose rows have been counted."""
    settings = load_settings()
    providers = quoted_providers(spec, settings.default_providers)
    if not shared_url() and all(map(listed_offers, providers)):  # List prices need no server.
        return _quote_clouds(spec, profile, providers, settings.default_providers)
    return connect(fresh=True).quote(spec, profile, choose_device())


def show_cloud_price(spec: RunSpec, profile: Profile, said: Sequence[str] = ()) -> Caps | None:
    """Before a run that is known to rent: its price and caps, or the error that nothing fits. Returns the caps."""
    settings = load_settings()
    providers = spec.gpu.named_providers or ([] if shared_url() else settings.default_providers)
    if not providers or not all(map(listed_offers, providers)):
        return None
    quote = _quote_clouds(spec, profile, providers, providers)
    show_list_price(quote)
    said = [*said, UNPRICED, UNPRICED_JUDGE, *guessed_sizes(profile)]  # By the checks.
    console.warn(*(warning for warning in quote.warnings if warning not in said))
    return quote.caps


def _quote_clouds(spec: RunSpec, profile: Profile, clouds: Sequence[str], defaults: Sequence[str]) -> Quote:
    return job_quote(spec, profile, [offer for cloud in clouds for offer in listed_offers(cloud)], defaults)


def _find_profile(spec: RunSpec, teacher: ModelSource | None, workspace: Workspace) -> tuple[RunSpec, Profile]:
    """Also the spec with its derived values. For a model of the catalog, nothing is downloaded."""
    file = profile_file(spec, workspace)
    cached = _read(file)
    source = ModelSource.of(spec)
    if cached and not cached.profile.estimated and not guessed_sizes(cached.profile):
        return spec.with_derived(cached.derived), cached.profile
    shape = catalog_shape(spec.model)
    local = source.downloaded() if shape else source
    if cached and not local:
        return spec.with_derived(cached.derived), cached.profile

    from flash.chat.renderer import Renderer
    from flash.chat.tokenizing.estimate import TokenEstimator
    from flash.chat.vision import FAMILIES
    from flash.data.prepare import choose_rows
    from flash.data.tables.examples import ExampleTable
    from flash.envs.loading import open_task

    logging.disable(logging.WARNING)
    if local:
        import_transformers_alone(spec)
    shapes = check_models(spec, teacher)
    with closing(open_task(spec, workspace)) as task:
        examples = ExampleTable.of(task.read())
        has_images = task.image_observations or examples.first_with("has_images")
        family = FAMILIES.get(shape.family.removesuffix("_text")) if shape and shape.tower_parameters else None
        if family and local and has_images and not any(Path(local.name).glob("*processor_config.json")):
            local = None  # Only its tokenizer has been fetched.
        renderer = Renderer.load(local, thinking=spec.thinking) if local else TokenEstimator(family)
        data = choose_rows(spec, task, renderer, workspace.trained_by_ancestors(), examples=examples)
        profile = profile_of(spec, shapes, workspace, data, renderer.positions, task.multi_turn)
    profile = profile if local else profile.model_copy(update={"estimated": ESTIMATED})
    spec = with_learning_rate(data.spec, profile.model, data.steps, workspace)
    cache_profile(file, profile, spec)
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
    shapes: Shapes,
    workspace: Workspace,
    data: PreparedData,
    positions: int | None,
    multi_turn: bool,
) -> Profile:
    """The prepared data's statistics, with the shapes of the model, the teacher and an inherited adapter."""
    profile = make_profile(data, positions, multi_turn, *shapes)
    if not spec.train.init_from_adapter:
        return profile
    config = json.loads((workspace.init / ADAPTER_FILES[0]).read_bytes())
    targets = config["target_modules"] + (["experts"] if config.get("target_parameters") else [])
    inherited = TrainSpec(lora_rank=config["r"], lora_targets=targets)
    return profile.model_copy(update={"adapter_parameters": adapter_parameters(shapes.model, inherited)})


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


def cache_profile(file: Path, profile: Profile, spec: RunSpec) -> None:
    """With the values that were derived for the spec."""
    cached = _CachedProfile(
        profile=profile, derived={key: getattr(spec.train, key) for key in spec.train.derived or ()}
    )
    write_cached(file, cached.model_dump_json())


def _read(file: Path) -> _CachedProfile | None:
    try:
        return _CachedProfile.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None
