"""What a run asks of a machine, in tokens, and the Plan by which it does so."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from flash.core.profile import Layers, ModelShape, Profile
from flash.plan.halving import Rung, rungs_for, steps_left
from flash.plan.model_shapes import adapter_parameters
from flash.plan.schedule import MOST_OVERSAMPLING, count_steps, held_out_passes
from flash.spec.jobs import InferenceSpec
from flash.spec.schema import RunSpec
from flash.spec.sweep import SweepSpec

# The GPU's sampler decodes this many sequences at once, and reads prompts this many tokens at a time.
MOST_SEQUENCES = 512
PREFILL_TOKENS = 8192
# The transformers sampler decodes this many, each with its own copy of its prompt.
MOST_TRANSFORMERS_SEQUENCES = 64
# Assumed of a multi-turn episode, with replies as long as the turns. Longer ones only wait for room in the KV cache.
TYPICAL_TURNS = 3
# When a pack is closed, a token of unused room costs this much of a token that is computed twice.
ROOM_COST = 0.05


def state_tokens(shape: ModelShape) -> int:
    """The tokens whose keys and values take the room of one linear attention state, in fp32 with keys of 128."""
    return math.ceil(shape.state_width * 540 / (4 * shape.key))


@dataclass(frozen=True)
class Plan:
    """The settings that trade memory for speed on one machine. A quote shows them under these names."""

    pack_tokens: int
    chunk_tokens: int
    """How many tokens' logits are held at once."""
    recompute: bool
    """Gradient checkpointing."""
    compile: bool
    """Whether the layers get kernels of their own: the fused ones where they can, and otherwise torch.compile's."""
    cache_tokens: int
    sleep: bool = False
    """vLLM's sleep mode: the sampler gives up its weights and KV cache while the trainer works."""
    fp8: bool = False
    """Whether the fused layers multiply by the base in fp8, in passes that train."""
    graph_tokens: int = 0
    """Packs of up to this many tokens go through CUDA graphs of the fused layers, which have memory of their own."""
    one_copy: bool = False
    """transformers samples the verdict from the trainer's own weights, since vLLM's copy of them has no room."""
    offload: bool = False
    """Whether the fused layers' checkpointed activations wait for the backward pass in host memory."""


@dataclass(frozen=True)
class Work:
    """A run on a number of GPUs, in rows, sequences and tokens."""

    spec: RunSpec
    profile: Profile
    gpus: int = 1
    sharded: bool = False
    completions: float = 1.0
    """The share of its limit that a sampled turn is taken to use."""
    fusable: bool = True
    """False where the loaded model turns out to differ from its family in a way that its ModelShape does not show."""
    nodes: int = 1
    """The machines that hold its GPUs."""

    @property
    def model(self) -> ModelShape:
        return self.profile.model

    @property
    def needs_sampler(self) -> bool:
        """If only for the verdict."""
        return self.spec.has_rollouts or self.profile.sampled_cases > 0

    @property
    def needs_vllm(self) -> bool:
        """Otherwise, if there is a sampler, it is transformers on the trainer's own weights."""
        return self.needs_sampler and self.model.vllm

    def under(self, plan: Plan) -> "Work":
        """With one copy of the weights, it is that of a model which vLLM lacks."""
        if not (plan.one_copy and self.model.vllm):
            return self
        model = self.model.model_copy(update={"vllm": False})
        return replace(self, profile=self.profile.model_copy(update={"model": model}))

    @property
    def tensor_parallel(self) -> int:
        """The GPUs that make up one sampler."""
        return self.gpus if self.sharded else 1

    @property
    def samplers(self) -> int:
        return self.gpus // self.tensor_parallel

    @property
    def needs_reference_policy(self) -> bool:
        """GRPO's KL penalty, DPO and KTO score answers under the adapter that the run started from."""
        has_penalty = self.spec.info.objective == "reward" and self.spec.train.kl_penalty_coef > 0
        return has_penalty or bool(self.spec.info.preferences)

    @property
    def scoring_passes(self) -> float:
        """The forward passes over a step's sequences, beside the one that trains."""
        preferences = self.spec.info.preferences
        if not preferences:
            return self.needs_reference_policy + bool(self.spec.train.entropy_quantile)
        # As a rule, the pass that trains gives the policy's log-probs.
        policy = self.gpus > 1 or self.fp8 or not self.model.packs
        reference = 1 / max(1, self.epochs)  # At a row's first visit.
        kl = 2 if preferences == "marks" else 0  # Both models, on KTO's mismatched answers.
        return policy + reference + kl

    @property
    def branches(self) -> int:
        """The most answers of its own that a row adds to a pack."""
        return 2 if self.spec.info.preferences else 1

    @property
    def fp8(self) -> bool:
        return self.spec.train.precision == "fp8"

    def layers(self, plan: Plan, shape: ModelShape | None = None) -> Layers:
        """How those of `shape` run, or the model's."""
        shape = shape or self.model
        if not (plan.compile and shape.compiles):
            return "eager"
        if shape.fuses and self.fusable and not self.sharded:
            return "fused"
        return "compiled" if shape.traceable else "eager"

    @property
    def predictions(self) -> int:
        """How many of the model's loops predict each trained token."""
        return self.model.loops if self.spec.train.loop_weighting else 1

    @property
    def depth(self) -> float:
        """The layers that a trained token passes, as a multiple of the model's. Each prediction needs Huginn's coda."""
        shape = self.model
        if self.predictions == 1:
            return 1
        outside_loop = shape.distinct_layers - (shape.layers - shape.distinct_layers) / (shape.loops - 1)
        return 1 + (shape.loops - 1) * outside_loop / 2 / shape.layers

    @cached_property
    def adapter(self) -> int:
        return self.profile.adapter_parameters or adapter_parameters(self.model, self.spec.train)

    @cached_property
    def steps(self) -> int:
        """A sweep's are those of all its trials, at the size of the largest one's steps."""
        if not isinstance(self.spec, SweepSpec):
            return self._run_steps
        return steps_left(self._rungs, 0, [(self._run_steps, 0)] * len(self.spec.points))

    @property
    def _run_steps(self) -> int:
        return 0 if isinstance(self.spec, InferenceSpec) else count_steps(self.spec, max(1, self.profile.rows.count))

    @property
    def _rungs(self) -> list[Rung]:
        return rungs_for(len(self.spec.points)) if isinstance(self.spec, SweepSpec) else []

    @property
    def rung_visits(self) -> int:
        """How often a sweep takes a trial to a rung, where it is saved and scored. A run has none."""
        return sum(rung.trials for rung in self._rungs)

    def held_out_passes(self, from_step: int) -> float:
        """All the scoring that is left, in passes over the verdict's cases."""
        profile = self.profile
        return held_out_passes(
            self.spec.train, profile.rows.count, profile.cases.count, self.steps, from_step, self.rung_visits
        )

    @property
    def epochs(self) -> float:
        return self._run_steps / math.ceil(max(1, self.profile.rows.count) / self.rows)

    @cached_property
    def rows(self) -> int:
        """Those of a full step."""
        return max(1, min(self.spec.rows_per_step, self.profile.rows.count))

    def rows_after(self, step: int) -> int:
        """Those of all the later steps. An epoch's last step may be short."""
        count = self.profile.rows.count
        epochs, rest = divmod(max(0, self.steps - step), math.ceil(max(1, count) / self.rows))
        return epochs * count + rest * self.rows

    @property
    def sampled_rows(self) -> int:
        """The most that a step samples. With dynamic sampling, only about `rows` of them have signal."""
        if not self.spec.train.dynamic_sampling:
            return self.rows
        return max(self.rows, min(MOST_OVERSAMPLING * self.rows, self.profile.rows.count))

    @property
    def steps_at_once(self) -> int:
        """Those whose episodes can be in the sampler together."""
        return min(max(1, self.steps), 1 + (self.spec.train.max_off_policy_steps or 0))

    @cached_property
    def group(self) -> int:
        return self.spec.train.group_size if self.spec.has_rollouts else 1

    @property
    def sequences(self) -> int:
        return self.rows * self.group

    @cached_property
    def episode_tokens(self) -> float:
        """The tokens that an episode adds to its prompt."""
        turn = self.profile.turn_tokens * self.completions
        if not self.profile.multi_turn:
            return turn
        wanted = 2 * TYPICAL_TURNS * turn + (TYPICAL_TURNS - 1) * self.profile.reply_image
        return max(turn, min(self.profile.longest - self.profile.rows.tokens, wanted))

    @property
    def answer(self) -> float:
        """The tokens that training adds to a row."""
        return self.episode_tokens if self.spec.has_rollouts else 0

    @property
    def length(self) -> float:
        return max(1, self.profile.rows.tokens + self.answer)

    @property
    def trained(self) -> float:
        """A sequence's tokens that carry loss."""
        return self.answer or self.profile.rows.trained

    def step_tokens(self, pack_tokens: float = math.inf) -> float:
        """Those that pass through the layers. A prompt counts once for each pack that its group needs."""
        rows = self.profile.rows
        if not self.model.packs:
            return self.sequences * self.length
        together = min(self.group, max(1, (pack_tokens - rows.tokens) / self.answer)) if self.answer else 1
        own = self.sequences * (self.answer + max(0, rows.tokens - rows.shared) / together)
        return max(1, own + rows.shared * min(self.sequences, own / pack_tokens))

    def used_room(self, room: int) -> float:
        """A pack is closed between two groups, unless their prompt is cheaper to repeat than the room is to waste."""
        prompt = self.profile.rows.tokens
        left = room % (prompt + self.group * self.answer) if self.answer else 0
        return room - left if left < room and prompt > ROOM_COST * left else room

    def most_step_tokens(self) -> int:
        """What few steps exceed on one GPU: three standard deviations above the mean."""
        rows = self.profile.rows
        spread = math.sqrt(self.rows * max(0, rows.squared - rows.tokens**2))
        uneven = rows.shared + self.length if self.gpus > 1 else 0
        return math.ceil((self.step_tokens() + 3 * spread) / self.gpus + uneven)

    def wanted_kv_cache(self) -> int:
        """The tokens in one sampler's KV cache when its batch is full."""
        if not self.model.vllm:
            waiting = max(self.profile.sampled_cases, self.sampled_rows * self.group * self.spec.has_rollouts)
            longest = max(self.profile.rows.longest, self.profile.cases.longest) + self.episode_tokens
            return math.ceil(min(MOST_TRANSFORMERS_SEQUENCES, math.ceil(waiting / self.samplers)) * longest)
        # Each sequence wastes some of vLLM's blocks of 16. With linear attention it holds up to two states besides.
        block = 32 + 2 * state_tokens(self.model)
        profile = self.profile
        cases = min(MOST_SEQUENCES, math.ceil(profile.sampled_cases / self.samplers))
        wanted = cases * (profile.cases.tokens + self.episode_tokens + block)
        if self.spec.has_rollouts:
            groups = math.ceil(self.steps_at_once * self.sampled_rows / self.samplers)
            open_now = min(MOST_SEQUENCES, groups * self.group)
            prompts = math.ceil(open_now / self.group) * (profile.rows.tokens + profile.rows.longest) / 2
            wanted = max(wanted, prompts + open_now * (self.episode_tokens + block))
        return math.ceil(wanted)
