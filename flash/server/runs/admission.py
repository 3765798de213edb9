"""Checks the package of a submitted run, pins its environment, and sees that a machine could take it."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from tempfile import TemporaryFile

from flash.common.archive import BLOCK_BYTES, size_text, write_archive
from flash.common.package_contents import ENTRY_FILE, PACKAGE_LIMITS, as_code, check_package
from flash.core.errors import FolderNeededError, InputError, NotFoundError, OverBudgetError
from flash.core.ids import is_local
from flash.core.machines import Placement
from flash.core.wire import EnvironmentVersion
from flash.core.wording import counted
from flash.plan.quote import about_unkept_caps
from flash.server.artifacts import references
from flash.server.artifacts.environments import find_environment
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.placement.demand import Demand
from flash.server.placement.offers import known_offers
from flash.server.placement.readiness import Models, folders_to_upload, obstacles, unseen_folders
from flash.spec.schema import RunSpec
from flash.spec.validation import with_environment


def admit(plane: ControlPlane, org: str, spec: RunSpec, package: str | None) -> tuple[RunSpec, str]:
    """The pinned spec and its package. That holds a copy of the environment, so deleting one breaks no run."""
    named = spec.environment.id or ""
    # With a package, a path only says which file in it is the entry. The server never looks at that path.
    as_path = PurePath(named) if package and is_local(named) else None
    try:
        environment = find_environment(plane, org, named) if named and not as_path else None
    except (InputError, NotFoundError) as error:
        raise InputError(f"environment.id: {error}") from None
    has_adapter = bool(spec.train.peft_adapter)
    if environment:
        spec = with_environment(spec, environment.pinned)
        if package is None and not (spec.environment.dataset or spec.environment.eval_dataset or has_adapter):
            return spec, _package_of(plane, org, environment)
    size = references.size_of(plane, org, package) if package else None
    if package is None or size is None:
        raise InputError("package: upload it first, with PUT /v1/artifacts/{digest}")
    if size > PACKAGE_LIMITS.packed:
        raise PACKAGE_LIMITS.exceeded(f"{size_text(PACKAGE_LIMITS.packed)} compressed")
    with plane.artifacts.open(package) as file:
        entry = as_path.name if as_path and as_path.suffix == ".py" else ENTRY_FILE
        digest = check_package(file, bool(named), entry, is_pushed=bool(environment), has_adapter=has_adapter)
    if environment and digest != environment.digest:
        raise InputError(f"package: the files under code/ are not those of {environment.pinned}")
    return spec, package


def usable_providers(plane: ControlPlane, demand: Demand, models: Models, quota: Quota) -> tuple[list[str], list[str]]:
    """The providers that can take the job, and a warning for each that is left out. One that it names never is."""
    names = demand.providers
    is_choosing = not demand.spec.gpu.named_providers
    offers = {name: known_offers(plane, demand.spec, [name], demand.device) for name in names}
    if is_choosing:  # A pool that nobody has joined must not turn every refusal into a wait.
        names = [name for name in names if offers[name]] or names
    found = {name: obstacles(plane, name, models) for name in names}
    ready = [name for name in names if not found[name]]
    if not ready or (ready != names and not is_choosing):
        # An upload may take hours, so it is asked for only where it would help.
        fixed_by_upload = [found[name] == unseen_folders(plane, name, models) for name in names]
        causes = "\n".join(dict.fromkeys(one for some in found.values() for one in some))
        if not (any if is_choosing else all)(fixed_by_upload):
            raise InputError(causes)
        folders = {folder for name in names for folder in folders_to_upload(plane, name, models).values()}
        raise FolderNeededError(causes, sorted(folders))
    if all(offers[name] for name in ready):  # What an empty pool or cluster will have is unknown, so the run waits.
        placements = demand.rank([offer for name in ready for offer in offers[name]], whole_market=True)
        affordable = [placement for placement in placements if demand.can_afford(placement)]
        if not affordable:
            raise InputError(demand.shortfall(placements)[1])
        _require_quota(replace(quota, gpus=0, hourly_usd=0), affordable)  # Its other runs will end.
    left_out = [f"{name} is left out: {some[0]}" for name, some in found.items() if some]
    return ready, left_out + (about_unkept_caps(ready) if is_choosing else [])  # A quote warns of those it names.


def _require_quota(quota: Quota, placements: list[Placement]) -> None:
    allowed = [placement for placement in placements if quota.has_room(placement)]
    if not allowed:
        needed = min(placement.offer.count for placement in placements)
        raise InputError(f"this run needs {counted(needed, 'GPU')}, and `{quota.org}` may use {quota.max_gpus} at once")
    if not any(map(quota.can_pay, allowed)):
        raise OverBudgetError(quota.why_no_money())


def _package_of(plane: ControlPlane, org: str, environment: EnvironmentVersion) -> str:
    with plane.artifacts.open(environment.archive) as source, TemporaryFile() as file:
        write_archive(file, as_code(source), level=1)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        references.store(plane, org, digest, iter(partial(file.read, BLOCK_BYTES), b""))
    return digest
