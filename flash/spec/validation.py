"""Turns a user's tables into a RunSpec, or names every key that is wrong."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from flash.core.errors import InputError, did_you_mean, first_line
from flash.core.ids import CheckpointRef, is_run_id
from flash.core.machines import CLOUDS, PROVIDERS
from flash.spec.algorithms import ALGORITHMS, TEACHER_API_KEYS, readers_of
from flash.spec.schema import (
    ADAPTER_KEYS,
    DERIVED_KEYS,
    MOST_LEARNING_RATE,
    EnvironmentSpec,
    GpuSpec,
    JudgeSpec,
    RunSpec,
    TrainSpec,
    WandbSpec,
)

Problem = tuple[str, str]
# Each takes a search for the nearest key, and a server checks specs from anyone.
MOST_PROBLEMS = 100

_JUDGE = "environment.judge"
_KEYS = {
    "": list(RunSpec.model_fields),
    "environment": list(EnvironmentSpec.model_fields),
    "train": list(TrainSpec.model_fields),
    "gpu": list(GpuSpec.model_fields),
    "wandb": list(WandbSpec.model_fields),
}
# Names that people bring from other trainers, too far from ours for a spelling match.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "r": "lora_rank",
    "rank": "lora_rank",
    "alpha": "lora_alpha",
    "env": "environment",
    "dataset_text_field": "text",
    "num_generations": "group_size",
    "num_train_epochs": "epochs",
    "target_modules": "lora_targets",
    "max_length": "max_context_tokens",
    "max_completion_length": "max_completion_tokens",
    "lr_scheduler_type": "lr_schedule",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
    "load_in_4bit": "quantization",
    "max_staleness": "max_off_policy_steps",
    "max_steps_off_policy": "max_off_policy_steps",
}
# Keys that do for one algorithm what the other does for another.
_TWINS = {
    "batch_size": "prompts_per_step",
    "prompts_per_step": "batch_size",
    "beta": "kl_penalty_coef",
    "kl_penalty_coef": "beta",
}
# With these values a key asks for nothing, so any algorithm may have it.
_OFF = {
    "stop_sequences": [],
    "thinking_length_penalty_coef": 0,
    "structured_outputs": False,
    "loop_weighting": "final",
    "max_off_policy_steps": 0,
    "dynamic_sampling": False,
}
_HOSTED_TEACHERS = ("glm-", "kimi-", "deepseek-", "qwen3.5-397b", "qwen3-vl-", "qwen3.8-")
# The platform's own keys, and variables that change how a process runs.
_RESERVED_VARIABLES = (
    *("FLASH_*", "FREESOLO_*", "HF_TOKEN", "HF_HOME", "HF_ENDPOINT", "HF_HUB_*", "HUGGING_FACE_HUB_TOKEN"),
    *("WANDB_API_KEY", *(f"{cloud.upper()}_API_KEY" for cloud in CLOUDS), "PARASAIL_API_KEY"),
    *("PATH", "HOME", "TMPDIR", "PYTHON*", "PIP_*", "LD_*", "DYLD_*", "CUDA_*"),
)
# `git@` in an SSH address names an account, and is no secret.
_URL_CREDENTIALS = re.compile(r"(?<!ssh)://[^/\s]*@|://[^/\s:]*:[^/\s]*@|[?&][\w-]*(token|key|password|secret)=", re.I)
# A mistake under these keys may well be a password, so errors do not quote it.
_UNQUOTED_KEYS = {
    **dict.fromkeys(("environment.secrets", "environment.pip"), "should be a list of strings, none of them empty"),
    **dict.fromkeys(("train.teacher_url", "train.teacher_api_key_env"), "should be a string that is not empty"),
    **dict.fromkeys((f"{_JUDGE}.url", f"{_JUDGE}.api_key_env"), "should be a string that is not empty"),
    _JUDGE: "should be a table, with `url`, `model` and `rubric`",
}


def parse_spec(tables: dict[str, Any], origin: Callable[[str], str] = lambda key: "spec") -> RunSpec:
    """Validate `tables`. `origin` says where a dotted key was written, for the error."""
    spec = stored_spec(tables, origin)
    rate = spec.train.learning_rate
    if rate > MOST_LEARNING_RATE:
        key = "train.learning_rate"
        advice = "rates that work lie between 1e-6 and 5e-3, and without the key Flash chooses one"
        raise InputError(f"{origin(key)}: {key}: {rate:g} would ruin the model in one step; {advice}")
    return spec


def stored_spec(tables: dict[str, Any], origin: Callable[[str], str] = lambda key: "spec") -> RunSpec:
    """That of a run which was accepted. It keeps its values, also those that a new run would be refused for."""
    tables = copy.deepcopy(tables)
    _drop_what_is_off(tables)
    if isinstance(tables.get("algorithm"), str):  # People write "SFT".
        tables["algorithm"] = tables["algorithm"].lower()
    problems: list[Problem] = []
    try:
        given = RunSpec.model_validate(tables)
    except ValidationError as error:
        problems += [_explain(details) for details in error.errors()[:MOST_PROBLEMS]]
    else:
        spec = _with_defaults(given)
        problems += [
            *_ignored_keys(given),
            *_environment_problems(spec),
            *_judge_problems(spec),
            *_train_problems(spec),
            *_gpu_problems(spec.gpu),
            *_wandb_problems(spec.wandb or WandbSpec()),
        ]
    if problems:
        raise InputError("\n".join(f"{origin(key)}: {key}: {message}" for key, message in problems))
    return spec


def with_derived_tables(tables: dict[str, Any], values: dict[Any, float]) -> dict[str, Any]:
    """A stored spec with values for its undecided keys. The trainer and the server must arrive at the same one."""
    return stored_spec(stored_spec(tables).with_derived(values).to_tables()).to_tables()


def with_environment(spec: RunSpec, environment_id: str) -> RunSpec:
    """The same spec with another `environment.id`."""
    return spec.model_copy(update={"environment": spec.environment.model_copy(update={"id": environment_id})})


def _drop_what_is_off(tables: dict[str, Any]) -> None:
    train = tables.get("train")
    for key, off in _OFF.items():
        if isinstance(train, dict) and train.get(key) == off:
            del train[key]


def _explain(details: ErrorDetails) -> Problem:
    depth = 3 if details["loc"][:2] == ("environment", "judge") else 2
    parts = [part for part in details["loc"][:depth] if isinstance(part, str)]
    key = ".".join(parts)
    if details["type"] == "extra_forbidden":
        return key, "unknown key" + _nearest_key(".".join(parts[:-1]), parts[-1])
    if details["type"] == "value_error":
        return key, str(details.get("ctx", {})["error"])
    if key == "wandb.project" and details["type"] == "string_pattern_mismatch":
        return key, "should have 1 to 128 characters, and none of / \\ # ? % :"
    if key == "gpu.hosts" and details["type"] == "string_pattern_mismatch":
        return key, 'should list plain names, as ["lab-1", "lab-2"]; a user or a port goes in ~/.ssh/config'
    if key == "train.lora_targets" and details["input"] in ("all-linear", []):
        return key, "leave it unset for all linear layers"
    if details["type"] == "missing":
        return key, "is required"
    if details["type"] in ("too_long", "string_too_long"):
        most = details.get("ctx", {})["max_length"]
        return key, f"is over its limit of {most:,} {'entries' if details['type'] == 'too_long' else 'characters'}"
    if key in _UNQUOTED_KEYS:
        return key, _UNQUOTED_KEYS[key]
    message = "should be a table" if details["type"] == "model_type" else details["msg"].removeprefix("Input ")
    return key, f"{message}, not {json.dumps(details['input'], default=str, ensure_ascii=False)}"


def _nearest_key(table: str, key: str) -> str:
    if table == _JUDGE:
        keys = list(JudgeSpec.model_fields)
        return did_you_mean(key, keys) or f"; the keys here are {', '.join(keys)}"
    if key == "rubric":
        return f"; `rubric` belongs under [{_JUDGE}]"
    key = _OTHER_NAMES.get(key, key)
    home = next((name for name, keys in _KEYS.items() if key in keys), table)
    if home != table:
        return f"; `{key}` belongs " + (f"under [{home}]" if home else "at the top, above the first table")
    everywhere = [f"{name}.{other}".lstrip(".") for name, keys in _KEYS.items() for other in keys]
    return (
        did_you_mean(key, _KEYS[table])
        or did_you_mean(key, everywhere)
        or f"; the keys here are {', '.join(_KEYS[table])}"
    )


def _with_defaults(given: RunSpec) -> RunSpec:
    longer = given.info.thinking_defaults if given.thinking else {}
    train = given.info.defaults | longer | given.train.model_dump(exclude_unset=True)
    train.setdefault("lora_alpha", 2 * given.train.lora_rank)
    completion = train["max_completion_tokens"] if given.has_rollouts else 0
    train.setdefault("max_context_tokens", given.info.prompt_tokens + completion)
    train["max_steps"] = max(given.train.max_steps, 0)
    undecided = set(DERIVED_KEYS) - given.train.model_fields_set
    filled = TrainSpec.model_construct(set(TrainSpec.model_fields) - undecided, **dict(TrainSpec(**train)))
    return given.model_copy(update={"train": filled})


def _ignored_keys(given: RunSpec) -> Iterator[Problem]:
    written = set(given.train.model_fields_set)
    if given.train.credit_assignment == "per_episode":  # It asks for nothing, so any algorithm may say it.
        written.discard("credit_assignment")
    for key in TrainSpec.model_fields:
        algorithms = readers_of(key)
        if key in written and given.algorithm not in algorithms:
            twin = _TWINS.get(key)
            advice = f"use `{twin}`" if twin in given.info.keys else f"it is for {' and '.join(algorithms)}"
            yield f"train.{key}", f"{given.algorithm} ignores this key; {advice}"
    if given.train.init_from_adapter:
        for key in sorted(written.intersection(ADAPTER_KEYS)):
            yield f"train.{key}", "cannot be set with `init_from_adapter`, which keeps the shape of that adapter"


def _environment_problems(spec: RunSpec) -> Iterator[Problem]:
    environment = spec.environment
    if not environment.id and not environment.dataset:
        yield "environment.dataset", "is required, unless `id` names an environment.py"
    if environment.id and spec.info.preferences:
        yield "environment.id", f"{spec.algorithm} reads its rows from `dataset`: an environment.py has no bad answers"
    if environment.id and environment.reward:
        yield "environment.reward", "is ignored with `id`: that environment scores its own answers"
    if environment.encoding and not _is_text_encoding(environment.encoding):
        yield "environment.encoding", f'`{environment.encoding}` is no text encoding; name one such as "cp1251"'
    for key, use in {"params": "reads parameters", "secrets": "reads secrets", "pip": "imports packages"}.items():
        if getattr(environment, key) and not environment.id:
            yield f"environment.{key}", f"is ignored without `id`: only an environment.py {use}"
    for number, name in enumerate(environment.secrets, 1):
        if fault := variable_fault(name, f"entry {number}"):
            yield "environment.secrets", fault
    for number, requirement in enumerate(environment.pip, 1):
        if fault := _requirement_fault(requirement):
            yield "environment.pip", f"entry {number} {fault}"
    if environment.text:
        yield from text_problems(environment, spec.algorithm, spec.thinking)
    elif spec.info.objective == "reward" and not spec.has_reward:
        choices = "exact, contains, number, math or json, a judge, or an environment.py"
        yield "environment.reward", f"{spec.algorithm} needs a reward: {choices}"


def text_problems(environment: EnvironmentSpec, algorithm: str, thinking: bool) -> Iterator[Problem]:
    """The keys that cannot stand beside raw text."""
    if not ALGORITHMS[algorithm].trains_raw_text:
        yield "algorithm", f'{algorithm} needs prompts, and raw text has none; set algorithm = "sft", or give it rows'
        return
    reasons = {
        "id": "an environment.py makes conversations",
        "reward": "there is no answer to check, and the verdict is the held-out loss",
        "input": "all of the text is trained, with no prompt",
        "output": "all of the text is trained, with no prompt",
        "system": "no chat template is applied",
    }
    for key, reason in reasons.items():
        if getattr(environment, key):
            yield f"environment.{key}", f"cannot be set with raw text: {reason}"
    if thinking:
        yield "thinking", f"cannot be set with raw text: {reasons['system']}"


def _judge_problems(spec: RunSpec) -> Iterator[Problem]:
    judge = spec.environment.judge
    is_named = spec.environment.reward == "judge"
    if is_named and not judge:
        yield "environment.reward", f"`judge` needs an [{_JUDGE}] table, with `url`, `model` and `rubric`"
    if not judge:
        return
    if not is_named:
        yield _JUDGE, 'is ignored without reward = "judge"'
    if fault := url_fault(judge.url, "api_key_env", "/chat/completions"):
        yield f"{_JUDGE}.url", fault
    if fault := judge.api_key_env and variable_fault(judge.api_key_env, "this"):
        yield f"{_JUDGE}.api_key_env", fault
    if not judge.rubric.strip():
        yield f"{_JUDGE}.rubric", "is empty; say what a good answer is"
    if judge.output_usd_per_million is not None and judge.input_usd_per_million is None:
        yield f"{_JUDGE}.input_usd_per_million", "is required with an output price: most of the tokens are input"
    if judge.mode == "rank" and spec.info.objective != "reward":
        yield f"{_JUDGE}.mode", f'{spec.algorithm} compares no groups, so there is nothing to rank; use "score"'


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def variable_fault(name: str, subject: str) -> str | None:
    """Why a secret cannot have this name."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,254}", name):
        return f"{subject} is not a variable's name; its value goes in the shell or .env"
    if any(fnmatchcase(name.upper(), pattern) for pattern in _RESERVED_VARIABLES):
        return f"`{name}` is reserved for the platform; pass the value under another name"
    return None


def _requirement_fault(text: str) -> str | None:
    if _URL_CREDENTIALS.search(text):
        return "has credentials in its URL, and a spec is stored and shown as it is"
    if re.search(r"(^|\s)--?[A-Za-z]", text):
        return 'has an option of pip; only requirements are allowed, such as "numpy>=2"'
    if not text.isprintable():
        return "has a line break or a control character"
    try:
        Requirement(text)
    except InvalidRequirement as error:
        return f'is not a requirement such as "numpy>=2" or "name @ https://...": `{text}` ({first_line(error)})'
    return None


def _train_problems(spec: RunSpec) -> Iterator[Problem]:
    train = spec.train
    if spec.has_rollouts and train.max_context_tokens <= train.max_completion_tokens:
        yield "train.max_context_tokens", f"must be above max_completion_tokens ({train.max_completion_tokens})"
    if spec.info.objective == "reward" and train.group_size < 2:
        yield "train.group_size", f"must be at least 2: {spec.algorithm} compares the answers within a group"
    if spec.info.preferences == "marks" and train.batch_size < 2:
        yield "train.batch_size", f"must be at least 2: {spec.algorithm} estimates its KL from the step's other answers"
    if "thinking_length_penalty_coef" in spec.info.keys and train.thinking_length_penalty_coef and not spec.thinking:
        yield "train.thinking_length_penalty_coef", "needs `thinking = true`: without it, no reasoning is counted"
    if spec.info.objective == "kl":
        yield from _teacher_problems(train, spec.algorithm)
    if (named := train.peft_adapter) and ("/" not in named or is_run_id(named.partition("/")[0])):
        try:
            CheckpointRef.parse(named)
        except InputError as error:
            yield "train.init_from_adapter", f"{error}; or name a PEFT adapter's folder or hub id"
    if train.eval_examples == 1:
        yield "train.eval_examples", "must be 0 (no verdict) or at least 2: one case gives no interval"
    if train.eval_every and train.eval_examples == 0:
        yield "train.eval_every", "needs held-out cases, and `eval_examples = 0` holds none out"
    if steps := train.save_at_steps:
        if any(a >= b for a, b in pairwise(steps)):
            yield "train.save_at_steps", "must be strictly increasing"
        if max(steps) > train.max_steps:
            yield "train.save_at_steps", f"needs `max_steps`, of at least {max(steps)}"


def _gpu_problems(gpu: GpuSpec) -> Iterator[Problem]:
    if gpu.provider and gpu.providers and gpu.providers != [gpu.provider]:
        yield "gpu.providers", "cannot be set with `provider`; keep one of them"
    able = [name for name, entry in PROVIDERS.items() if entry.has_gangs]
    if gpu.nodes > 1 and gpu.named_providers and set(able).isdisjoint(gpu.named_providers):
        yield "gpu.nodes", f"a run on several machines needs the provider {' or '.join(able)}"
    if "ssh" in gpu.named_providers and not gpu.hosts:
        yield "gpu.hosts", "is needed for the provider `ssh`: the machines' names in OpenSSH's config"


def _wandb_problems(wandb: WandbSpec) -> Iterator[Problem]:
    if wandb.base_url and not re.fullmatch(r"https?://(?!.*[@?#])[!-~]+", wandb.base_url):
        yield "wandb.base_url", "should be the server's address with no credentials, as in https://HOST"
    if wandb.offline_dir and not wandb.offline_dir.startswith("/"):
        yield "wandb.offline_dir", "should be an absolute path, on the machine that trains"


def _teacher_problems(train: TrainSpec, algorithm: str) -> Iterator[Problem]:
    choices = "a hub id, a folder or RUN/step-N"
    if train.teacher_url:
        yield from _teacher_api_problems(train, train.teacher_url)
    elif not train.teacher_model:
        yield "train.teacher_model", f"{algorithm} needs a teacher: {choices}"
    elif "/" not in train.teacher_model and train.teacher_model.startswith(_HOSTED_TEACHERS):
        yield "train.teacher_model", f"`{train.teacher_model}` is an alias on Freesolo's platform; name {choices}"
    for key in () if train.teacher_url else TEACHER_API_KEYS:
        if getattr(train, key) is not None:
            yield f"train.{key}", "is ignored without `teacher_url`"
    if not train.kl_penalty_coef:
        yield "train.kl_penalty_coef", f"must be above 0 for {algorithm}: it scales the whole signal"


def _teacher_api_problems(train: TrainSpec, url: str) -> Iterator[Problem]:
    if not train.teacher_model:
        yield "train.teacher_model", "is required: the hub id or folder of the model that `teacher_url` serves"
    if fault := url_fault(url, "teacher_api_key_env", "/completions"):
        yield "train.teacher_url", fault
    if fault := train.teacher_api_key_env and variable_fault(train.teacher_api_key_env, "this"):
        yield "train.teacher_api_key_env", fault
    if train.teacher_output_usd_per_million is not None and train.teacher_input_usd_per_million is None:
        yield "train.teacher_input_usd_per_million", "is required with an output price: nearly all the tokens are input"


def url_fault(url: str, key_setting: str, added_path: str) -> str | None:
    """Why this is not the base URL of an API."""
    if re.search(r"[@?#]", url):
        return f"may have no credentials, query or fragment, since a spec is stored and shown; see `{key_setting}`"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch("[!-~]+", url):
        return "should be the base URL of an OpenAI-style API, as in https://HOST/v1"
    if parts.path.rstrip("/").endswith("/completions"):
        return f"should be the API's base URL, which mostly ends in /v1; Flash adds {added_path}"
    return None
