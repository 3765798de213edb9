"""Whether the plane could place a run."""

from flash.core.checkup import Checkup, Examination
from flash.server.doctor import examine
from flash.server.routes.access import Reader, ThePlane, gated_router

router = gated_router("/doctor")


@router.get("")
def check_plane(plane: ThePlane, caller: Reader) -> Checkup:
    return examine(plane, caller.org, Examination())


@router.post("")
def check_for_a_spec(plane: ThePlane, caller: Reader, asked: Examination) -> Checkup:
    return examine(plane, caller.org, asked)
