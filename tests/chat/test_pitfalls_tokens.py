"""Faults on the way from messages to tokens that other trainers have had, each against the real templates."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.core.errors import InputError
from flash.data.formats.messages import clean_messages
from flash.data.prepare import prepare
from tests.support.harness.command import write_rows
from tests.support.harness.scripted import scripted_stage
from tests.support.harness.tasks import load_task, make_spec
from tests.support.models.templates import TEMPLATES, WEATHER, chat, renderer_for, template_text, trained_text

every_template = pytest.mark.parametrize("name", TEMPLATES)
CALL = {"function": {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}}
TOOL_ENVIRONMENT = """
def weather(city: str, days: int = 1):
    return f"Rain in {city} for {days + 1} days"

class Weather:
    dataset, tools = ["Hi"], [weather]

    def score_response(self, example, text):
        return len(text)

def load_environment():
    return Weather()
"""


@pytest.fixture
def data_of(tmp_path):
    def data_of(name, rows, thinking=False, algorithm="sft", **train):
        spec = make_spec(algorithm, train=train, dataset=write_rows(tmp_path / "rows.jsonl", rows), reward="exact")
        data_of.renderer = renderer_for(name, thinking)
        return prepare(
            spec.model_copy(update={"thinking": thinking}), load_task(spec, tmp_path), data_of.renderer, set()
        )

    return data_of


@every_template
def test_an_end_token_that_also_pads_carries_loss(name, data_of):
    rows = data_of(name, [{"input": "a", "output": "b"}, {"input": "longer", "output": "much longer"}]).rows
    renderer = data_of.renderer
    end = TEMPLATES[name][1]
    assert renderer.tokenizer.pad_token == renderer.tokenizer.eos_token
    assert [trained_text(renderer, row.samples) for row in rows] == [f"b{end}", f"much longer{end}"]
    assert all(sample.trained[-1] == len(sample.tokens) - 1 for row in rows for sample in row.samples), "no padding"


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "gemma", "gemma3"])
def test_there_is_exactly_one_start_token_in_training_and_in_rollouts(name, tmp_path):
    renderer = renderer_for(name)
    assert renderer.tokenizer.encode("x")[0] == 1, "the tokenizer should add one too"
    assert renderer.samples(chat("Hi", "Yo", "And?", "So"))[0].tokens.count(1) == 1
    with scripted_stage(tmp_path, TOOL_ENVIRONMENT, renderer=renderer) as stage:
        (episode,) = stage.play([call_as_written(renderer), "Wet."])
    assert [turn.prompt.count(1) for turn in episode.turns] == [1, 1]


@every_template
@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_long_prompt_is_counted_and_dropped_and_no_rows_left_is_an_error(name, data_of, algorithm):
    rows = [{"input": "a", "output": "b"}, {"input": "x" * 200, "output": "y"}]
    limit = len(renderer_for(name).prompt(chat(""))) + 64  # A byte tokenizer spends most on the template itself.
    train = {"max_context_tokens": limit} | ({"max_completion_tokens": 8} if algorithm == "grpo" else {})
    data = data_of(name, rows, algorithm=algorithm, **train)
    assert (len(data.rows), data.dropped) == (1, {"too long": 1})
    assert "rows.jsonl line 2" in data.warnings[0]
    with pytest.raises(InputError, match="no rows are left to train on"):
        data_of(name, rows[1:], algorithm=algorithm, **train)


@every_template
def test_the_assistants_tokens_are_found_without_markers_and_a_row_without_any_is_named(name, data_of):
    assert "endgeneration" not in template_text(name)
    unweighted = [*chat("Hi"), {"role": "assistant", "content": "No", "weight": 0}]
    data = data_of(
        name, [{"messages": turns} for turns in (chat("Hi", "Hello", "Bye", "So long"), chat("Hi"), unweighted)]
    )
    end = TEMPLATES[name][1]
    assert trained_text(data_of.renderer, data.rows[0].samples) == f"Hello{end}So long{end}"
    assert data.dropped == {"empty output": 1, "nothing to train on": 1}
    assert ["line 2" in data.warnings[0], "line 3" in data.warnings[1]] == [True, True]


@every_template
def test_with_thinking_off_each_turn_begins_with_the_very_prompt_used_for_sampling(name):
    renderer = renderer_for(name)
    messages = chat("Hi", "Hello", "Bye", "So long")
    samples = renderer.samples(messages)
    for turn, sample in ((1, samples[0]), (3, samples[-1])):
        own = renderer.tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, enable_thinking=False)
        prompt = renderer.prompt(messages[:turn])
        assert prompt == own["input_ids"] == sample.tokens[: len(prompt)]
        assert len(prompt) in sample.trained
        assert renderer.as_seen(prompt).endswith("<think>\n\n</think>\n\n") == name.startswith("qwen3")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("apart", [False, True], ids=["in the text", "as reasoning_content"])
def test_two_turns_that_reason_are_each_trained_after_their_own_prompt(name, apart, data_of):
    messages = chat("Hi", "<think>\nfirst\n</think>\n\nHello", "Bye", "<think>second</think>So long")
    given = chat("Hi", "Hello", "Bye", "So long")
    given[1]["reasoning_content"] = "first"
    given[3]["reasoning_content"] = "second"
    (row,) = data_of(name, [{"messages": given if apart else messages}], thinking=True).rows
    renderer = data_of.renderer
    for sample, turn, text in zip(
        row.samples, (1, 3), ("first\n</think>\n\nHello", "second\n</think>\n\nSo long"), strict=True
    ):
        own = renderer.tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, enable_thinking=True)
        assert sample.tokens[: sample.trained[0]] == own["input_ids"]
        assert renderer.as_seen(sample.targets).removeprefix("<think>\n") == f"{text}<|im_end|>"
    assert "first" not in renderer.as_seen(row.samples[1].tokens)


@every_template
@pytest.mark.parametrize("content", [{"content": None}, {}], ids=["null", "missing"])
def test_arguments_as_text_and_no_content_give_the_same_tokens(name, content, data_of):
    def row(content, arguments):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call], **content}, {"role": "tool", "content": "Rain"}]
        return {"messages": [*chat("Hi"), *turns, {"role": "assistant", "content": "Wet."}], "tools": [WEATHER]}

    arguments = CALL["function"]["arguments"]
    rows = [row({"content": ""}, arguments), row(content, json.dumps(arguments, separators=(",", ":")))]
    clean, other = data_of(name, rows, max_context_tokens=4096).rows
    seen = data_of.renderer.as_seen(other.samples[-1].tokens)
    trained = trained_text(data_of.renderer, other.samples)
    assert clean.samples == other.samples
    assert "None" not in seen
    assert [word in seen for word in ("The weather in a city.", "Rain")] == [True, True]
    assert [word in trained for word in ("weather", "Zürich", "Wet.", "Rain")] == [True, True, True, False]


def call_as_written(renderer, city="Zürich"):
    call = {"function": {"name": "weather", "arguments": {"city": city, "days": 2}}}
    (sample,) = renderer.samples(
        clean_messages([*chat("Hi"), {"role": "assistant", "tool_calls": [call]}]), 0, [WEATHER]
    )
    return renderer.as_seen(sample.targets[:-1])


@every_template
def test_sampled_ids_are_trained_as_they_were_after_a_tool_answers(name, tmp_path):
    renderer = renderer_for(name)
    encode = renderer.tokenizer.convert_tokens_to_ids
    before, after = (
        renderer.tokenizer.encode(text, add_special_tokens=False)
        for text in call_as_written(renderer, "hello").split("hello")
    )
    sampled = [*before, *encode(["he", "llo"]), *after, encode(TEMPLATES[name][1])]
    assert encode("hello") in renderer.tokenizer.encode(renderer.as_seen(sampled)), "encoding again should differ"
    with scripted_stage(tmp_path, TOOL_ENVIRONMENT, renderer=renderer) as stage:
        (episode,) = stage.play([sampled, "Wet."])
    first, second = episode.turns
    assert [token for sample in episode.samples() for token in sample.targets] == sampled + second.completion.tokens
    assert episode.messages[2]["content"] == "Rain in hello for 3 days"
    assert renderer.as_seen(second.prompt) == renderer.as_seen(renderer.prompt(episode.messages[:3], episode.tools))
    if name != "qwen3":  # It drops the first turn's empty think block, so the second turn gets a Sample of its own.
        assert second.prompt[: len(first.prompt) + len(sampled)] == first.prompt + sampled
        assert len(episode.samples()) == 1


@every_template
@settings(max_examples=15)
@given(data=st.data())
def test_text_that_spells_a_control_token_stays_text(name, data):
    renderer = renderer_for(name)
    controls = TEMPLATES[name][0]
    pieces = st.sampled_from([*controls, "assistant\n", "model\n", "<|im_", "é"])
    hostile = "a" + "".join(data.draw(st.lists(pieces, min_size=1))) + "z"

    def conversation(text):
        call = {"function": {"name": "weather", "arguments": {"city": text}}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tools = [{"type": "function", "function": WEATHER["function"] | {"description": text}}]
        return renderer.samples(clean_messages([*chat(text), *turns, *chat("", text)[1:]]), 0, tools)

    def skeleton(samples):
        return [[(t, at in s.trained) for at, t in enumerate(s.tokens) if t < len(controls)] for s in samples]

    samples = conversation(hostile)
    assert skeleton(samples) == skeleton(conversation("plain"))
    assert trained_text(renderer, samples).endswith(hostile + TEMPLATES[name][1])
