"""The real chat templates that TRL ships, each on a byte tokenizer with its family's control tokens."""

from importlib.resources import files

from tokenizers.processors import TemplateProcessing

from flash.chat.renderer import Renderer
from tests.support.models.tiny import byte_tokenizer

QWEN = ("<|im_end|>", "<|im_start|>")
LLAMA = ("<|end_of_text|>", "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
GEMMA = ("<eos>", "<bos>", "<end_of_turn>", "<start_of_turn>")
# Control tokens, and the one that ends a turn.
TEMPLATES = {
    "smollm2": (QWEN, "<|im_end|>"),
    "qwen2_5": (QWEN, "<|im_end|>"),
    "qwen3": (QWEN, "<|im_end|>"),
    "qwen3_5_think": (QWEN, "<|im_end|>"),
    "llama3": (LLAMA, "<|eot_id|>"),
    "llama3_1": (LLAMA, "<|eot_id|>"),
    "gemma": (GEMMA, "<end_of_turn>"),
    "gemma3": (GEMMA, "<end_of_turn>"),
}
# "hello" is one token, so that encoding it again would not give "he" and "llo".
MERGES = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    },
}


def template_text(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def renderer_for(name, thinking=False):
    controls = TEMPLATES[name][0]
    if controls is QWEN:
        return Renderer(byte_tokenizer(template_text(name), merges=MERGES), thinking=thinking)
    tokenizer = byte_tokenizer(template_text(name), controls, merges=MERGES, bos_token=controls[1])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{controls[1]} $A", None, [(controls[1], 1)])
    return Renderer(tokenizer, thinking=thinking)


def chat(*texts):
    return [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(texts)]


def trained_text(renderer, samples):
    return "".join(renderer.as_seen(sample.targets) for sample in samples)
