"""For load balancers and Prometheus."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import select

from flash import __version__
from flash.core.errors import StorageError, UnavailableError
from flash.core.wire import Health
from flash.server.api.auth import OperatorReader, ThePlane, authenticated_router
from flash.server.api.errors import DOCUMENTED

CAPABILITIES = [
    "dashboard",
    "deployments",
    "events",
    "folders",
    "idempotency",
    "organisations",
    "paging",
    "parts",
    "quotes",
    "wandb",
]

public = APIRouter(responses=DOCUMENTED)
router = authenticated_router()


@public.get("/health", openapi_extra={"x-access": "public"})
async def get_health(plane: ThePlane) -> Health:
    """The liveness probe: this replica is alive. It checks nothing else."""
    return Health(version=__version__, plane=plane.id, capabilities=CAPABILITIES)


@public.get("/ready", status_code=204, openapi_extra={"x-access": "public"})
def get_readiness(plane: ThePlane) -> None:
    """The readiness probe: this replica reaches the database and the artifact store, and is not shutting down."""
    if plane.stopping.is_set():
        raise UnavailableError("this replica is shutting down")
    with plane.reads.begin() as session:
        session.execute(select(1))
    try:
        plane.artifacts.check()
    except StorageError as error:
        raise UnavailableError(str(error)) from error


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_prometheus_metrics(_: OperatorReader, request: Request) -> Response:
    """This replica's metrics, for Prometheus."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
