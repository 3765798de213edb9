"""The ranks' samplers, made to look like one. Requests wait for the next step, so that a batch goes together."""

import time
from collections import Counter
from collections.abc import Callable

from flash.core.audit_record import WeightChecksums
from flash.engine.distributed.ranks import Ranks
from flash.engine.sampling.base import Completion, Sampler, SampleRequest

# A prompt's episodes stay on one rank, whose cache holds it, until that has this many more than another rank.
MOST_LEAD = 16
# Between two exchanges of requests and completions. Each costs rank 0 up to one decoding step of the slowest rank.
ROUND_SECONDS = 0.03

Requests = dict[int, SampleRequest]


class _RankSampler:
    """One rank's sampler."""

    def __init__(self, ranks: Ranks, sampler: Sampler) -> None:
        self.ranks = ranks
        self.sampler = sampler
        self.open = 0
        self.digest = 0
        self._has_sampled = False
        self._ended: dict[int, Completion] = {}

    def admit(self, requests: Requests) -> None:
        self.open += len(requests)
        self._has_sampled |= bool(requests)
        for key, request in requests.items():
            self.sampler.add(key, request)

    def step(self, requests: Requests) -> dict[int, Completion]:
        self.admit(requests)
        ended = self.sampler.step() if self.open else {}
        self.open -= len(ended)
        self.digest += sum(hash((key, *completion.tokens)) for key, completion in ended.items())
        return ended

    def exchange(self, requests: Requests) -> dict[int, Completion]:
        """Rank 0 gets what has ended since the last time, and decodes for a round. The others, until its next call."""
        theirs = self.ranks.gather(self._take_ended())
        self.admit(requests)
        deadline = time.monotonic() + ROUND_SECONDS
        while self.open and not (self.ranks.has_command if self.ranks.rank else time.monotonic() > deadline):
            self._ended |= self.step({})
        return {} if self.ranks.rank else _joined([*theirs, self._take_ended()])

    def pause(self) -> dict[int, Completion]:
        self.open = 0
        return self._take_ended() | self.sampler.pause()

    def weight_checksums(self, afresh: bool) -> list[WeightChecksums]:
        """A rank that got no request was handed no weights."""
        return self.sampler.weight_checksums(afresh) if self._has_sampled else []

    def sleep(self) -> int:
        self.sampler.sleep()
        self._has_sampled = False
        return self.digest

    def _take_ended(self) -> dict[int, Completion]:
        ended = self._ended
        self._ended = {}
        return ended


class _MultiGpuSampler:
    def __init__(self, ranks: Ranks, own: Sampler, broadcast_adapter: Callable[[], None]) -> None:
        self._ranks = ranks
        self._own = ranks.make(_RankSampler, ranks, own)
        self._broadcast_adapter = broadcast_adapter
        self._waiting: Requests = {}

    def add(self, key: int, request: SampleRequest) -> None:
        self._waiting[key] = request

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        of_ranks = self._ranks.ask(_RankSampler.weight_checksums, [(self._own, afresh)] * self._ranks.size)
        return [one for checksums in of_ranks for one in checksums]

    def _admitted(self) -> Requests:
        self._broadcast_adapter()
        requests = self._waiting
        self._waiting = {}
        return requests

    def _unadmitted(self) -> dict[int, Completion]:
        paused = {key: request.begun for key, request in self._waiting.items()}
        self._waiting = {}
        return paused

    def _sleep_all(self) -> list[int]:
        return self._ranks.ask(_RankSampler.sleep, [(self._own,)] * self._ranks.size)


class TensorParallelSampler(_MultiGpuSampler):
    """For split weights: every rank admits the same requests before the same step, and rank 0's results count."""

    @property
    def gathering(self) -> bool:
        return self._own.sampler.gathering

    def step(self) -> dict[int, Completion]:
        return self._ranks.run(_RankSampler.step, self._own, self._admitted())

    def pause(self) -> dict[int, Completion]:
        return self._unadmitted() | self._ranks.run(_RankSampler.pause, self._own)

    def sleep(self) -> None:
        if len(set(self._sleep_all())) > 1:  # Each would have fed its part of the model other tokens.
            raise RuntimeError("the ranks of the split sampler drew different tokens")


class DataParallelSampler(_MultiGpuSampler):
    """For whole copies: each rank decodes its share at its own pace, and rank 0 gathers what has ended."""

    def __init__(self, ranks: Ranks, own: Sampler, broadcast_adapter: Callable[[], None]) -> None:
        super().__init__(ranks, own, broadcast_adapter)
        self._rank_of_key: dict[int, int] = {}
        self._rank_of_prompt: dict[tuple[int, ...], int] = {}
        self._episodes: Counter[int] = Counter()
        self._open = 0

    @property
    def gathering(self) -> bool:
        return self._own.sampler.gathering and not self._open

    def step(self) -> dict[int, Completion]:
        shares: list[Requests] = [{} for _ in range(self._ranks.size)]
        for key, request in sorted(self._admitted().items()):
            shares[self._place(key, request)][key] = request
        ended = self._ranks.scatter(_RankSampler.exchange, [(self._own, share) for share in shares])
        self._open += sum(map(len, shares)) - len(ended)
        if not ended and not self._own.open:  # Asking again at once would keep the others from decoding.
            time.sleep(ROUND_SECONDS)
        return ended

    def pause(self) -> dict[int, Completion]:
        self._open = 0
        return self._unadmitted() | _joined(self._ranks.ask(_RankSampler.pause, [(self._own,)] * self._ranks.size))

    def sleep(self) -> None:
        self._sleep_all()
        for table in (self._rank_of_key, self._rank_of_prompt, self._episodes):
            table.clear()

    def _place(self, key: int, request: SampleRequest) -> int:
        """An episode's later turns go where its first went."""
        if key not in self._rank_of_key:
            # Among equals rank 0 comes last, since it also runs the loop.
            lightest = min(reversed(range(self._ranks.size)), key=self._episodes.__getitem__)
            prompt = tuple(request.prompt)
            rank = self._rank_of_prompt.get(prompt, lightest)
            if self._episodes[rank] - self._episodes[lightest] >= MOST_LEAD:
                rank = lightest
            self._rank_of_key[key] = self._rank_of_prompt[prompt] = rank
            self._episodes[rank] += 1
        return self._rank_of_key[key]


def _joined(of_ranks: list[dict[int, Completion]]) -> dict[int, Completion]:
    return {key: completion for ended in of_ranks for key, completion in ended.items()}
