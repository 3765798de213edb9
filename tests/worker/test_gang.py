"""The workers of a gang, with the server's board in memory and no trainer."""

import socket
from types import SimpleNamespace

import pytest

from flash.cli.worker_join import take_runs
from flash.common import interfaces
from flash.common.workspace import Workspace
from flash.core.errors import FlashError, RefusedError
from flash.core.gang import NODE_ADDRESS, NODE_RANK, CheckIn, GangState, NodeFailure, Rendezvous
from flash.core.states import Reason
from flash.worker.gang.leader import GangLeader
from flash.worker.gang_follower import follow

NOT_OURS = "192.0.2.77"


class Board:
    """The attempt is over once a failure has been heard."""

    def __init__(self, *said):
        self.state = GangState()
        for one in said:
            self.state = self.state.after(one)

    def check_in(self, check_in):
        self.state = self.state.after(check_in)
        if check_in.failure:
            raise RefusedError("over")
        return self.state


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv(NODE_ADDRESS, "127.0.0.1")


def test_the_leader_publishes_where_its_trainer_will_listen(tmp_path):
    board = Board(CheckIn(node_rank=1))
    assert GangLeader(board, Workspace(tmp_path), 2, print).gather(0) is None
    assert Rendezvous.model_validate_json(Workspace(tmp_path).rendezvous.read_text()).endpoint == board.state.endpoint


def test_a_node_that_does_not_come_is_named(tmp_path):
    ending = GangLeader(Board(CheckIn(node_rank=1)), Workspace(tmp_path), 3, print).gather(0)
    assert (ending.reason, ending.message) == (Reason.LAUNCH_FAILED, "node 2 of its gang was not ready within 0 s")


def test_the_first_failure_is_the_attempts_and_its_output_is_logged(tmp_path):
    cause = NodeFailure(reason=Reason.OUT_OF_MEMORY, message="node 2: no room", output=["Traceback"])
    echo = NodeFailure(reason=Reason.WORKER_LOST, message="node 1: alone")
    board = Board(CheckIn(node_rank=2, failure=cause), CheckIn(node_rank=1, failure=echo))
    events = []
    leader = GangLeader(board, Workspace(tmp_path), 3, events.append)
    leader.watch()
    assert (leader.failure.reason, [event.text for event in events]) == (Reason.OUT_OF_MEMORY, ["Traceback"])


def test_a_follower_that_has_lost_its_address_says_so_and_leaves_with_the_attempt(tmp_path, monkeypatch):
    monkeypatch.setenv(NODE_RANK, "1")
    monkeypatch.setenv(NODE_ADDRESS, NOT_OURS)
    board = Board()
    follow(board, Workspace(tmp_path))
    assert board.state.failure.message == f"node 1: no network interface of this machine has the address {NOT_OURS}"


@pytest.mark.parametrize(
    ("address", "words"),
    [("rack-1", "IPv4 or IPv6"), ("0.0.0.0", "not a private"), ("8.8.8.8", "not a private"), (NOT_OURS, "no network")],
)
def test_a_member_checks_its_gang_address_before_it_joins(address, words):
    with pytest.raises(FlashError, match=f"--gang-address: .*{words}"):
        take_runs("http://127.0.0.1:1", "one", 0, address, allow_no_isolation=True)


def test_an_interfaces_second_address_is_refused_since_gloo_would_listen_on_its_first(monkeypatch):
    addresses = [SimpleNamespace(family=socket.AF_INET, address=one) for one in ("203.0.113.5", "10.0.0.5")]
    monkeypatch.setattr(interfaces.psutil, "net_if_addrs", lambda: {"eth0": addresses})
    assert interfaces.interface_with("203.0.113.5") == "eth0"
    with pytest.raises(FlashError, match=r"gloo would listen on 203\.0\.113\.5"):
        interfaces.interface_with("10.0.0.5")


def test_another_nodes_download_is_news_once(tmp_path):
    leader = GangLeader(Board(CheckIn(node_rank=1, download="downloaded 2 GiB")), Workspace(tmp_path), 2, print)
    assert leader.gather(1) is None
    assert [leader.download_news(), leader.download_news()] == ["node 1 downloaded 2 GiB", None]
