"""Nothing that a case asks has been trained on: not in its own row, in its conversation, or in a near-duplicate."""

import math
import random
import re
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.chat.tokenizing.estimate import TokenEstimator
from flash.data.prepare import choose_rows
from flash.data.splits import near_duplicates
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import load_task, make_spec

ENDINGS = ["", ".", "!", " thx"]


def split(rows, held_out=None, split_by_input=False, algorithm="sft", reward=None, **train):
    with tempfile.TemporaryDirectory() as scratch:
        files = {"dataset": write_rows(Path(scratch, "rows.jsonl"), rows)}
        if held_out:
            files["eval_dataset"] = write_rows(Path(scratch, "held.jsonl"), held_out)
        spec = make_spec(algorithm, train=train, **files | ({"reward": reward} if reward else {}))
        return choose_rows(spec, load_task(spec, scratch), TokenEstimator(None), set(), split_by_input)


def text(chance, words=6):
    return " ".join("".join(chance.choices("abcdefghijklmnop", k=5)) for _ in range(words))


def messages_of(exchanges):
    turns = [(("user", asked), ("assistant", answered)) for asked, answered in exchanges]
    return [{"role": role, "content": content} for pair in turns for role, content in pair]


def request_log(conversations, window=99):
    return [
        {"messages": messages_of(exchanges[max(0, end - window) : end])}
        for exchanges in conversations
        for end in range(1, len(exchanges) + 1)
    ]


def numbered_conversations(count, turns=3, seed=0):
    """Each question begins with its conversation's number."""
    chance = random.Random(seed)
    return [[(f"{number} {text(chance)}", chance.choice("ABCD")) for _ in range(turns)] for number in range(count)]


def first_words(rows):
    return {row.example.prompt[-1]["content"].split()[0] for row in rows}


def exchanges_of(row):
    """Those that are trained on, or scored."""
    pairs = pairwise(row.example.prompt + row.example.answer)
    return {(a["content"], b["content"]) for a, b in pairs if b["role"] == "assistant" and b.get("weight", 1)}


@pytest.mark.parametrize("window", [99, 2])
def test_a_conversation_in_a_request_log_is_held_out_whole(window):
    data = split(request_log(numbered_conversations(60), window))
    assert (len(data.held_out), data.set_aside, len(first_words(data.held_out))) == (18, 18, 6)
    assert not first_words(data.held_out) & first_words(data.rows)
    assert len(set(data.clusters.values())) == 6


def test_a_log_of_prompts_alone_is_held_out_by_conversation_too():
    rows = [{"messages": row["messages"][:-1]} for row in request_log(numbered_conversations(60))]
    data = split(rows, algorithm="opd", teacher_model="a/b")
    assert len(data.held_out) == 18 and not first_words(data.held_out) & first_words(data.rows)


def test_a_log_that_the_user_has_split_by_request_gives_nothing_away():
    rows = request_log(numbered_conversations(60))
    data = split([row for at, row in enumerate(rows) if at % 10], rows[::10])
    assert len(data.held_out) == 18 and not first_words(data.held_out) & first_words(data.rows)
    assert "36 training rows set aside" in data.warnings[0]


def test_follow_ups_to_one_opening_are_one_conversation():
    branches = [[opening, follow_up] for opening, *rest in numbered_conversations(60, 6) for follow_up in rest]
    data = split([{"messages": messages_of(branch)} for branch in branches])
    assert len(data.held_out) == 30 and not first_words(data.held_out) & first_words(data.rows)


def test_one_of_a_few_long_conversations_is_held_out():
    data = split(request_log(numbered_conversations(3, 60)), max_examples=1)
    assert (len(data.held_out), data.set_aside, len(set(data.clusters.values()))) == (18, 60, 1)


def test_a_greeting_does_not_join_all_conversations_and_is_not_scored():
    data = split(request_log([[("hi", "Hello!"), *rest] for rest in numbered_conversations(60, 2)]))
    assert len(data.held_out) == 18 and len(data.rows) > 150
    assert all(("hi", "Hello!") not in exchanges_of(row) for row in data.held_out)
    assert not first_words(data.held_out) & first_words(data.rows)


def test_conversations_that_all_end_in_one_question_are_still_cases():
    data = split([{"messages": messages_of([*one, ("Which?", one[0][1])])} for one in numbered_conversations(100, 1)])
    assert (len(data.held_out), data.set_aside) == (10, 10)


def test_few_shot_prompts_that_quote_other_rows_still_leave_cases():
    chance = random.Random(0)
    pairs = [(text(chance), text(chance, 1)) for _ in range(300)]
    rows = [{"input": messages_of([*chance.sample(pairs, 2), pair])[:-1], "output": pair[1]} for pair in pairs]
    data = split(rows, reward="exact")
    trained = set().union(*map(exchanges_of, data.rows))
    assert len(data.held_out) >= 15
    assert not any((row.example.prompt[-1]["content"], row.example.expected) in trained for row in data.held_out)


EXCHANGES = st.tuples(st.sampled_from([f"q{n}" for n in range(25)]), st.sampled_from("AB"))


@given(
    conversations=st.lists(st.lists(EXCHANGES, min_size=1, max_size=4), min_size=8, max_size=40),
    window=st.integers(1, 4),
    kept=st.randoms(use_true_random=False),
    own_test_set=st.booleans(),
)
def test_no_held_out_turn_occurs_in_a_training_row(conversations, window, kept, own_test_set):
    """So few questions make conversations that branch, repeat and cross. The log also lacks some requests."""
    rows = [row for at, row in enumerate(request_log(conversations, window)) if at < 6 or kept.random() < 0.8]
    data = split(rows[4:], rows[:4]) if own_test_set else split(rows, eval_examples=6)
    trained = set().union(*map(exchanges_of, data.rows))
    assert not any(exchanges_of(row) & trained for row in data.held_out)


def with_variants(variants, words=6, count=100):
    chance = random.Random(0)
    texts = [(f"t{number}x {text(chance, words - 1)}".strip(), chance.choice("ABC")) for number in range(count)]
    return [{"input": variant(base), "output": label} for base, label in texts for variant in variants]


def marks(rows):
    return {word for row in rows for word in row.example.input.strip(".!").split() if word[0] + word[-1] == "tx"} - {
        "thx"
    }


@pytest.mark.parametrize("words", [1, 3, 12, 200])
def test_near_duplicates_with_the_same_answer_fall_on_one_side(words):
    data = split(with_variants([lambda base, ending=ending: base + ending for ending in ENDINGS], words))
    assert (len(marks(data.held_out)), data.set_aside) == (40, 160)
    assert not marks(data.held_out) & marks(data.rows)


@pytest.mark.parametrize(
    "variant",
    [
        lambda base: f"Hello, {base}",
        lambda base: base[:-1],
        lambda base: f"{base} ref {hash(base) % 10**6}",
        lambda base: " ".join([*base.split()[:5], "please", *base.split()[5:]]),
    ],
)
def test_greetings_typos_ids_and_fillers_make_no_new_case(variant):
    data = split(with_variants([str, variant], 10))
    assert len(data.held_out) == 20 and not marks(data.held_out) & marks(data.rows)


@pytest.mark.parametrize("words", [3, 10])
def test_a_ticket_number_or_a_time_makes_no_new_case(words):
    chance = random.Random(1)
    stamped = [lambda base: f"Ticket {chance.randrange(10**6)} at 10:{chance.randrange(60)}: {base}"] * 4
    rows = [row | {"input": re.sub(r"t(\d+)x", spelt_out, row["input"])} for row in with_variants(stamped, words)]
    data = split(rows)
    assert len(data.held_out) == 40 and not marks(data.held_out) & marks(data.rows)


def spelt_out(mark):
    return f"t{mark[1].translate(str.maketrans('0123456789', 'ghijklmnop'))}x"


def test_answers_that_differ_by_a_closing_word_are_the_same():
    chance = random.Random(0)
    pairs = [(f"t{number}x {text(chance)}", text(chance, 8)) for number in range(100)]
    data = split([{"input": asked + end, "output": answer + end} for asked, answer in pairs for end in ENDINGS])
    assert len(data.held_out) == 40 and not marks(data.held_out) & marks(data.rows)


@pytest.mark.parametrize(("symbols", "length"), [("01", 24), ("XO_", 9), ("0123456789", 8)])
def test_inputs_of_few_distinct_words_are_told_apart_by_their_order(symbols, length):
    chance = random.Random(0)
    inputs = {" ".join(chance.choices(symbols, k=length)): chance.choice("AB") for _ in range(1000)}
    data = split([{"input": asked, "output": label} for asked, label in inputs.items()])
    assert len(data.held_out) == data.set_aside == len(inputs) // 10


def test_near_duplicates_are_found_in_a_script_without_spaces():
    chance = random.Random(0)
    texts = [("".join(chr(0x4E00 + chance.randrange(900)) for _ in range(12)), chance.choice("AB")) for _ in range(80)]
    data = split([{"input": base + ending, "output": label} for base, label in texts for ending in ("", "。", "谢谢")])
    held, trained = ({row.example.input[:12] for row in rows} for rows in (data.held_out, data.rows))
    assert len(held) == 24 and not held & trained


def test_near_duplicates_within_a_test_set_count_once():
    rows = with_variants([lambda base, ending=ending: base + ending for ending in ENDINGS])
    data = split(rows[40:], rows[:40])
    assert (len(data.held_out), len(set(data.clusters.values())), data.set_aside) == (40, 10, 0)


def test_a_templated_task_whose_answers_differ_keeps_its_cases():
    data = split([{"input": f"What is {a} + {b}?", "output": str(a + b)} for a in range(20) for b in range(20)])
    assert len(data.held_out) == 40 and data.set_aside <= 80


def test_a_long_instruction_in_every_row_makes_no_near_duplicates():
    chance = random.Random(0)
    instruction = text(chance, 150)
    data = split([{"input": f"{instruction} {text(chance, 3)}", "output": chance.choice("AB")} for _ in range(200)])
    assert (len(data.held_out), data.set_aside) == (20, 20)


def test_a_run_from_a_checkpoint_of_format_1_keeps_its_rows_and_loses_the_cases_that_they_give_away():
    rows = with_variants([str], count=150) + with_variants([lambda base: base + "!"], count=50)
    data = split(rows, split_by_input=True)
    assert (len(data.rows), data.set_aside) == (180, 20)
    assert 2 <= len(data.held_out) < 20 and not marks(data.held_out) & marks(data.rows)


def templated_rows(count, seed):
    """Six slots of eight values, some rows with a typo or an ending, and answers too long to be classes."""
    chance = random.Random(seed)
    slots = [text(chance, 8).split() for _ in range(6)]
    rows = []
    for _ in range(count):
        asked = "Write about the " + " and the ".join(chance.choice(values) for values in slots)
        rows.append({"input": asked, "output": text(chance)})
    twins = [row | {"input": row["input"] + chance.choice([" thx", "s", " please do"])} for row in rows[: count // 3]]
    return rows + twins


@pytest.mark.parametrize("seed", range(3))
def test_both_indexes_find_the_same_near_duplicates(monkeypatch, seed):
    found = []
    for most_hits in (-1, math.inf):
        monkeypatch.setattr(near_duplicates, "MAX_ANCHOR_HITS", most_hits)
        data = split(templated_rows(300, seed))
        assert data.set_aside > len(data.held_out) == 40
        found.append([row.example.number for row in [*data.held_out, *data.rows]])
    assert found[0] == found[1]


def test_rows_that_fill_one_template_are_not_each_compared_with_each_case(monkeypatch):
    compared = []
    monkeypatch.setattr(near_duplicates.NearDuplicates, "_are_alike", lambda *_: compared.append(1))
    data = split(templated_rows(3000, 0))
    assert len(data.held_out) == 400 and len(compared) < 10 * 4000
