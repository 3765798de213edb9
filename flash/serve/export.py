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
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.dynamic_module_utils import get_relative_imports

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.client.model_files import loaded_names
from flash.core.errors import FlashError, InputError
from flash.core.probe import PROBE_CHAT, PROBE_FILE, LogprobProbe, distance, probe_tokens, scored_count
from flash.core.wire import ADAPTER_FILES
from flash.engine.model.looped import LoopedModel
from flash.engine.model.policy import Policy
from flash.serve.adapters import has_only_flat_names, keep_own_names, layer_sizes, require_fit, skeleton
from flash.serve.export_check import Training, require_behaviour


def check(source: ModelSource, adapter: Path, training: Training | None = None) -> dict[str, Any]:
    """It needs none of the base's weights. With `training`, the files beside the adapter are checked too."""
    try:
        model = skeleton(source)
        renderer = training.renderer(source) if training else None
    except InputError as error:  # The adapter is none the worse for that.
        return {"unchecked": str(error)}
    require_fit(adapter, layer_sizes(model), model.config)
    if has_only_flat_names(adapter, model.config):
        model = skeleton(source, AutoModelForCausalLM)
    with warnings.catch_warnings(action="ignore"):
        PeftModel.from_pretrained(model, adapter, low_cpu_mem_usage=True, torch_device="cpu")
    if training and renderer:
        require_behaviour(adapter, renderer, training, source.trust_remote_code)
    return {}


def merge(
    source: ModelSource, adapter: Path, to: Path, dtype: str | None, training: Training | None = None
) -> dict[str, Any]:
    """The merged model gets the tokenizer and the generation config that lie beside the adapter."""
    precision = getattr(torch, dtype) if dtype else source.load(AutoConfig).dtype or torch.float32
    renderer = Renderer.load(source)
    policy = Policy.load(source, "cpu", precision)
    keep_own_names(adapter, policy.model.config)
    require_fit(adapter, layer_sizes(policy.model), policy.model.config)
    saved = LogprobProbe.model_validate_json(file.read_bytes()) if (file := adapter / PROBE_FILE).exists() else None
    tokens = saved.tokens if saved else probe_tokens(renderer.samples(PROBE_CHAT)[-1].tokens, renderer.positions)
    base = _score(policy.model, tokens)
    adapted = PeftModel.from_pretrained(policy.model, adapter, torch_device="cpu").eval()
    unmerged = LogprobProbe(
        tokens=tokens, adapted=_score(policy.model, tokens), base=base, rounded=precision.itemsize < 4
    )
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
        advice = ". 16 bits may have rounded the adapter away; try --dtype float32" if merged.rounded else ""
        raise InputError(f"the merged model is not the adapted one: {fault}{advice}")
    if training:
        require_behaviour(to, training.renderer(source), training, source.trust_remote_code, loaded.model)
    return {"gap": distance(unmerged.adapted, merged.adapted), "shift": unmerged.shift}


def _restore_makers_files(source: ModelSource, to: Path) -> None:
    """Flash runs a looped model with classes of its own. Other programs need its makers' config and code."""
    config_file = to / "config.json"
    dtype = json.loads(config_file.read_bytes())["dtype"]
    source.copy_file(config_file.name, to)
    config = json.loads(config_file.read_bytes()) | {"dtype": dtype, "torch_dtype": dtype}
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


def main(file: Path) -> None:
    job = json.loads(file.read_bytes())
    source = ModelSource(**job["source"])
    adapter = Path(job["adapter"])
    training = Training.model_validate(job["training"]) if job["training"] else None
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
