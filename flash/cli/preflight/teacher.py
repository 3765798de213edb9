"""Checks a run's teacher on the user's machine."""

from collections.abc import Iterator
from pathlib import Path

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.client.login import shared_url
from flash.common.addresses import reach_of
from flash.common.secrets import find_secrets
from flash.common.settings import load_settings
from flash.core.errors import InputError
from flash.core.machines import only_local
from flash.plan.teacher_api import UNPRICED
from flash.spec.schema import RunSpec
from flash.train.reporter import Reporter
from flash.train.teachers.api.client import TeacherClient, TeacherDownError
from flash.train.teachers.api.meter import Meter
from flash.train.teachers.api.teacher import ApiTeacher

PATIENCE_SECONDS = 20


def find_teacher_key(spec: RunSpec, spec_folder: Path) -> dict[str, str]:
    name = spec.train.teacher_api_key_env
    return find_secrets([name], [Path.cwd(), spec_folder], "train.teacher_api_key_env") if name else {}


def pinned_teacher(spec: RunSpec, source: ModelSource) -> ModelSource:
    if not spec.train.teacher_url:
        return source.pinned()
    try:
        return source if Path(source.name).is_absolute() else source.pinned()  # A folder needs no weights.
    except InputError as error:
        raise InputError(
            f"train.teacher_model: {error}\nFlash reads the teacher's tokenizer from there. "
            "The name that the API knows it by goes in train.teacher_served_name."
        ) from None


def try_api(spec: RunSpec, source: ModelSource, student: Renderer, key: dict[str, str]) -> Iterator[str]:
    """Warnings. An API that is out of reach from here may not be so from another machine."""
    train, url = spec.train, spec.train.teacher_url or ""
    if reach_of(url) == "public" and key and url.lower().startswith("http:"):
        yield "over http, the teacher's key travels unencrypted"
    if (key or reach_of(url) == "public") and train.teacher_input_usd_per_million is None:
        yield UNPRICED
    seconds = min(train.teacher_timeout_seconds or PATIENCE_SECONDS, PATIENCE_SECONDS)
    brief = train.model_copy(update={"teacher_timeout_seconds": seconds, "teacher_retries": 1})
    try:
        ApiTeacher(
            TeacherClient(brief, next(iter(key.values()), None), Reporter(lambda _: None), Meter()), source, student
        )
    except TeacherDownError as error:
        providers = spec.gpu.named_providers or load_settings().default_providers
        if error.is_unreachable and not shared_url() and only_local(providers):
            raise InputError(f"train.teacher_url: {error}") from None
        yield f"{error}. The run's own machine will try again before it loads the model"
