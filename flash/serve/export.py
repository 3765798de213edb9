"""`python -m flash.serve.export JOB`: checks an export, and merges it if asked. The command itself has no torch.

JOB is a file of JSON, which is replaced by the outcome.
"""

import json
import shutil
import sys
import warnings
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from pydantic import BaseModel
from transformers import AutoConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.dynamic_module_utils import get_relative_imports

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.templates.chat_template import TemplateRefusedError
from flash.chat.templates.traits import PROBE_CALL, PROBE_RESULT, PROBE_TOOL, QUESTION
from flash.client.model_files import loaded_names
from flash.core.adapter_config import adapts_head
from flash.core.errors import FlashError, InputError
from flash.core.messages import Message, Tool
from flash.core.probe import PROBE_CHAT, PROBE_FILE, LogprobProbe, distance, probe_tokens, scored_count
from flash.core.prompting import Prompting
from flash.core.wire import ADAPTER_FILES
from flash.data.formats.messages import with_system
from flash.engine.model.head import untie
from flash.engine.model.looped import LoopedModel
from flash.engine.model.meta import meta_model
from flash.engine.model.policy import Policy
from flash.engine.model.quantization import dequantize
from flash.serve.adapters import layer_sizes, normalize_keys, read_json, require_fit

_SYSTEM = {"role": "system", "content": "Be brief."}
_ANSWER = {"role": "assistant", "content": "Yes."}
_TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


class TrainedBehaviour(BaseModel):
    """How a run prompted its model, and where its turns ended."""

    prompting: Prompting
    thinking: bool
    today: date
    stop_sequences: list[str]

    def renderer(self, source: ModelSource) -> Renderer:
        return Renderer.load(source, self.today, self.thinking)


def check(source: ModelSource, adapter: Path, training: TrainedBehaviour | None = None) -> dict[str, Any]:
    """Loads the adapter with PEFT, without the base's weights. With `training`, checks the files beside it too."""
    try:
        model = meta_model(source)
        renderer = training.renderer(source) if training else None
    except InputError as error:  # The adapter is none the worse for that.
        return {"unchecked": str(error)}
    require_fit(adapter, layer_sizes(model), model.config)
    with warnings.catch_warnings(action="ignore"):
        PeftModel.from_pretrained(model, adapter, low_cpu_mem_usage=True, torch_device="cpu")
    if training and renderer:
        _require_behaviour(adapter, renderer, training, source.trust_remote_code)
    return {}


def merge(
    source: ModelSource, adapter: Path, to: Path, dtype: str | None, training: TrainedBehaviour | None = None
) -> dict[str, Any]:
    """Merges the adapter into the base, with the tokenizer and generation config beside it, and checks the result."""
    saved = read_json(LogprobProbe, adapter / PROBE_FILE)
    precision = getattr(torch, dtype) if dtype else _judged_precision(source, saved)
    renderer = Renderer.load(source)
    policy = Policy.load(source, "cpu", precision)
    if policy.quantization == "4bit":  # The adapter was trained and judged on these values, not on the original ones.
        dequantize(policy.model)
    normalize_keys(adapter, policy.model.config)
    require_fit(adapter, layer_sizes(policy.model), policy.model.config)
    tokens = saved.tokens if saved else probe_tokens(renderer.samples(PROBE_CHAT)[-1].tokens, renderer.positions)
    base = _score(policy.model, tokens)
    if adapts_head(json.loads((adapter / ADAPTER_FILES[0]).read_bytes())):
        untie(policy.model)
    adapted = PeftModel.from_pretrained(policy.model, adapter, torch_device="cpu").eval()
    rounded = precision.itemsize < 4
    unmerged = LogprobProbe(tokens=tokens, adapted=_score(policy.model, tokens), base=base, rounded=rounded)
    if saved and (fault := saved.fault(unmerged)):
        raise InputError(f"`{source.name}` with this adapter is not the model that was trained: {fault}")
    whole = adapted.merge_and_unload(safe_merge=True)
    # transformers loads sampling settings that it refuses to save, such as a temperature without `do_sample`.
    whole.generation_config = GenerationConfig()
    whole.save_pretrained(to)
    if isinstance(whole, LoopedModel):
        _restore_makers_files(source, to)
    for name in loaded_names(file.name for file in adapter.iterdir()):
        if name not in ADAPTER_FILES:
            shutil.copyfile(adapter / name, to / name)
    del adapted, policy, whole
    loaded = Policy.load(ModelSource(str(to), None, source.trust_remote_code), "cpu", precision)
    merged = unmerged.model_copy(update={"adapted": _score(loaded.model, tokens)})
    if fault := unmerged.fault(merged):
        advice = ". 16 bits may have rounded the adapter away; try --dtype float32" if rounded else ""
        raise InputError(f"the merged model is not the adapted one: {fault}{advice}")
    if training:
        _require_behaviour(to, training.renderer(source), training, source.trust_remote_code, loaded.model)
    return {"gap": distance(unmerged.adapted, merged.adapted), "shift": unmerged.shift, "is_fp32": not rounded}


def _judged_precision(source: ModelSource, saved: LogprobProbe | None) -> torch.dtype:
    """In 16 bits, a model that was judged in fp32 would lose a part of its update, and score below its verdict."""
    if saved and not saved.rounded:
        return torch.float32
    return source.load(AutoConfig).dtype or torch.float32


def _restore_makers_files(source: ModelSource, to: Path) -> None:
    """Flash runs a looped model with classes of its own. Other programs need its makers' config and code."""
    config_file = to / "config.json"
    merged = json.loads(config_file.read_bytes())
    source.copy_file(config_file.name, to)
    config = json.loads(config_file.read_bytes()) | {"dtype": merged["dtype"], "torch_dtype": merged["dtype"]}
    if merged.get("tie_word_embeddings") is False:  # An adapter on the head has untied it.
        config["tie_word_embeddings"] = False
    config_file.write_text(json.dumps(config, indent=2))
    wanted = [name.rpartition(".")[0] for name in config.get("auto_map", {}).values() if isinstance(name, str)]
    while wanted:
        module = wanted.pop()
        file = to / f"{module}.py"
        if module.isidentifier() and not file.exists() and source.copy_file(file.name, to):
            wanted += get_relative_imports(file)


@torch.no_grad()
def _score(model: Any, tokens: list[int]) -> list[float]:
    count = scored_count(tokens)
    ids = torch.tensor(tokens)
    logits = model(ids[None, :-1]).logits[0, -count:]
    return logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0].tolist()


def _require_behaviour(
    folder: Path, renderer: Renderer, training: TrainedBehaviour, trust_remote_code: bool, model: Any = None
) -> None:
    """Plain transformers, given only the folder, must prompt and stop as training did. A tiny model may stand in."""
    tokenizer = ModelSource(str(folder), None, trust_remote_code).load_tokenizer()
    _require_trained_tokens(tokenizer, renderer, training.prompting)
    if model is None:
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **_TINY))
        model.generation_config = GenerationConfig.from_pretrained(folder)
    prompt = renderer.prompt([QUESTION])
    endings = [[token] for token in sorted(renderer.end_tokens)]
    endings += [tokenizer.encode(text, add_special_tokens=False) for text in training.stop_sequences]
    for ending in endings:
        if not _stops_at(model, tokenizer, prompt, ending):
            raise InputError(f"it does not stop at {renderer.as_seen(ending)!r}, where a turn ended in training")


def _require_trained_tokens(tokenizer: Any, renderer: Renderer, prompting: Prompting) -> None:
    for messages, tools in probe_conversations(prompting):
        try:
            trained = renderer.prompt(with_system(messages, prompting.system), tools)
        except TemplateRefusedError:  # Training had no such conversation.
            continue
        given = tokenizer.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True)["input_ids"]
        if given != trained:
            raise InputError(_why_different(given, trained, renderer))


def probe_conversations(prompting: Prompting) -> Iterator[tuple[list[Message], list[Tool]]]:
    """Messages and tools that take a chat template down each of its paths."""
    yield [QUESTION], []
    yield [_SYSTEM, QUESTION], []
    yield [QUESTION, {**_ANSWER, "reasoning_content": "Surely."}, QUESTION], []
    yield [QUESTION, PROBE_CALL, PROBE_RESULT], [prompting.in_trained_order(PROBE_TOOL)]
    yield [QUESTION], prompting.tools


def _why_different(given: list[int], trained: list[int], renderer: Renderer) -> str:
    if renderer.as_seen(given) == renderer.as_seen(trained):
        return (
            "its tokenizer splits a prompt otherwise than training did, as where the system prompt or a tool spells "
            "a control token; --no-check exports it as it is"
        )
    return first_difference(given, trained, renderer)


def first_difference(given: list[int], trained: list[int], renderer: Renderer) -> str:
    """Quotes both prompts from where they part."""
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


def main(file: Path) -> None:
    """Runs the job that `file` holds."""
    job = json.loads(file.read_bytes())
    source = ModelSource(**job["source"])
    adapter = Path(job["adapter"])
    training = TrainedBehaviour.model_validate(job["training"]) if job["training"] else None
    try:
        if job["to"]:
            outcome = merge(source, adapter, Path(job["to"]), job["dtype"], training)
        else:
            outcome = check(source, adapter, training)
    except (FlashError, OSError) as error:
        outcome = {"error": str(error)}
    file.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
