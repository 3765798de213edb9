"""The FastAPI application."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from flash import __version__
from flash.core.errors import ConflictError, FlashError, NotFoundError
from flash.server.plane import Plane
from flash.server.routes import artifacts, build, doctor, envs, pool, quotes, runs, usage, worker


def create_app(plane: Plane) -> FastAPI:
    # The interactive pages are off because they load scripts from other hosts.
    app = FastAPI(title="Flash", version=__version__, docs_url=None, redoc_url=None)
    app.state.plane = plane
    for routes in (runs, quotes, envs, artifacts, build, usage, worker, pool, doctor):
        app.include_router(routes.router, prefix="/v1")

    @app.get("/v1/health")
    def health() -> dict[str, str]:
        return {"version": __version__, "plane": plane.id}

    @app.exception_handler(FlashError)
    def explain(_: Request, error: FlashError) -> JSONResponse:
        status = 404 if isinstance(error, NotFoundError) else 409 if isinstance(error, ConflictError) else 422
        return JSONResponse({"detail": str(error)}, status)

    @app.exception_handler(RequestValidationError)
    def explain_body(_: Request, error: RequestValidationError) -> JSONResponse:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        return JSONResponse({"detail": "\n".join(problems)}, 422)

    return app
