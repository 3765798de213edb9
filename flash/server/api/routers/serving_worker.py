"""What only a serving job's worker calls: its heartbeat, and the tunnel that brings it requests."""

import asyncio
from contextlib import suppress

from anyio import to_thread
from fastapi import APIRouter, Depends, WebSocket, WebSocketDisconnect
from sqlalchemy.exc import SQLAlchemyError

from flash.common.tunnel import FrameReceiver
from flash.core.deployments import DesiredAdapters, ServingHeartbeat
from flash.core.errors import FlashError
from flash.server.accounts.worker_tokens import attempt_of, find_worker
from flash.server.api.auth import ThePlane, TheWorker, authenticated_router, token_of
from flash.server.api.routers.worker import require_same_version
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import is_sqlite
from flash.server.deployments.heartbeat import apply_heartbeat, require_host
from flash.server.deployments.routing import record_tunnel
from flash.server.deployments.tunnels import Tunnel

HEARTBEAT_SECONDS = 0.5
SHARED_HEARTBEAT_SECONDS = 1
# A tunnel is closed at most this long after its attempt has ended. No request is sent down it meanwhile.
CHECK_SECONDS = 30

router = authenticated_router("/worker")
sockets = APIRouter(prefix="/worker")


@router.post("/stock", dependencies=[Depends(require_same_version)])
def post_heartbeat(plane: ThePlane, worker: TheWorker, heartbeat: ServingHeartbeat) -> DesiredAdapters:
    """A host says which adapters it has loaded, and is told which it should have."""
    pace = SHARED_HEARTBEAT_SECONDS if plane.shared else HEARTBEAT_SECONDS
    return DesiredAdapters(adapters=apply_heartbeat(plane, worker, heartbeat), pace=pace)


@sockets.websocket("/link")
async def open_tunnel(socket: WebSocket) -> None:
    """Holds the WebSocket over which a host gets its requests."""
    plane: ControlPlane = socket.app.state.plane

    def admit() -> int:
        with plane.reads.begin() as session:
            return require_host(attempt_of(session, find_worker(session, token_of(socket)), lock=False)).id

    async def stay_admitted() -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(SQLAlchemyError):  # Streams go on while the database is away.
                await to_thread.run_sync(admit)

    try:
        attempt = await to_thread.run_sync(admit)
    except (FlashError, SQLAlchemyError):
        return await socket.close()
    await socket.accept()
    with socket.app.state.tunnels.open(attempt) as tunnel:
        loops = _listen(socket, tunnel), tunnel.sender.run(socket.send_bytes), stay_admitted()
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            if not is_sqlite(plane.engine):  # With which there are no other replicas.
                await to_thread.run_sync(record_tunnel, plane, attempt, _own_url(plane, socket))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    with suppress(RuntimeError, WebSocketDisconnect):  # It may be closed already.
        await socket.close()


async def _listen(socket: WebSocket, tunnel: Tunnel) -> None:
    receiver = FrameReceiver()
    while True:
        for kind, number, payload in receiver.frames(await socket.receive_bytes()):
            tunnel.take(kind, number, payload)


def _own_url(plane: ControlPlane, socket: WebSocket) -> str:
    """By default, the address at which the load balancer has just reached this replica."""
    host, port = socket.scope["server"]
    return (plane.settings.replica_url or f"http://{f'[{host}]' if ':' in host else host}:{port}").rstrip("/")
