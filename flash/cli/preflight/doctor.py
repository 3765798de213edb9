"""Gathers the lines of `flash doctor`. A part that fails is a line like any other, and the rest goes on."""

import logging
from pathlib import Path

from huggingface_hub import get_token
from pydantic import ValidationError

from flash import __version__
from flash.chat.model_source import ModelSource
from flash.cli.connection import choose_device, connect, key_source
from flash.cli.preflight.machine import check_data_folder, check_extra, check_python, check_training
from flash.client import Client
from flash.client.login import shared_url
from flash.client.responses import UnreachableError
from flash.common.secrets import find_secrets
from flash.common.settings import load_settings
from flash.core.accounts import Scope
from flash.core.checkup import Check, Checkup, Examination
from flash.core.errors import FlashError, RefusedError, UnavailableError
from flash.core.ids import is_checkpoint_ref
from flash.core.machines import LOCAL_PROVIDERS
from flash.spec.loading import load_spec
from flash.spec.schema import RunSpec

PATIENCE_SECONDS = 2


def check_up(spec_file: Path | None) -> Checkup:
    """The checks of this machine, of a spec if one is given, and of the server."""
    try:
        settings = load_settings()
        url = shared_url()
    except (FlashError, OSError) as error:
        return Checkup.of([check_python(), _failed("settings", error, "correct or unset it")], [])
    spec, of_spec = _check_spec(spec_file) if spec_file else (None, [])
    folder = check_data_folder(settings.data_dir)
    server = check_extra("server", None, ["fastapi", "uvicorn", "sqlalchemy", "alembic", "cryptography"])
    if url or "failed" not in (server.status, folder.status):
        of_server = check_server(url, spec)
    else:
        advice = "mend the lines above, or use a shared one with `flash login`"
        absent = _failed("plane", "none can start on this machine", advice)
        of_server = Checkup.of([absent if spec else absent.softened()], [])

    # The plain install is enough to check, quote and rent, so a missing extra fails only the spec that needs it.
    providers = of_server.providers or (spec and spec.gpu.named_providers) or ["local"]
    trains_here = not url and not LOCAL_PROVIDERS.isdisjoint(providers)
    *gpu_checks, trainer = check_training(settings.device)[1]
    here = [
        check_python(),
        _weighed(server, used=not url, needed=bool(spec)),
        _weighed(trainer, used=trains_here, needed=bool(spec)),
        *(check if trains_here else check.softened() for check in gpu_checks),
        folder,
    ]
    return Checkup.of([*here, *of_spec, *of_server.checks], of_server.providers)


def _weighed(extra: Check, used: bool, needed: bool) -> Check:
    if extra.status == "failed" and not used:
        return extra.model_copy(update={"status": "off", "advice": ""})
    return extra if needed else extra.softened()


def _check_spec(file: Path) -> tuple[RunSpec | None, list[Check]]:
    try:
        spec = load_spec(file)
    except FlashError as error:
        return None, [_failed("spec", error, "correct that, and check again")]
    checks = [Check(subject="spec", status="ok", detail=f"{spec.algorithm} on {spec.model}")]
    checks += check_secrets(spec, file.parent)
    sources = {"model": ModelSource.of(spec)}
    teacher = ModelSource.of_teacher(spec, None)
    if teacher and not is_checkpoint_ref(teacher.name):
        sources["teacher"] = teacher
    logging.disable(logging.WARNING)  # The hub's client reports each of its tries.
    for subject, source in sources.items():
        try:
            source.pinned()
            checks.append(Check(subject=subject, status="ok", detail=f"{source.name} can be read from here"))
        except FlashError as error:
            checks.append(_failed(subject, error, "check its path" if Path(source.name).is_absolute() else ""))
    return spec, checks


def check_secrets(spec: RunSpec, spec_folder: Path) -> list[Check]:
    """Whether each variable that the spec names has a value. Nothing for a spec that names none."""
    if not spec.secret_names:
        return []
    try:
        find_secrets(spec.secret_names, [Path.cwd(), spec_folder], "the spec's secrets")
    except FlashError as error:
        return [_failed("secrets", error)]
    return [Check(subject="secrets", status="ok", detail=f"found {', '.join(spec.secret_names)}")]


def check_server(shared: str | None, spec: RunSpec | None, billing: bool = False) -> Checkup:
    """The checks of the server at `shared`, or else of the embedded one."""
    checks: list[Check] = []
    try:
        client = connect(fresh=True)  # The server that `flash train` would get in this shell.
        client.patience = PATIENCE_SECONDS
        checks.append(_check_version(client, shared or client.url))
        checks += [_check_key(client, to_train=spec is not None)] if shared else []
        checkup = Checkup(**client.call("POST", "/doctor", json=_examination(spec, billing).model_dump()))
    except RefusedError:
        checks.append(_failed("key", f"the server does not accept the key from {key_source()}", "ask an admin for one"))
    except UnavailableError as error:
        checks.append(_failed("plane", error, "check its URL, and that the server is running"))
    except (FlashError, OSError) as error:
        checks.append(_failed("plane", error))
    else:
        return Checkup.of([*checks, *checkup.checks], checkup.providers)
    return Checkup.of(checks, [])


def _check_key(client: Client, to_train: bool) -> Check:
    me = client.me()
    detail = f"accepted: the {me.scope} key `{me.key_name}` of {me.org.name}, from {key_source()}"
    if to_train and not me.scope.allows(Scope.WRITE):
        return Check(subject="key", status="warning", detail=detail, advice="to train, use one with the scope `write`")
    return Check(subject="key", status="ok", detail=detail)


def _check_version(client: Client, url: str) -> Check:
    try:
        version = client.call("GET", "/health", timeout=15)["version"]
    except UnreachableError:
        raise
    except (FlashError, ValueError, LookupError, TypeError):
        raise FlashError(f"what answers at {url} is not a Flash server; set FLASH_API_URL to its address") from None
    if version == __version__:
        return Check(subject="plane", status="ok", detail=f"Flash {version} at {url}")
    detail = f"Flash {version} at {url}, and {__version__} here"
    return Check(subject="plane", status="warning", detail=detail, advice="install the same version on both")


def _examination(spec: RunSpec | None, billing: bool) -> Examination:
    if spec is None:
        return Examination()
    try:
        return Examination(spec=spec.to_tables(), device=choose_device(), hf_token=get_token(), billing=billing)
    except ValidationError:
        raise FlashError("HF_TOKEN holds a character that no token has; set it again") from None


def _failed(subject: str, cause: object, advice: str = "") -> Check:
    return Check(subject=subject, status="failed", detail=str(cause), advice=advice)
