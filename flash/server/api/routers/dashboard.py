"""The dashboard's files. They hold no data: the page asks the same routes as any client, with the user's key."""

import mimetypes
from functools import cache
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from flash.core.errors import NotFoundError

FOLDER = Path(__file__).parents[2] / "dashboard"
# With trusted types and no policy, the browser refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _DashboardFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        is_index = path in (".", "index.html") and scope["method"] in ("GET", "HEAD")
        try:
            response = HTMLResponse(_index()) if is_index else await super().get_response(path, scope)
        except HTTPException as error:
            if error.status_code != 404:
                raise
            raise NotFoundError("the dashboard has no such file; it begins at /dashboard/") from None
        response.headers.update(_HEADERS)
        return response


def add_dashboard(app: FastAPI) -> None:
    """Serves the dashboard at /dashboard/."""
    for path in ("/", "/dashboard"):  # Relative, so that it holds behind any proxy.
        app.add_route(path, lambda _: RedirectResponse("dashboard/"), include_in_schema=False)
    # A browser runs a module only under this type, and the system's own table may give another.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/dashboard", _DashboardFiles(directory=FOLDER))


@cache
def _index() -> str:
    """The page, with every module preloaded. The browser would otherwise find them one round trip after another."""
    modules = (path.relative_to(FOLDER).as_posix() for path in sorted(FOLDER.rglob("*.js")))
    links = "".join(f'<link rel="modulepreload" href="{name}">\n' for name in modules)
    return (FOLDER / "index.html").read_text(encoding="utf-8").replace("</head>", f"{links}</head>")
