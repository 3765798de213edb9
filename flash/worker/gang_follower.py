"""A node other than 0. It runs ranks, and fetches neither the run's data and code nor its checkpoints."""

import time
from collections import deque
from contextlib import suppress

from flash.client.worker import WorkerClient
from flash.common.workspace import Workspace
from flash.core.errors import FlashError, RefusedError
from flash.core.events import LONGEST_OFFLINE_SECONDS, Ended, Event, Log
from flash.core.gang import LONGEST_LINE, MOST_LINES, CheckIn, GangState, NodeFailure, Rendezvous
from flash.core.states import Reason
from flash.core.wire import Assignment
from flash.train.exits import ending_of_full_disk, is_full_disk
from flash.worker.attempt import fetch_inputs, hand_down_secrets
from flash.worker.downloads import DownloadWatch
from flash.worker.gang.node import CHECK_IN_SECONDS, node_address, node_rank
from flash.worker.isolation import hub_cache_of
from flash.worker.offline import OfflineClient
from flash.worker.trainer_process import TrainerProcess

_ONLY_FOR_NODE_0 = dict.fromkeys(("package", "rows", "resume", "best", "init", "teacher")) | {"trials": ()}


def follow(client: WorkerClient, workspace: Workspace) -> None:
    """Returns when the attempt is over, and no sooner: a node that left would take the gang down in mid-upload."""
    if isinstance(client, OfflineClient):  # Node 0 keeps the caps while the server is away, and dismisses all ranks.
        client.patience = LONGEST_OFFLINE_SECONDS
    with suppress(RefusedError):
        _Follower(client, workspace).run()


class _Follower:
    def __init__(self, client: WorkerClient, workspace: Workspace) -> None:
        self._client = client
        self._workspace = workspace
        self._rank = node_rank()
        self._ending: Ended | None = None
        self._output: deque[str] = deque(maxlen=MOST_LINES)

    def run(self) -> None:
        ending = self._work()
        failure = None
        if ending.reason is not Reason.COMPLETED:
            message = f"node {self._rank}: {ending.message}"[:LONGEST_LINE]
            failure = NodeFailure(reason=ending.reason, message=message, output=list(self._output))
        while True:
            self._check_in(failure)

    def _work(self) -> Ended:
        try:
            address = node_address()
            assignment = self._client.assignment()
            fetch_inputs(self._client, assignment.model_copy(update=_ONLY_FOR_NODE_0), self._workspace)
        except (FlashError, OSError) as error:
            if is_full_disk(error):
                return ending_of_full_disk("the run's files were fetched")
            return Ended(reason=Reason.LAUNCH_FAILED, message=str(error))
        state = self._check_in()
        while not state.endpoint or len(state.present) < assignment.nodes:
            state = self._check_in()
        rendezvous = Rendezvous(nodes=assignment.nodes, node_rank=self._rank, address=address, endpoint=state.endpoint)
        self._workspace.rendezvous.write_text(rendezvous.model_dump_json())
        return self._train(assignment)

    def _train(self, assignment: Assignment) -> Ended:
        downloads = DownloadWatch(hub_cache_of(assignment.org))
        trainer = TrainerProcess(self._workspace, hand_down_secrets(assignment), self._on_event)
        try:
            while not trainer.is_over():
                self._check_in(download=downloads.news() or "")
        finally:
            trainer.kill()
        return self._ending or trainer.cause_of_death()

    def _check_in(self, failure: NodeFailure | None = None, download: str = "") -> GangState:
        state = self._client.check_in(CheckIn(node_rank=self._rank, failure=failure, download=download))
        time.sleep(CHECK_IN_SECONDS)
        return state

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Ended):
            self._ending = self._ending or event
        elif isinstance(event, Log):
            self._output.append(f"[node {self._rank}] {event.text}"[:LONGEST_LINE])
