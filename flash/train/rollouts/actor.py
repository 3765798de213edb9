"""Takes an episode's turns with the policy's sampler, token for token. A turn can be paused for an update."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from flash.chat.renderer import Renderer
from flash.chat.vision import MultimodalPrompt
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.images import MAX_IMAGES
from flash.core.messages import images_of
from flash.data.task import Task
from flash.engine.sampling.base import Completion, Sampler, SampleRequest
from flash.train.reporter import Reporter
from flash.train.rollouts.answer_limits import AnswerLimits
from flash.train.rollouts.episode import Episode, Span, Turn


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
class _OpenTurn:
    episode: Episode
    request: SampleRequest
    spans: list[Span] = field(default_factory=list)


class SamplerActor:
    """The episode loop's `Actor` in a run. `context` is the most tokens that an episode may grow to."""

    def __init__(
        self, sampler: Sampler, renderer: Renderer, task: Task, reporter: Reporter, config: RolloutConfig, context: int
    ) -> None:
        self._sampler = sampler
        self._renderer = renderer
        self._task = task
        self._reporter = reporter
        self._config = config
        self._context = config.limits.context if config.limits else context
        self._open: dict[int, _OpenTurn] = {}
        self._paused: list[int] = []
        self._ended: dict[int, Completion] = {}
        """Those that another GPU ended just before a pause."""
        self.seeds: Sequence[int] = ()
        """Those of the round at hand and of the later ones. An update follows each."""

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
            seed=derive_seed(episode.seed, f"episode {episode.number}", len(episode.turns)),
            images=prompt.images,
            latent=episode.seed,  # With one for the whole round, its episodes can share any prefix.
        )
        self._add(index, episode, request)
        return True

    def step(self) -> dict[int, Turn | InputError]:
        self._resume()
        ended = self._ended
        self._ended = {}
        if len(self._open) > len(ended):  # Several GPUs get their requests, and their weights, only with a step.
            ended |= self._sampler.step()
        turns: dict[int, Turn | InputError] = {}
        limits = self._config.limits
        for index, completion in ended.items():
            turn = self._open.pop(index)
            self._count(turn, completion)
            episode = turn.episode
            request = turn.request
            reply = self._renderer.reply(request.prompt, completion.tokens, episode.tools)
            wanted = limits.more_tokens(episode.row, completion.tokens, reply) if limits and completion.cut_off else 0
            room = min(wanted, self._context - len(request.prompt))
            if limits and room > request.max_tokens:
                self._reporter.inform_once(
                    f"Long answers are sampled again with room for up to {limits.most_tokens:,} tokens, "
                    "so that no limit decides the verdict. To cut them off sooner, set train.max_completion_tokens"
                )
                # From its start, since a grammar and a stop sequence must see the whole turn.
                self._add(index, episode, replace(request, max_tokens=room))
            else:
                turns[index] = Turn(request.prompt, completion, reply, request.images, request.latent, turn.spans)
        return turns

    def pause(self) -> None:
        """Takes the open turns out of the sampler, so that its weights can change. They go on when it next works."""
        if len(self._open) == len(self._paused) + len(self._ended):
            return
        for index, completion in self._sampler.pause().items():
            turn = self._open[index]
            self._count(turn, completion)
            turn.request = replace(turn.request, begun=completion)
            if completion.cut_off and len(completion.tokens) < turn.request.max_tokens:
                self._paused.append(index)
            else:
                self._ended[index] = completion

    def _resume(self) -> None:
        """Before any new request, since the sampler serves them in order and the earliest are needed first."""
        for index in sorted(self._paused):
            self._sampler.add(index, self._open[index].request)
        self._paused.clear()

    def _add(self, index: int, episode: Episode, request: SampleRequest) -> None:
        self._resume()
        self._open[index] = _OpenTurn(episode, request)
        self._sampler.add(index, request)

    def _count(self, turn: _OpenTurn, completion: Completion) -> None:
        """Notes which weights sampled its latest tokens."""
        if tokens := len(completion.tokens) - len(turn.request.begun.tokens):
            turn.spans.append(Span(tokens, lag=self.seeds.index(turn.episode.seed)))

    def _first_prompt(self, episode: Episode) -> MultimodalPrompt:
        row = episode.row
        if episode.messages == row.example.prompt and list(episode.tools) == list(row.example.tools):
            prompt = MultimodalPrompt(row.prompt, row.images)
        else:
            prompt = self._renderer.prompt_with_images(episode.messages, episode.tools)
            if prompt.images and not self._task.first_image:  # The sampler has no vision tower.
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
