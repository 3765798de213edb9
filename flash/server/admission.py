"""Checks the package of a submitted run, pins its environment, and sees that a machine could take it."""

import hashlib
from functools import partial
from pathlib import PurePath
from tempfile import TemporaryFile

from flash.core.archive import BLOCK_BYTES, write_archive
from flash.core.contents import ENTRY_FILE, as_code, check_package
from flash.core.errors import InputError, NotFoundError
from flash.core.ids import is_local
from flash.core.spec import RunSpec
from flash.core.validate import with_environment
from flash.core.wire import Checkpoint, Environment
from flash.server.demand import Demand
from flash.server.environments import find_environment
from flash.server.market import known_offers
from flash.server.plane import Plane
from flash.server.readiness import obstacles


def admit(plane: Plane, spec: RunSpec, package: str | None) -> tuple[RunSpec, str]:
    """The pinned spec and its package. That holds a copy of the environment, so deleting one breaks no run."""
    named = spec.environment.id or ""
    # With a package, a path only says which file in it is the entry. The plane never looks at that path.
    as_path = PurePath(named) if package and is_local(named) else None
    try:
        environment = find_environment(plane, named) if named and not as_path else None
    except (InputError, NotFoundError) as error:
        raise InputError(f"environment.id: {error}") from None
    if environment:
        spec = with_environment(spec, environment.pinned)
        if package is None and not spec.environment.dataset and not spec.environment.eval_dataset:
            return spec, _package_of(plane, environment)
    if package is None or not plane.artifacts.has(package):
        raise InputError("package: upload it first, with PUT /v1/artifacts/{digest}")
    with plane.artifacts.open(package) as file:
        entry = as_path.name if as_path and as_path.suffix == ".py" else ENTRY_FILE
        digest = check_package(file, bool(named), entry)
    if environment and digest != environment.digest:
        raise InputError(f"package: the files under code/ are not those of {environment.pinned}")
    return spec, package


def require_a_place(plane: Plane, demand: Demand, teacher: Checkpoint | None, hf_token: str | None) -> None:
    found = [one for name in demand.providers for one in obstacles(plane, name, demand.spec, hf_token, teacher)]
    if found:
        raise InputError("\n".join(dict.fromkeys(found)))
    offers = {name: known_offers(plane, demand.spec, [name], demand.device) for name in demand.providers}
    if all(offers.values()):  # What an empty pool or cluster will have is unknown, so the run waits for it.
        placements = demand.rank([offer for some in offers.values() for offer in some])
        if not any(demand.can_afford(placement) for placement in placements):
            raise InputError(demand.shortfall(placements)[1])


def _package_of(plane: Plane, environment: Environment) -> str:
    with plane.artifacts.open(environment.archive) as source, TemporaryFile() as file:
        write_archive(file, as_code(source), level=1)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        plane.artifacts.write(digest, iter(partial(file.read, BLOCK_BYTES), b""))
    return digest
