"""A tool task: only the `track` tool knows where an order is, so the model must call it and then pass on the answer."""

import random
import re

from flash.envs import EnvironmentEpisode, EnvironmentMultiTurn, RewardResult, TaskExample

CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Dublin", "Madrid", "Seoul", "Boston", "Vienna", "Lagos", "Sydney"]
QUESTIONS = ["Where is order {}?", "Has order {} left yet? Where is it?", "I need the location of order {}."]


def track(order: int) -> str:
    """Find an order."""
    return f"Order {order} is in {city_of(order)}."


def city_of(order: int) -> str:
    return random.Random(int(order)).choice(CITIES)


def worked(order: int) -> list[dict]:
    """The turns of a perfect episode."""
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": {"order": order}}}]},
        {"role": "tool", "content": track(order)},
        {"role": "assistant", "content": city_of(order)},
    ]


class Tracking(EnvironmentMultiTurn):
    tools = (track,)

    def __init__(self, rows: int) -> None:
        orders = random.Random(0).sample(range(100, 1000), rows)
        self.dataset = [
            {"input": QUESTIONS[order % 3].format(order), "output": city_of(order), "order": order} for order in orders
        ]

    def start_episode(self, example: TaskExample, prompt_text: str) -> list[dict]:
        # GRPO can only strengthen what a model sometimes does, so one this small is shown how to call a tool.
        shown = [{"role": "user", "content": "Where is order 17?"}, *worked(17)]
        return [*shown, {"role": "user", "content": example.input}]

    def max_episode_turns(self, example: TaskExample) -> int:
        return 2

    def sft_completion(self, example: TaskExample) -> list[dict]:
        return worked(example.record["order"])

    def score_episode(self, example: TaskExample, episode: EnvironmentEpisode) -> RewardResult:
        """Half for looking the order up, and half for then naming its city, in as few words as can be."""
        if not any(turn.role == "tool" and turn.content == track(example.record["order"]) for turn in episode.turns):
            return RewardResult(0.0, reason="It did not look the order up.", metrics={"lookup": 0, "city": 0})
        words = re.findall(r"\w+", episode.response_text)
        city = 1 / len(words) if example.output in words else 0.0
        return RewardResult(0.5 + 0.5 * city, metrics={"lookup": 1, "city": city})


def load_environment(rows: int = 300) -> Tracking:
    return Tracking(rows)
