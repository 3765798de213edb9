"""What the worker of a host calls, beside the routes of every worker."""

import asyncio
from contextlib import suppress

from anyio import to_thread
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from sqlalchemy.exc import SQLAlchemyError

from flash.common.tunnel import Receiver
from flash.core.deployments import DesiredAdapters, ServingHeartbeat
from flash.core.errors import FlashError
from flash.server.accounts.worker_tokens import attempt_of, find_worker
from flash.server.api.auth import ThePlane, TheWorker, gated_router, token_of
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import is_sqlite
from flash.server.deployments.heartbeat import require_host, take_stock
from flash.server.deployments.routing import note_link
from flash.server.deployments.tunnels import Tunnel

PACE_SECONDS = {False: 0.5, True: 1}
# A link is closed at most this long after its attempt has ended. No request is sent down it meanwhile.
CHECK_SECONDS = 30

router = gated_router("/worker")
sockets = APIRouter(prefix="/worker")


@router.post("/stock")
def post_stock(plane: ThePlane, worker: TheWorker, stock: ServingHeartbeat) -> DesiredAdapters:
    return DesiredAdapters(adapters=take_stock(plane, worker, stock), pace=PACE_SECONDS[plane.shared])


@sockets.websocket("/link")
async def link_worker(socket: WebSocket) -> None:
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
    with socket.app.state.links.holding(attempt) as link:
        tasks = [
            *map(asyncio.create_task, (_listen(socket, link), link.sender.run(socket.send_bytes), stay_admitted()))
        ]
        try:
            if not is_sqlite(plane.engine):  # With which there are no other replicas.
                await to_thread.run_sync(note_link, plane, attempt, _own_url(plane, socket))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    with suppress(RuntimeError, WebSocketDisconnect):  # It may be closed already.
        await socket.close()


async def _listen(socket: WebSocket, link: Tunnel) -> None:
    receiver = Receiver()
    while True:
        for frame in receiver.frames(await socket.receive_bytes()):
            link.take(*frame)


def _own_url(plane: ControlPlane, socket: WebSocket) -> str:
    """By default, the address at which the load balancer has just reached this replica."""
    host, port = socket.scope["server"]
    return (plane.settings.replica_url or f"http://{f'[{host}]' if ':' in host else host}:{port}").rstrip("/")
