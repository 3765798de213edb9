"""Whether the server could place a run."""

from flash.core.checkup import Checkup, Examination
from flash.server.api.auth import Reader, ThePlane, authenticated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.doctor import examine

router = authenticated_router("/doctor")


@router.get("")
@with_concurrency_limit
def check_plane(plane: ThePlane, caller: Reader) -> Checkup:
    return examine(plane, caller.org, Examination())


@router.post("")
@with_concurrency_limit
def check_for_a_spec(plane: ThePlane, caller: Reader, asked: Examination) -> Checkup:
    return examine(plane, caller.org, asked)
