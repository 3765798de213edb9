"""A workload as a user of Flash would write it: a spec, its rows and its environment."""

import random
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common.command import write_rows, write_spec
from benchmarks.common.random_model import word_ids, words
from benchmarks.speed.workloads import ATTENTION, LORA_RANK, Workload

# Far more than are taken, so that sampling ahead never winds down, and no checkpoint falls among them.
PLANNED_STEPS = 1000
SPARE_STEPS = 10
TOOL_TOKENS = 64
CASE_ANSWER_TOKENS = 64
# Rewards are random, so that every group has signal.
_ENVIRONMENT = f"""
import random
from flash.envs import EnvironmentMultiTurn, EnvironmentSingleTurn, EnvironmentStepResult

class Answer(EnvironmentSingleTurn):
    def score_response(self, example, response_text):
        return random.random()

class Tool(EnvironmentMultiTurn):
    def __init__(self, turns):
        self.turns = turns

    def max_episode_turns(self, example):
        return self.turns

    def step_episode(self, example, messages, response):
        found = " ".join(f"w{{random.randrange(2, 4000)}}" for _ in range({TOOL_TOKENS}))
        return EnvironmentStepResult(False, [{{"role": "tool", "content": found}}])

    def score_episode(self, example, episode):
        return random.random()

def load_environment(turns):
    return Tool(turns) if turns > 1 else Answer()
"""


def write_task(workload: Workload, models: Path, folder: Path) -> Path:
    """The spec's file."""
    timed = 2 * workload.uneven_steps + SPARE_STEPS if workload.has_rollouts else workload.steps
    spare = SPARE_STEPS if workload.cases else 0  # `eval_every` sets some rows aside.
    steps = range(workload.warm_up + timed + spare)
    rows = [row for step in steps for row in _rows(workload, step)]
    for number, row in enumerate(rows if workload.image_side else ()):
        side = workload.image_side
        noise = Image.frombytes("RGB", (32, 32), random.Random(number).randbytes(3 * 32 * 32))
        row["image"] = f"{number}.jpg"
        noise.resize((side, side)).save(folder / row["image"])

    environment: dict[str, Any] = {"dataset": write_rows(folder / "rows.jsonl", rows)}
    if workload.cases:
        environment |= {"eval_dataset": write_rows(folder / "cases.jsonl", _cases(workload)), "reward": "exact"}
    if workload.algorithm == "grpo":
        (folder / "task").mkdir()
        (folder / "task" / "environment.py").write_text(_ENVIRONMENT)
        environment |= {"id": folder / "task", "params": {"turns": workload.turns}}
    tables = {"model": models / workload.model, "algorithm": workload.algorithm, "environment": environment}
    return write_spec(folder / "spec.toml", tables | {"train": _train(workload, models)})


def _rows(workload: Workload, step: int) -> list[dict[str, str]]:
    if workload.algorithm == "dpo":
        return workload.pairs(step)
    if workload.has_rollouts:
        return [{"input": words(tokens)} for tokens in workload.token_rows(step)]
    # The template's end token takes the place of the last.
    return [{"input": words(tokens[:1]), "output": words(tokens[1:-1])} for tokens in workload.token_rows(step)]


def _cases(workload: Workload) -> list[dict[str, str]]:
    """As long as the longest row, and mostly prompt, so that they fill the sampler's KV cache."""
    rng = random.Random("cases")
    rows = (rng.choices(word_ids(workload.model), k=workload.longest - 1) for _ in range(workload.cases))
    return [{"input": words(tokens[:-1]), "output": words(tokens[-1:])} for tokens in rows]


def _train(workload: Workload, models: Path) -> dict[str, Any]:
    train: dict[str, Any] = {"max_steps": PLANNED_STEPS, "save_every": PLANNED_STEPS, "eval_examples": 0}
    train |= {"lora_rank": LORA_RANK, "learning_rate": 1e-5}
    between = (workload.turns - 1) * (TOOL_TOKENS + 2)
    train["max_context_tokens"] = workload.prompt + workload.turns * workload.longest + between
    if not workload.has_rollouts:
        train["batch_size"] = workload.rows
    else:
        train |= {"prompts_per_step": workload.rows, "group_size": workload.group}
        train["max_completion_tokens"] = workload.longest
    if workload.cases:  # Validation samples again during the warm-up, beside Adam's moments.
        train |= {"eval_examples": workload.cases, "eval_every": max(1, workload.warm_up - 1)}
        train["max_completion_tokens"] = min(CASE_ANSWER_TOKENS, workload.longest // 2)
    if workload.in_4_bits:
        train["quantization"] = "4bit"
    if workload.image_side:
        del train["max_context_tokens"]
    if workload.attention_only:
        train["lora_targets"] = ATTENTION
    if workload.teacher:
        train["teacher_model"] = models / workload.teacher
    return train
