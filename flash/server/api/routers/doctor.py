"""Whether the server could place a run."""

from flash.core.checkup import Checkup, Examination
from flash.server.api.auth import Reader, ThePlane, authenticated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.doctor import examine

router = authenticated_router("/doctor")


@router.get("")
@with_concurrency_limit
def check_plane(plane: ThePlane, caller: Reader) -> Checkup:
    """Checks the server and its providers."""
    return examine(plane, caller.org, Examination())


@router.post("")
@with_concurrency_limit
def check_for_a_spec(plane: ThePlane, caller: Reader, asked: Examination) -> Checkup:
    """Also checks that a spec could get a machine and its models."""
    return examine(plane, caller.org, asked)
