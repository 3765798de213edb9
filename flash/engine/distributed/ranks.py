"""The processes of a multi-GPU run. Rank 0 scatters commands, and the others carry them out in turn.

A command is a function and its arguments. Commands and results go through torch.distributed's object collectives, in a
gloo group of their own, so a rank that waits for one keeps no GPU busy. Tensors go through the default group.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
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
    """Calls that all ranks make together, at rank 0's command."""

    def __init__(self, folder: Path, backend: str) -> None:
        """Joins the other processes that torchrun started: in its store, or on one machine in the private `folder`."""
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self._per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        self.nodes = self.size // self._per_node
        store = None
        if self.nodes == 1:
            store = dist.FileStore(str(folder / "store"), self.size)
            store.set_timeout(PATIENCE)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE)
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE)
        self._folder = folder
        self._paired: list[Any] = [self]
        self._barrier: Any = None

    def pair(self, own: T) -> T:
        """From now on, a command's argument that is rank 0's `own` means each rank's own. All ranks call it."""
        self._paired.append(own)
        return own

    def make(self, build: Callable[..., T], *arguments: Any) -> T:
        """Build an object on every rank, and pair them."""
        return self.run(_build, self, build, *arguments)

    def ask(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Each rank's result, for its own arguments."""
        return self.scatter(_answer, [(self, function, *own) for own in arguments])

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """`scatter`, with the same arguments for all."""
        return self.scatter(function, [arguments] * self.size)

    def scatter(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> T:
        """Call it on every rank, with that rank's arguments. Rank 0's result comes back, and no other is waited for."""
        refs = {id(own): _RemoteRef(number) for number, own in enumerate(self._paired)}
        self._exchange([None, *((function, [refs.get(id(one), one) for one in own]) for own in arguments[1:])])
        return function(*arguments[0])

    def gather(self, own: T) -> list[T]:
        """Every rank's value on rank 0, and none on the others. All ranks call it."""
        values: list[Any] = [] if self.rank else [None] * self.size
        dist.gather_object(own, values or None, dst=0, group=self._group)
        return values

    def copy_files(self, folder: Path, names: Sequence[str]) -> Path:
        """A folder of this rank's machine that has these files of rank 0's `folder`. All ranks call it."""
        if self.nodes == 1:
            return folder
        contents = [None if self.rank else (folder / name).read_bytes() for name in names]
        dist.broadcast_object_list(contents, src=0, group=self._group)
        if self.rank < self._per_node:
            return folder
        copy = Path(tempfile.mkdtemp(dir=self._folder))
        for name, content in zip(names, contents, strict=True):
            (copy / name).write_bytes(content or b"")
        return copy

    @property
    def has_command(self) -> bool:
        """On the other ranks: whether rank 0 is waiting to send one."""
        return self._next_barrier().is_completed()

    def serve(self) -> None:
        """On the other ranks: carry out commands until rank 0 dismisses them."""
        while command := self._exchange(None):
            function, arguments = command
            function(*(self._paired[one.number] if isinstance(one, _RemoteRef) else one for one in arguments))

    def dismiss(self) -> None:
        """On rank 0: ends the others' `serve`."""
        self._exchange([None] * self.size)

    def _exchange(self, commands: list[Any] | None) -> Any:
        """This rank's part of rank 0's commands."""
        self._next_barrier().wait()
        self._barrier = None
        received = [None]
        dist.scatter_object_list(received, commands, src=0, group=self._group)
        return received[0]

    def _next_barrier(self) -> Any:
        """One comes before each command, since it can be polled and an object collective cannot."""
        if self._barrier is None:
            self._barrier = dist.barrier(self._group, async_op=True)
        return self._barrier


def _build(ranks: Ranks, build: Callable[..., T], *arguments: Any) -> T:
    own = ranks.pair(build(*arguments))
    ranks.gather(None)  # So that a slow or failing rank shows in the phase that it belongs to.
    return own


def _answer(ranks: Ranks, function: Callable[..., T], *arguments: Any) -> list[T]:
    return ranks.gather(function(*arguments))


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
