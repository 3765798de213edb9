"""What the plane knows of a run's size."""

import json
from pathlib import Path, PurePath

from flash.core.errors import InputError
from flash.core.profile import Profile, Shape
from flash.core.spec import RunSpec
from flash.core.wire import Checkpoint
from flash.plan.catalog import catalog_shape
from flash.plan.estimate import estimated_profile
from flash.plan.shapes import shape_of


def complete_profile(spec: RunSpec, profile: Profile | None, teacher: Checkpoint | None) -> Profile | None:
    """The client's, or else an estimate. It may ask the hub. None where a model's shape cannot be had."""
    if profile:
        if (profile.teacher is None) != (spec.train.teacher_model is None):
            raise InputError("profile.teacher: give it if the spec has a teacher, and only then")
        if not profile.rows.count:
            raise InputError("profile.rows.count: a run needs at least one row")
        return profile
    model = _find_shape(spec.model, spec.revision)
    name = teacher.model if teacher else spec.train.teacher_model
    taught_by = _find_shape(name, teacher.revision if teacher else spec.train.teacher_revision) if name else None
    return estimated_profile(spec, model, taught_by) if model and (taught_by or not name) else None


def _find_shape(model: str, revision: str | None) -> Shape | None:
    if (shape := catalog_shape(model)) or PurePath(model).is_absolute():  # The plane reads no path that a spec names.
        return shape
    from huggingface_hub import hf_hub_download

    try:
        config = json.loads(Path(hf_hub_download(model, "config.json", revision=revision)).read_bytes())
        return shape_of(config) if isinstance(config, dict) else None
    except (OSError, ValueError, InputError):
        return None
