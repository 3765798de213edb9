"""What the check of a GGUF export found."""

from pydantic import BaseModel

# With a smaller share of the verdict's answers, the file does not pass for the model that was judged.
LEAST_SAME_ANSWERS = 0.75


class GgufCheck(BaseModel):
    """What llama.cpp did with a GGUF file."""

    cases: int = 0
    """The held-out cases that it ran."""
    prompts: int = 0
    """Those of the cases' turns, and a few of Flash's own."""
    same_prompts: int = 0
    """Those that had training's tokens."""
    answers: int = 0
    """The turns that could be compared with the verdict's."""
    same_answers: int = 0
    tool_calls: int = 0
    """The turns in which the model called a tool."""
    parsed_tool_calls: int = 0

    @property
    def answers_differ(self) -> bool:
        return self.same_answers < LEAST_SAME_ANSWERS * self.answers

    def summary(self) -> str:
        found = [f"{self.same_prompts} of {self.prompts} prompts have training's tokens", "it stops where a turn ends"]
        if self.answers:
            found.append(f"{self.same_answers} of {self.answers} answers are the verdict's")
        if self.tool_calls:
            found.append(f"{self.parsed_tool_calls} of {self.tool_calls} tool calls were parsed")
        ran = f"Ran {self.cases} held-out cases" if self.cases else "The run has no held-out cases. Ran test prompts"
        return f"{ran} in llama.cpp: {'; '.join(found)}."
