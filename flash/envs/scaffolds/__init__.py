"""The folders that `flash env setup` writes. Each row's output is a whole episode, so SFT can learn from it."""

import json
import random
from collections.abc import Iterator
from importlib.resources import files
from itertools import combinations
from typing import Any, Literal

from flash.core.messages import Message, tool_call

Kind = Literal["single_turn", "multi_turn", "tools"]
ROWS = 200

_HEAD = """\
# {purpose}
model = "HuggingFaceTB/SmolLM2-135M-Instruct"   # small enough for a laptop
algorithm = "{algorithm}"
{more}
[environment]
id = "."

[train]
"""
_SFT = """\
epochs = 1
batch_size = 8
eval_examples = 30
"""
_GRPO = """\
max_steps = 10
prompts_per_step = 4
group_size = 8
max_completion_tokens = {turn_tokens}
max_context_tokens = 1024
eval_examples = 30
"""
_GRPO_PURPOSE = """\
Learn from the reward. GRPO strengthens what a model sometimes does, so it works best after spec.toml:
#   flash train grpo.toml --set train.init_from_adapter=RUN"""


def scaffold(kind: Kind, reasoning: bool, project: str | None) -> dict[str, str]:
    """Each file's text, by its path in the folder."""
    more = "thinking = true\n" if reasoning else ""
    if project:
        more += "project = " + json.dumps(project, ensure_ascii=False).replace("\x7f", "\\u007f") + "\n"
    grpo = _GRPO.format(turn_tokens=(48 if kind == "tools" else 16) + (48 if reasoning else 0))
    grpo += 'credit_assignment = "per_turn"\n' if kind == "multi_turn" else ""
    rows = {"single_turn": _single_turn_rows, "multi_turn": _multi_turn_rows, "tools": _tools_rows}[kind](reasoning)
    return {
        "environment.py": files(__name__).joinpath(f"{kind}.py").read_text(encoding="utf-8"),
        "dataset/train.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "spec.toml": _HEAD.format(purpose="Learn from the rows' outputs.", algorithm="sft", more=more) + _SFT,
        "grpo.toml": _HEAD.format(purpose=_GRPO_PURPOSE, algorithm="grpo", more=more) + grpo,
    }


def _single_turn_rows(reasoning: bool) -> Iterator[dict[str, Any]]:
    """Questions for the largest of three numbers."""
    rng = random.Random(0)
    for three in rng.sample(list(combinations(range(10, 100), 3)), ROWS):
        numbers = rng.sample(three, 3)
        answer = str(max(numbers))
        turn = _turn(answer, f"In order: {', '.join(map(str, sorted(numbers)))}.")
        question = f"Which is the largest: {numbers[0]}, {numbers[1]} or {numbers[2]}?"
        yield {"input": question, "largest": answer, "output": [turn] if reasoning else answer}


def _multi_turn_rows(reasoning: bool) -> Iterator[dict[str, Any]]:
    """Number-guessing games, played by bisection."""
    rng = random.Random(0)
    for low in rng.sample(range(1, 400), ROWS):
        high = low + 6
        secret = low + rng.randrange(7)
        row: dict[str, Any] = {"input": f"I think of a number from {low} to {high}.", "secret": secret, "output": []}
        while True:
            guess = (low + high) // 2
            row["output"].append(_turn(str(guess), reasoning and f"It lies between {low} and {high}."))
            if guess == secret:
                break
            row["output"].append({"role": "user", "content": "Higher." if guess < secret else "Lower."})
            if guess < secret:
                low = guess + 1
            else:
                high = guess - 1
        yield row


def _tools_rows(reasoning: bool) -> Iterator[dict[str, Any]]:
    """Products, worked out by a tool call."""
    for pair in random.Random(0).sample(range(80 * 80), ROWS):
        a, b = (20 + part for part in divmod(pair, 80))
        turns = [
            _turn("", reasoning and "The tool does this.") | {"tool_calls": [tool_call("multiply", {"a": a, "b": b})]},
            {"role": "tool", "content": str(a * b)},
            _turn(f"It is {a * b}.", reasoning and "That is the product."),
        ]
        yield {"input": f"What is {a} times {b}?", "product": a * b, "output": turns}


def _turn(content: str, reasoning: str | bool) -> Message:
    return {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
