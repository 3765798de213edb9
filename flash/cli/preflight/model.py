"""Checks a model without its weights: that it loads, takes the adapter, and how large it is.

The catalog and the listed families are known without torch. Any other model is built on the meta device, in a child
process and once for each config, where torch is installed.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from flash import __version__
from flash.chat.model_source import ModelSource
from flash.cli.output import console
from flash.cli.preflight.child import run_in_child
from flash.common.settings import load_settings
from flash.core.errors import InputError
from flash.core.profile import ModelShape
from flash.plan.adapter_targets import layer_names, require_targets
from flash.plan.catalog import catalog_shape
from flash.plan.model_shapes import require_suited, shape_of_loaded
from flash.plan.quantization import loaded_shape, require_loadable, student_shape
from flash.spec.schema import RunSpec, TrainSpec

_BUILDERS = ("torch", "peft", "transformers")


class Shapes(NamedTuple):
    """Those of the models that a run loads."""

    model: ModelShape
    teacher: ModelShape | None


def check_models(spec: RunSpec, teacher: ModelSource | None) -> Shapes:
    """Raises for a student or a teacher that a worker would refuse."""
    shape = _checked_shape(ModelSource.of(spec), None if spec.train.init_from_adapter else spec.train)
    shape = student_shape(spec, shape)
    require_suited(spec, shape)
    if not teacher or spec.train.teacher_url:
        return Shapes(shape, None)
    try:
        return Shapes(shape, loaded_shape(spec, teacher.name, _checked_shape(teacher, None), teacher.quantization))
    except InputError as error:
        raise InputError(f"train.teacher_model: {error}") from None


def _checked_shape(source: ModelSource, train: TrainSpec | None) -> ModelShape:
    """`train` is that of a new adapter on it, if it gets one."""
    _require_whole_weights(source)
    targets = train.lora_targets if train else None
    shape = catalog_shape(source.name) or _shape_of_config(source)
    require_targets(targets, shape)
    are_unchecked = targets and (not layer_names(shape) or any("." in target for target in targets))
    if not (shape.guessed or are_unchecked):
        return shape
    readable = source.downloaded() if catalog_shape(source.name) else source  # The catalog's are quoted offline.
    versions = _installed_versions()
    if readable and versions:
        return _built(readable, train, versions)
    if not shape.guessed:
        console.warn("train.lora_targets is checked in full only with the model's files and the `train` extra")
        return shape
    return _with_stored_size(source, shape) if shape.quantization == "none" else shape  # Packed weights count less.


def _require_whole_weights(source: ModelSource) -> None:
    """A folder's copy may have been cut short, or hold Git LFS's pointers. Only the files' headers are read."""
    folder = Path(source.name)
    for file in folder.glob("model*.safetensors") if folder.is_absolute() else ():
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is damaged or incomplete ({error}); copy or download it again") from None


def _shape_of_config(source: ModelSource) -> ModelShape:
    from transformers import AutoConfig

    config = source.load(AutoConfig)
    require_loadable(source.name, config.to_dict())
    try:
        shape = shape_of_loaded(config)
    except InputError as error:
        raise InputError(f"the model `{source.name}` cannot be planned: {error}") from None
    if shape.guessed and not source.trust_remote_code and not _has_class(config.model_type):
        raise InputError(f"the model `{source.name}` is a `{config.model_type}`, which is no causal language model")
    return shape


def _has_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )

    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _installed_versions() -> list[str] | None:
    try:
        return [version(name) for name in _BUILDERS]
    except PackageNotFoundError:
        return None


def _built(source: ModelSource, train: TrainSpec | None, versions: list[str]) -> ModelShape:
    from transformers import AutoConfig

    request = {"source": asdict(source), "adapted": train is not None, "targets": train and train.lora_targets}
    key = json.dumps([__version__, versions, request, source.load(AutoConfig).to_json_string()])
    cached = load_settings().data_dir / "profiles" / f"model-{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValidationError):
        return ModelShape.model_validate_json(cached.read_bytes())
    with TemporaryDirectory(prefix="flash-") as folder:
        request_file = Path(folder, "request.json")
        shape_file = Path(folder, "shape.json")
        request_file.write_text(json.dumps(request))
        run_in_child("flash.engine.model.meta", request_file, shape_file, doing=f"building the model `{source.name}`")
        shape = ModelShape.model_validate_json(shape_file.read_bytes())
    write_cached(cached, shape.model_dump_json())
    return shape


def write_cached(file: Path, text: str) -> None:
    """Into a folder of the data directory. A failure only costs time."""
    with suppress(OSError):
        file.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)


def _with_stored_size(source: ModelSource, shape: ModelShape) -> ModelShape:
    """The headers of its weight files count better than a formula for other families does."""
    from huggingface_hub import errors, get_local_safetensors_metadata, get_safetensors_metadata

    try:
        if Path(source.name).is_absolute():
            headers = get_local_safetensors_metadata(source.name)
        else:
            headers = get_safetensors_metadata(source.name, revision=source.revision)
    except (OSError, ValueError, httpx.HTTPError, errors.NotASafetensorsRepoError, errors.SafetensorsParsingError):
        return shape
    parameters = max(shape.table_parameters + 1, sum(headers.parameter_count.values()) - shape.tower_parameters)
    active = min(shape.active_parameters, parameters - shape.table_parameters)
    return shape.model_copy(update={"parameters": parameters, "active_parameters": active})
