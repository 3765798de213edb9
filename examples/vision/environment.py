"""A task that only the image answers: how many dots are there? Each row's image is drawn from its seed."""

import random
import re
from typing import Any

from PIL import Image, ImageDraw

from flash.envs import EnvironmentSingleTurn, TaskExample

CELLS, CELL = 8, 32
COLOURS = ["red", "green", "blue", "black"]


def draw(dots: int, seed: int) -> Image.Image:
    image, chance = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white"), random.Random(seed)
    for cell in chance.sample(range(CELLS**2), dots):
        row, column = divmod(cell, CELLS)
        centre = ((column + 0.5) * CELL, (row + 0.5) * CELL)
        ImageDraw.Draw(image).circle(centre, chance.randint(6, 13), chance.choice(COLOURS))
    return image


class CountTheDots(EnvironmentSingleTurn):
    def __init__(self, rows: int) -> None:
        question = "How many dots are there? Answer with a number."
        self.dataset = [{"input": question, "output": str(3 + seed % 12), "seed": seed} for seed in range(rows)]

    def build_prompt_messages(self, example: TaskExample, prompt_text: str) -> list[dict[str, Any]]:
        image = {"type": "image", "image": draw(int(example.output), example.record["seed"])}
        return [{"role": "user", "content": [image, {"type": "text", "text": example.input}]}]

    def score_response(self, example: TaskExample, response_text: str) -> float:
        numbers = re.findall(r"[0-9]+", response_text)
        return 1 / (1 + abs(int(numbers[-1]) - int(example.output))) if numbers else 0.0


def load_environment(rows: int = 600) -> CountTheDots:
    return CountTheDots(rows)
