"""The spec of each kind of job. Placement reads only what they have in common: `model`, `revision` and `gpu`."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, JsonValue, TypeAdapter, ValidationError

from flash.core.errors import InputError, NotFoundError
from flash.core.evaluation import MOST_MODELS
from flash.core.ids import CheckpointRef, is_checkpoint_ref
from flash.core.structured_outputs import StructuredOutputs
from flash.core.wire import Checkpoint, JobKind, Name
from flash.spec.schema import MOST_TEMPLATE_CHARACTERS, GpuSpec, Price, RunSpec, StopSequence, Table, TrainSpec
from flash.spec.sweep import SweepSpec
from flash.spec.validation import parse_spec, stored_spec, url_fault, variable_fault

_NO_TEACHER = dict.fromkeys(key for key in TrainSpec.model_fields if key.startswith("teacher_"))

S = TypeVar("S", bound=RunSpec)


class ServingSpec(Table):
    """What a host loads in order to serve deployments. The control plane writes it, not a user."""

    model: Name
    revision: Name | None = None
    trust_remote_code: bool = False
    quantization: Literal["none", "4bit"] = "none"
    max_lora_rank: int
    adapts_head: bool = False
    """Whether its adapters are on the output head too, which vLLM can apply only in some families."""
    gpu: GpuSpec


class ModelSpec(Table):
    """A model that answers: one of an evaluation's, or a prediction's only one."""

    model: Name
    """A hub id, a folder's absolute path, a checkpoint, or `NAME@URL` for an OpenAI-style API."""
    label: Name | None = None
    """Its name in the results. Unset, `model` as it was submitted."""
    revision: Name | None = None
    api_key_env: Name | None = None
    """The secret that is sent to this model's URL, and to no other."""
    input_usd_per_million: Price | None = None
    output_usd_per_million: Price | None = None
    concurrency: int | None = Field(default=None, ge=1, le=256)
    base: Name | None = None
    """Written by Flash, as are the keys below: the weights that are loaded."""
    chat_template: Annotated[str, Field(max_length=MOST_TEMPLATE_CHARACTERS)] | None = None
    quantization: Literal["none", "4bit"] | None = None

    @property
    def name(self) -> str:
        return self.label or self.model

    @property
    def api(self) -> tuple[str, str] | None:
        """The API's name for the model, and its base URL. A name may hold an `@` of its own."""
        if "://" not in self.model:
            return None
        before, _, rest = self.model.partition("://")
        name, _, scheme = before.rpartition("@")
        return name, f"{scheme}://{rest}".rstrip("/")

    @property
    def is_checkpoint(self) -> bool:
        return not self.api and is_checkpoint_ref(self.model)


class InferenceSpec(RunSpec):
    """A job that trains nothing: its `models` answer, prompted and limited as in the run that the other keys are of."""

    kind: ClassVar[JobKind]

    models: Annotated[list[ModelSpec], Field(min_length=1, max_length=MOST_MODELS)]

    @classmethod
    def of(cls, spec: RunSpec, **own: Any) -> Self:
        """`own` are the keys that a run lacks. It takes one GPU, and as in a verdict nothing is computed in fp8."""
        shared = {
            "train": spec.train.model_copy(update={"precision": "bf16"}),
            "gpu": spec.gpu.model_copy(update={"count": 1, "nodes": 1}),
            "wandb": None,
        }
        checked: dict[str, Any] = {key: cls._checked(key, own.get(key)) for key in cls.own_keys()}
        job = cls.model_construct(None, **dict(spec) | shared | checked)
        if problems := list(job.problems()):
            raise InputError("\n".join(problems))
        return job

    @classmethod
    def own_keys(cls) -> list[str]:
        return [key for key in cls.model_fields if key not in RunSpec.model_fields]

    @classmethod
    def _checked(cls, key: str, value: Any) -> Any:
        field = cls.model_fields[key]
        if value is None and not field.is_required():
            return field.get_default(call_default_factory=True)
        try:
            annotation: Any = Annotated[field.annotation, field]
            return TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:  # The value is not quoted, since it may be a key.
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, [key, *first['loc']]))}: {first['msg']}") from None

    def problems(self) -> Iterator[str]:
        """What is wrong with its own keys."""
        names = [one.name for one in self.models]
        for number, one in enumerate(self.models, 1):
            if fault := _model_fault(one):
                yield f"model {number}: {fault}"
            elif one.name in names[: number - 1]:
                yield f"model {number}: `{one.name}` is named twice"

    @property
    def local_models(self) -> list[ModelSpec]:
        """Those that the job's machine loads."""
        return [one for one in self.models if not one.api]

    @property
    def api_urls(self) -> dict[str, str]:
        return without_teacher(self).run_spec.api_urls | {one.name: one.api[1] for one in self.models if one.api}

    @property
    def api_key_names(self) -> list[str]:
        return [one.api_key_env for one in self.models if one.api_key_env]

    @property
    def secret_names(self) -> list[str]:
        return list(dict.fromkeys([*without_teacher(self).run_spec.secret_names, *self.api_key_names]))

    def with_model(self, one: ModelSpec) -> RunSpec:
        """The run's spec with the base of one of the models in place of its own."""
        spec = without_teacher(self).run_spec
        train = spec.train.model_copy(update={"quantization": one.quantization, "lora_targets": None})
        base = {"model": one.base, "revision": one.revision, "chat_template": one.chat_template}
        return spec.model_copy(update=base | {"train": train})

    def resolved(self, find: Callable[[CheckpointRef], Checkpoint]) -> tuple[Self, list[Checkpoint]]:
        """With each model's base and each checkpoint's step written in, and those checkpoints."""
        models = []
        checkpoints = []
        for one in self.models:
            known: dict[str, Any] = {"base": one.model, "chat_template": None, "quantization": None}
            if one.api:
                known["base"] = None
            elif one.is_checkpoint:
                try:
                    checkpoints.append(found := find(CheckpointRef.parse(one.model)))
                except NotFoundError as error:
                    raise InputError(f"{one.name}: {error}") from None
                known = {"model": found.id, "base": found.model, "revision": found.revision}
                known["chat_template"] = found.chat_template
                known["quantization"] = "4bit" if found.quantization == "4bit" else None
            elif one.model == self.model:  # As the run starts from it.
                known["revision"] = self.revision or one.revision
                known |= {"chat_template": self.chat_template, "quantization": self.train.quantization}
            models.append(one.model_copy(update=known | {"label": one.name}))
        return self.model_copy(update={"models": models}), checkpoints


class EvaluationSpec(InferenceSpec):
    """Scores its models on the held-out cases that the run would have."""

    kind: ClassVar[JobKind] = JobKind.EVALUATION

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.train.eval_examples == 0:
            yield "train.eval_examples: an evaluation needs held-out cases, and 0 holds none out"


class PredictionSpec(InferenceSpec):
    """Answers each row of `environment.dataset` with its one model."""

    kind: ClassVar[JobKind] = JobKind.PREDICTION

    column: Name = "prediction"
    tools: list[dict[str, JsonValue]] = Field(default_factory=list)
    """For rows that bring none."""
    stop_sequences: Annotated[list[StopSequence], Field(max_length=32)] | None = None
    structured_outputs: StructuredOutputs | None = None
    """These two as under `[train]`, where only an algorithm with rollouts may have them."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if len(self.models) > 1 or self.models[0].api:
            yield "models: a prediction takes one hub id, folder or checkpoint"
        if not self.environment.dataset:
            yield "environment.dataset: is required, as the file of rows to answer"
        if self.environment.text:
            yield "environment.text: a prediction answers prompts, and raw text has none; name the column with --input"
        if self.algorithm != "sft" or self.train.init_from_adapter or self.environment.reward:
            yield "algorithm, train.init_from_adapter and environment.reward have no meaning for a prediction"

    def with_model(self, one: ModelSpec) -> RunSpec:
        spec = super().with_model(one)
        sampling = {"stop_sequences": self.stop_sequences, "structured_outputs": self.structured_outputs}
        return spec.model_copy(update={"train": spec.train.model_copy(update=sampling)})


JobSpec = RunSpec | ServingSpec
_INFERENCE_SPECS: dict[JobKind, type[InferenceSpec]] = {one.kind: one for one in (EvaluationSpec, PredictionSpec)}


def parse_job(
    kind: JobKind, tables: dict[str, Any], parse: Callable[[dict[str, Any]], RunSpec] = parse_spec
) -> RunSpec:
    """The spec of a job that a user submits."""
    if kind is JobKind.SWEEP:
        return SweepSpec.parse(tables, parse)
    if kind not in _INFERENCE_SPECS:
        return parse(tables)
    own = _INFERENCE_SPECS[kind].own_keys()
    run = parse({key: value for key, value in tables.items() if key not in own})
    return _INFERENCE_SPECS[kind].of(run, **{key: tables.get(key) for key in own})


def stored_job(kind: JobKind, tables: dict[str, Any]) -> RunSpec:
    """The same, once it has been accepted."""
    return parse_job(kind, tables, stored_spec)


def job_spec(kind: JobKind, tables: dict[str, Any]) -> JobSpec:
    """The spec of a stored job, as placement reads it."""
    return ServingSpec.model_validate(tables) if kind is JobKind.SERVING else without_teacher(stored_job(kind, tables))


def without_teacher(spec: S) -> S:
    """A job that trains nothing loads, calls and pays no teacher. A run's spec stays as it is."""
    if not isinstance(spec, InferenceSpec):
        return spec
    return spec.model_copy(update={"train": spec.train.model_copy(update=_NO_TEACHER)})


def _model_fault(one: ModelSpec) -> str | None:
    prices = (one.input_usd_per_million, one.output_usd_per_million)
    if not one.api:
        is_for_api = one.api_key_env or one.concurrency or prices != (None, None)
        return "a key, prices and a concurrency are for an API, which is named as NAME@URL" if is_for_api else None
    name, url = one.api
    if not name:
        return "an API is named as NAME@URL, as in gpt-4.1@https://api.openai.com/v1"
    if fault := url_fault(url, "--api-key-env", "/chat/completions"):
        return f"its URL {fault}"
    if prices.count(None) == 1:
        return "give both prices, of input and of output tokens"
    return variable_fault(one.api_key_env, "--api-key-env") if one.api_key_env else None
