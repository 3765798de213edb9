"""Checks the package of a submitted run, and pins its environment."""

import hashlib
from functools import partial
from tempfile import TemporaryFile

from flash.core.archive import BLOCK_BYTES, write_archive
from flash.core.contents import as_code, check_package
from flash.core.errors import InputError, NotFoundError
from flash.core.spec import RunSpec
from flash.core.validate import with_environment
from flash.core.wire import Environment
from flash.server.environments import find_environment
from flash.server.plane import Plane


def admit(plane: Plane, spec: RunSpec, package: str | None) -> tuple[RunSpec, str]:
    """The pinned spec and its package. That holds a copy of the environment, so deleting one breaks no run."""
    try:
        environment = find_environment(plane, spec.environment.id) if spec.environment.id else None
    except (InputError, NotFoundError) as error:
        raise InputError(f"environment.id: {error}") from None
    if environment:
        spec = with_environment(spec, environment.pinned)
        if package is None and not spec.environment.dataset and not spec.environment.eval_dataset:
            return spec, _package_of(plane, environment)
    if package is None or not plane.artifacts.has(package):
        raise InputError("package: upload it first, with PUT /v1/artifacts/{digest}")
    with plane.artifacts.open(package) as file:
        digest = check_package(file, has_code=environment is not None)
    if environment and digest != environment.digest:
        raise InputError(f"package: the files under code/ are not those of {environment.pinned}")
    return spec, package


def _package_of(plane: Plane, environment: Environment) -> str:
    with plane.artifacts.open(environment.archive) as source, TemporaryFile() as file:
        write_archive(file, as_code(source), level=1)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        plane.artifacts.write(digest, iter(partial(file.read, BLOCK_BYTES), b""))
    return digest
