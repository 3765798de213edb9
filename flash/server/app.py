"""The FastAPI application."""

from collections import Counter
from collections.abc import Collection
from functools import cache

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from flash import __version__
from flash.server.deploying.links import Links
from flash.server.deploying.lookups import Lookups
from flash.server.intake import Intake
from flash.server.meters import Meters
from flash.server.plane import Plane
from flash.server.routes import (
    accounts,
    artifacts,
    build,
    comparison,
    deployments,
    doctor,
    envs,
    events,
    health,
    hosting,
    pool,
    progress,
    quotes,
    results,
    runs,
    serve,
    usage,
    worker,
)
from flash.server.routes.dashboard import add_dashboard
from flash.server.routes.document import make_document
from flash.server.routes.errors import answer_errors
from flash.server.routes.front import Front
from flash.server.routes.throttle import Throttle

# They are tried in order, so the busiest come first.
_ROUTES = (
    *(serve, worker, hosting, pool, runs, results, progress, events, deployments),
    *(comparison, quotes, envs, artifacts, usage, accounts, doctor, build, health),
)


def create_app(plane: Plane, hosts: Collection[str] | None = None) -> FastAPI:
    """It answers only under the names in `hosts`, if given."""
    # The interactive pages are off because they load scripts from other hosts.
    app = FastAPI(
        title="Flash",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.plane, app.state.meters = plane, Meters(plane)
    app.state.intake, app.state.reporters = Intake(plane), {}
    app.state.streams, app.state.links, app.state.lookups = Counter[str](), Links(), Lookups(plane)
    app.state.throttle = Throttle(plane.settings.requests_per_second if plane.shared else None)
    assert plane.id  # Read now, so that the health route never needs the database.
    app.include_router(health.public, prefix="/v1")
    app.include_router(hosting.sockets, prefix="/v1")
    for routes in _ROUTES:
        app.include_router(routes.router, prefix="/v1", tags=[routes.__name__.rpartition(".")[2]])
    app.openapi = cache(lambda: make_document(app))  # type: ignore[method-assign]
    app.add_route("/v1/openapi.json", lambda _: JSONResponse(app.openapi()), include_in_schema=False)
    add_dashboard(app)
    app.add_middleware(Front, meters=app.state.meters, hosts=hosts)
    answer_errors(app)
    return app
