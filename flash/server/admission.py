"""Checks the package of a submitted run, pins its environment, and sees that a machine could take it."""

import hashlib
from dataclasses import replace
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


def find_a_place(
    plane: Plane, demand: Demand, teacher: Checkpoint | None, hf_token: str | None
) -> tuple[Demand, list[str]]:
    """The demand with the providers that can serve it, and why others were left out. One that it names never is."""
    names, is_choosing = demand.providers, not demand.spec.gpu.named_providers
    offers = {name: known_offers(plane, demand.spec, [name], demand.device) for name in names}
    if is_choosing:  # A pool that nobody has joined must not turn every refusal into a wait.
        names = [name for name in names if offers[name]] or names
    found = {name: obstacles(plane, name, demand.spec, hf_token, teacher) for name in names}
    ready = [name for name in names if not found[name]]
    if not ready or (ready != names and not is_choosing):
        raise InputError("\n".join(dict.fromkeys(one for some in found.values() for one in some)))
    if all(offers[name] for name in ready):  # What an empty pool or cluster will have is unknown, so the run waits.
        placements = demand.rank([offer for name in ready for offer in offers[name]], whole_market=True)
        if not any(demand.can_afford(placement) for placement in placements):
            raise InputError(demand.shortfall(placements)[1])
    return replace(demand, providers=ready), [f"{name} is left out: {some[0]}" for name, some in found.items() if some]


def _package_of(plane: Plane, environment: Environment) -> str:
    with plane.artifacts.open(environment.archive) as source, TemporaryFile() as file:
        write_archive(file, as_code(source), level=1)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        plane.artifacts.write(digest, iter(partial(file.read, BLOCK_BYTES), b""))
    return digest
