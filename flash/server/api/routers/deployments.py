"""Deploy, find, undeploy and export checkpoints."""

from anyio import to_thread
from fastapi import Request, Response
from pydantic_core import to_json
from sqlalchemy import select

from flash.common.tunnel import Protocol
from flash.core.deployments import Deployment, DeployRequest, Exported, ExportRequest, RunChat
from flash.core.errors import NotFoundError
from flash.core.ids import CheckpointRef
from flash.server.api.auth import Reader, ThePlane, Writer, gated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.api.inference_proxy import InferenceProxy
from flash.server.api.pagination import PAGED, ThePage
from flash.server.api.routers.inference import ANSWERS
from flash.server.artifacts.hub_export import upload_adapter
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import LISTED, DeploymentRow, lock_deployments
from flash.server.deployments import service
from flash.server.deployments.routing import named_by
from flash.server.deployments.views import by_name, by_run, view_deployment
from flash.server.runs.views import find_checkpoint, find_run, show_run

router = gated_router()


@router.post("/runs/{run_id}/deploy")
@with_concurrency_limit
def deploy_run(
    plane: ThePlane, caller: Writer, request: Request, run_id: str, asked: DeployRequest | None = None
) -> Deployment:
    """It returns at once. To ask for what is deployed already changes only its settings, and wakes it."""
    return service.deploy(plane, caller.org, run_id, asked or DeployRequest(), _url(plane, request))


@router.get("/runs/{run_id}/deploy")
def get_run_deployment(plane: ThePlane, caller: Reader, request: Request, run_id: str) -> Deployment:
    """The newest of this run's."""
    with plane.reads.begin() as session:
        find_run(session, caller.org, run_id)
        return view_deployment(by_run(session, caller.org, run_id)[0], _url(plane, request))


@router.delete("/runs/{run_id}/deploy")
def undeploy_run(plane: ThePlane, caller: Writer, request: Request, run_id: str) -> list[Deployment]:
    """All of this run's, under whichever names."""
    with plane.sessions.begin() as session:
        lock_deployments(session, caller.org)
        find_run(session, caller.org, run_id)
        service.undeploy(rows := by_run(session, caller.org, run_id))
        return [view_deployment(row, _url(plane, request)) for row in rows]


@router.get("/deployments", response_model=list[Deployment], responses=PAGED)
def list_deployments(plane: ThePlane, caller: Reader, request: Request, page: ThePage) -> Response:
    """Oldest first, without those that are undeployed."""
    own = select(DeploymentRow).where(DeploymentRow.org == caller.org, LISTED)
    url = _url(plane, request)
    return page.answer(own, [DeploymentRow.created_at, DeploymentRow.id], lambda _, row: view_deployment(row, url))


@router.get("/deployments/{model}")
def get_deployment(plane: ThePlane, caller: Reader, request: Request, model: str) -> Deployment:
    """A name's newest. By its id, also one that is undeployed."""
    with plane.reads.begin() as session:
        row = session.scalar(select(DeploymentRow).where(DeploymentRow.org == caller.org, DeploymentRow.id == model))
        return view_deployment(row or by_name(session, caller.org, model)[0], _url(plane, request))


@router.delete("/deployments/{model}")
def undeploy(plane: ThePlane, caller: Writer, request: Request, model: str) -> list[Deployment]:
    """All of a name's, or by its id just one."""
    with plane.sessions.begin() as session:
        lock_deployments(session, caller.org)
        service.undeploy(rows := by_name(session, caller.org, model))
        return [view_deployment(row, _url(plane, request)) for row in rows]


@router.post("/runs/{run_id}/chat", **ANSWERS)
async def chat_with_run(plane: ThePlane, caller: Writer, request: Request, run_id: str, asked: RunChat) -> Response:
    """A chat completion from a checkpoint of this run that is deployed."""

    def find() -> str:
        with plane.reads.begin() as session:
            find_run(session, caller.org, run_id)
            model = asked.adapter_revision or (run_id if asked.step is None else f"{run_id}/step-{asked.step}")
            if named_by(session, caller.org, model).run_id != run_id:
                raise NotFoundError(f"adapter_revision: `{model}` is no deployment of {run_id}")
            return model

    body = asked.model_dump(exclude={"step", "adapter_revision"}) | {"model": (model := await to_thread.run_sync(find))}
    return InferenceProxy(request, caller.org, Protocol.CHAT, model, to_json(body))


@router.post("/runs/{run_id}/export")
@with_concurrency_limit
def export_run(plane: ThePlane, caller: Writer, run_id: str, asked: ExportRequest) -> Exported:
    """Uploads an adapter and its model card to the Hugging Face Hub. The server loads no model, so it does not merge."""
    with plane.reads.begin() as session:
        checkpoint = find_checkpoint(session, caller.org, CheckpointRef(run_id, asked.step))
        run = show_run(session, caller.org, run_id, plane.clock())
    return upload_adapter(plane, run, checkpoint, asked)


def _url(plane: ControlPlane, request: Request) -> str:
    """Behind a proxy that ends TLS, only the setting can tell the scheme."""
    public = plane.settings.public_url if plane.shared else None
    return f"{(public or str(request.base_url)).rstrip('/')}/v1/serve"
