"""The server's own build of Flash, for a machine that starts from a public image."""

import base64
import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

from fastapi import Response

import flash
from flash.core.errors import ConflictError
from flash.core.states import AttemptState
from flash.server.accounts.worker_tokens import attempt_of
from flash.server.api.auth import ThePlane, TheWorker, authenticated_router

router = authenticated_router("/worker")


@router.get("/build", response_class=Response, responses={200: {"content": {"application/zip": {}}}})
def get_build(plane: ThePlane, worker: TheWorker) -> Response:
    """A wheel. The script that installs it and the pins of its libraries are inside, in flash/worker/image."""
    with plane.reads.begin() as session:
        # A restarted container that has lost its disk. Its worker would number its events from 0 again.
        if attempt_of(session, worker, lock=False).state is not AttemptState.STARTING:
            raise ConflictError("this attempt's worker has started already")
    return Response(_wheel(), media_type="application/zip")


@cache
def _wheel() -> bytes:
    """Made from the package's files, since an installed Flash has neither its pyproject.toml nor a build backend."""
    package = Path(flash.__file__).parent
    info = f"flash-{flash.__version__}.dist-info"
    paths = (file.relative_to(package.parent) for file in sorted(package.rglob("*")) if file.is_file())
    files = {path.as_posix(): (package.parent / path).read_bytes() for path in paths if _is_source(path)}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: flash\nVersion: {flash.__version__}\n".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: flash\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return out.getvalue()


def _is_source(path: Path) -> bool:
    return not any(part == "__pycache__" or part.startswith(".") for part in path.parts)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
