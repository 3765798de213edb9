"""The tasks of the sweeps. Each spec leaves all of `[train]` alone but the numbers of rows and cases."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

EXAMPLES = Path(__file__).parents[2] / "examples"


class Task(NamedTuple):
    algorithm: str
    environment: dict[str, Any]
    train: dict[str, Any]
    fitted: bool
    """Whether the rule was fitted on it."""
    start: str | None = None
    teacher: str | None = None
    """These two name a task whose adapter is used. A teacher may also be the `larger` model."""


def make_tasks(data: Path, scratch: Path) -> dict[str, Task]:
    banking = {
        "dataset": data / "banking77" / "train.csv",
        "eval_dataset": data / "banking77" / "test.csv",
        "input": "text",
        "output": "category",
        "system": "Name the intent.",
        "reward": "exact",
    }
    gsm8k = {"dataset": data / "gsm8k" / "train.jsonl", "eval_dataset": data / "gsm8k" / "test.jsonl"}
    glaive = {"dataset": data / "glaive" / "glaive_toolcall_en_demo.json"}
    numbers = {"dataset": _numbers(data, scratch), "system": "List the numbers as JSON.", "reward": "json"}
    questions = {"dataset": EXAMPLES / "opd" / "questions.jsonl", "system": "Answer in a few words."}
    city = {"id": EXAMPLES / "grpo" / "environment.py"}
    tools = {"id": EXAMPLES / "tools" / "environment.py"}

    def intents(rows: int) -> dict[str, int]:
        return {"max_examples": rows, "eval_examples": 3080}

    return {
        "intents-300": Task("sft", banking, intents(300), fitted=True),
        "intents-2000": Task("sft", banking, intents(2000), fitted=True),
        "intents-10000": Task("sft", banking, intents(0), fitted=True),
        "solutions-200": Task("sft", gsm8k, {"max_examples": 200}, fitted=True),
        "solutions-1000": Task("sft", gsm8k, {"max_examples": 1000}, fitted=True),
        "solutions-7500": Task("sft", gsm8k, {}, fitted=True),
        "tool-logs": Task("sft", glaive, {}, fitted=False),
        "numbers": Task("sft", numbers, {"max_examples": 600}, fitted=False),
        "intents-grpo": Task("grpo", banking, intents(2000), fitted=True, start="intents-300"),
        "city-grpo": Task("grpo", city, {}, fitted=True),
        "tools-grpo": Task("grpo", tools, {}, fitted=False),
        "intents-opd": Task("opd", banking, intents(1000), fitted=True, start="intents-300", teacher="intents-2000"),
        "questions-opd": Task("opd", questions, {}, fitted=False, teacher="larger"),
    }


def _numbers(data: Path, scratch: Path) -> Path:
    """Extraction: the whole numbers in each of GSM8K's questions, and their count."""
    rows = []
    for line in (data / "gsm8k" / "train.jsonl").read_text(encoding="utf-8").splitlines():
        question = json.loads(line)["question"]
        found = [int(digits) for digits in re.findall(r"\d+", question)]
        rows.append(json.dumps({"input": question, "output": json.dumps({"numbers": found, "count": len(found)})}))
    file = scratch / "numbers.jsonl"
    file.write_text("\n".join(rows), encoding="utf-8")
    return file
