"""One prompt, one answer, one score. The rows are in dataset/train.jsonl."""

import re

from flash.envs import ChatMessage, EnvironmentSingleTurn, RewardResult, TaskExample


class LargestNumber(EnvironmentSingleTurn):
    def build_prompt_messages(self, example: TaskExample, prompt_text: str) -> list[ChatMessage]:
        return [{"role": "user", "content": f"{example.input} Answer with the number alone."}]

    def score_response(self, example: TaskExample, response_text: str) -> RewardResult:
        # Partial credit gives GRPO something to compare long before any answer is perfect.
        words = re.findall(r"\w+", response_text)
        return RewardResult(1 / len(words) if example.record["largest"] in words else 0.0)


def load_environment() -> LargestNumber:
    """Add keyword arguments here, and set them under [environment.params]."""
    return LargestNumber()
