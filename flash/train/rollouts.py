"""Samples groups of episodes, and scores them."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from flash.chat.renderer import Renderer
from flash.core.errors import ScoringError
from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.engine.forward import Forward
from flash.engine.sampler import Completion, Request, Sampler
from flash.envs.task import Task
from flash.train.data import Row
from flash.train.reporter import Reporter

# A run stops when most of its recent scorings failed. A few must have been tried, unless none has ever worked.
RECENT_SCORES = 256
FEWEST_SCORES = 8
# That is judged on whole batches, so that one bad row cannot decide it; but a batch of time-outs would take hours.
SLOW_SECONDS = 300


@dataclass(frozen=True)
class Episode:
    row: Row
    completion: Completion
    text: str

    def sample(self, weights: list[float]) -> Sample:
        """The sampled ids themselves are trained: decoding and encoding again could split the text otherwise."""
        tokens = self.row.prompt + self.completion.tokens
        return Sample(tokens, list(range(len(self.row.prompt), len(tokens))), weights, self.completion.logprobs)

    def weighted(self, weight: float) -> Sample:
        return self.sample([weight] * len(self.completion.tokens))


class Rollouts:
    def __init__(self, sampler: Sampler, renderer: Renderer, task: Task, reporter: Reporter) -> None:
        self.sampler, self._renderer, self._task, self._reporter = sampler, renderer, task, reporter
        self._errors: deque[str | None] = deque(maxlen=RECENT_SCORES)

    def sample(self, rows: Sequence[Row], max_tokens: int, temperature: float, seed: int) -> list[Episode]:
        """One episode for each of `rows`. For a group, repeat a row."""
        completions = self.sampler.generate([Request(row.prompt, max_tokens) for row in rows], temperature, seed)
        return [
            Episode(row, completion, self._renderer.answer_text(completion.tokens))
            for row, completion in zip(rows, completions, strict=True)
        ]

    def score(self, episodes: Sequence[Episode]) -> list[float | None]:
        """None stands for an episode that could not be scored. It is not a zero."""
        rewards: list[float | None] = []
        started = time.monotonic()
        for episode in episodes:
            reward, error = self._task.score(episode.row.example, episode.text)
            if error and None not in rewards:
                self._reporter.warn(f"an answer could not be scored: {error}")
            rewards.append(reward)
            self._errors.append(error)
            self._reporter.tick()
            if time.monotonic() - started > SLOW_SECONDS:
                self._stop_if_most_failed()
        self._stop_if_most_failed()
        return rewards

    def _stop_if_most_failed(self) -> None:
        errors, tried = [error for error in self._errors if error], len(self._errors)
        if 2 * len(errors) > tried and (tried >= FEWEST_SCORES or len(errors) == tried):
            raise ScoringError(
                f"scoring failed for {len(errors)} of the last {tried} answers. The latest:\n{errors[-1]}"
            )


def readable_by(teacher: Forward, episodes: Sequence[Episode]) -> list[int]:
    """Which episodes hold only ids that the teacher has. A student with more padding can sample beyond them."""
    vocabulary = teacher.policy.model.config.get_text_config().vocab_size
    return [index for index, episode in enumerate(episodes) if max(episode.completion.tokens) < vocabulary]


def rollout_metrics(episodes: Sequence[Episode], rewards: Sequence[float | None]) -> Metrics:
    scored = [reward for reward in rewards if reward is not None]
    return {
        "reward": fmean(scored) if scored else None,
        "reward_failures": len(rewards) - len(scored),
        "completion_tokens": fmean(len(episode.completion.tokens) for episode in episodes),
        "cut_off": sum(episode.completion.cut_off for episode in episodes),
    }
