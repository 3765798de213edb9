"""The one base URL under which an organisation's models answer the OpenAI and Anthropic clients."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.datastructures import State

from flash.common.tunnel import MOST_REQUEST_BYTES, InferenceProtocol
from flash.core.accounts import Scope
from flash.core.deployments import DeploymentState, ModelRequest, ServedModel, ServedModels
from flash.server.accounts.keys import Caller
from flash.server.api.auth import AuthenticatedRoute, KeyAuth, Reader, ThePlane
from flash.server.api.errors import DOCUMENTED
from flash.server.api.inference_proxy import PATHS, InferenceProxy
from flash.server.db.tables.deployments import DeploymentRow
from flash.server.deployments.routing import named_by
from flash.server.deployments.views import listed, view_model

ANSWERS: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"application/json": {}, "text/event-stream": {}}}},
}


class _LargeBodyRoute(AuthenticatedRoute):
    most_json_bytes = MOST_REQUEST_BYTES


class _CoalescedKeyAuth(KeyAuth):
    async def authenticate(self, state: State, token: str) -> Caller:
        return await state.queries.find(self.admit, token)


InferenceCaller = Annotated[Caller, Depends(_CoalescedKeyAuth(Scope.WRITE))]
router = APIRouter(prefix="/serve", route_class=_LargeBodyRoute, responses=DOCUMENTED)


def _add_route(protocol: InferenceProtocol, name: str, description: str) -> None:
    @router.post(PATHS[protocol], name=name, description=description, **ANSWERS)
    async def forward(request: Request, caller: InferenceCaller, asked: ModelRequest) -> Response:
        return InferenceProxy(request, caller.org, protocol, asked.model, await request.body())


_add_route(InferenceProtocol.CHAT, "create_chat_completion", "OpenAI's chat completions.")
_add_route(
    InferenceProtocol.COMPLETIONS, "create_completion", "Continues text or tokens as they are, with no chat template."
)
_add_route(InferenceProtocol.RESPONSES, "create_response", "OpenAI's responses.")
_add_route(
    InferenceProtocol.MESSAGES, "create_message", "Anthropic's client puts a `/v1` of its own after the base URL."
)
_add_route(InferenceProtocol.COUNT, "count_message_tokens", "Anthropic's count of a prompt's tokens.")


@router.get("/models")
def list_served_models(plane: ThePlane, caller: Reader) -> ServedModels:
    """The deployments that are ready."""
    with plane.reads.begin() as session:
        ready = listed(session, caller.org, DeploymentRow.state == DeploymentState.READY)
        return ServedModels(data=[view_model(row) for row in ready])


@router.get("/models/{model}")
def get_served_model(plane: ThePlane, caller: Reader, model: str) -> ServedModel:
    """The deployment that would answer for this model."""
    with plane.reads.begin() as session:
        return view_model(named_by(session, caller.org, model))
