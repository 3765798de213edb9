"""The folders that `flash env setup` writes."""

import json
from importlib.resources import files
from typing import Literal

from flash.envs.scaffolds import rows

Kind = Literal["single_turn", "multi_turn", "tools"]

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
    more = "thinking = true\n" * reasoning + (f"project = {_toml_text(project)}\n" if project else "")
    grpo = _GRPO.format(turn_tokens=(48 if kind == "tools" else 16) + 48 * reasoning)
    grpo += 'credit_assignment = "per_turn"\n' if kind == "multi_turn" else ""
    return {
        "environment.py": files(__name__).joinpath(f"{kind}.py").read_text(encoding="utf-8"),
        "dataset/train.jsonl": "".join(json.dumps(row) + "\n" for row in getattr(rows, kind)(reasoning)),
        "spec.toml": _HEAD.format(purpose="Learn from the rows' outputs.", algorithm="sft", more=more) + _SFT,
        "grpo.toml": _HEAD.format(purpose=_GRPO_PURPOSE, algorithm="grpo", more=more) + grpo,
    }


def _toml_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
