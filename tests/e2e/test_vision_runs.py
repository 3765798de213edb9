"""Runs with images through `flash train`, on tiny vision models."""

import random

import pytest
from PIL import Image

from tests.support.harness.command import EXAMPLES, write_rows, write_spec
from tests.support.models.vision import saved, write_vision_model

COLOURS = {"r": (200, 40, 40), "g": (40, 200, 40), "b": (40, 40, 200), "y": (200, 200, 40)}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_vision_model(folder, "qwen3_5", hidden_size=96, initializer_range=0.1)


def write_squares(folder, hidden):
    """Every row asks the same. `hidden` leaves the square out of its image, and changes nothing else."""
    chance = random.Random(0)
    rows = []
    (folder / "pics").mkdir()
    for number in range(260):
        name = chance.choice(list(COLOURS))
        left = chance.randrange(6)
        top = chance.randrange(6)
        image = Image.frombytes("RGB", (16, 16), bytes(chance.randrange(96, 160) for _ in range(768)))
        if not hidden:
            image.paste(COLOURS[name], (left, top, left + 11, top + 11))
        (folder / f"pics/{number}.png").write_bytes(saved(image))
        rows.append({"input": "Colour?", "image": f"pics/{number}.png", "output": name})
    write_rows(folder / "rows.jsonl", rows)


def learn_squares(flash, model, folder, hidden):
    write_squares(folder, hidden)
    settings = {"max_steps": 40, "batch_size": 8, "learning_rate": 2e-3, "eval_examples": 100}
    run = flash.train(write_spec(folder, model, environment={"dataset": "rows.jsonl", "reward": "exact"}, **settings))
    assert (run["state"], run["verdict"]["cases"]) == ("done", 100)
    return run


def test_a_tiny_model_learns_what_only_the_image_shows(flash, seeing, tmp_path):
    run = learn_squares(flash, seeing, tmp_path, hidden=False)
    cases = flash.cases(run)
    best_blind_guess = max(sum(case["expected"] == name for case in cases) for name in COLOURS) / len(cases)
    assert run["verdict"]["before"] <= best_blind_guess < 0.4 and run["verdict"]["after"] > 0.9
    assert all(case["input"].startswith("[image 16x16 ") and case["input"].endswith("]Colour?") for case in cases)


@pytest.mark.learning
def test_it_cannot_when_the_image_does_not_show_it(flash, seeing, tmp_path):
    run = learn_squares(flash, seeing, tmp_path, hidden=True)
    assert {case["after"]["answer"] for case in flash.cases(run)} <= set(COLOURS)
    assert run["verdict"]["after"] < 0.4


PEEKING = """
from PIL import Image
from flash.envs import EnvironmentMultiTurn, EnvironmentStepResult

class Peeking(EnvironmentMultiTurn):
    image_observations = True
    dataset = [{"input": "Go.", "image": Image.new("RGB", (16, 16), (shade, 0, 0))} for shade in range(0, 240, 20)]

    def max_episode_turns(self, example):
        return 2

    def step_episode(self, example, messages, assistant_response):
        view = Image.new("RGB", (24, 16), (0, 0, example.record["image"].getpixel((0, 0))[0]))
        return EnvironmentStepResult(False, [{"role": "user", "content": [{"type": "image", "image": view}]}])

    def score_episode(self, example, episode):
        return sum(map(str.isalpha, episode.response_text)) / 4

def load_environment():
    return Peeking()
"""


def test_grpo_trains_on_episodes_whose_replies_are_images(flash, seeing, tmp_path):
    (tmp_path / "environment.py").write_text(PEEKING)
    settings = {"max_steps": 2, "prompts_per_step": 2, "group_size": 4, "max_completion_tokens": 4, "eval_examples": 3}
    run = flash.train(write_spec(tmp_path, seeing, "grpo", {"id": "environment.py"}, **settings), "--force")
    steps = flash.json("runs", "metrics", run["id"])
    assert run["state"] == "done" and [step["turns"] > 1 and step["grad_norm"] > 0 for step in steps] == [True] * 2
    shown = flash("runs", "samples", run["id"]).stdout
    assert "[image 16x16 " in shown and "[image 24x16 " in shown and len(shown) < 4000
    assert flash.cases(run)[0]["after"]["messages"][1]["content"].startswith("[image 24x16 ")


def test_the_example_is_counted_with_its_images(flash, seeing):
    spec = EXAMPLES / "vision/spec.toml"
    checked = flash.train(spec, "--dry-run", model=seeing, environment__params__rows=30)
    assert (checked["rows"], checked["cases"], checked["images"], checked["image_tokens"]) == (27, 3, 27, 27 * 64)
    assert "<|vision_start|>[image 256x256: 64 tokens]<|vision_end|>How many" in checked["samples"][0]["text"]
