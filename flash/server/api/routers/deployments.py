"""Deploy, find, undeploy and export checkpoints."""

from anyio import to_thread
from fastapi import Request, Response
from pydantic_core import to_json
from sqlalchemy import select

from flash.common.tunnel import InferenceProtocol
from flash.core.deployments import Deployment, DeployRequest, Exported, ExportRequest, RunChat
from flash.core.errors import NotFoundError
from flash.core.ids import CheckpointRef
from flash.server.api.auth import Reader, ThePlane, Writer, authenticated_router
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

router = authenticated_router()


@router.post("/runs/{run_id}/deploy")
@with_concurrency_limit
def deploy_run(
    plane: ThePlane, caller: Writer, request: Request, run_id: str, asked: DeployRequest | None = None
) -> Deployment:
    """Deploys a checkpoint, and returns at once. One that is deployed already gets the new settings, and wakes."""
    return service.deploy(plane, caller.org, run_id, asked or DeployRequest(), _url(plane, request))


@router.get("/runs/{run_id}/deploy")
def get_run_deployment(plane: ThePlane, caller: Reader, request: Request, run_id: str) -> Deployment:
    """The run's newest deployment."""
    with plane.reads.begin() as session:
        find_run(session, caller.org, run_id)
        return view_deployment(by_run(session, caller.org, run_id)[0], _url(plane, request))


@router.delete("/runs/{run_id}/deploy")
def undeploy_run(plane: ThePlane, caller: Writer, request: Request, run_id: str) -> list[Deployment]:
    """Undeploys all of the run's checkpoints, under whichever names."""
    with plane.sessions.begin() as session:
        lock_deployments(session, caller.org)
        find_run(session, caller.org, run_id)
        return service.undeploy(by_run(session, caller.org, run_id), _url(plane, request))


@router.get("/deployments", response_model=list[Deployment], responses=PAGED)
def list_deployments(plane: ThePlane, caller: Reader, request: Request, page: ThePage) -> Response:
    """The deployments, oldest first, without those that are undeployed."""
    own = select(DeploymentRow).where(DeploymentRow.org == caller.org, LISTED)
    url = _url(plane, request)
    return page.answer(own, [DeploymentRow.created_at, DeploymentRow.id], lambda _, row: view_deployment(row, url))


@router.get("/deployments/{model}")
def get_deployment(plane: ThePlane, caller: Reader, request: Request, model: str) -> Deployment:
    """A name's newest deployment. By its id, also one that is undeployed."""
    with plane.reads.begin() as session:
        row = session.scalar(select(DeploymentRow).where(DeploymentRow.org == caller.org, DeploymentRow.id == model))
        return view_deployment(row or by_name(session, caller.org, model)[0], _url(plane, request))


@router.delete("/deployments/{model}")
def undeploy(plane: ThePlane, caller: Writer, request: Request, model: str) -> list[Deployment]:
    """Undeploys all of a name's deployments, or by its id just one."""
    with plane.sessions.begin() as session:
        lock_deployments(session, caller.org)
        return service.undeploy(by_name(session, caller.org, model), _url(plane, request))


@router.post("/runs/{run_id}/chat", **ANSWERS)
async def chat_with_run(plane: ThePlane, caller: Writer, request: Request, run_id: str, asked: RunChat) -> Response:
    """A chat completion from a checkpoint of this run that is deployed."""
    model = asked.adapter_revision or (run_id if asked.step is None else f"{run_id}/step-{asked.step}")

    def require_deployed() -> None:
        with plane.reads.begin() as session:
            find_run(session, caller.org, run_id)
            if named_by(session, caller.org, model).run_id != run_id:
                raise NotFoundError(f"adapter_revision: `{model}` is no deployment of {run_id}")

    await to_thread.run_sync(require_deployed)
    body = asked.model_dump(exclude={"step", "adapter_revision"}) | {"model": model}
    return InferenceProxy(request, caller.org, InferenceProtocol.CHAT, model, to_json(body))


@router.post("/runs/{run_id}/export")
@with_concurrency_limit
def export_run(plane: ThePlane, caller: Writer, run_id: str, asked: ExportRequest) -> Exported:
    """Uploads an adapter and its model card to the Hugging Face Hub. The server cannot merge it into its base."""
    with plane.reads.begin() as session:
        checkpoint = find_checkpoint(session, caller.org, CheckpointRef(run_id, asked.step))
        run = show_run(session, caller.org, run_id, plane.clock())
    return upload_adapter(plane, run, checkpoint, asked)


def _url(plane: ControlPlane, request: Request) -> str:
    """Behind a proxy that ends TLS, only the setting can tell the scheme."""
    public = plane.settings.public_url if plane.shared else None
    return f"{(public or str(request.base_url)).rstrip('/')}/v1/serve"
