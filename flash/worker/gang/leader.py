"""Node 0's side of a gang: it waits for the others, and hears of their failures."""

import time
from collections.abc import Callable

from flash.client.worker import WorkerClient
from flash.common.interfaces import listen_at
from flash.common.workspace import Workspace
from flash.core.errors import FlashError
from flash.core.events import Ended, Event, Log, Progress
from flash.core.gang import CheckIn, GangState, Rendezvous, StoreEndpoint
from flash.core.states import Reason
from flash.worker.gang.node import CHECK_IN_SECONDS, node_address


class GangLeader:
    """`gather` and `watch` block, and raise once the attempt is over."""

    def __init__(self, client: WorkerClient, workspace: Workspace, nodes: int, emit: Callable[[Event], None]) -> None:
        self._client = client
        self._workspace = workspace
        self._nodes = nodes
        self._emit = emit
        self.failure: Ended | None = None
        """Another node's, which is then the attempt's."""
        self._download = ""
        self._told_download = ""

    def gather(self, seconds: float) -> Ended | None:
        """Until all nodes have their files. Returns the attempt's ending if one fails, or takes too long."""
        self._emit(Progress(phase="waiting for the other machines"))
        try:
            address = node_address()
            with listen_at(address) as listener:
                endpoint = StoreEndpoint(address=address, port=listener.getsockname()[1])
        except (FlashError, OSError) as error:
            return Ended(reason=Reason.LAUNCH_FAILED, message=f"{error} (on node 0)")
        rendezvous = Rendezvous(nodes=self._nodes, node_rank=0, address=address, endpoint=endpoint)
        self._workspace.rendezvous.write_text(rendezvous.model_dump_json())
        self._emit(Log(level="info", text=f"Gang: it meets at {address}, on ports that have no authentication"))
        deadline = time.monotonic() + seconds
        while True:
            missing = [str(rank) for rank in set(range(self._nodes)) - set(self._check_in(endpoint).present)]
            if self.failure or not missing:
                return self.failure
            if time.monotonic() > deadline:
                message = f"node {' and '.join(missing)} of its gang was not ready within {seconds:g} s"
                return Ended(reason=Reason.LAUNCH_FAILED, message=message)
            time.sleep(CHECK_IN_SECONDS)

    def watch(self) -> None:
        """Until another node has failed."""
        while not self.failure:
            time.sleep(CHECK_IN_SECONDS)
            self._check_in()

    def download_news(self) -> str | None:
        """How far another node's download has got, if further than at the last look."""
        before, self._told_download = self._told_download, self._download
        return self._told_download if self._told_download != before else None

    def _check_in(self, endpoint: StoreEndpoint | None = None) -> GangState:
        state = self._client.check_in(CheckIn(node_rank=0, endpoint=endpoint))
        self._download = state.download
        if state.failure:
            for line in state.failure.output:
                self._emit(Log(level="output", text=line))
            self.failure = Ended(reason=state.failure.reason, message=state.failure.message)
        return state
