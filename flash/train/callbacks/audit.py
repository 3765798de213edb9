"""Stands between the rollouts and the sampler, and writes down which weights each round was sampled from."""

import math
from collections.abc import Callable, Collection, Sequence

from flash.chat.renderer import Renderer
from flash.common.secrets import mask
from flash.core.audit_record import SampledTurn, SamplingRound, WeightChecksums
from flash.data.tokenizing import Row
from flash.engine.backend import Crew
from flash.engine.model.policy import Policy
from flash.engine.model.weight_checksums import rebuilt
from flash.engine.sampling.base import Completion, Sampler, SampleRequest

KEPT_TURNS, KEPT_TOKENS, KEPT_IMAGE_BYTES = 4, 32, 2**20
DRAWN_TOKENS = 16


class Witness:
    def __init__(
        self,
        sampler: Sampler,
        policy: Policy,
        renderer: Renderer,
        crew: Crew,
        secrets: Collection[str],
        tell: Callable[[SamplingRound], None],
    ) -> None:
        self._sampler, self._policy, self._renderer, self._crew = sampler, policy, renderer, crew
        self._secrets, self._tell = secrets, tell
        self.version = 0
        """The steps that the trainer has taken."""
        self.kept: int | None = None
        """The latest version that an audit will have: the start, or a checkpoint."""
        self._listed = self._scored = -1
        """The latest for which every tensor's digest, and some turns, are written down."""
        self._first_held: dict[str, int] = {}
        """For the digests of the last update and this one, the policy's version when they were read."""
        self._asked: dict[int, SampleRequest] = {}
        self._turns: list[tuple[SampleRequest, Completion]] = []
        self._has_sampled = False

    @property
    def gathering(self) -> bool:
        return self._sampler.gathering

    def add(self, key: int, request: SampleRequest) -> None:
        self._has_sampled = True
        if request.temperature and self.version == self.kept != self._scored:
            self._asked[key] = request
        self._sampler.add(key, request)

    def step(self) -> dict[int, Completion]:
        ended = self._sampler.step()
        if self._asked:
            self._turns += [(self._asked.pop(key), completion) for key, completion in ended.items()]
        return ended

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        return self._sampler.weight_checksums(afresh)

    def sleep(self) -> None:
        """The weights are read now, since these are the ones that have sampled, and they may be dropped next."""
        if self._has_sampled:
            self._tell(self._observe())
        self._has_sampled = False
        self._sampler.sleep()

    def draw(self, rows: Sequence[Row], most_tokens: int, temperature: float, seed: int) -> None:
        """A few short turns from the last weights, which no step samples from."""
        chosen = sorted(rows, key=lambda row: (bool(row.images), len(row.prompt)))[:KEPT_TURNS]
        for key, row in enumerate(chosen):
            self.add(
                key,
                SampleRequest(row.prompt, min(most_tokens, DRAWN_TOKENS), temperature, seed + key, row.images, seed),
            )
        left = len(chosen)
        while left:
            left -= len(self.step())
        self.sleep()

    def _observe(self) -> SamplingRound:
        lists = self.version == self.kept != self._listed
        readings = {reading.digest: reading for reading in self._sampler.weight_checksums(afresh=lists)}
        split = self._crew.sharded and any(reading.merged for reading in readings.values())
        found = SamplingRound(version=self.version, digests=sorted(readings), split=split)
        now = self._policy.version
        # bf16 may have rounded the whole update away, so unchanged weights are no fault until they are compared.
        if any(self._first_held.get(digest, now) != now for digest in readings):
            found.expected = sorted(
                {one.digest for one in self._crew.make(rebuilt, self._policy, [*readings.values()])}
            )
        if not found.is_stale:
            self._first_held = {digest: at for digest, at in self._first_held.items() if at >= now - 1}
            self._first_held |= dict.fromkeys(readings, now)
        if lists:
            found.readings, self._listed = list(readings.values()), self.version
        if self._turns:
            found.drawn, self._scored, self._turns = self._choose(), self.version, []
        return found

    def _choose(self) -> list[SampledTurn]:
        """Those that are cheapest to score again, each once."""
        chosen: list[SampledTurn] = []
        for request, completion in sorted(self._turns, key=lambda turn: (bool(turn[0].images), len(turn[0].prompt))):
            if len(chosen) == KEPT_TURNS:
                break
            drawn = SampledTurn(
                prompt=request.prompt,
                tokens=completion.tokens[:KEPT_TOKENS],
                logprobs=[one if math.isfinite(one) else None for one in completion.logprobs[:KEPT_TOKENS]],
                temperature=request.temperature,
                latent=request.latent,
                images=[(image.data, image.at, image.length) for image in request.images],
                allowed=completion.allowed and completion.allowed[:KEPT_TOKENS],
            )
            is_new = all((one.prompt, one.tokens) != (drawn.prompt, drawn.tokens) for one in chosen)
            is_small = sum(len(image.data) for image in request.images) <= KEPT_IMAGE_BYTES
            if is_new and is_small and not self._spells_a_secret(request.prompt + completion.tokens):
                chosen.append(drawn)
        return chosen

    def _spells_a_secret(self, tokens: list[int]) -> bool:
        text = self._renderer.tokenizer.decode(tokens) if self._secrets else ""
        return mask(text, self._secrets) != text
