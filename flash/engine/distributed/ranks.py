"""The processes of a multi-GPU run. Rank 0 sends commands, and the others carry them out in turn.

A command is a function and its arguments. It goes over a private Unix socket, which has no time limit for a slow
environment to trip, and which can be asked whether anything has come. Tensors go through torch.distributed.
"""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# The worker's stall clock ends a run that hangs, and knows better than torch when it does.
PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class _RemoteRef:
    """Stands in a command for an object of which every rank has its own."""

    number: int


class Ranks:
    """Remote calls from rank 0 to the others."""

    def __init__(self, folder: Path, backend: str) -> None:
        """Joins the other processes that torchrun started. They meet in the private `folder`, and open no port."""
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        store = dist.FileStore(str(folder / "store"), self.size)
        store.set_timeout(PATIENCE)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE)
        with contextlib.chdir(folder):  # A socket's path may have only 107 bytes, so it is a relative one.
            self._connections = self._connect(store)
        self._paired: list[Any] = [self]
        self._commands = SimpleQueue[Any]()

    def pair(self, own: T) -> T:
        """From now on, a command's argument that is rank 0's `own` means each rank's own. All ranks call it."""
        self._paired.append(own)
        return own

    def make(self, build: Callable[..., T], *arguments: Any) -> T:
        """Build an object on every rank, and pair them."""
        self._send(range(1, self.size), _build, (self, build, *arguments), answered=True)
        own = self.pair(build(*arguments))
        self._answers()
        return own

    def ask(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Each rank's result, for its own arguments."""
        for rank in range(1, self.size):
            self._send([rank], function, arguments[rank], answered=True)
        return [function(*arguments[0]), *self._answers()]

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call it on every rank. This rank's result comes back, and the others are not waited for."""
        self._send(range(1, self.size), function, arguments)
        return function(*arguments)

    def send_to(self, rank: int, function: Callable[..., Any], *arguments: Any) -> None:
        self._send([rank], function, arguments)

    def poll(self, ranks: Sequence[int], seconds: float | None) -> dict[int, Any]:
        """A message from each of `ranks` that has sent one with `report`, waiting that long for the first."""
        connections = {self._connections[rank]: rank for rank in ranks}
        ready = wait(list(connections), seconds) if connections else []
        return {rank: _receive(connection) for connection, rank in connections.items() if connection in ready}

    def report(self, message: Any) -> None:
        self._connections[0].send_bytes(pickle.dumps(message))

    @property
    def has_commands(self) -> bool:
        return not self._commands.empty()

    def serve(self) -> None:
        """On the other ranks: carry out commands until rank 0 is gone."""
        threading.Thread(target=self._take_commands, daemon=True).start()
        while command := self._commands.get():
            function, arguments, answered = command
            result = function(*(self._paired[x.number] if isinstance(x, _RemoteRef) else x for x in arguments))
            if answered:
                self.report(result)

    def _take_commands(self) -> None:
        """In a thread, so that rank 0 is never held up by a rank that is busy, or that is writing to it."""
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._commands.put(self._connections[0].recv())
        finally:
            self._commands.put(None)

    def _send(self, ranks: Sequence[int], function: Any, arguments: Sequence[Any], answered: bool = False) -> None:
        refs = {id(own): _RemoteRef(number) for number, own in enumerate(self._paired)}
        command = pickle.dumps((function, [refs.get(id(argument), argument) for argument in arguments], answered))
        for rank in ranks:
            self._connections[rank].send_bytes(command)

    def _answers(self) -> list[Any]:
        return [_receive(self._connections[rank]) for rank in range(1, self.size)]

    def _connect(self, store: dist.Store) -> dict[int, Connection]:
        if self.rank:
            connection = Client(store.get("commands").decode())
            connection.send(self.rank)
            return {0: connection}
        with Listener("commands", backlog=self.size) as listener:
            store.set("commands", listener.address)
            connections = [listener.accept() for _ in range(1, self.size)]
        return {_receive(connection): connection for connection in connections}


def _build(ranks: Ranks, build: Callable[..., Any], *arguments: Any) -> None:
    ranks.pair(build(*arguments))


def _receive(connection: Connection) -> Any:
    try:
        return connection.recv()
    except EOFError:
        raise ConnectionError("Connection closed by peer") from None


def broadcast(tensors: Sequence[torch.Tensor]) -> None:
    """Give every rank rank 0's values, in one message."""
    _as_one(tensors, lambda flat: dist.broadcast(flat, 0))


def reduce_sum(tensors: Sequence[torch.Tensor]) -> None:
    """Leave the sum over the ranks on rank 0, in one message. What the others are left with is of no use."""
    _as_one(tensors, lambda flat: dist.reduce(flat, 0))


@torch.no_grad()
def _as_one(tensors: Sequence[torch.Tensor], collective: Callable[[torch.Tensor], Any]) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    collective(flat)
    for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))
