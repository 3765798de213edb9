"""Which rows are trained on, and which are held out."""

import gc
import tracemalloc

import pytest

from flash.chat.renderer import Renderer
from flash.core.errors import InputError
from flash.data.prepare import prepare
from flash.data.statistics import make_profile
from flash.plan.catalog import MODELS
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import load_task, make_spec
from tests.support.models.tiny import byte_tokenizer

ROWS = [{"input": f"question {number}", "output": str(number)} for number in range(100)]
RENDERER = Renderer(byte_tokenizer())


@pytest.fixture
def data_of(tmp_path):
    def data_of(rows=ROWS, held_out=None, seen=(), seed=42, algorithm="sft", **train):
        files = {"dataset": write_rows(tmp_path / "rows.jsonl", rows)}
        if held_out:
            files["eval_dataset"] = write_rows(tmp_path / "held.jsonl", held_out)
        data_of.spec = spec = make_spec(algorithm, seed, train, reward="exact", **files)
        data = prepare(spec, load_task(spec, tmp_path), RENDERER, {row.example.key for row in seen})
        assert len(data.rows) + sum(data.dropped.values()) + data.set_aside + data.not_sampled == len(rows)
        return data

    return data_of


def inputs(rows):
    return [row.example.input for row in rows]


def test_the_split_goes_by_content_not_by_seed_or_order(data_of):
    first = data_of()
    second = data_of(ROWS[::-1], seed=7)
    assert len(first.held_out) == 10
    assert inputs(first.held_out) == inputs(second.held_out)
    assert not set(inputs(first.held_out)) & set(inputs(first.rows))


def test_repeats_of_a_held_out_input_are_not_trained_on(data_of):
    data = data_of(ROWS + [{**row, "input": row["input"].upper().replace(" ", "  ")} for row in ROWS], eval_examples=8)
    assert (len(data.held_out), data.set_aside) == (8, 16)


def test_what_an_ancestor_trained_on_is_never_held_out(data_of):
    parent = data_of(max_examples=50, eval_examples=0)
    for child in (data_of(seen=parent.rows, eval_examples=30), data_of(ROWS[:1], ROWS, seen=parent.rows)):
        assert len(child.held_out) >= 30
        assert not set(inputs(child.held_out)) & set(inputs(parent.rows))


def test_held_out_rows_that_are_also_trained_on_are_left_out_with_a_count(data_of):
    data = data_of(ROWS[:60], ROWS[57:] + ROWS[-2:])
    assert (len(data.rows), len(data.held_out)) == (60, 40)
    assert "3 held-out rows left out" in data.warnings[0]
    assert "2 repeated held-out rows left out" in data.warnings[1]


def test_max_examples_is_a_seeded_sample_in_file_order(data_of):
    first, again, other = (data_of(max_examples=20, eval_examples=0, seed=seed) for seed in (1, 1, 2))
    numbers = [row.example.number for row in first.rows]
    assert inputs(first.rows) == inputs(again.rows) != inputs(other.rows)
    assert numbers == sorted(numbers) != list(range(20))


def test_unusable_rows_are_counted_and_named(data_of):
    rows = [ROWS[0], {"input": "x" * 200, "output": "y"}, {"input": "a", "output": None}, {"input": " ", "output": "b"}]
    data = data_of(rows, max_context_tokens=64, eval_examples=0)
    assert data.dropped == {"too long": 1, "empty output": 1, "empty input": 1}
    assert "too long (over train.max_context_tokens = 64): rows.jsonl line 2" in data.warnings[0]
    with pytest.raises(InputError, match="no rows are left to train on\n1 training row dropped, too long"):
        data_of(rows[1:2], max_context_tokens=64)


def test_a_prompt_must_leave_room_for_its_completion(data_of):
    rows = [ROWS[0], {"input": "x" * 30, "output": "y"}]
    assert data_of(rows, algorithm="grpo", max_context_tokens=64, max_completion_tokens=30).dropped == {"too long": 1}


def test_a_tiny_dataset_is_trained_whole_and_says_that_it_gets_no_verdict(data_of):
    data = data_of(ROWS[:8], batch_size=2, epochs=2)
    assert (len(data.rows), data.held_out, data.steps) == (8, [], 8)
    assert "there will be no verdict" in data.warnings[0]


def test_sft_answers_are_capped_a_little_above_the_longest_reference(data_of):
    data = data_of(held_out=[{"input": "a", "output": "x" * 39}, {"input": "b", "output": "y"}])
    assert 40 < make_profile(data, None, False, MODELS["Qwen/Qwen3-4B"], None).turn_tokens < 60


def test_prepared_rows_are_not_held_as_python_objects(data_of):
    def held_bytes(count):
        rows = [{"input": f"question {number} " * 30, "output": str(number)} for number in range(count)]
        tracemalloc.start()
        try:
            data = data_of(rows, eval_examples=0)
            gc.collect()
            assert len(data.rows) == count
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    held_bytes(10)  # What is imported and compiled at the first use stays.
    # A row's text alone has about 400 bytes, and a list of its tokens 3,000.
    assert (held_bytes(1200) - held_bytes(200)) / 1000 < 200


def test_half_an_emoji_in_a_calls_arguments_names_its_line(data_of):
    call = {"function": {"name": "post", "arguments": '{"text": "\\ud83d"}'}}
    row = {"messages": [{"role": "user", "content": "Post it."}, {"role": "assistant", "tool_calls": [call]}]}
    with pytest.raises(InputError, match=r"line 1: in the arguments text of the call to `post`, the text holds half"):
        data_of([row])


def test_chats_that_all_end_alike_keep_their_cases_when_one_goes_on(data_of):
    def exchange(asked, answered):
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]

    thanks = exchange("Thanks!", "You're welcome!")
    chats = [[*exchange(f"question {number}", f"answer {number}"), *thanks] for number in range(100)]
    chats.append([*exchange("one", "two"), *thanks, *exchange("three", "four")])
    assert len(data_of([{"messages": messages} for messages in chats], eval_examples=10).cases) == 10
