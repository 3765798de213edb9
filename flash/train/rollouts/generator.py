"""Generates rollouts: episodes whose turns the policy's sampler takes, token for token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flash.chat.renderer import Renderer
from flash.chat.vision import MultimodalPrompt
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.images import MAX_IMAGES
from flash.core.messages import images_of
from flash.data.tables.rows import Row
from flash.data.task import Task
from flash.engine.sampling.base import Sampler, SampleRequest
from flash.train.reporter import Reporter
from flash.train.rollouts.answer_limits import AnswerLimits
from flash.train.rollouts.episode import Episode, Turn
from flash.train.rollouts.episode_loop import FEWEST_SCORES, EpisodeLoop, OnIdle, stop_if_most_failed
from flash.train.rollouts.scorer_failures import FailureAttribution

# Whether most episodes fail is judged on at least this many, if there have been as many.
RECENT_SCORES = 256


@dataclass(frozen=True)
class RolloutConfig:
    """How one round of episodes is sampled."""

    turn_tokens: int
    temperature: float
    group_size: int = 1
    whole_turns_only: bool = False
    """Whether a turn that is cut off, empty or garbled ends its episode."""
    limits: AnswerLimits | None = None
    """For the verdict, where a turn that is cut off is sampled again with more room."""


@dataclass
class RolloutGenerator:
    """Generates a run's episodes, and stops the run when most of them cannot be scored."""

    sampler: Sampler
    renderer: Renderer
    task: Task
    reporter: Reporter
    context: int
    """The most tokens that an episode may grow to."""

    def __post_init__(self) -> None:
        self._recent: list[str | None] = []
        self._has_crashed = False
        self.attribution = FailureAttribution(self.task, self.reporter)

    def generate(
        self, rows: Sequence[Row], config: RolloutConfig, seed: int, on_idle: OnIdle | None = None
    ) -> list[Episode]:
        """A group of episodes for each row, in order."""
        actor = _SamplerActor(self, config, seed)
        episodes = EpisodeLoop(actor, self.task, self.reporter, self.attribution, rows, config.group_size).run(on_idle)
        self.sampler.sleep()
        self.attribution.assign(episodes)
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


class _SamplerActor:
    def __init__(self, generator: RolloutGenerator, config: RolloutConfig, seed: int) -> None:
        self._generator = generator
        self._sampler = generator.sampler
        self._renderer = generator.renderer
        self._config = config
        self._seed = seed
        self._context = config.limits.context if config.limits else generator.context
        self._open: dict[int, tuple[Episode, SampleRequest]] = {}

    @property
    def gathering(self) -> bool:
        return self._sampler.gathering

    def ask(self, index: int, episode: Episode) -> bool:
        prompt = self._next_prompt(episode) if episode.turns else self._first_prompt(episode)
        if prompt is None:
            return False
        request = SampleRequest(
            prompt=prompt.tokens,
            max_tokens=min(self._config.turn_tokens, self._context - len(prompt.tokens)),
            temperature=self._config.temperature,
            seed=derive_seed(self._seed, f"episode {index}", len(episode.turns)),
            images=prompt.images,
            latent=self._seed,  # With one for the whole round, its episodes can share any prefix.
        )
        self._add(index, episode, request)
        return True

    def step(self) -> dict[int, Turn | InputError]:
        turns: dict[int, Turn | InputError] = {}
        limits = self._config.limits
        for index, completion in self._sampler.step().items():
            episode, request = self._open.pop(index)
            reply = self._renderer.reply(request.prompt, completion.tokens, episode.tools)
            wanted = limits.more_tokens(episode.row, completion.tokens, reply) if limits and completion.cut_off else 0
            room = min(wanted, self._context - len(request.prompt))
            if limits and room > request.max_tokens:
                self._generator.reporter.inform_once(
                    f"Long answers are sampled again with room for up to {limits.most_tokens:,} tokens, "
                    "so that no limit decides the verdict. To cut them off sooner, set train.max_completion_tokens"
                )
                # From its start, since a grammar and a stop sequence must see the whole turn.
                self._add(index, episode, replace(request, max_tokens=room))
            else:
                turns[index] = Turn(request.prompt, completion, reply, request.images, request.latent)
        return turns

    def _add(self, index: int, episode: Episode, request: SampleRequest) -> None:
        self._open[index] = episode, request
        self._sampler.add(index, request)

    def _first_prompt(self, episode: Episode) -> MultimodalPrompt:
        row = episode.row
        if episode.messages == row.example.prompt and episode.tools == row.example.tools:
            prompt = MultimodalPrompt(row.prompt, row.images)
        else:
            prompt = self._renderer.prompt_with_images(episode.messages, episode.tools)
            if prompt.images and not self._generator.task.first_image:  # The sampler has no vision tower.
                raise InputError("this time its prompt has an image, as none had before; set image_observations = True")
        if len(prompt.tokens) >= self._context:
            raise InputError(
                f"this time its prompt has {len(prompt.tokens):,} tokens, which leaves no room for an answer"
            )
        return prompt

    def _next_prompt(self, episode: Episode) -> MultimodalPrompt | None:
        last = episode.turns[-1]
        if self._config.whole_turns_only and not last.is_whole:
            return None
        messages = episode.messages
        if len(images_of(messages)) <= MAX_IMAGES:
            place = next(at for at in reversed(range(len(messages))) if messages[at] is last.reply.message)
            asked = MultimodalPrompt(last.prompt, last.images)
            prompt = self._renderer.next_prompt(asked, last.completion.tokens, messages, place, episode.tools)
            if len(prompt.tokens) < self._context:
                return prompt
        episode.out_of_room = True
        return None
