"""Push, list, fetch and delete environments."""

import base64
from typing import Annotated
from urllib.parse import unquote

from fastapi import Header, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from sqlalchemy import select

from flash.common.package_contents import ENVIRONMENT_LIMITS
from flash.core.errors import InputError
from flash.core.ids import environment_name
from flash.core.wire import EnvironmentVersion, Push
from flash.server.api.auth import Reader, ThePlane, Writer, authenticated_router
from flash.server.api.body import body_blocks
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.api.pagination import PAGED, ThePage
from flash.server.api.routers.artifacts import send
from flash.server.artifacts.environments import find_environment, publish, view_environment, withdraw
from flash.server.db.tables.runs import EnvironmentRow

# Base64 adds a third, and may be broken into lines.
MOST_BODY_BYTES = ENVIRONMENT_LIMITS.packed * 3 // 2
_PUSH = {"application/json": {"schema": {"$ref": "#/components/schemas/Push"}}}

router = authenticated_router("/envs")


@router.post("", status_code=201, openapi_extra={"requestBody": {"required": True, "content": _PUSH}})
@with_concurrency_limit
def push_environment(plane: ThePlane, caller: Writer, request: Request) -> EnvironmentVersion:
    """Stores a new version of an environment."""
    try:  # Its body may be larger than any other.
        push = Push.model_validate_json(b"".join(body_blocks(request, MOST_BODY_BYTES)))
    except ValidationError as error:
        raise RequestValidationError([one | {"loc": ("body", *one["loc"])} for one in error.errors()]) from None
    name = environment_name(push.name)
    try:
        archive = base64.b64decode(push.package_b64.encode().translate(None, b"\r\n"), validate=True)
    except ValueError:
        raise InputError("package_b64: this is not base64") from None
    return publish(plane, caller.org, name, archive, push.project_id)


@router.get("", response_model=list[EnvironmentVersion], responses=PAGED)
def list_environments(caller: Reader, page: ThePage) -> Response:
    """Every version of every environment, newest first."""
    own = select(EnvironmentRow).where(EnvironmentRow.org == caller.org)
    order = [EnvironmentRow.pushed_at, EnvironmentRow.name, EnvironmentRow.digest]
    return page.answer(own, order, lambda _, row: view_environment(row), newest_first=True)


@router.get("/{env_id:path}/package", response_class=Response, responses={200: {"content": {"application/gzip": {}}}})
def get_package(plane: ThePlane, caller: Reader, env_id: str) -> Response:
    """Downloads an environment's archive."""
    return send(plane, find_environment(plane, caller.org, env_id).archive, kind="application/gzip")


@router.get("/{env_id:path}")
def get_environment(plane: ThePlane, caller: Reader, env_id: str) -> EnvironmentVersion:
    """The version that a digest names, or else the newest."""
    return find_environment(plane, caller.org, env_id)


@router.delete("/{env_id:path}")
def delete_environment(
    plane: ThePlane,
    caller: Writer,
    env_id: str,
    project: Annotated[str | None, Header(alias="X-Freesolo-Project-Id")] = None,
) -> list[EnvironmentVersion]:
    """Returns the versions that were deleted. With a project, those of other projects stay."""
    return withdraw(plane, caller.org, env_id, unquote(project or ""))  # A header holds only ASCII.
