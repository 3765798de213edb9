"""Model folders with random weights in real shapes, and a tokenizer with one token a word."""

from pathlib import Path
from typing import Any

END, FIRST_WORD = 0, 2
_QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}
_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-4b": _QWEN3 | dict(zip(_KEYS, (2560, 36, 32, 9728), strict=True)),
    "qwen3-1.7b": _QWEN3 | dict(zip(_KEYS, (2048, 28, 16, 6144), strict=True)),
    "tiny": _QWEN3 | dict(zip(_KEYS, (64, 2, 8, 128), strict=True)) | {"vocab_size": 4096, "head_dim": 32},
}
# It adds nothing but the end token, so that a prompt of N words is N tokens.
_TEMPLATE = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}<end> {% endif %}{% endfor %}"


def words(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def write_model(shape: str, folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

    config = Qwen3Config(**SHAPES[shape], tie_word_embeddings=True, max_position_embeddings=40_960, eos_token_id=END)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    vocabulary = {"<end>": END, "<pad>": 1} | {f"w{token}": token for token in range(FIRST_WORD, config.vocab_size)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
