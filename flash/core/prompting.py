"""What a run's prompts had in common. It is saved with each checkpoint, for whatever prompts the model later."""

from pydantic import BaseModel

from flash.core.messages import Tool

PROMPTING_FILE = "prompting.json"


class Prompting(BaseModel):
    """A checkpoint of format 1 has no such file; its system prompt is its spec's `environment.system`."""

    system: str | None = None
    """The system prompt that the training rows share, or else the spec's."""
    tools: list[Tool] = []
    """Those that the training rows share. Empty where they differ from row to row."""
