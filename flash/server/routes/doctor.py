"""Whether the plane could place a run."""

from flash.core.checkup import Checkup, Examination
from flash.server.doctor import examine
from flash.server.routes.access import Reader, ThePlane, gated_router
from flash.server.routes.lanes import in_own_lane

router = gated_router("/doctor")


@router.get("")
@in_own_lane
def check_plane(plane: ThePlane, caller: Reader) -> Checkup:
    return examine(plane, caller.org, Examination())


@router.post("")
@in_own_lane
def check_for_a_spec(plane: ThePlane, caller: Reader, asked: Examination) -> Checkup:
    return examine(plane, caller.org, asked)
