"""Plays episodes between the sampler and the environment. Each goes at its own pace."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from flash.chat.renderer import Renderer
from flash.chat.vision import MultimodalPrompt
from flash.core.errors import InputError, ScoringError
from flash.core.ids import derive_seed
from flash.core.images import MAX_IMAGES
from flash.core.messages import images_of
from flash.data.task import LostError, Opening, Score, Step, Task
from flash.data.tokenizing import Row
from flash.engine.sampling.base import Completion, Sampler, SampleRequest
from flash.train.evaluation.answer_limits import AnswerLimits
from flash.train.reporter import Reporter
from flash.train.rollouts.environment_calls import EnvironmentCalls
from flash.train.rollouts.episode import Episode, Turn
from flash.train.rollouts.scorer_failures import FailureAttribution

# A run stops when most of its recent episodes failed. A few must have been tried, unless none has ever worked.
RECENT_SCORES = 256
FEWEST_SCORES = 8
# That is judged on whole batches, so that a few bad rows cannot decide it; but a batch of time-outs would take hours.
SLOW_SECONDS = 300
MOST_RESTARTS = 3
# With an environment that answers within this, a sampler that works in batches always forms the same ones.
GATHER_SECONDS = 0.5
OPENING_SECONDS = 5  # The checks have built every prompt once, so these calls are known to be quick.
# An environment that is silent for this long has left the GPU idle.
IDLE_SECONDS = 0.02

Meanwhile = Callable[[dict[int, list[Episode]]], bool]
"""Gets the groups that are finished, by number, when the GPU is idle. Says whether it found work in them."""


@dataclass(frozen=True)
class RolloutConfig:
    turn_tokens: int
    temperature: float
    group_size: int = 1
    whole_turns_only: bool = False
    """Whether a turn that is cut off, empty or garbled ends its episode."""
    limits: AnswerLimits | None = None
    """For the verdict, where a turn that is cut off is sampled again with more room."""


@dataclass
class RolloutGenerator:
    sampler: Sampler
    renderer: Renderer
    task: Task
    reporter: Reporter
    context: int
    """The most tokens that an episode may grow to."""

    def __post_init__(self) -> None:
        self._recent: list[str | None] = []
        self._has_crashed = False
        self.blame = FailureAttribution(self.task, self.reporter)

    def play(
        self, rows: Sequence[Row], rules: RolloutConfig, seed: int, meanwhile: Meanwhile | None = None
    ) -> list[Episode]:
        """A group of episodes for each row, in order. One that could not be scored has no score; it is not a zero."""
        with closing(EnvironmentCalls(self.task.concurrency)) as calls:
            episodes = _Round(self, calls, rows, rules, seed).play(meanwhile)
        self.sampler.sleep()
        self.blame.assign(episodes)
        self._tell_of_first_failures(episodes)
        self._recent += [episode.score.failure for episode in episodes]
        del self._recent[: -max(RECENT_SCORES, len(episodes))]
        if len(self._recent) >= FEWEST_SCORES or all(self._recent):
            stop_if_most_failed(self._recent)
        return episodes

    def _tell_of_first_failures(self, episodes: Sequence[Episode]) -> None:
        """A crash, once for the attempt; a failure of the scorer's own, once for each round."""
        if failures := [episode.score.failure for episode in episodes if episode.score.failure]:
            self.reporter.warn(f"an answer could not be scored: {failures[0]}")
        crashes = [episode.score.error for episode in episodes if episode.score.crashed]
        if crashes and not self._has_crashed:
            self._has_crashed = True
            self.reporter.warn(
                f"{len(crashes):,} of {len(episodes):,} answers made the scorer fail, though other answers to their "
                f"rows do not. Such answers get the lowest score. The first: {crashes[0]}"
            )


def stop_if_most_failed(outcomes: Sequence[str | None]) -> None:
    errors = [error for error in outcomes if error]
    if 2 * len(errors) > len(outcomes):
        raise ScoringError(
            f"scoring failed for {len(errors)} of the last {len(outcomes)} answers. The latest:\n{errors[-1]}"
        )


class _Round:
    """One batch of episodes. Each goes from `_start` through `_sampled` and `_stepped`, in turns, to `_settle`."""

    def __init__(
        self, of: RolloutGenerator, calls: EnvironmentCalls, rows: Sequence[Row], rules: RolloutConfig, seed: int
    ) -> None:
        self._of, self._calls, self._rules, self._seed = of, calls, rules, seed
        self._episodes = [Episode(row) for row in rows for _ in range(rules.group_size)]
        self._sessions = [of.task.session(episode.row.example) for episode in self._episodes]
        self._sampling: dict[int, SampleRequest] = {}
        self._ended: set[int] = set()
        self._outcomes: list[str | None] = []
        self._settled: Counter[int] = Counter()
        self._finished: dict[int, list[Episode]] = {}
        self._restarts: Counter[int] = Counter()
        self._turns = self._failures_in_a_row = 0
        self._context = rules.limits.context if rules.limits else of.context
        self._last_failed: Episode | None = None

    def play(self, meanwhile: Meanwhile | None) -> list[Episode]:
        sampler, started = self._of.sampler, time.monotonic()
        for index in range(len(self._episodes)):
            self._start(index)
        while len(self._outcomes) < len(self._episodes):
            self._calls.finish() if self._sampling else self._wait(meanwhile)
            if self._sampling:
                if sampler.gathering:
                    self._calls.gather(GATHER_SECONDS if self._turns else OPENING_SECONDS)
                for index, completion in sampler.step().items():
                    self._sampled(index, completion)
            # Waiting counts as progress too, since every call has a time limit of its own.
            self._of.reporter.tick(f"{len(self._outcomes)}/{len(self._episodes)} episodes, {self._turns} turns")
            if self._failures_in_a_row >= 2 * FEWEST_SCORES and time.monotonic() - started > SLOW_SECONDS:
                self._stop_if_scorer_is_down()
                started = time.monotonic()
        self._of.reporter.tick("")
        return self._episodes

    def _stop_if_scorer_is_down(self) -> None:
        if not (self._last_failed and self._of.blame.is_answers_fault(self._last_failed)):
            stop_if_most_failed(self._outcomes)

    def _wait(self, meanwhile: Meanwhile | None) -> None:
        """Until the environment answers, or for a second if there is nothing else to do."""
        answered = bool(meanwhile) and self._calls.finish(IDLE_SECONDS)
        while meanwhile and not answered and meanwhile(self._finished):
            answered = self._calls.finish()
        if not answered:
            self._calls.finish(1)

    def _start(self, index: int) -> None:
        self._calls.begin(self._sessions[index].start, partial(self._opened, index), partial(self._failed, [index]))

    def _opened(self, index: int, opening: Opening) -> None:
        episode, (messages, tools) = self._episodes[index], opening
        episode.messages, episode.prompt_length, episode.tools = list(messages), len(messages), tools
        if messages == episode.row.example.prompt and tools == episode.row.example.tools:
            prompt = MultimodalPrompt(episode.row.prompt, episode.row.images)
        else:
            prompt = self._of.renderer.prompt_with_images(messages, tools)
            if prompt.images and not self._of.task.first_image:  # The sampler was started without the vision tower.
                raise InputError("this time its prompt has an image, as none had before; set image_observations = True")
        if (length := len(prompt.tokens)) >= self._context:
            raise InputError(f"this time its prompt has {length:,} tokens, which leaves no room for an answer")
        self._ask(index, prompt)

    def _ask(self, index: int, prompt: MultimodalPrompt) -> None:
        room = min(self._rules.turn_tokens, self._context - len(prompt.tokens))
        seed = derive_seed(self._seed, f"episode {index}", len(self._episodes[index].turns))
        # With one latent for the whole round, its episodes can share any prefix.
        self._sampling[index] = SampleRequest(
            prompt.tokens, room, self._rules.temperature, seed, prompt.images, self._seed
        )
        self._of.sampler.add(index, self._sampling[index])

    def _sampled(self, index: int, completion: Completion) -> None:
        episode, asked = self._episodes[index], self._sampling.pop(index)
        reply = self._of.renderer.reply(asked.prompt, completion.tokens, episode.tools)
        if completion.cut_off and self._rules.limits:
            wanted = self._rules.limits.more_tokens(episode.row, completion.tokens, reply)
            if (room := min(wanted, self._context - len(asked.prompt))) > asked.max_tokens:
                self._of.reporter.inform_once(
                    f"Long answers are sampled again with room for up to {self._rules.limits.most_tokens:,} tokens, "
                    "so that no limit decides the verdict. To cut them off sooner, set train.max_completion_tokens"
                )
                # From its start, since a grammar and a stop sequence must see the whole turn.
                self._sampling[index] = replace(asked, max_tokens=room)
                return self._of.sampler.add(index, self._sampling[index])
        episode.turns.append(Turn(asked.prompt, completion, reply, asked.images, asked.latent))
        episode.messages.append(reply.message)
        self._turns += 1
        step = partial(self._sessions[index].step, reply, completion.tokens)
        self._calls.begin(step, partial(self._stepped, index), partial(self._failed, [index]))

    def _stepped(self, index: int, step: Step) -> None:
        episode = self._episodes[index]
        last, place = episode.turns[-1], len(episode.messages) - 1
        episode.messages += step.messages
        episode.tool_errors += step.tool_errors
        self._failures_in_a_row = 0
        if not step.done and (last.is_whole or not self._rules.whole_turns_only):
            if len(images_of(episode.messages)) <= MAX_IMAGES:
                asked, sampled = MultimodalPrompt(last.prompt, last.images), last.completion.tokens
                prompt = self._of.renderer.next_prompt(asked, sampled, episode.messages, place, episode.tools)
                if len(prompt.tokens) < self._context:
                    return self._ask(index, prompt)
            episode.out_of_room = True
        episode.is_complete = True
        self._end(index)

    def _failed(self, indexes: list[int], error: InputError) -> None:
        if isinstance(error, LostError) and max(self._restarts[index] for index in indexes) < MOST_RESTARTS:
            self._of.reporter.warn_once("the environment's process hung or died; episodes that it held begin again")
            for index in indexes:
                self._restart(index)
            return
        for index in indexes:
            self._episodes[index].raised = not isinstance(error, LostError)
        self._last_failed = self._episodes[indexes[0]]
        self._settle(indexes, [Score(None, str(error))] * len(indexes))
        if indexes[0] not in self._ended:  # Its group may have been waiting for it.
            self._end(indexes[0])

    def _restart(self, index: int) -> None:
        row = self._episodes[index].row
        self._sessions[index].close()
        self._episodes[index], self._sessions[index] = Episode(row), self._of.task.session(row.example)
        self._ended.discard(index)
        self._restarts[index] += 1
        self._start(index)

    def _end(self, index: int) -> None:
        task, size, example = self._of.task, self._rules.group_size, self._episodes[index].row.example
        self._ended.add(index)
        first = index - index % size
        together = range(first, first + size) if task.scores_groups else [index]
        unscored = [one for one in together if not self._episodes[one].score.error]
        if not unscored or not self._ended.issuperset(together):
            return
        if not (task.has_reward or example.suite):
            return self._settle(unscored, [Score(None)] * len(unscored))
        self._calls.begin(
            partial(task.score, [self._sessions[one] for one in unscored]),
            partial(self._settle, unscored),
            partial(self._failed, unscored),
            scoring=True,
        )

    def _settle(self, indexes: list[int], scores: list[Score]) -> None:
        for index, score in zip(indexes, scores, strict=True):
            episode = self._episodes[index]
            episode.settle(score)
            self._outcomes.append(episode.score.error)
            self._failures_in_a_row = self._failures_in_a_row + 1 if score.error else 0
            self._sessions[index].close()
            group, size = index // self._rules.group_size, self._rules.group_size
            self._settled[group] += 1
            members = self._episodes[group * size : (group + 1) * size]
            # Where one has raised, the group's scores are not final before the round has ended.
            if self._settled[group] == size and not any(member.raised for member in members):
                self._finished[group] = members
