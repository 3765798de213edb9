"""Request logs: each row repeats the last one's answer, and holds the API's whole request and response."""

import json

import pytest

from flash.cli.preflight.environment import check_in_place, find_subject
from tests.data.test_row_meaning import chat, read, read_by_code, write

RETRY = chat("Double 1.", "99", "Wrong, try again.", "2")
REJECTED = {"messages": RETRY[:2], "feedback": "thumbs_down"}


def trained(examples):
    """What SFT imitates."""
    return [
        message["content"]
        for example in examples
        if not example.drop_reason
        for message in (example.prompt + example.answer)[len(example.prompt) - example.earlier_turns :]
        if message["role"] == "assistant" and message.get("weight") != 0
    ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "rejected",
    [
        REJECTED,
        {"messages": RETRY[:1], "response": "<think>Hm.</think> 99", "feedback": "thumbs_down"},
        {"messages": RETRY[:2], "expected": "2", "answer": "2", "correct": False},
        {"messages": [{"role": "system", "content": "It is noon."}, *RETRY[:2]], "rating": -1},
        {"messages": [RETRY[0], RETRY[1] | {"feedback": "thumbs_down"}]},
    ],
)
def test_a_rejected_answer_is_only_context_where_it_comes_again(tmp_path, rejected, order):
    examples = read(tmp_path, [rejected, {"messages": RETRY}][::order])
    assert trained(examples) == ["2"]
    assert [message["content"] for message in examples[::order][1].prompt] == ["Double 1.", "99", "Wrong, try again."]


@pytest.mark.parametrize("reader", [read, read_by_code])
def test_only_the_rejected_answer_to_that_message_is_left_out(tmp_path, reader):
    rows = [
        {"messages": RETRY, "feedback": "thumbs_up"},
        {"messages": RETRY[:3]},
        {"messages": RETRY[:2], "feedback": None},
        {"messages": chat("Triple 33.", "99", "Thanks.", "Welcome.")},
        REJECTED,
    ]
    assert trained(reader(tmp_path, rows)) == ["2", "99", "Welcome."]


def test_a_rejected_answer_takes_its_tool_calls_along(tmp_path):
    call = {"role": "assistant", "content": "Let me see.", "tool_calls": [{"name": "f", "arguments": {}}]}
    first = [RETRY[0], call, {"role": "tool", "content": "1"}, RETRY[1]]
    rows = [{"messages": first, "feedback": "thumbs_down"}, {"messages": first + RETRY[2:]}]
    assert trained(read(tmp_path, rows)) == ["2"]


def test_a_weight_of_0_and_a_good_mark_hold_for_their_own_rows(tmp_path):
    unweighted = {"messages": [RETRY[0], RETRY[1] | {"weight": 0}, *RETRY[2:]]}
    assert trained(read(tmp_path, [unweighted, {"messages": RETRY}])) == ["2", "99", "2"]
    assert trained(read(tmp_path, [REJECTED, REJECTED | {"feedback": "thumbs_up"}])) == ["99"]


@pytest.mark.parametrize("algorithm", [None, "sft"])
def test_a_check_counts_the_bad_marks_and_does_not_call_their_column_unused(tmp_path, algorithm):
    file = write(tmp_path, [{"id": 1, "messages": RETRY, "feedback": None}, REJECTED])
    assert check_in_place(find_subject(str(file), [])[0], algorithm, file).notes == [
        "a.jsonl: training does not use 1 answer that `feedback` marks as bad",
        "a.jsonl: columns that training does not use: id",
    ]


def logged_call(messages, answer, feedback=None):
    response = {"id": "1", "choices": [{"message": {"role": "assistant", "content": answer}}]}
    request = {"model": "m", "messages": messages, "tools": [{"name": "f"}]}
    return {"request": request, "response": response, "feedback": feedback}


@pytest.mark.parametrize(
    ("reader", "name", "input"),
    [
        (read, "a.jsonl", None),
        (read, "a.jsonl", "request"),
        (read, "a.jsonl", "request.messages"),
        (read, "a.csv", None),
        (read_by_code, "a.jsonl", None),
    ],
)
def test_a_raw_log_of_requests_and_responses_needs_no_settings(tmp_path, reader, name, input):
    failed = logged_call(RETRY[:3], "") | {"response": {"error": {"message": "Rate limit reached"}}}
    rows = [logged_call(RETRY[:3], "2"), logged_call(RETRY[:1], "99", "thumbs_down"), failed]
    if name == "a.csv":
        rows = [row | {key: json.dumps(row[key]) for key in ("request", "response")} for row in rows]
    examples = reader(tmp_path, rows, name=name, input=input)
    assert [text for text in trained(examples) if text] == ["2"]
    assert examples[0].prompt + examples[0].answer == RETRY
    assert examples[0].tools[0]["function"]["name"] == "f"


def test_a_requests_system_prompt_is_kept_and_a_thread_to_read_stays_json(tmp_path):
    request = {"model": "m", "system": [{"type": "text", "text": "Be brief."}], "messages": RETRY[:1]}
    thread = {"customer": "Ada", "messages": RETRY[:1]}
    logged, summarized = read(tmp_path, [{"input": cell, "output": "2"} for cell in (request, thread)])
    assert logged.prompt == [{"role": "system", "content": "Be brief."}, RETRY[0]]
    assert json.loads(summarized.input) == thread
