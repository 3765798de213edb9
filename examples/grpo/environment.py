"""A single-turn environment: find the city in a sentence. The fewer other words, the higher the reward."""

import itertools
import random
import re

from flash.envs import EnvironmentSingleTurn, TaskExample

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana"]
CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Dublin", "Madrid", "Seoul", "Boston", "Vienna", "Lagos", "Sydney"]
SENTENCES = [
    "{name} moved to {city} last spring.",
    "The train took {name} to {city} overnight.",
    "In {city}, {name} opened a bakery.",
    "{name} sent a postcard from {city}.",
]


class FindTheCity(EnvironmentSingleTurn):
    def __init__(self, rows: int) -> None:
        chosen = random.Random(0).sample(list(itertools.product(SENTENCES, NAMES, CITIES)), rows)
        self.dataset = [{"input": text.format(name=name, city=city), "output": city} for text, name, city in chosen]

    def build_prompt_messages(self, example: TaskExample, prompt_text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"{example.input} Which city is named?"}]

    def score_response(self, example: TaskExample, response_text: str) -> float:
        # Partial credit gives a group something to compare long before any answer is perfect.
        words = re.findall(r"\w+", response_text)
        return 1 / len(words) if example.output in words else 0.0


def load_environment(rows: int = 300) -> FindTheCity:
    return FindTheCity(rows)
