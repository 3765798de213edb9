"""The models that are planned with no network."""

import tomllib
from importlib.resources import files

from flash.core.profile import ModelShape
from flash.plan.model_shapes import shape_of

CONFIGS = tomllib.loads(files("flash.plan").joinpath("data/models.toml").read_text())
MODELS = {name: shape_of(config) for name, config in CONFIGS.items()}
_BY_ID = {one.casefold(): MODELS[name] for name, config in CONFIGS.items() for one in (name, *config.get("also", ()))}


def catalog_shape(model: str) -> ModelShape | None:
    """None for a model that is not in the catalog."""
    return _BY_ID.get(model.casefold())
