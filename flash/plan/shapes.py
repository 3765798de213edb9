"""A model's sizes, from the keys of its config.json."""

from collections.abc import Mapping
from typing import Any

from flash.core.errors import InputError
from flash.core.profile import MOST, Shape
from flash.core.spec import TrainSpec

# Models whose tokens meet only in full attention, and whose logits are a plain product with the head.
TREE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_UNGATED = ("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "phi", "falcon", "starcoder2")
_OTHER_KEYS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("moe_k",),
}


def shape_of(whole: Mapping[str, Any]) -> Shape:
    config = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole

    def size(key: str, default: int | None = None) -> int:
        for name in (key, *_OTHER_KEYS.get(key, ())):
            if isinstance(value := config.get(name), str | float) and value:  # The default would be a silent guess.
                raise InputError(f"its config.json gives `{name}` as {value!r}, and not as a whole number")
            numbers = [one for one in (value if isinstance(value, list) else [value]) if type(one) is int and one > 0]
            if numbers:  # A list has a size for each layer.
                return max(numbers)
        if default is None:
            raise InputError(f"its config.json gives no `{key}`")
        return default

    family = str(config.get("model_type", "unknown"))
    hidden, layers, vocabulary = size("hidden_size"), size("num_hidden_layers"), size("vocab_size")
    heads = size("num_attention_heads", 1)
    head, key_heads = size("head_dim", max(1, hidden // heads)), size("num_key_value_heads", heads)

    # Qwen3.5's full attention has a gate as wide as its queries; its other layers keep a state of fixed size.
    linear_heads = size("linear_num_value_heads", 0)
    cached = layers // size("full_attention_interval", 4) if linear_heads else layers
    attention = hidden * head * (heads * (3 if linear_heads else 2) + 2 * key_heads)
    values = linear_heads * size("linear_value_head_dim", 0)
    keys = size("linear_num_key_heads", 0) * size("linear_key_head_dim", 0)
    mixers = cached * attention + (layers - cached) * hidden * (2 * keys + 3 * values + 2 * linear_heads)

    experts, dense = size("num_experts", 0), size("intermediate_size", 4 * hidden)
    expert, shared = size("moe_intermediate_size", dense), size("shared_expert_intermediate_size", 0)
    passed = size("num_experts_per_tok", 1) * expert + shared if experts else dense
    stored = experts * expert + shared if experts else dense
    matrices = 2 if family in _UNGATED else 3
    tied = config.get("tie_word_embeddings", whole.get("tie_word_embeddings", True))
    tables = vocabulary * hidden * (1 if tied else 2)
    parameters = tables + mixers + layers * hidden * (matrices * stored + experts)
    active = mixers + layers * hidden * (matrices * passed + experts)
    if max(parameters, active) > MOST:
        raise InputError(f"its config.json describes more than {MOST:.0e} parameters")
    return Shape(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        key_heads=key_heads,
        head=head,
        feed_forward=passed,
        vocabulary=vocabulary,
        parameters=parameters,
        table_parameters=tables,
        active_parameters=active,
        cached_layers=cached,
        state_width=values,
        experts=experts,
        packs=family in TREE_FAMILIES and not (config.get("sliding_window") and config.get("use_sliding_window", True)),
    )


def shape_of_loaded(config: Any) -> Shape:
    """From a transformers config, which knows the usual names of these three whatever its file calls them."""
    text = config.get_text_config()
    usual = {key: getattr(text, key, None) for key in ("hidden_size", "num_hidden_layers", "vocab_size")}
    return shape_of(text.to_dict() | usual)


def adapter_parameters(shape: Shape, train: TrainSpec) -> int:
    """Where a target is none of the usual seven, all linear layers are counted."""
    query, key = shape.hidden + shape.query, shape.hidden + shape.key
    wide = 0 if shape.experts else shape.hidden + shape.feed_forward  # Fused experts are not adapted.
    sides = {"q_proj": query, "k_proj": key, "v_proj": key, "o_proj": query}
    sides |= {"gate_proj": wide, "up_proj": wide, "down_proj": wide}
    targets = {target.rpartition(".")[2] for target in train.lora_targets or sides}
    if shape.state_width or not targets <= sides.keys():
        return train.lora_rank * shape.layers * (sum(sides.values()) + 2 * shape.state_width)
    return train.lora_rank * shape.layers * sum(sides[target] for target in targets)
