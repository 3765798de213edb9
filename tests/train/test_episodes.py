"""Multi-turn episodes, tools and per-turn credit, with a real environment process and a scripted model."""

import json

import pytest

from flash.envs.server.tools import schema_of
from flash.spec.schema import TrainSpec
from flash.train import reporter
from flash.train.algorithms.grpo import Grpo
from tests.support.harness.scripted import RENDERER, scripted_stage
from tests.support.models.templates import renderer_for

COUNTING = """
import json, os, pathlib, re, time
from flash.envs import EnvironmentMultiTurn, EnvironmentStepResult, RewardResult

class Counting(EnvironmentMultiTurn):
    '''Adds up what the model says, in the episode's own copy of the row.'''
    dataset = [{"input": "Count.", "metadata": {"total": 0}}]

    def __init__(self, folder, turns):
        self.folder, self.turns = pathlib.Path(folder), turns

    def max_episode_turns(self, example):
        return self.turns

    def step_episode(self, example, messages, response):
        assert messages[-1]["content"] == response
        if response == "stop":
            return EnvironmentStepResult(final_response_text="stopped")
        if response == "hang":
            time.sleep(600)
        while response == "spin":
            pass
        if response == "freeze":
            re.match("(a+)+$", "a" * 64 + "b")
        if response == "crash":
            time.sleep(0.3)
            os._exit(9)
        if response == "nap":
            time.sleep(0.6)
        if response == "signal":
            (self.folder / "signal").touch()
        while response == "wait" and not (self.folder / "signal").exists():
            time.sleep(0.01)
        example.metadata["total"] += int(response) if response.isdigit() else 0
        said = [{"role": "user", "content": f"Total {example.metadata['total']}"}]
        return EnvironmentStepResult(False, said, metadata={"said": str(response)})

    def score_episode(self, example, episode):
        while episode.response_text == "slow" and not (self.folder / "signal").exists():
            time.sleep(0.01)
        (self.folder / f"{time.time_ns()}.json").write_text(json.dumps(episode.to_dict()))
        spoken = [turn.content for turn in episode.turns if turn.role == "assistant"]
        each = [float(text) if text.isdigit() else 0.0 for text in spoken if text != "skip"]
        return RewardResult(example.metadata["total"], {"per_turn_rewards": each})

def load_environment(folder, turns=3):
    return Counting(folder, turns)
"""
TOOLS = """
import asyncio
from flash.envs import EnvironmentSingleTurn

def divide(a: float, b: float) -> dict:
    return {"quotient": a / b}

async def note(text: str, example) -> str:
    await asyncio.sleep(0)
    example.metadata.setdefault("notes", []).append(text)
    return "noted"

class Desk(EnvironmentSingleTurn):
    dataset, tools = ["Work."], [divide, note]

    def score_response(self, example, text):
        return len(example.metadata.get("notes", [])) + (text == "Done.") / 2

def load_environment():
    return Desk()
"""


@pytest.fixture
def counting(tmp_path):
    return lambda turns=3, **more: scripted_stage(
        tmp_path, COUNTING, params={"folder": str(tmp_path), "turns": turns}, **more
    )


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_each_episode_has_its_own_state_and_its_own_length(counting):
    with counting() as stage:
        episodes = stage.play(["1", "2", "3"], ["10", "stop"], ["stop"])
    assert [(episode.score.value, len(episode.turns)) for episode in episodes] == [(6, 3), (10, 2), (0, 1)]
    (sample,) = episodes[0].samples()
    assert RENDERER.as_seen(sample.targets) == "1<|im_end|>2<|im_end|>3<|im_end|>"
    assert sample.tokens == RENDERER.samples(episodes[0].messages[:-1])[0].tokens


def test_a_prompt_that_is_its_rows_is_not_tokenized_again(counting, monkeypatch):
    with counting() as stage:
        monkeypatch.setattr(type(RENDERER), "prompt_with_images", None)
        assert stage.rewards(["4", "stop"]) == [4]


def test_what_the_scorer_is_shown(counting, tmp_path):
    with counting() as stage:
        stage.play(["4", "stop"])
    (shown,) = (json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
    assert [message["content"] for message in shown["messages"]] == ["Count.", "4", "Total 4", "stop"]
    assert [turn["content"] for turn in shown["turns"]] == ["4", "Total 4", "stop"]
    assert (shown["response_text"], shown["metadata"]) == ("stopped", {"steps": [{"said": "4"}]})


def test_an_episode_ends_at_64_turns_or_when_the_context_is_full(counting):
    with counting(turns=1000) as stage:
        (long,) = stage.play(["1"] * 100)
        (cramped,) = stage.play(["1"] * 100, context=100)
    assert (long.score.value, long.out_of_room) == (64, False)
    assert (cramped.out_of_room, cramped.score.value) == (True, len(cramped.turns))
    assert 70 < len(cramped.samples()[0].tokens) <= 100


@pytest.mark.parametrize("held_up", [["wait", "stop"], ["1", "1", "slow"]], ids=["a tool", "a scorer"])
def test_other_episodes_go_on_while_one_waits(counting, held_up):
    """The one is let go only by the other's last turn, so moving in step would end in a time-out."""
    with counting(timeout_seconds=20) as stage:
        assert None not in stage.rewards(held_up, ["nap", "1", "signal"])


@pytest.mark.parametrize("fault", ["hang", "spin", "freeze", "crash"])
def test_a_hang_or_crash_costs_only_its_own_episode(counting, fault):
    with counting(timeout_seconds=2) as stage:
        episodes = stage.play(["1", fault], ["2", "nap", "3"], ["4", "nap", "nap"])
        assert [episode.score.value for episode in episodes] == [0, 5, 4]
        assert episodes[0].score.crashed
        assert ("exit status 9" if fault == "crash" else "within 2 s") in episodes[0].score.error
        assert stage.rewards(["1", "1", "1"]) == [3], "a new process should have taken over"


def test_episodes_that_cannot_be_played_back_after_a_crash_begin_again(tmp_path):
    code = COUNTING.replace('f"Total {', 'f"{os.getpid()} {')
    with scripted_stage(tmp_path, code, params={"folder": str(tmp_path)}) as stage:
        assert stage.rewards(["crash"], ["2", "nap", "3"], ["4", "nap", "nap"]) == [0, 5, 4]
    assert any("begin again" in event.text for event in stage.events if event.kind == "log")


@pytest.mark.parametrize(
    ("method", "work", "rewards"),
    [
        ("async def", "time.sleep(600 * (text == 'a'))", [0, 1, 1, 1, 1, 1]),
        ("def", "start = time.thread_time()\n        while time.thread_time() < start + 0.15: pass", [1] * 12),
    ],
    ids=["one blocks the event loop", "all compute"],
)
def test_calls_that_hold_each_other_up_are_tried_again_alone(tmp_path, method, work, rewards):
    code = f"""
import time

class Scorer:
    dataset = ["q"]

    {method} score_response(self, example, text):
        {work}
        return 1

load_environment = Scorer
"""
    with scripted_stage(tmp_path, code, timeout_seconds=1.2) as stage:
        assert stage.rewards(*"abcdefghijkl"[: len(rewards)]) == rewards


def test_every_turn_reports_progress(counting, monkeypatch):
    monkeypatch.setattr(reporter, "TICK_SECONDS", 0)
    with counting(turns=5) as stage:
        stage.play(["1"] * 5)
    details = {event.detail for event in stage.events if event.kind == "progress"}
    assert details >= {f"0/1 episodes, {turns} turns" for turns in range(1, 6)}


def weights_by_turn(stage, credit, *scripts):
    train = TrainSpec(group_size=len(scripts), credit_assignment=credit, max_completion_tokens=8)
    samples, metrics, _ = Grpo(train, stage.rollouts(lambda at, turn: scripts[at][turn])).batch(stage.data.rows, 0)
    ends = [[w for token, w in zip(s.targets, s.weights, strict=True) if token in RENDERER.end_tokens] for s in samples]
    return ends, metrics


def test_per_turn_credit_compares_turns_at_the_same_place(counting):
    with counting() as stage:
        scripts = ["4", "1", "7"], ["2", "stop"]
        assert weights_by_turn(stage, "per_turn", *scripts)[0] == [[1, 0.5, 0], [-1, -0.5]]
        assert weights_by_turn(stage, "per_episode", *scripts)[0] == [[5, 5, 5], [-5, -5]]
        weights, metrics = weights_by_turn(stage, "per_turn", ["4", "skip", "stop"], ["2", "stop"])
    assert (weights, metrics["groups_without_turn_rewards"]) == ([[1, 1, 1], [-1, -1]], 1)
    assert "per_turn_rewards" in stage.events[-1].text


def test_python_functions_are_tools(tmp_path):
    with scripted_stage(tmp_path, TOOLS) as stage:
        good, bad = stage.play(
            [call("divide", a=1, b=4) + call("note", text="x"), call("note", text="y"), "Done."],
            [call("divide", a=1, b=0), call("divide", a=1), call("add"), "<tool_call>{oops}</tool_call>", "Sorry."],
        )
    results = [[message["content"] for message in e.messages if message["role"] == "tool"] for e in (good, bad)]
    assert results[0] == ['{"quotient": 0.25}', "noted", "noted"]
    assert results[1] == [
        "Error: ZeroDivisionError: division by zero",
        "Error: divide: missing a required argument: 'b'",
        "Error: there is no tool `add`; the tools are divide, note",
        "Error: the tool call cannot be read: it is not valid JSON",
    ]
    assert [(e.score.value, e.tool_errors) for e in (good, bad)] == [(2.5, 0), (0, 4)]
    assert "example" not in RENDERER.as_seen(good.turns[0].prompt)


def test_a_tools_schema_comes_from_its_signature_and_docstring():
    from typing import Literal

    def search(words: list[str], order: Literal["new", "old"] = "new", limit: int | None = None, example=None):
        """Find pages.

        Args:
            words: What to look for,
                in any order.
            limit (int): At most.

        Returns:
            pages: Not an argument.
        """

    properties = {
        "words": {"type": "array", "items": {"type": "string"}, "description": "What to look for, in any order."},
        "order": {"type": "string", "enum": ["new", "old"]},
        "limit": {"type": "integer", "description": "At most."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["words"]}
    assert schema_of(search)["function"] == {"name": "search", "description": "Find pages.", "parameters": parameters}


THINKING = """
class Reader:
    dataset = ["Hi"]

    def normalize_response_text(self, example, text):
        return text.upper()

    def score_response(self, example, text):
        if not text:
            return -len(text.thinking)
        return (text, text.completion, text.thinking) == ("YES", "yes", "hmm") and "hmm" in text.raw

def load_environment():
    return Reader()
"""


@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>\n"), ("qwen3_5_think", ""), ("smollm2", "<think>")])
def test_with_thinking_a_scorer_gets_the_answer_and_can_read_the_reasoning(tmp_path, name, opening):
    with scripted_stage(tmp_path, THINKING, renderer=renderer_for(name, thinking=True)) as stage:
        assert stage.rewards(f"{opening}hmm\n</think>\n\nyes", f"{opening}never ends") == [1, -len("never ends")]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_later_turn_is_sampled_without_the_reasoning_that_the_template_drops(counting, name):
    renderer = renderer_for(name, thinking=True)
    opening = "<think>\n" * (name == "qwen3")
    with counting(renderer=renderer) as stage:
        (episode,) = stage.play([f"{opening}secret\n</think>\n\n4", f"{opening}so\n</think>\n\nstop"])
    first, second = episode.samples()
    assert episode.score.value == 4
    assert ["secret" in renderer.as_seen(tokens) for tokens in (first.targets, second.tokens)] == [True, False]
