"""Checks that plain transformers, given only an export's files, prompts and stops as training did."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.template import PROBE_CALL, PROBE_TOOL, QUESTION, TemplateRefusedError
from flash.core.errors import InputError
from flash.core.messages import Message, Tool
from flash.core.prompting import Prompting
from flash.data.formats.messages import with_system

_SYSTEM = {"role": "system", "content": "Be brief."}
_ANSWER = {"role": "assistant", "content": "Yes."}
_RESULT = {"role": "tool", "content": "Found.", "name": "probe_tool", "tool_call_id": "call00001"}


class Training(BaseModel):
    """How a run prompted its model, and where its turns ended."""

    prompting: Prompting
    thinking: bool
    today: date
    stop_sequences: list[str]

    def renderer(self, source: ModelSource) -> Renderer:
        return Renderer.load(source, self.today, self.thinking)


def require_behaviour(
    folder: Path, renderer: Renderer, training: Training, trust_remote_code: bool, model: Any = None
) -> None:
    """Without a `model`, a small random one generates under the folder's config."""
    tokenizer = ModelSource(str(folder), None, trust_remote_code).load(AutoTokenizer)
    _require_trained_tokens(tokenizer, renderer, training.prompting)
    if model is None:
        model = _stand_in(len(tokenizer))
        model.generation_config = GenerationConfig.from_pretrained(folder)
    prompt = renderer.prompt([QUESTION])
    endings = [[token] for token in sorted(renderer.end_tokens)]
    endings += [tokenizer.encode(text, add_special_tokens=False) for text in training.stop_sequences]
    for ending in endings:
        if not _stops_at(model, tokenizer, prompt, ending):
            raise InputError(f"it does not stop at {renderer.as_seen(ending)!r}, where a turn ended in training")


def _require_trained_tokens(tokenizer: Any, renderer: Renderer, prompting: Prompting) -> None:
    for messages, tools in _conversations(prompting):
        try:
            trained = renderer.prompt(with_system(messages, prompting.system), tools)
        except TemplateRefusedError:  # Training had no such conversation.
            continue
        given = tokenizer.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True)["input_ids"]
        if given != trained:
            raise InputError(_why_different(given, trained, renderer))


def _conversations(prompting: Prompting) -> Iterator[tuple[list[Message], list[Tool]]]:
    yield [QUESTION], []
    yield [_SYSTEM, QUESTION], []
    yield [QUESTION, {**_ANSWER, "reasoning_content": "Surely."}, QUESTION], []
    yield [QUESTION, PROBE_CALL, _RESULT], [prompting.in_trained_order(PROBE_TOOL)]
    yield [QUESTION], prompting.tools


def _why_different(given: list[int], trained: list[int], renderer: Renderer) -> str:
    if renderer.as_seen(given) == renderer.as_seen(trained):
        return (
            "its tokenizer splits a prompt otherwise than training did, as where the system prompt or a tool spells "
            "a control token; --no-check exports it as it is"
        )
    pairs = enumerate(zip(given, trained, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(given), len(trained)))
    ours = renderer.as_seen(trained[at : at + 20])
    return f"its chat template writes {renderer.as_seen(given[at : at + 20])!r} where training had {ours!r}"


def _stops_at(model: Any, tokenizer: Any, prompt: list[int], ending: list[int]) -> bool:
    """The ending is forced, since a sound model may take any number of tokens to reach its own."""
    inputs = torch.tensor([prompt])
    forced = [*ending, ending[-1]]
    output = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=len(forced),
        prefix_allowed_tokens_fn=lambda _, tokens: [forced[len(tokens) - len(prompt)]],
        tokenizer=tokenizer,
    )
    return output.shape[1] <= len(prompt) + len(ending)


def _stand_in(vocabulary: int) -> Any:
    sizes: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes))
