"""Model folders with random weights in real shapes, and a tokenizer with one token a word."""

import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from flash.plan.catalog import CONFIGS

END = 0
FIRST_WORD = 2
SHAPES: dict[str, dict[str, Any]] = {name.partition("/")[2].lower(): config for name, config in CONFIGS.items()}
SHAPES["moe-6-layers"] = SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 6}
SHAPES["tiny"] = SHAPES["qwen3-0.6b"] | {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
SHAPES["tiny"] |= {"intermediate_size": 128, "vocab_size": 4096, "head_dim": 32}
# It adds nothing but the end token, so that a prompt of N words is N tokens.
_TEMPLATE = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}<end> {% endif %}{% endfor %}"


def words(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def write_models(shapes: Iterable[str], models: Path) -> None:
    """Those that are missing. Other processes write them, so that this one never holds memory on the GPU."""
    missing = [shape for shape in set(shapes) if not (models / shape / "tokenizer.json").exists()]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        list(pool.map(_write_model, missing, [models / shape for shape in missing]))


def _with_tower(text: dict[str, Any]) -> dict[str, Any]:
    """Qwen3.5 is published, and known to vLLM, only with its vision tower."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = text | {"rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}}
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "vision_config": text.pop("vision_config") | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }


def _write_model(shape: str, folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast

    from flash.engine.model.policy import model_class

    text: dict[str, Any] = SHAPES[shape] | {"max_position_embeddings": 40_960, "eos_token_id": END}
    config = AutoConfig.for_model(**_with_tower(text) if text["model_type"].startswith("qwen3_5") else text)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model_class(config).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    vocabulary = {"<end>": END, "<pad>": 1} | {f"w{token}": token for token in range(FIRST_WORD, text["vocab_size"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
