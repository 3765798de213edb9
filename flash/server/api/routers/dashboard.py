"""The dashboard's files. They hold no data: the page asks the same routes as any client, with the user's key."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from flash.core.errors import NotFoundError

FOLDER = Path(__file__).parents[2] / "dashboard"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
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


class _File(NamedTuple):
    content: bytes
    media_type: str
    tag: str


def add_dashboard(app: FastAPI) -> None:
    for path in ("/", "/dashboard"):  # Relative, so that it holds behind any proxy.
        app.add_route(path, lambda _: RedirectResponse("dashboard/"), include_in_schema=False)
    app.add_route("/dashboard/{name:path}", _send, include_in_schema=False)


async def _send(request: Request) -> Response:
    if not (file := _files().get(request.path_params["name"] or "index.html")):
        raise NotFoundError("the dashboard has no such file; it begins at /dashboard/")
    headers = _HEADERS | {"ETag": file.tag}
    if file.tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(file.content, media_type=file.media_type, headers=headers)


@cache
def _files() -> dict[str, _File]:
    paths = (path for path in sorted(FOLDER.rglob("*")) if path.suffix in _TYPES)
    contents = {path.relative_to(FOLDER).as_posix(): path.read_bytes() for path in paths}
    # Or the browser would find the modules one round trip after another.
    links = "".join(f'<link rel="modulepreload" href="{name}">\n' for name in contents if name.endswith(".js"))
    contents["index.html"] = contents["index.html"].replace(b"</head>", f"{links}</head>".encode())
    return {
        name: _File(content, _TYPES[Path(name).suffix], f'"{hashlib.sha256(content).hexdigest()[:16]}"')
        for name, content in contents.items()
    }
