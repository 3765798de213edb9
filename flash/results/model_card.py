"""An export's model card: its base, use, verdict and spec. It quotes no row, prompt, parameter or folder."""

import json
import re
import shlex
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import urlsplit

from flash.core.adapter_config import HEAD, VLLM_HEAD_FAMILIES
from flash.core.gguf import MODELFILE, gguf_name
from flash.core.gguf_check import GgufCheck
from flash.core.nf4 import NF4_SETTINGS
from flash.core.profile import Quantization
from flash.core.prompting import TEMPLATE_FILE, Prompting
from flash.core.verdict import Verdict
from flash.core.wire import Checkpoint, Run
from flash.results.run_verdicts import every_caveat, verdict_on

CARD_FILE = "README.md"
# By this line an export knows a card from a README of the user's own.
CARD_MARK = "<!-- Written by `flash models export`. -->"
TOOLS_NEEDED = "It was trained with tools, and answers well only where their schemas are given as `tools`."
_PATHS = ("model", "id", "dataset", "eval_dataset", "teacher_model", "init_from_adapter")
# Of the spec, the card shows numbers and these. A key that is added to the spec stays out until it is named here.
_SHOWN = (
    *_PATHS,
    *("revision", "algorithm", "reward", "teacher_revision", "lora_targets", "lr_schedule"),
    *("credit_assignment", "loop_weighting", "precision", "quantization", "stop_sequences", "save_at_steps", "derived"),
)
# For each form of a base: what it was to the run, and the argument with which transformers loads it so.
_NF4 = ", ".join(f"{key}={value!r}" for key, value in NF4_SETTINGS.items())
_QUANTIZED = {
    "4bit": ("in 4 bits (NF4)", f"BitsAndBytesConfig({_NF4})"),
    "fp8": ("dequantized from FP8", "FineGrainedFP8Config(dequantize=True)"),
    "mxfp4": ("dequantized from MXFP4", "Mxfp4Config(dequantize=True)"),
}
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128)


def loading_code(
    folder: str,
    weights: Path,
    merged: bool,
    has_template: bool,
    names_base: bool = True,
    quantization: Quantization = "none",
) -> list[str]:
    """`weights` are the adapter's. With a model's text decoder alone, PEFT would find no place for nested ones."""
    is_nested = b".language_model." in _first_names(weights)
    whole = f"transformers.AutoModelFor{'ImageTextToText' if is_nested else 'CausalLM'}.from_pretrained"
    if merged:
        lines = [f"model = {whole}({folder})"]
    elif quantization in _QUANTIZED:
        lines = [
            f"quantization = transformers.{_QUANTIZED[quantization][1]}",
            f"base = {whole}(BASE, dtype='bfloat16', quantization_config=quantization)",
            f"model = peft.PeftModel.from_pretrained(base, {folder})",
        ]
    elif is_nested or not names_base:
        lines = [f"model = peft.PeftModel.from_pretrained({whole}(BASE), {folder})"]
    else:
        lines = [f"model = peft.AutoPeftModelForCausalLM.from_pretrained({folder})"]
    if has_template and not merged:  # PEFT keeps the base's.
        lines.append(f"model.generation_config = transformers.GenerationConfig.from_pretrained({folder})")
    return [*lines, f"tokenizer = transformers.AutoTokenizer.from_pretrained({folder if has_template else 'BASE'})"]


def _first_names(weights: Path) -> bytes:
    """A safetensors file begins with its tensors' names, in their alphabetical order."""
    with weights.open("rb") as file:
        return file.read(2**12)


def vllm_command(run: Run, checkpoint: Checkpoint, prompting: Prompting, merged: bool, is_fp32: bool) -> list[str]:
    """With PATH for the export's folder, and BASE for a base that is a folder."""
    if merged:
        command = ["vllm", "serve", "PATH"]
        command += ["--dtype", "float32"] if is_fp32 else []  # vLLM would round it to 16 bits.
    else:
        rank = run.spec.get("train", {}).get("lora_rank", _VLLM_LORA_RANKS[-1])
        command = ["vllm", "serve", "BASE" if PurePath(run.model).is_absolute() else run.model]
        command += ["--revision", checkpoint.revision] if checkpoint.revision else []
        command += ["--quantization", "bitsandbytes"] if checkpoint.quantization == "4bit" else []
        command += ["--enable-lora", "--lora-modules", "trained=PATH"]
        command += ["--max-lora-rank", str(next(most for most in _VLLM_LORA_RANKS if most >= rank))]
        command += ["--chat-template", f"PATH/{TEMPLATE_FILE}", "--generation-config", "PATH"]
    # vLLM does not read `do_sample`, and transformers refuses a config with a temperature of 0.
    command += ["--override-generation-config", '{"temperature": 0}']
    if prompting.tool_parser == "mistral":  # vLLM would take Mistral's own tokenizer, which reads no chat template.
        command += ["--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "hf"]
    if prompting.tool_parser:
        command += ["--enable-auto-tool-choice", "--tool-call-parser", prompting.tool_parser]
    if prompting.reasoning_parser:
        command += ["--reasoning-parser", prompting.reasoning_parser]
    return command + (["--trust-remote-code"] if run.spec.get("trust_remote_code") else [])


def gguf_commands(gguf_type: str, folder: PurePath) -> list[str]:
    """Each decodes greedily, as the verdict did."""
    return [
        shlex.join(["llama-server", "--model", str(folder / gguf_name(gguf_type)), "--jinja", "--temp", "0"]),
        shlex.join(["ollama", "create", "trained", "--file", str(folder / MODELFILE)]) + " && ollama run trained",
    ]


def raw_text_in_gguf(start: list[int]) -> str:
    """llama.cpp adds no start token that the tokenizer does not, and takes tokens and text in one prompt."""
    prompt = json.dumps([*start, "TEXT"])
    return (
        f'It was trained on raw text: post `{{"prompt": {prompt}}}` to llama-server\'s `/completion`, which begins '
        "TEXT as training did. Chats, as with `ollama run`, get a chat template that this run did not train."
    )


def model_card(
    run: Run,
    checkpoint: Checkpoint,
    weights: Path,
    merged: bool,
    prompting: Prompting | None = None,
    gguf: str | None = None,
    gguf_check: GgufCheck | None = None,
    omits_system_prompt: bool = False,
    is_fp32: bool = False,
) -> str:
    """`prompting` is None for an export without a chat template of its own. `is_fp32` is for a merged one."""
    head: dict[str, Any] = {"library_name": "transformers" if merged else "peft", "pipeline_tag": "text-generation"}
    if not PurePath(run.model).is_absolute():
        head |= {"base_model": run.model, "base_model_relation": "finetune" if merged else "adapter"}
    head["tags"] = ["lora", run.algorithm]
    if gguf:
        head["library_name"] = "gguf"
    base = _code(_short(run.model)) + (f" at revision {_code(checkpoint.revision)}" if checkpoint.revision else "")
    what = f"{base} with a LoRA adapter merged into it" if merged else f"A LoRA adapter for {base}"
    steps = f"step {checkpoint.step} of {run.steps}" if run.steps else f"step {checkpoint.step}"
    thinking = bool(run.spec.get("thinking"))
    caveats = prompt_caveats(run, omits_system_prompt)
    if gguf:
        use = _gguf_use(run, gguf, prompting)
    else:
        use = _use(run, checkpoint, weights, merged, prompting, is_as_trained=not caveats, is_fp32=is_fp32)
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in head.items()), "---"]),
        CARD_MARK,
        f"# {checkpoint.id}",
        f"{what}, trained with {run.algorithm.upper()} by Flash. This is {steps}.",
        f"It was trained with `enable_thinking={thinking}`.",
        "## Use",
        *use,
        "## Verdict",
        *(f"**Note:** {caveat}." for caveat in caveats),
        *([_conversion(gguf, gguf_check)] if gguf else []),
        _verdict(run, checkpoint),
        "## Spec",
        _block(json.dumps(_public(run.spec), indent=2, ensure_ascii=False), "json"),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def prompt_caveats(run: Run, omits_system_prompt: bool) -> list[str]:
    """How an export is prompted otherwise than training and the verdict were."""
    if omits_system_prompt:
        return [
            "it was trained and judged with a system prompt that this export leaves out, "
            "so the verdict holds only for requests that bring that prompt"
        ]
    if any(alert.code == "masked_prompt" for alert in run.warnings):
        return [
            "a secret in its system prompt or tools is masked here, unlike in training, so the verdict may not hold"
        ]
    return []


def _use(
    run: Run,
    checkpoint: Checkpoint,
    weights: Path,
    merged: bool,
    prompting: Prompting | None,
    is_as_trained: bool,
    is_fp32: bool,
) -> list[str]:
    is_local = PurePath(run.model).is_absolute()  # An upload then does not name the base.
    form = checkpoint.quantization
    tools = "tools=tools, " if prompting and prompting.tools else ""
    inputs = f'tokenizer.apply_chat_template(messages, {tools}add_generation_prompt=True, return_tensors="pt")'
    start = prompting.start_tokens if prompting else []
    if start:
        inputs = f'tokenizer(tokenizer.decode({start}) + text, add_special_tokens=False, return_tensors="pt")'
    code = [
        "import transformers" if merged else "import peft, transformers",
        *loading_code("PATH", weights, merged, prompting is not None, names_base=not is_local, quantization=form),
        f"inputs = {inputs}",
        "output = model.generate(**inputs, max_new_tokens=512, tokenizer=tokenizer)",
    ]
    base = ", and BASE is the base model" if any("BASE" in line for line in code) else ""
    parts = [f"PATH is a folder with these files{base}.", _block("\n".join(code), "python")]
    if form in _QUANTIZED:
        then = "It is merged into those values" if merged else "On the base in any other form, its answers may differ"
        parts.append(f"It was trained and judged on its base {_QUANTIZED[form][0]}. {then}.")
    if prompting is None:
        return [*parts, "It has no chat template of its own, and the base's may prompt it otherwise than training did."]
    parts.append(_block(shlex.join(vllm_command(run, checkpoint, prompting, merged, is_fp32)), "sh"))
    notes = [] if merged else ["Ask vLLM for the model `trained`."]
    if not merged and f".{HEAD}.".encode() in _first_names(weights):
        families = ", ".join(VLLM_HEAD_FAMILIES)
        notes.append(f"It adapts `{HEAD}`, which vLLM loads only for {families}; for others, export with `--merge`.")
        notes.append("Do not merge it with PEFT where the head is tied: that would change the embedding too.")
    if start:
        notes.append(f"It was trained on raw text that began with the tokens {start}: prompt it at `/v1/completions`.")
    elif is_as_trained:
        notes.append("The chat template writes messages and `tools` as training did.")
    if prompting.tool_parser == "openai":
        notes.append("vLLM prompts gpt-oss without it, so each request must bring any system prompt.")
    if run.spec.get("thinking") and not prompting.reasoning_parser:
        notes.append("vLLM has no parser for its reasoning here, and returns that in the answer's text.")
    if prompting.tools:
        notes.append(TOOLS_NEEDED)
    if prompting.system:
        notes.append("It holds the system prompt of training, and uses it where a conversation has none.")
    train = run.spec.get("train", {})
    if train.get("stop_sequences"):
        notes.append("vLLM needs the spec's `stop_sequences` as `stop`, with `include_stop_str_in_output`.")
    if train.get("structured_outputs"):
        notes.append("Its answers were held to a schema, which each request must bring.")
    return [*parts, " ".join(notes)]


def _gguf_use(run: Run, gguf_type: str, prompting: Prompting | None) -> list[str]:
    notes = []
    if prompting and prompting.start_tokens:
        notes.append(raw_text_in_gguf(prompting.start_tokens))
    if prompting and prompting.tools:
        notes.append(TOOLS_NEEDED)
    if prompting and prompting.system:
        notes.append("Both templates hold the system prompt of training, and use it where a conversation has none.")
    train = run.spec.get("train", {})
    if train.get("stop_sequences"):
        notes.append("llama-server needs the spec's `stop_sequences` as `stop`.")
    if train.get("structured_outputs"):
        notes.append("Its answers were held to a schema, which each request must bring.")
    return [_block("\n".join(gguf_commands(gguf_type, PurePath())), "sh"), " ".join(notes)]


def _conversion(gguf_type: str, check: GgufCheck | None) -> str:
    measured = f"The verdict was measured before the weights were converted to {gguf_type}."
    if not (check and check.answers):
        return f"{measured} This file's answers were not compared with the verdict's."
    found = f"{measured} In llama.cpp, {check.same_answers} of {check.answers} answers were the verdict's."
    if check.answers_differ:
        return f"{found} **That fails the check, so the scores below may not hold for this file.**"
    return found


def _verdict(run: Run, checkpoint: Checkpoint) -> str:
    if run.verdict is None:
        return "The run has no verdict on held-out cases."
    own = verdict_on(run, checkpoint)
    if own is None:
        whose = "before training and after its last step, not this one"
    else:
        whose = "before and after training" if checkpoint.final else "before training and at this step"
    verdict = own or run.verdict
    parts = [f"The same held-out cases, {whose}:", _table(verdict)]
    caveats = [f"- {_code(caveat)}" for caveat in every_caveat(verdict)]  # As code, since users name the suites.
    if caveats:
        parts += ["Caveats:", "\n".join(caveats)]
    return "\n\n".join(parts)


def _table(verdict: Verdict) -> str:
    lines = ["| metric | cases | before | after | gain | its 95% interval | result |", "|---" * 7 + "|"]
    for one in (verdict, *verdict.suites):
        metric = _code(one.metric).replace("|", "\\|")
        figures = f"{one.before:.4g} | {one.after:.4g} | {one.gain:+.4g} | {one.low:+.4g} to {one.high:+.4g}"
        lines.append(f"| {metric} | {one.cases:,} | {figures} | {one.label} |")
    return "\n".join(lines)


def _public(table: dict[str, Any]) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for key, value in table.items():
        if key in ("environment", "train"):
            shown[key] = _public(value)
        elif key in _SHOWN or isinstance(value, int | float):
            shown[key] = _short(value) if key in _PATHS else value
    return shown


def _short(name: str) -> str:
    """A path or an address is cut to its last part. A name on the Hub is kept."""
    if "://" in name and not name.startswith("hf://"):
        return PurePath(urlsplit(name).path).name
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _code(text: str) -> str:
    ticks = _ticks(text, 1)
    line = " ".join(text.split())
    return f"{ticks} {line} {ticks}" if "`" in text else f"`{line}`"


def _block(text: str, language: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
