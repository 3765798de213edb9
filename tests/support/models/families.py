"""A tiny random model of each family, and how its makers' code and PEFT read it with none of Flash's."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from flash.engine.model.looped.huginn import starting_latent
from tests.support.models import looped_code, vision
from tests.support.models.tiny import END, VOCABULARY, byte_tokenizer, write_model

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Windows are shorter than the tests' sequences, and caps low enough to bend the scores.
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "mistral": {"sliding_window": 8},
    "qwen2": _WINDOWS | {"use_sliding_window": True},
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _WINDOWS | {"query_pre_attn_scalar": 4},
    "qwen3_moe": _EXPERTS,
    "mixtral": {"num_local_experts": 4, "sliding_window": 8},
}
LOOPED = {
    "ouro": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    | {"head_dim": 8, "total_ut_steps": 3, "rope_theta": 100.0, "max_position_embeddings": 4096}
    | {"tie_word_embeddings": False},
    "huginn_raven": {"n_embd": 32, "n_heads": 4, "n_layers": 4, "n_layers_in_prelude": 1, "n_layers_in_coda": 1}
    | {"n_layers_in_recurrent_block": 2, "mean_recurrence": 3, "rope_base": 100, "tie_word_embeddings": True},
}
FAMILIES = ["llama", "gemma", *SETTINGS, *LOOPED, *vision.FAMILIES]


def write_family(folder, family, seed=0, **overrides):
    if family in vision.FAMILIES:
        return vision.write_vision_model(folder, family, seed, **overrides)
    if family in LOOPED:
        return _write_looped(folder, family, seed, LOOPED[family] | overrides)
    return write_model(folder, family, seed, **SETTINGS.get(family, {}) | overrides)


def _write_looped(folder, family, seed, settings):
    """As the real ones: with code of its own, and a config.json from transformers 4."""
    build = looped_code.OuroForCausalLM if family == "ouro" else looped_code.RavenForCausalLM
    settings = {"vocab_size": VOCABULARY, "intermediate_size": 64, "eos_token_id": END} | settings
    torch.manual_seed(seed)
    model = build(build.config_class(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(*((1, 0.1) if weight.dim() == 1 else (0, weight.shape[-1] ** -0.5)))
    model.to(torch.bfloat16).save_pretrained(folder)
    code = {"AutoConfig": build.config_class.__name__, "AutoModelForCausalLM": build.__name__}
    settings |= {"model_type": family, "architectures": [build.__name__]}
    settings["auto_map"] = {auto: f"modeling.{name}" for auto, name in code.items()}
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.copy(looped_code.__file__, folder / "modeling.py")
    byte_tokenizer().save_pretrained(folder)
    return folder


def in_peft(folder, adapter, loader=AutoModelForCausalLM):
    config = json.loads(Path(folder, "config.json").read_text())
    if "auto_map" in config:  # In this process, the auto classes would give Flash's own.
        loader = get_class_from_dynamic_module(config["auto_map"]["AutoModelForCausalLM"], str(folder))
    elif "vision_config" in config and type(AutoConfig.from_pretrained(folder)) not in loader._model_mapping:
        loader = vision.AutoModelForImageTextToText
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def plain_output(model, sample):
    given = {}
    if model.config.model_type == "huginn_raven":
        positions = np.arange(len(sample.tokens))[None]
        given["input_states"] = starting_latent(sample.latent, positions, model.config.n_embd)
    return model(input_ids=torch.tensor([sample.tokens]), **given)


def picked(logits, sample):
    return logits.log_softmax(-1)[torch.tensor(sample.trained) - 1, sample.targets]


def plain_logprobs(model, sample):
    return picked(plain_output(model, sample).logits[0], sample).tolist()
