"""The board at which the machines of a gang find each other, and say why one has failed."""

from flash.core.errors import ConflictError
from flash.core.gang import CheckIn, GangState
from flash.server.accounts.worker_tokens import WorkerIdentity, attempt_of
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import AttemptRow


def check_in(plane: ControlPlane, worker: WorkerIdentity, news: CheckIn) -> GangState:
    """A repeat changes nothing, and takes no lock."""
    with plane.reads.begin() as session:
        attempt = attempt_of(session, worker, lock=False)
        nodes = attempt.machine.placed.offer.nodes
        known = GangState.model_validate(attempt.gang or {})
    if nodes == 1 or news.node_rank >= nodes:
        raise ConflictError(f"this attempt has no gang with a node {news.node_rank}")
    if known.after(news) == known:
        return known
    with plane.sessions.begin() as session:
        attempt = attempt_of(session, worker)
        state = GangState.model_validate(attempt.gang or {}).after(news)
        attempt.gang = state.model_dump(mode="json")
    return state


def note_failed_node(attempt: AttemptRow, rank: int | None) -> None:
    """As its provider lists it."""
    if rank is not None and not attempt.failed_host:
        attempt.gang = (attempt.gang or {}) | {"failed_node": rank}
