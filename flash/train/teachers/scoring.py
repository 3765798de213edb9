"""How much more likely a teacher finds each sampled token than the student did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, islice, takewhile
from typing import NamedTuple

from flash.chat.vocabulary import Translation, Translator
from flash.core.sample import Sample
from flash.engine.backend import Crew
from flash.engine.forward.base import Forward
from flash.train.rollouts.episode import Episode
from flash.train.teachers.api.teacher import ApiTeacher

Teacher = Forward | ApiTeacher
Stretches = list[tuple[slice, slice]]
# A turn's log-probs under the teacher, and the stretches of the student's tokens and of those.
_Reading = tuple[list[float], Stretches]


class Marks(NamedTuple):
    """For one turn. A token that a grammar forced counts nowhere."""

    leads: list[float]
    """For each token, the teacher's log-prob minus the student's: that of its whole stretch, or 0 outside of any."""
    total: float
    """With each stretch counted once."""
    aligned: int
    """How many of its tokens lie in a stretch."""
    tokens: int


@dataclass(frozen=True)
class Teaching:
    teacher: Teacher
    translator: Translator | None
    crew: Crew
    temperature: float
    student: Forward | None = None
    """Needed for a teacher behind an API, unless the temperature is 1."""

    def mark(self, episodes: Sequence[Episode]) -> list[list[Marks]]:
        """For each episode, its turns'."""
        readings = self._by_text(self.translator, episodes) if self.translator else self._by_token(episodes)
        turns = [turn for episode in episodes for turn in episode.turns]
        marks = (
            _compared(ours, *reading, _chosen(turn.completion.allowed, len(ours)))
            for turn, ours, reading in zip(turns, self._ours(episodes), readings, strict=True)
        )
        return [list(islice(marks, len(episode.turns))) for episode in episodes]

    def _ours(self, episodes: Sequence[Episode]) -> list[list[float]]:
        """For each turn. An API scores at a temperature of 1, and the two must be compared at the same."""
        sampled = [turn.completion.logprobs for episode in episodes for turn in episode.turns]
        if self.temperature == 1 or not sampled or not isinstance(self.teacher, ApiTeacher):
            return sampled
        assert self.student
        again = chain.from_iterable(self.crew.token_logprobs(self.student, [x for e in episodes for x in e.samples()]))
        return [list(islice(again, len(one))) for one in sampled]

    def _by_token(self, episodes: Sequence[Episode]) -> list[_Reading]:
        samples = {index: episodes[index].samples() for index in readable_by(self.teacher, episodes)}
        answers = (one or [] for one in self._logprobs([sample for some in samples.values() for sample in some]))
        readings: list[_Reading] = []
        for index, episode in enumerate(episodes):
            # Once the teacher could not read a Sample, the rest of its episode is left out.
            taught = chain.from_iterable(takewhile(bool, [next(answers) for _ in samples.get(index, ())]))
            for turn in episode.turns:
                theirs = list(islice(taught, len(turn.completion.tokens)))
                readings.append((theirs, [(slice(at, at + 1),) * 2 for at in range(len(theirs))]))
        return readings

    def _by_text(self, translator: Translator, episodes: Sequence[Episode]) -> list[_Reading]:
        turns = [one for episode in episodes for one in _translated(translator, episode)]
        read = [
            Sample(x.tokens, list(range(x.first, len(x.tokens))), [], images=x.images) for x in turns if x.stretches
        ]
        answers = iter(self._logprobs(read))
        return [(theirs, x.stretches) if x.stretches and (theirs := next(answers)) else ([], []) for x in turns]

    def _logprobs(self, samples: list[Sample]) -> Sequence[list[float] | None]:
        if isinstance(self.teacher, ApiTeacher):
            return self.teacher.logprobs(samples)
        return self.crew.token_logprobs(self.teacher, samples, self.temperature) if samples else []


def _translated(translator: Translator, episode: Episode) -> list[Translation]:
    places = {id(message): place for place, message in enumerate(episode.messages)}
    turns = [
        translator.translate(episode.messages[: places[id(turn.reply.message)]], episode.tools, turn.completion.tokens)
        for turn in episode.turns
    ]
    # Beyond the positions that it was built for, a model gives nonsense or fails.
    return [x._replace(stretches=[]) if len(x.tokens) > (translator.positions or len(x.tokens)) else x for x in turns]


def _compared(ours: list[float], theirs: list[float], stretches: Stretches, chosen: list[bool]) -> Marks:
    leads, total, aligned = [0.0] * len(ours), 0.0, 0
    for own, other in stretches:
        if count := sum(chosen[own]):
            lead = sum(theirs[other]) - sum(ours[own])
            leads[own], total, aligned = [lead if one else 0.0 for one in chosen[own]], total + lead, aligned + count
    return Marks(leads, total, aligned, sum(chosen))


def _chosen(allowed: list[bytes] | None, count: int) -> list[bool]:
    """For each token, whether the grammar left a choice."""
    return [int.from_bytes(mask).bit_count() > 1 for mask in allowed] if allowed else [True] * count


def without_forced(samples: Sequence[Sample]) -> list[Sample]:
    """For scoring: only the tokens that the student chose are trained."""
    kept = []
    for sample in samples:
        if any(chosen := _chosen(sample.allowed, len(sample.trained))):
            trained, weights = list(compress(sample.trained, chosen)), list(compress(sample.weights, chosen))
            allowed = sample.allowed and list(compress(sample.allowed, chosen))
            kept.append(replace(sample, trained=trained, weights=weights, sampler_logprobs=None, allowed=allowed))
    return kept


def mean_kl(marks: Sequence[Marks]) -> float | None:
    """The estimate of KL(student || teacher), for each aligned token."""
    aligned = sum(one.aligned for one in marks)
    return -sum(one.total for one in marks) / aligned if aligned else None


def readable_by(teacher: Teacher, episodes: Sequence[Episode]) -> list[int]:
    """Which episodes have turns, of ids that the teacher has. A student with more padding can sample beyond them."""
    if isinstance(teacher, ApiTeacher):
        vocabulary = teacher.vocabulary
    else:
        vocabulary = teacher.policy.model.config.get_text_config().vocab_size
    highest = [max((max(turn.completion.tokens) for turn in e.turns), default=vocabulary) for e in episodes]
    return [index for index, token in enumerate(highest) if token < vocabulary]
