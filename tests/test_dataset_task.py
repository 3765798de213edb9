import json
import re

import pytest

from flash.core.errors import InputError
from flash.envs.rewards import REWARDS
from tests.tasks import load_task, make_spec

PAIRS = [("Café, please", "drink"), ('Two\nlines "here"', "007")]
CSV = 'input,output\n"Café, please",drink\n"Two\nlines ""here""",007\n'


def read(tmp_path, name, content, **environment):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_task(make_spec(dataset=tmp_path / name, **environment), tmp_path).train


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", '\nInput ;OUTPUT\nCafé, please;drink\n;\n"Two\nlines ""here""";007'),
        ("a.jsonl", "\n\n".join(json.dumps({"prompt": q, "completion": a}) for q, a in PAIRS)),
        ("a.json", json.dumps({"data": [{"question": q, "answer": a} for q, a in PAIRS]})),
    ],
)
def test_the_same_rows_in_any_form(tmp_path, name, content):
    assert [(example.input, example.expected) for example in read(tmp_path, name, content)] == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"input": "a", "output": "b"}\n\n{"input": oops}', "a.jsonl line 3: not valid JSON"),
        ("a.jsonl", "[1, 2]", "a.jsonl line 1: a row must be an object"),
        ("a.jsonl", '{"input": "\\ud83d", "output": "b"}', "a.jsonl line 1: the text holds half of a surrogate"),
        ("a.jsonl", '{"input": "a", "output": "b", "tools": [{}]}', "does not train on `tools`"),
        ("a.jsonl", '{"instruction": "Translate", "input": "a", "output": "b"}', "both `instruction` and `input`"),
        ("a.jsonl", '{"messages": [{"role": "human", "content": "a"}]}', "a message's role is `human`"),
        ("a.csv", 'input,output\n"a\nb",c\nd,e,f\n', "a.csv line 4: 3 values under 2 column names"),
        ("a.csv", 'input,output\n"a,b\nc,d\n', "a.csv line 2: a quote is not closed"),
        ("a.csv", "input,output\ncaf\xe9,b\n".encode("cp1252"), "a.csv line 2: this is not UTF-8"),
        ("a.csv", "text,label\na,b\n", "none of the columns (text, label) has a usual name for the input"),
        ("a.csv", "input,label\na,b\n", "has a usual name for the output"),
        ("a.csv", "input,output\n", "a.csv: the file has no rows"),
        ("a.xlsx", "", "a.xlsx: Flash reads"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, name, content)


def test_named_columns_and_system_prompt(tmp_path):
    (example,) = read(tmp_path, "a.csv", "text,label\nhi,greeting\n", input="text", output="label", system="Sort it.")
    assert example.prompt == [{"role": "system", "content": "Sort it."}, {"role": "user", "content": "hi"}]
    assert example.expected == "greeting"
    with pytest.raises(InputError, match="did you mean `label`"):
        read(tmp_path, "a.csv", "text,label\nhi,greeting\n", input="text", output="lable")


def test_a_logged_conversation_trains_every_assistant_turn(tmp_path):
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    (example,) = read(tmp_path, "a.jsonl", json.dumps({"messages": messages}))
    assert (example.prompt, example.expected, example.trains_prompt) == (messages[:3], "d", True)


@pytest.mark.parametrize(
    ("reward", "response", "expected", "right"),
    [
        ("exact", " card_arrival\n", "card_arrival", True),
        ("exact", "card_arrival.", "card_arrival", False),
        ("contains", "It is PARIS, of course", "Paris", True),
        ("contains", "Lyon", "Paris", False),
        ("number", "First 12, so $1,250.00.", "12 + 1238\n#### 1,250", True),
        ("number", "It falls to -3", "#### -3", True),
        ("number", "It is 3", "#### -3", False),
        ("number", "10-3", "3", True),
        ("number", "about .5", "0.50", True),
        ("number", "no idea", "0", False),
        ("math", r"So it is $\boxed{\frac{2}{4}}$", r"\frac{1}{2}", True),
        ("math", r"$\boxed{x + 2}$", "x + 1", False),
        ("json", 'Here:\n```json\n{"b": [1], "a": 2.0}\n```', '{"a": 2, "b": [1]}', True),
        ("json", '{"a": 1}', '{"a": true}', False),
        ("json", "{", "null", False),
    ],
)
@pytest.mark.timeout(600, method="thread")  # math_verify sets an alarm of its own.
def test_rewards(reward, response, expected, right):
    assert REWARDS[reward](response, expected) is right


def test_the_number_reward_reads_every_gsm8k_answer(public_data, tmp_path):
    task = load_task(make_spec(dataset=public_data / "gsm8k" / "test.jsonl", reward="number"), tmp_path)
    assert len(task.train) == 1319
    for example in task.train:
        answer = int(example.expected.rpartition("#### ")[2].replace(",", ""))
        assert [task.score(example, f"So it is {guess}.").value for guess in (answer, answer + 1)] == [1, 0]
