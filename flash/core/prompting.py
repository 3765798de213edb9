"""What a run's prompts had in common. It is saved with each checkpoint, for whatever prompts the model later."""

from typing import Literal

from pydantic import BaseModel

from flash.core.messages import Tool

PROMPTING_FILE = "prompting.json"
TEMPLATE_FILE = "chat_template.jinja"

ToolParser = Literal["hermes", "qwen3_xml", "llama3_json"]


class Prompting(BaseModel):
    """A checkpoint of format 1 has no such file; its system prompt is its spec's `environment.system`."""

    system: str | None = None
    """The system prompt that the training rows share, or else the spec's."""
    tools: list[Tool] = []
    """Those that the training rows share. Empty where they differ from row to row."""
    tool_parser: ToolParser | None = None
    """vLLM's name for the form of the model's tool calls."""
    reasoning_parser: Literal["qwen3"] | None = None
    """The same for its reasoning."""
