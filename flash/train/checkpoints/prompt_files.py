"""Writes the files that are the same in each of an attempt's checkpoints: how its model is prompted."""

import random
from collections.abc import Collection, Sequence
from pathlib import Path

from flash.chat.export_files import write_export_files
from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.common.redaction import masked_record
from flash.core.events import Warned
from flash.core.messages import Message, Tool
from flash.core.prompting import Prompting
from flash.data.prepare import PreparedData
from flash.data.tables.rows import Row
from flash.train.reporter import Reporter

# A sample, so that a large set is not read again. Rows at even steps would miss kinds that take turns.
ROWS_COMPARED = 256
_MASKED = (
    "the system prompt or a tool's schema holds the value of a secret. Exports and deployments have *** in its place, "
    "so they are not prompted as training and the verdict are. Take it out of the prompt, or of environment.secrets"
)


def write_prompt_files(
    folder: Path,
    data: PreparedData,
    source: ModelSource,
    renderer: Renderer,
    secrets: Collection[str],
    reporter: Reporter,
) -> None:
    """Fills `folder`, whose files are then copied into each checkpoint."""
    trained = shared_prompting(data.rows, data.spec.environment.system)
    prompting = masked_record(trained, secrets)
    if prompting != trained:
        reporter.send(Warned(code="masked_prompt", step=0, text=_MASKED, keys=["environment.secrets"]))
    if data.spec.environment.text:
        prompting.start_tokens = renderer.raw_text_tokenizer.start
    write_export_files(folder, source, renderer, prompting, data.spec.train.stop_sequences)


def shared_prompting(rows: Sequence[Row], default_system: str | None) -> Prompting:
    """What differs from row to row is part of the rows, and is left out."""
    places = random.Random(0).sample(range(len(rows)), min(len(rows), ROWS_COMPARED))
    first, *others = (rows[index].example for index in sorted(places))
    system = _system_of(first.prompt)
    shares_system = all(_system_of(other.prompt) == system for other in others)
    shares_tools = all(list(other.tools) == list(first.tools) for other in others)
    return Prompting(
        system=system if shares_system else default_system,
        tools=list(first.tools) if shares_tools else [],
        tool_keys=_shared_keys([tool for example in (first, *others) for tool in example.tools]),
    )


def _shared_keys(tools: Sequence[Tool]) -> list[str]:
    """A tool may lack some of them."""
    orders = [list(tool["function"]) for tool in tools]
    longest = max(orders, key=len, default=[])
    is_shared = all(order == [key for key in longest if key in order] for order in orders)
    return longest if is_shared else []


def _system_of(prompt: Sequence[Message]) -> str | None:
    if prompt and prompt[0]["role"] == "system":
        return prompt[0]["content"] or None
    return None
