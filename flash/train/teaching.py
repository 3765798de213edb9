"""How much more likely a teacher finds each sampled token than the student did."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from flash.chat.vocabulary import Translation, Translator
from flash.core.sample import Sample
from flash.engine.crew import Crew
from flash.engine.forward import Forward
from flash.train.episode import Episode


class Marks(NamedTuple):
    """For one turn."""

    leads: list[float]
    """For each token, the teacher's log-prob minus the student's: that of its whole stretch, or 0 outside of any."""
    total: float
    """With each stretch counted once."""
    aligned: int
    """How many of its tokens lie in a stretch."""


@dataclass(frozen=True)
class Teaching:
    teacher: Forward
    translator: Translator | None
    crew: Crew
    temperature: float

    def mark(self, episodes: Sequence[Episode]) -> list[list[Marks]]:
        """For each episode, its turns'. Empty for one that the teacher cannot read."""
        return self._by_text(self.translator, episodes) if self.translator else self._by_token(episodes)

    def _by_token(self, episodes: Sequence[Episode]) -> list[list[Marks]]:
        readable = readable_by(self.teacher, episodes)
        taught = chain.from_iterable(self._logprobs([x for index in readable for x in episodes[index].samples()]))
        marks: list[list[Marks]] = [[] for _ in episodes]
        for index in readable:
            for ours in (turn.completion.logprobs for turn in episodes[index].turns):
                leads = [teacher - student for teacher, student in zip(islice(taught, len(ours)), ours, strict=True)]
                marks[index].append(Marks(leads, sum(leads), len(leads)))
        return marks

    def _by_text(self, translator: Translator, episodes: Sequence[Episode]) -> list[list[Marks]]:
        translations = [_translated(translator, episode) for episode in episodes]
        read = [one for turns in translations for one in turns if one.stretches]
        taught = iter(self._logprobs([Sample(x.tokens, list(range(x.first, len(x.tokens))), []) for x in read]))
        return [
            [
                _compared(turn.completion.logprobs, next(taught) if one.stretches else [], one.stretches)
                for turn, one in zip(episode.turns, turns, strict=True)
            ]
            for episode, turns in zip(episodes, translations, strict=True)
        ]

    def _logprobs(self, samples: list[Sample]) -> list[list[float]]:
        return self.crew.token_logprobs(self.teacher, samples, self.temperature) if samples else []


def _translated(translator: Translator, episode: Episode) -> list[Translation]:
    places = {id(message): place for place, message in enumerate(episode.messages)}
    turns = [
        translator.translate(episode.messages[: places[id(turn.reply.message)]], episode.tools, turn.completion.tokens)
        for turn in episode.turns
    ]
    # Beyond the positions that it was built for, a model gives nonsense or fails.
    return [x._replace(stretches=[]) if len(x.tokens) > (translator.positions or len(x.tokens)) else x for x in turns]


def _compared(ours: list[float], theirs: list[float], stretches: list[tuple[slice, slice]]) -> Marks:
    leads, total, aligned = [0.0] * len(ours), 0.0, 0
    for own, other in stretches:
        lead, count = sum(theirs[other]) - sum(ours[own]), own.stop - own.start
        leads[own], total, aligned = [lead] * count, total + lead, aligned + count
    return Marks(leads, total, aligned)


def mean_kl(marks: Sequence[Marks]) -> float | None:
    """The estimate of KL(student || teacher), for each aligned token."""
    aligned = sum(one.aligned for one in marks)
    return -sum(one.total for one in marks) / aligned if aligned else None


def readable_by(teacher: Forward, episodes: Sequence[Episode]) -> list[int]:
    """Which episodes have turns, of ids that the teacher has. A student with more padding can sample beyond them."""
    vocabulary = teacher.policy.model.config.get_text_config().vocab_size
    highest = [max((max(turn.completion.tokens) for turn in e.turns), default=vocabulary) for e in episodes]
    return [index for index, token in enumerate(highest) if token < vocabulary]
