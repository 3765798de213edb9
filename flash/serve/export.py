"""`python -m flash.serve.export JOB`: loads an adapter, and merges it if asked. The command itself has no torch.

JOB is a file of JSON, which is replaced by the outcome.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from flash.chat.renderer import Renderer
from flash.chat.source import ModelSource
from flash.core.errors import FlashError, InputError
from flash.core.probe import PROBE_CHAT, PROBE_FILE, Probe, distance, probe_tokens, scored_count
from flash.engine.policy import Policy
from flash.serve.adapters import has_only_flat_names, keep_own_names, layer_sizes, require_fit, skeleton

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def check(source: ModelSource, adapter: Path) -> dict[str, Any]:
    try:
        model = skeleton(source)
    except InputError as error:  # The adapter is none the worse for that.
        return {"unchecked": str(error)}
    require_fit(adapter, layer_sizes(model), model.config)
    if has_only_flat_names(adapter, model.config):
        model = skeleton(source, AutoModelForCausalLM)
    with warnings.catch_warnings(action="ignore"):
        PeftModel.from_pretrained(model, adapter, low_cpu_mem_usage=True, torch_device="cpu")
    return {}


def merge(source: ModelSource, adapter: Path, to: Path, dtype: str | None) -> dict[str, Any]:
    precision = getattr(torch, dtype) if dtype else source.load(AutoConfig).dtype or torch.float32
    renderer, policy = Renderer.load(source), Policy.load(source, "cpu", precision)
    keep_own_names(adapter, policy.model.config)
    require_fit(adapter, layer_sizes(policy.model), policy.model.config)
    saved = Probe.model_validate_json(file.read_bytes()) if (file := adapter / PROBE_FILE).exists() else None
    tokens = saved.tokens if saved else probe_tokens(renderer.samples(PROBE_CHAT)[-1].tokens, renderer.positions)
    base = _score(policy.model, tokens)
    adapted = PeftModel.from_pretrained(policy.model, adapter, torch_device="cpu").eval()
    unmerged = Probe(tokens=tokens, adapted=_score(policy.model, tokens), base=base, rounded=precision.itemsize < 4)
    if saved and (fault := saved.fault(unmerged)):
        raise InputError(f"`{source.name}` with this adapter is not the model that was trained: {fault}")
    adapted.merge_and_unload(safe_merge=True).save_pretrained(to)
    renderer.tokenizer.save_pretrained(to)
    for name in _PROCESSOR_FILES:
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        if found := cached_file(source.name, name, revision=source.revision, **lenient):
            shutil.copyfile(found, to / name)
    del adapted, policy
    loaded = Policy.load(ModelSource(str(to), None, source.trust_remote_code), "cpu", precision)
    merged = unmerged.model_copy(update={"adapted": _score(loaded.model, tokens)})
    if fault := unmerged.fault(merged):
        advice = ". 16 bits may have rounded the adapter away; try --dtype float32" if merged.rounded else ""
        raise InputError(f"the merged model is not the adapted one: {fault}{advice}")
    return {"gap": distance(unmerged.adapted, merged.adapted), "shift": unmerged.shift}


@torch.no_grad()
def _score(model: Any, tokens: list[int]) -> list[float]:
    count, ids = scored_count(tokens), torch.tensor(tokens)
    logits = model(ids[None, :-1]).logits[0, -count:]
    return logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0].tolist()


def main(file: Path) -> None:
    job = json.loads(file.read_bytes())
    source, adapter = ModelSource(**job["source"]), Path(job["adapter"])
    try:
        outcome = merge(source, adapter, Path(job["to"]), job["dtype"]) if job["to"] else check(source, adapter)
    except (FlashError, OSError) as error:
        outcome = {"error": str(error)}
    file.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
