"""Whether the plane could place a run."""

from fastapi import APIRouter, Depends

from flash.core.checkup import Checkup, Examination
from flash.server.doctor import examine
from flash.server.routes.access import ThePlane, require_key

router = APIRouter(prefix="/doctor", dependencies=[Depends(require_key)])


@router.get("")
def check_plane(plane: ThePlane) -> Checkup:
    return examine(plane, Examination())


@router.post("")
def check_for_a_spec(plane: ThePlane, asked: Examination) -> Checkup:
    return examine(plane, asked)
