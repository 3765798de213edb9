"""Push, list, fetch and delete environments."""

import base64
from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from flash.core.contents import ENVIRONMENT_LIMITS
from flash.core.errors import InputError, NotFoundError
from flash.core.ids import environment_name
from flash.core.wire import Environment, Push
from flash.server.environments import NEWEST_FIRST, find_environment, find_versions, publish, view_environment
from flash.server.routes.access import ThePlane, require_key
from flash.server.routes.body import body_blocks

# Base64 adds a third, and may be broken into lines.
MOST_BODY_BYTES = ENVIRONMENT_LIMITS.packed * 3 // 2
_PUSH_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": Push.model_json_schema()}}}}

router = APIRouter(prefix="/envs", dependencies=[Depends(require_key)])


@router.post("", status_code=201, openapi_extra=_PUSH_BODY)
def push_environment(plane: ThePlane, request: Request) -> Environment:
    try:  # FastAPI would read a body of any size, and before the key is checked.
        push = Push.model_validate_json(b"".join(body_blocks(request, MOST_BODY_BYTES)))
    except ValidationError as error:
        raise RequestValidationError([one | {"loc": ("body", *one["loc"])} for one in error.errors()]) from None
    name = environment_name(push.name)
    try:
        archive = base64.b64decode(push.package_b64.encode().translate(None, b"\r\n"), validate=True)
    except ValueError:
        raise InputError("package_b64: this is not base64") from None
    try:
        return publish(plane, name, archive, push.project_id)
    except OSError as error:
        raise HTTPException(507, f"the artifact store cannot be written: {error.strerror}") from error


@router.get("")
def list_environments(plane: ThePlane) -> list[Environment]:
    """Every version of every environment, newest first."""
    with plane.sessions.begin() as session:
        return [view_environment(row) for row in session.scalars(NEWEST_FIRST)]


@router.get("/{env_id:path}/package")
def get_package(plane: ThePlane, env_id: str) -> StreamingResponse:
    archive = find_environment(plane, env_id).archive
    return StreamingResponse(plane.artifacts.read(archive), media_type="application/gzip")


@router.get("/{env_id:path}")
def get_environment(plane: ThePlane, env_id: str) -> Environment:
    return find_environment(plane, env_id)


@router.delete("/{env_id:path}")
def delete_environment(
    plane: ThePlane, env_id: str, project: Annotated[str | None, Header(alias="X-Freesolo-Project-Id")] = None
) -> list[Environment]:
    """Returns the versions that were deleted. With a project, those of other projects stay."""
    project = unquote(project or "")  # A header holds only ASCII.
    with plane.sessions.begin() as session:
        rows = [row for row in find_versions(session, env_id) if not project or row.project == project]
        if not rows:
            raise NotFoundError(f"`{env_id}` was not pushed to the project `{project}`")
        for row in rows:
            session.delete(row)
        return [view_environment(row) for row in rows]
