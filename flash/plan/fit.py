"""How a run fits one machine: pack length, recomputation, compilation and the sampler's cache."""

import math
from dataclasses import dataclass
from typing import Any

from flash.core.errors import InputError

GIB = 2**30
GPU_PACK_TOKENS = 8192
SHORTEST_GPU_PACK = 1024
# Fixed on a CPU: these sizes decide the order of sums, and a resumed run must repeat them exactly.
CPU_PACK_TOKENS = 1024
CPU_CACHE_TOKENS = 16_384
# Compiling costs about a minute and saves about a third of the training time.
COMPILE_FROM_SECONDS = 180


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    query: int
    key: int
    feed_forward: int
    vocabulary: int
    weight_bytes: int

    @classmethod
    def from_config(cls, config: Any, weight_bytes: int) -> "Shape":
        """`config` is a transformers text config."""

        def size(name: str, default: int) -> int:
            try:
                value = getattr(config, name, None) or default
            except RuntimeError:  # transformers' way to say that it differs from layer to layer.
                return default
            return max(value) if isinstance(value, list) else value

        hidden, heads = config.hidden_size, size("num_attention_heads", 1)
        head, key_heads = size("head_dim", hidden // heads), size("num_key_value_heads", heads)
        feed_forward = size("intermediate_size", 4 * hidden)
        layers, vocabulary = config.num_hidden_layers, config.vocab_size
        return cls(layers, hidden, heads * head, key_heads * head, feed_forward, vocabulary, weight_bytes)

    @property
    def activations_per_token(self) -> int:
        """The numbers that the layers keep for the backward pass."""
        return self.layers * (4 * self.hidden + 3 * (self.query + self.key + self.feed_forward))

    @property
    def cache_bytes_per_token(self) -> int:
        return self.layers * 2 * self.key * 2


@dataclass(frozen=True)
class Demand:
    steps: int
    tokens_per_step: int
    """With shared prefixes counted once."""
    longest: int
    """The longest sequence, completion included."""
    sampled_tokens: int
    """What the sampler would hold with one call's requests all in flight; 0 when nothing is sampled."""

    def pack_tokens(self, usual: int) -> int:
        """A long prompt can be shared only if its pack has room for more than one of its answers."""
        return max(usual, self.longest * 3 // 2)


@dataclass(frozen=True)
class Plan:
    pack_tokens: int
    chunk_tokens: int
    """How many tokens' logits are held at once."""
    recompute: bool
    compile: bool
    cache_tokens: int
    sleep: bool = False
    """Whether the sampler gives its memory back while the trainer works."""


def plan_for_cpu(shape: Shape, demand: Demand, memory_bytes: int) -> Plan:
    pack_tokens = demand.pack_tokens(CPU_PACK_TOKENS)
    needed = pack_tokens * shape.activations_per_token * 4 * 1.5
    recompute = needed > (memory_bytes - shape.weight_bytes) / 2
    return Plan(pack_tokens, 256, recompute, compile=False, cache_tokens=CPU_CACHE_TOKENS)


def plan_for_gpu(shape: Shape, demand: Demand, free_bytes: int, compile: bool | None = None) -> Plan:
    """`free_bytes` is what the card has left with the policy and any teacher on it."""
    if compile is None:
        compile = _eager_seconds(shape, demand) > COMPILE_FROM_SECONDS
    chunk_tokens = 2048 if free_bytes > 40 * GIB else 512
    spare = 0.92 * free_bytes - GIB - 14 * chunk_tokens * shape.vocabulary
    cache_tokens = 0
    if demand.sampled_tokens:
        spare -= shape.weight_bytes
        affordable = int(0.3 * spare / shape.cache_bytes_per_token)
        # vLLM hands out 16 tokens at a time and keeps a block for itself.
        cache_tokens = max(min(demand.sampled_tokens, affordable), demand.longest) + 256
        spare -= cache_tokens * shape.cache_bytes_per_token

    per_token = shape.activations_per_token * 2 * (1.15 if compile else 1.7)
    recompute = spare / per_token < max(demand.longest, SHORTEST_GPU_PACK)
    if recompute:
        per_token = 2 * per_token / shape.layers + shape.layers * shape.hidden * 2
    room = int(spare / per_token)
    if room < demand.longest:
        short = (demand.longest * per_token - spare) / GIB
        raise InputError(
            f"this run needs about {short:.1f} GiB more than the card has free; "
            "use a smaller model or a larger card, or lower train.max_context_tokens"
        )
    return Plan(min(room, demand.pack_tokens(GPU_PACK_TOKENS)), chunk_tokens, recompute, compile, cache_tokens)


def _eager_seconds(shape: Shape, demand: Demand) -> float:
    arithmetic = 2 * shape.weight_bytes * demand.tokens_per_step / 300e12
    launches = math.ceil(demand.tokens_per_step / GPU_PACK_TOKENS) * shape.layers * 0.004
    return demand.steps * max(arithmetic, launches)
