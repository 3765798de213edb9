"""The one base URL under which an organisation's models answer the OpenAI and Anthropic clients."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.datastructures import State

from flash.common.tunnel import MOST_REQUEST_BYTES, Protocol
from flash.core.accounts import Scope
from flash.core.deployments import DeploymentState, ModelRequest, ServedModel, ServedModels
from flash.server.accounts.keys import Caller
from flash.server.api.auth import GatedRoute, KeyGate, Reader, ThePlane
from flash.server.api.errors import DOCUMENTED
from flash.server.api.inference_proxy import PATHS, InferenceProxy
from flash.server.db.tables.deployments import DeploymentRow
from flash.server.deployments.routing import named_by
from flash.server.deployments.views import listed, view_model

ANSWERS: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"application/json": {}, "text/event-stream": {}}}},
}


class RoomyRoute(GatedRoute):
    most_json_bytes = MOST_REQUEST_BYTES


class _BusyGate(KeyGate):
    async def pass_through(self, state: State, token: str) -> Caller:
        return await state.lookups.find(self.admit, token)


Asker = Annotated[Caller, Depends(_BusyGate(Scope.WRITE))]
router = APIRouter(prefix="/serve", route_class=RoomyRoute, responses=DOCUMENTED)


@router.post(PATHS[Protocol.CHAT], **ANSWERS)
async def create_chat_completion(request: Request, caller: Asker, asked: ModelRequest) -> Response:
    return InferenceProxy(request, caller.org, Protocol.CHAT, asked.model, await request.body())


@router.post(PATHS[Protocol.COMPLETIONS], **ANSWERS)
async def create_completion(request: Request, caller: Asker, asked: ModelRequest) -> Response:
    """Continues text or tokens as they are, with no chat template."""
    return InferenceProxy(request, caller.org, Protocol.COMPLETIONS, asked.model, await request.body())


@router.post(PATHS[Protocol.RESPONSES], **ANSWERS)
async def create_response(request: Request, caller: Asker, asked: ModelRequest) -> Response:
    return InferenceProxy(request, caller.org, Protocol.RESPONSES, asked.model, await request.body())


@router.post(PATHS[Protocol.MESSAGES], **ANSWERS)
async def create_message(request: Request, caller: Asker, asked: ModelRequest) -> Response:
    """Anthropic's client puts a `/v1` of its own after the base URL."""
    return InferenceProxy(request, caller.org, Protocol.MESSAGES, asked.model, await request.body())


@router.post(PATHS[Protocol.COUNT], **ANSWERS)
async def count_message_tokens(request: Request, caller: Asker, asked: ModelRequest) -> Response:
    return InferenceProxy(request, caller.org, Protocol.COUNT, asked.model, await request.body())


@router.get("/models")
def list_served_models(plane: ThePlane, caller: Reader) -> ServedModels:
    with plane.reads.begin() as session:
        ready = listed(session, caller.org, DeploymentRow.state == DeploymentState.READY)
        return ServedModels(data=[view_model(row) for row in ready])


@router.get("/models/{model}")
def get_served_model(plane: ThePlane, caller: Reader, model: str) -> ServedModel:
    with plane.reads.begin() as session:
        return view_model(named_by(session, caller.org, model))
