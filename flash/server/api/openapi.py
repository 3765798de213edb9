"""The OpenAPI document: what FastAPI makes of the routes, and what it cannot know."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from flash.core import (
    accounts,
    checkup,
    deployments,
    evaluation,
    events,
    prediction,
    profile,
    quote,
    sweep,
    verdict,
    wire,
)
from flash.providers import pool_protocol
from flash.results import comparison, curves, rollouts
from flash.server.api.errors import STATUSES
from flash.spec import jobs
from flash.spec import schema as spec
from flash.spec import sweep as sweep_spec
from flash.spec.algorithms import ALGORITHMS
from flash.spec.jobs import EvaluationSpec, PredictionSpec, ServingSpec
from flash.spec.sweep import SweepSpec

_DESCRIPTION = """Train LoRA adapters. Send a key as `Authorization: Bearer KEY`.

Each operation's `x-access` says who may call it: `public`; a key with at least the scope `read`, `write` or `admin`;
such a key of the organisation `default` (`operator-read`, `operator-admin`); a `worker`; or a `member` of the pool."""
_SCHEMES = {
    "key": "An organisation's key.",
    "worker": "The token of one attempt at a run. It ends with that attempt.",
    "member": "The token that a machine gets when it joins the pool.",
}
_REFERENCE = "#/components/schemas/{model}"
_DOCUMENTED = [accounts, checkup, deployments, events, profile, quote, verdict, wire]
_DOCUMENTED += [comparison, curves, rollouts, pool_protocol, spec, jobs, evaluation, prediction, sweep, sweep_spec]
_SUBMITTED = ("RunSpec", "EvaluationSpec", "PredictionSpec", "SweepSpec")
_EVERY_SPEC = (*_SUBMITTED, "ServingSpec")

Schemas = dict[str, Any]


def make_document(app: FastAPI) -> dict[str, Any]:
    """The whole OpenAPI document."""
    document = get_openapi(title=app.title, version=app.version, description=_DESCRIPTION, routes=app.routes)
    schemas = document["components"]["schemas"]
    # The routes parse these themselves: a spec for better errors, and a push for its size.
    parsed = spec.RunSpec, ServingSpec, EvaluationSpec, PredictionSpec, SweepSpec, wire.Push
    _, own = models_json_schema([(model, "validation") for model in parsed], ref_template=_REFERENCE)
    schemas |= own["$defs"]
    _describe_spec(schemas)
    _describe_fields(schemas)
    schemas["Error"]["properties"]["code"]["enum"] = list(STATUSES)
    for name, scheme in document["components"]["securitySchemes"].items():
        scheme["description"] = _SCHEMES[name]
    return document


def _describe_spec(schemas: Schemas) -> None:
    for schema in schemas.values():
        if field := schema.get("properties", {}).get("spec"):
            holder = field["anyOf"][0] if "anyOf" in field else field
            holder.clear()
            holder["$ref"] = _REFERENCE.format(model="RunSpec")
    for kind in ("Evaluation", "Prediction", "Sweep"):
        schemas[f"{kind}Submission"]["properties"]["spec"] = {"$ref": _REFERENCE.format(model=f"{kind}Spec")}
    for job, models in {"Run": _EVERY_SPEC, "Assignment": _EVERY_SPEC, "QuoteRequest": _SUBMITTED}.items():
        kinds = [{"$ref": _REFERENCE.format(model=model)} for model in models]
        schemas[job]["properties"]["spec"] = {"anyOf": kinds}
    derived = {"lora_alpha", *spec.DERIVED_KEYS, *(key for info in ALGORITHMS.values() for key in info.defaults)}
    for key in derived:
        field = schemas["TrainSpec"]["properties"][key]
        del field["default"]
        field["description"] = "Its default depends on the algorithm, the model, the rows or other keys."
    for model, table in product(_SUBMITTED, ("environment", "train", "gpu")):
        schemas[model]["properties"][table].pop("default", None)
    schemas["GpuSpec"]["properties"]["type"]["anyOf"].insert(0, {"type": "string"})


def _describe_fields(schemas: Schemas) -> None:
    """Copies attribute docstrings. Pydantic would do it as each model is defined, and slow every command's start."""
    classes = [(one, node) for one in _DOCUMENTED for node in ast.parse(inspect.getsource(one)).body]
    nodes = {getattr(module, node.name): node for module, node in classes if isinstance(node, ast.ClassDef)}
    models = {model.__name__: model for model in nodes if issubclass(model, BaseModel)}
    for schema in schemas.values():
        if model := models.get(schema.get("title")):
            for base in filter(nodes.__contains__, reversed(model.__mro__)):
                for field, text in _docstrings(nodes[base]):
                    schema["properties"][field]["description"] = text


def _docstrings(model: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for pair in pairwise(model.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                yield field, inspect.cleandoc(text)
