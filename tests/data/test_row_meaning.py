"""Rows mean what their author meant: rejected answers, JSON outputs, code pages, nested columns and splits."""

import csv
import gzip
import io
import json
from contextlib import closing

import openpyxl
import pytest

from flash.core.errors import InputError
from flash.data.formats.error_cells import ERROR_CELL
from flash.data.prepare import choose_rows
from flash.data.readers import detect_encodings, read_records
from flash.data.sources import data_files
from flash.envs import datasets
from flash.envs.conventions import find_files
from flash.spec.loading import load_spec
from tests.support.harness.scripted import RENDERER
from tests.support.harness.tasks import load_task, make_spec, write_files

SCORER = """
class Sums:
    def score_response(self, example, text):
        return float(text == example.output)

def load_environment():
    return Sums()
"""


def write(folder, rows, name="a.jsonl"):
    if name.endswith(".csv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        (folder / name).write_text(text.getvalue())
    elif name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for cells in (rows[0], *(row.values() for row in rows)):
            book.active.append(list(cells))
        book.save(folder / name)
    else:
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def read(folder, rows, algorithm="sft", name="a.jsonl", **environment):
    train = {"teacher_model": "t"} if algorithm == "opd" else {}
    spec = make_spec(algorithm, train=train, dataset=write(folder, rows, name), **environment)
    with closing(load_task(spec, folder)) as task:
        return task.train


def read_by_code(folder, rows, code=SCORER, **environment):
    write_files(folder, {"env/environment.py": code})
    return read(folder, rows, id=folder / "env", **environment)


def answers(examples):
    return [example.expected for example in examples if not example.drop_reason]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


FORMATS = {
    "messages": lambda question, answer: {"messages": chat(question, answer)},
    "sharegpt": lambda question, answer: {"conversations": sharegpt(question, answer)},
    "completion": lambda question, answer: {"prompt": question, "completion": answer},
    "chat completion": lambda question, answer: {"prompt": chat(question), "completion": chat("", answer)[1:]},
    "input": lambda question, answer: {"input": question, "output": answer},
    "question": lambda question, answer: {"question": question, "answer": answer},
    "alpaca": lambda question, answer: {"instruction": question, "input": "", "output": answer},
}
GOOD = ["2", "4", "6", "8"]


def rated(dataset_format, column="label", good=True, bad=False):
    """Each question twice: with its answer, and with 99."""
    rows = []
    for answer in GOOD:
        question = f"Double {int(answer) // 2}."
        rows.append(FORMATS[dataset_format](question, answer) | {column: good})
        rows.append(FORMATS[dataset_format](question, "99") | {column: bad})
    return rows


@pytest.mark.parametrize("dataset_format", FORMATS)
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("label", "good", "bad"),
        ("kto_tag", True, False),
        ("rating", 1, -1),
        ("rating", 0, -1),
        ("Rating", 1.0, 0.0),
        ("rating", "1", "(1)"),
        ("feedback", "thumbs_up", "thumbs_down"),
        ("user_feedback", None, "Thumbs Down"),
        ("thumbs", "👍🏽", "👎🏽"),
        ("thumbs", "Up.", "Down."),
        ("thumbs", "up", "\uff44\uff4f\uff57\uff4e"),
        ("feedback", {"value": "like"}, {"value": "dislike"}),
        ("isCorrect", "TRUE", "FALSE"),
        ("Helpful?", "Yes", "No"),
        ("Was this answer helpful? (Y/N)", "Y", "N"),
        ("Correct (yes/no):", "yes", "no"),
        ("Bad?", "n", "y"),
        ("thumbs_down", False, True),
        ("rejected", False, True),
        ("reward", 1, 0),
        ("status", "pending", "rejected"),
        ("metadata", {"rating": 1}, {"rating": -1}),
    ],
    ids=str,
)
def test_a_rejected_answer_is_dropped_in_any_format(tmp_path, dataset_format, column, good, bad):
    examples = read(tmp_path, rated(dataset_format, column, good, bad))
    assert answers(examples) == GOOD
    assert all(example.drop_reason.startswith(f"a rejected answer (by `{column}") for example in examples[1::2])


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("thumbs_up", "WAHR", "FALSCH"),
        ("thumbs_down", "FAUX", "VRAI"),
        ("thumbs_down", "", "👎"),
        ("thumbs", "n/a", "down"),
        ("Helpful?", "Ja", "Nein"),
        ("Helpful?", "Yes, no complaints", "No, wrong price"),
        ("Bewertung", "👍", "👎🏽"),
        ("Bewertung", "-", "Thumbs down"),
        ("metadata", {"avis": "👍"}, {"avis": "👎"}),
        ("feedback", "thumbs up", "thumbs down - wrong price"),
        ("feedback", "no complaints", "The price that it gave me is last year's, so 👎"),
        ("feedback", "not bad: quick", "Bad: too long"),
    ],
    ids=str,
)
def test_a_mark_is_read_in_other_languages_and_with_its_reason(tmp_path, column, good, bad):
    assert answers(read(tmp_path, rated("question", column, good, bad))) == GOOD


@pytest.mark.parametrize(("column", "value"), [("thumbs_up", "нет"), ("thumbs_down", "x"), ("thumbs_down", 3)])
def test_a_verdict_that_cannot_be_read_is_refused_by_name(tmp_path, column, value):
    with pytest.raises(InputError, match=f"line 2: `{column}` rates the answers, but `{value}` reads as neither"):
        read(tmp_path, rated("question", column, "", value))


def test_a_thumb_among_other_things_is_no_rating(tmp_path):
    rows = [{"messages": chat(emoji, emoji), "emoji": emoji, "class": "👎"} for emoji in "👎🍎🚗"]
    rows[0]["messages"][1]["name"] = "bot"
    assert answers(read(tmp_path, rows)) == list("👎🍎🚗")


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0)])
def test_a_csv_rates_as_json_does(tmp_path, good, bad):
    assert answers(read(tmp_path, rated("messages", "label", good, bad), name="a.csv")) == GOOD


def test_a_run_counts_the_rejected_answers_and_trains_the_rest(tmp_path):
    spec = make_spec(dataset=write(tmp_path, rated("messages")), train={"eval_examples": 0})
    data = choose_rows(spec, load_task(spec, tmp_path), RENDERER, set())
    assert [row.example.expected for row in data.rows] == GOOD
    assert data.dropped == {"a rejected answer (by `label`)": 4}


def test_a_rejected_answer_is_no_reference(tmp_path):
    assert answers(read(tmp_path, rated("messages"), "grpo", reward="exact")) == GOOD
    distilled = read(tmp_path, rated("messages"), "opd")
    assert answers(distilled) == ["2", None, "4", None, "6", None, "8", None]
    assert distilled[1].prompt == chat("Double 1.")


def test_a_rejected_log_keeps_its_true_answer_for_the_reward(tmp_path):
    rows = [{"messages": chat("Double 1.", "99"), "answer": "2", "correct": False}]
    assert answers(read(tmp_path, rows, "grpo", reward="exact")) == ["2"]
    assert answers(read(tmp_path, rows)) == []


@pytest.mark.parametrize("mark", [{"rating": -1}, {"feedback": "thumbs_down"}, {"weight": 0}], ids=str)
def test_a_turn_that_is_rated_down_is_neither_trained_nor_the_reference(tmp_path, mark):
    first = chat("a", "99", "c", "d")
    last = chat("a", "b", "c", "99")
    alone = chat("a", "99")
    for message in (first[1], last[3], alone[1]):
        message |= mark
    examples = read(tmp_path, [{"messages": one} for one in (first, last, alone)], reward="exact")
    assert answers(examples) == ["d", "b"]
    assert examples[0].prompt[1]["weight"] == 0


def test_a_thumbs_down_covers_the_tool_calls_that_led_to_the_answer(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    first, bad, second, good = chat("a", "99", "c", "d")
    result = {"role": "tool", "content": "1"}
    messages = [first, call, result, bad | {"feedback": "thumbs_down"}, second, call, result, good]
    (example,) = read(tmp_path, [{"messages": messages, "tools": [{"name": "f"}]}])
    assert [one.get("weight") for one in example.prompt if one["role"] == "assistant"] == [0, 0, None]


def test_the_warning_of_a_scale_names_its_lowest_rows_too(tmp_path):
    rows = [{"input": f"q{stars}", "output": "a", "rating": stars} for stars in (1, 5, 4)]
    assert ["is a scale" in example.warning for example in read(tmp_path, rows)] == [True] * 3


@pytest.mark.parametrize(("output", "kept"), [("response", []), ("answer", ["2"]), ("correction", ["2"])])
def test_a_rating_is_of_the_models_answer_and_not_of_its_correction(tmp_path, output, kept):
    row = {"input": "Double 1.", "response": "99", "answer": "2", "correction": "2", "feedback": "thumbs_down"}
    assert answers(read(tmp_path, [row], output=output)) == kept


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (lambda n: {"text": f"t{n}", "label": n % 2}, {"input": "text", "output": "label"}),
        (lambda n: {"prompt": f"t{n}", "label": bool(n % 2)}, {"output": "label"}),
        (lambda n: {"text": f"t{n}", "rating": n % 3 - 1}, {"input": "text", "output": "rating"}),
        (lambda n: {"text": f"t{n}", "topic": "abc"[n % 3], "label": n % 2}, {"input": "text", "output": "topic"}),
        (lambda n: {"input": f"t{n}", "topic": "abc"[n % 3], "approved": n < 5}, {"output": "topic"}),
        (lambda n: {"input": f"t{n}", "output": "abc"[n % 3], "urgent": n % 2}, {}),
        (lambda n: {"input": f"t{n}", "output": f"a{n}", "label": "nva"[n % 3]}, {}),
        (lambda n: {"input": f"t{n}", "output": ("ham", "spam")[n % 2], "label": n % 2}, {}),
        (lambda n: {"question": f"t{n}", "answer": ("no", "yes")[n % 2], "label": bool(n % 2)}, {}),
        (lambda n: {"messages": chat(f"t{n}", ("negative", "positive")[n % 2]), "label": n % 2}, {}),
        (lambda n: {"messages": chat(f"t{n}", f"intent {n % 4}"), "label": n % 4}, {}),
        (lambda n: {"input": f"t{n}", "output": f"r{n}", "label": ("negative", "neutral")[n % 2]}, {}),
        (lambda n: {"input": f"t{n}", "output": f"r{n}", "score": n / 10}, {}),
    ],
)
def test_a_class_is_no_rating(tmp_path, row, names):
    assert len(answers(read(tmp_path, [row(n) for n in range(12)], **names))) == 12


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (lambda n: {"input": f"t{n}", "french": f"r{n}", "label": n % 2}, {"output": "french"}),
        (lambda n: {"input": f"t{n}", "output": "abc"[n % 3], "label": n % 2}, {}),
        (lambda n: {"messages": chat(f"t{n}", ("ham", "spam")[n % 2]), "label": n % 2}, {}),
    ],
)
def test_a_label_that_could_be_either_is_named_with_its_fix(tmp_path, row, names):
    rows = [row(n) for n in range(12)]
    with pytest.raises(InputError, match=r"line 1: `label` may mark this answer as a bad one.*`kto_tag`.*`class`"):
        read(tmp_path, rows, **names)
    for name, kept in (("kto_tag", 6), ("class", 12)):
        renamed = [{name if key == "label" else key: value for key, value in one.items()} for one in rows]
        assert len(answers(read(tmp_path, renamed, **names))) == kept


@pytest.mark.parametrize("dataset_format", ["messages", "completion", "input"])
def test_an_environments_rejected_answers_are_dropped_too(tmp_path, dataset_format):
    examples = read_by_code(tmp_path, rated(dataset_format))
    assert answers(examples) == GOOD
    assert examples[1].drop_reason == "a rejected answer (by `label`)"


@pytest.mark.parametrize(("written", "stated"), [("cp1251", None), ("koi8-r", "koi8-r")])
def test_an_environment_server_reads_a_code_page_without_chardet(tmp_path, written, stated):
    code = """
import sys
sys.modules["chardet"] = None
from flash.envs import load_task_examples
class Cards:
    dataset = load_task_examples("dataset/rows.csv")
def load_environment():
    return Cards()
"""
    write_files(tmp_path, {"env/environment.py": code, "env/dataset/rows.csv": ""})
    (tmp_path / "env/dataset/rows.csv").write_bytes(table(TEXTS["cp1251"]).encode(written))
    with closing(load_task(make_spec(id=tmp_path / "env", encoding=stated), tmp_path)) as task:
        assert task.train[0].input == TEXTS["cp1251"]


def test_code_that_reads_the_rating_keeps_the_row_but_not_as_a_reference(tmp_path):
    code = SCORER.replace("example.output", 'str(example.record["label"])')
    assert answers(read_by_code(tmp_path, rated("input"), code)) == ["2", None, "4", None, "6", None, "8", None]


def test_code_may_make_its_output_of_a_label(tmp_path):
    code = """
from flash.envs import TaskExample
rows = [{"text": f"t{n}", "label": n % 2} for n in range(4)]
class Spam:
    dataset = [TaskExample(row, row["text"], output=("ham", "spam")[row["label"]]) for row in rows]
def load_environment():
    return Spam()
"""
    write_files(tmp_path, {"env/environment.py": code})
    with closing(load_task(make_spec(id=tmp_path / "env"), tmp_path)) as task:
        assert answers(task.train) == ["ham", "spam", "ham", "spam"]


PAIR = {
    "conversations": sharegpt("Hi", "Hello", "Double 1."),
    "chosen": {"from": "gpt", "value": "2"},
    "rejected": {"from": "gpt", "value": "99"},
}


@pytest.mark.parametrize(("algorithm", "reward"), [("sft", None), ("grpo", "exact")])
def test_sharegpt_pairs_are_named_as_pairs(tmp_path, algorithm, reward):
    with pytest.raises(InputError, match=r'these are preference pairs.*output = "chosen"'):
        read(tmp_path, [PAIR], algorithm, reward=reward)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_chosen_trains_its_text_and_rejected_never_does(tmp_path, name):
    (example,) = read(tmp_path, [PAIR], name=name, output="chosen")
    assert example.prompt + example.answer == chat("Hi", "Hello", "Double 1.", "2")
    assert answers(read(tmp_path, [PAIR], name=name, output="rejected")) == []


def test_chosen_may_repeat_the_prompt(tmp_path):
    row = {"prompt": "Double 1.", "chosen": chat("Double 1.", "2"), "rejected": chat("Double 1.", "99")}
    (example,) = read(tmp_path, [row], output="chosen")
    assert example.prompt + example.answer == chat("Double 1.", "2")


@pytest.mark.parametrize("reader", [read, read_by_code])
def test_json_keeps_its_order_and_its_characters(tmp_path, reader):
    row = {"input": {"z": "é", "a": 1}, "output": {"reasoning": "返金", "answer": "Rückerstattung"}}
    (example,) = reader(tmp_path, [row])
    assert example.prompt[0]["content"] == '{\n  "z": "é",\n  "a": 1\n}'
    assert example.expected == '{\n  "reasoning": "返金",\n  "answer": "Rückerstattung"\n}'


TEXTS = {
    "cp1250": "Moja karta jeszcze nie dotarła, proszę o pomoc",
    "cp1251": "Моя карта ещё не пришла, что делать?",
    "cp1252": "Où est ma carte? Elle n'est pas arrivée",
    "cp1253": "Η κάρτα μου δεν έχει φτάσει",  # noqa: RUF001
    "cp1254": "Kartım hâlâ gelmedi, ne yapmalıyım? Teşekkürler",  # noqa: RUF001
    "cp932": "カードがまだ届いていません",
    "gbk": "我的卡还没有到。怎么办",
    "cp949": "카드가 아직 도착하지 않았습니다",
    "utf-16-le": "Моя карта ещё не пришла, что делать?",
    "utf-32": "我的卡还没有到。怎么办",
}


def table(text, english=0, rows=10):
    return "input,output\n" + "Where is my order,order\n" * english + f'"{text}",card\n' * rows


@pytest.mark.parametrize("english", [0, 20_000], ids=["throughout", "only at the end"])
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_code_page_reads_as_the_clean_file_does(tmp_path, encoding, english):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table(TEXTS[encoding], english).encode(encoding)))
    *_, last = read_records(tmp_path / "a.csv.gz")
    assert last.fields == {"input": TEXTS[encoding], "output": "card"}


@pytest.mark.parametrize("has_code", [False, True])
def test_the_specs_encoding_replaces_the_detected_one(tmp_path, has_code):
    (tmp_path / "a.csv").write_bytes(table(TEXTS["cp1251"]).encode("koi8-r"))
    write_files(tmp_path, {"env/environment.py": SCORER})
    spec = make_spec(dataset=tmp_path / "a.csv", encoding="koi8-r", id=tmp_path / "env" if has_code else None)
    with closing(load_task(spec, tmp_path)) as task:
        assert task.train[0].input == TEXTS["cp1251"]


def test_load_records_takes_the_encodings_that_it_is_told(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_bytes(table(TEXTS["cp1251"]).encode("cp1251"))
    monkeypatch.setattr(datasets, "_encodings", {})
    monkeypatch.setattr(datasets, "_default_encoding", None)
    datasets.use_encodings(detect_encodings(tmp_path), "utf-8")
    monkeypatch.delattr("chardet.detect_all")
    assert datasets.load_records(tmp_path / "a.csv")[0]["input"] == TEXTS["cp1251"]


def test_an_encoding_that_cannot_be_told_is_asked_for(tmp_path):
    (tmp_path / "a.csv").write_bytes(bytes(range(1, 256)))
    with pytest.raises(InputError, match=r"encoding cannot be told.*encoding = .*cp850.*MS-DOS.*mac_roman.*Macintosh"):
        list(read_records(tmp_path / "a.csv"))
    with pytest.raises(InputError, match=r"cannot be read as utf-16.*environment\.encoding"):
        list(read_records(tmp_path / "a.csv", encoding="utf-16"))


@pytest.mark.parametrize(("rows", "encoding"), [(1000, None), (10, "utf-8")])
def test_a_damaged_byte_spoils_only_its_line(tmp_path, rows, encoding):
    (tmp_path / "a.csv").write_bytes(table(TEXTS["cp1252"], rows=rows).encode() + b"caf\xe9,card\n")
    *whole, damaged = read_records(tmp_path / "a.csv", encoding=encoding)
    assert {record.fields["input"] for record in whole} == {TEXTS["cp1252"]}
    assert "damaged byte" in damaged.fault


@pytest.mark.parametrize("text", [TEXTS["cp1252"], "A café, and nothing else beyond ASCII"])
def test_damaged_utf8_does_not_pass_for_a_code_page(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(table(text).encode() + b"caf\xe9,card\n")
    *whole, damaged = read_records(tmp_path / "a.csv")
    assert {record.fields["input"] for record in whole} == {text} and "damaged byte" in damaged.fault


def test_a_closing_row_of_totals_is_skipped_and_counted(tmp_path):
    write_files(tmp_path, {"a.csv": "input,output,rating\nTotal,3,1\nb,99,0\nc,4,1\nTotal,106,2\n\n"})
    task = load_task(make_spec(dataset=tmp_path / "a.csv"), tmp_path)
    assert answers(task.train) == ["3", "4"]
    assert "a.csv line 5: skipped 1 closing row of totals" in task.notes


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "```csv\ninput,output\na,b\n```", "line 1: this is a Markdown code fence"),
        ("a.jsonl", '# Mine\n{"input": "a", "output": "b"}', "line 1: not valid JSON: It allows no comments"),
        ("a.jsonl", '{"input": "a",}\n', "line 1: not valid JSON: .*comma before"),
    ],
)
def test_what_a_paste_leaves_in_data_is_named(tmp_path, name, text, cause):
    write_files(tmp_path, {name: text})
    with pytest.raises(InputError, match=cause):
        answers(load_task(make_spec(dataset=tmp_path / name), tmp_path).train)


@pytest.mark.parametrize(("text", "cause"), [("```toml\n```", "code fence"), ('model =\xa0"m"', "no-break spaces")])
def test_what_a_paste_leaves_in_a_spec_is_named(tmp_path, text, cause):
    write_files(tmp_path, {"spec.toml": text})
    with pytest.raises(InputError, match=cause):
        load_spec(tmp_path / "spec.toml")


@pytest.mark.parametrize("part", [{"value": "2"}, {"content": "2"}, {"text": {"value": "2", "annotations": []}}])
def test_a_text_part_is_read_under_its_usual_keys(tmp_path, part):
    assert answers(read(tmp_path, [{"messages": chat("Double 1.", [{"type": "text", **part}])}])) == ["2"]


def test_arguments_that_are_encoded_twice_are_read(tmp_path):
    call = {"name": "f", "arguments": json.dumps(json.dumps({"z": "é", "a": 1}))}
    (example,) = read(tmp_path, [{"messages": [*chat("a"), {"role": "assistant", "tool_calls": [{"function": call}]}]}])
    assert list(example.answer[0]["tool_calls"][0]["function"]["arguments"].items()) == [("z", "é"), ("a", 1)]


@pytest.mark.parametrize("reader", [read, read_by_code])
@pytest.mark.parametrize(
    ("cells", "name"),
    [
        ({"reward_model": {"style": "rule", "ground_truth": "2"}}, "reward_model.ground_truth"),
        ({"reward_model": '{"ground_truth": "2"}'}, "reward_model.ground_truth"),
        ({"answers": {"Text": ["2", "two"]}}, "answers.text.0"),
        ({"a.b": "2", "a": {"b": "99"}}, "a.b"),
    ],
)
def test_a_dotted_name_reaches_a_nested_column(tmp_path, reader, cells, name):
    (example,) = reader(tmp_path, [{"task": {"ask": "Double 1."}} | cells], input="task.ask", output=name)
    assert example.prompt + example.answer == chat("Double 1.", "2")


@pytest.mark.parametrize(
    ("row", "output", "cause"),
    [
        ({"input": "a", "truth": {"value": "b"}}, "truth.valeu", "did you mean `truth.value`"),
        ({"messages": chat("a")}, None, "in `messages`, the assistant never answers the user"),
        ({"messages": chat("a", [{"type": "text", "body": "b"}])}, None, "must hold its text under `text` or `value`"),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c")}, None, 'preference pairs.*input = "chosen"'),
    ],
)
def test_a_refusal_names_the_true_cause(tmp_path, row, output, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, [row], output=output)


def test_a_file_of_system_and_assistant_turns_lacks_the_users(tmp_path):
    messages = [{"role": "system", "content": "Write a poem."}, {"role": "assistant", "content": "Roses."}]
    spec = make_spec(dataset=write(tmp_path, [{"messages": messages}]))
    with pytest.raises(InputError, match="1 training row dropped, a conversation with no user turn"):
        choose_rows(spec, load_task(spec, tmp_path), RENDERER, set())


@pytest.mark.parametrize("splits", [("validation", "test"), ("eval", "validation", "test"), ("dev", "test")])
def test_a_dataset_and_an_environment_hold_out_the_same_file(tmp_path, splits):
    write_files(tmp_path, {f"{split}.jsonl": '"a"' for split in ("train", *splits)})
    assert data_files(str(tmp_path), "eval") == [find_files(tmp_path, {}).held_out] == [tmp_path / f"{splits[0]}.jsonl"]


@pytest.mark.parametrize(
    "mark",
    [
        lambda good: {"reaction": "thumbs_up" if good else "thumbs_down"},
        lambda good: {"feedback_score": int(good)},
        lambda good: {"feedback": [{"key": "thumbs", "score": int(good)}]},
    ],
)
def test_the_marks_of_tracing_tools_reject_an_answer(tmp_path, mark):
    chats = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}] for n in range(4)]
    rows = [{"messages": chat} | mark(n != 1) for n, chat in enumerate(chats)]
    assert answers(read(tmp_path, rows)) == ["a0", "a2", "a3"]


@pytest.mark.parametrize(
    "response",
    [
        {"id": "chatcmpl-1", "choices": [{"index": 0, "message": {"role": "assistant", "content": "4"}}], "usage": {}},
        {"id": "msg_1", "type": "message", "role": "assistant", "content": [{"type": "text", "text": "4"}]},
    ],
)
def test_a_logged_response_trains_its_message_and_not_its_envelope(tmp_path, response):
    assert answers(read(tmp_path, [{"messages": [{"role": "user", "content": "2+2"}], "response": response}])) == ["4"]


@pytest.mark.parametrize("words", ["très bien, merci", "à la carte", "£20 refund", "Zoë Müller-Ångström", "crème"])
@pytest.mark.parametrize("rows", [1, 30])
def test_a_few_western_accents_are_read_rightly_or_asked_about(tmp_path, words, rows):
    (tmp_path / "a.csv").write_bytes(table(words, rows=rows).encode("cp1252"))
    try:
        assert {record.fields["input"] for record in read_records(tmp_path / "a.csv")} == {words}
    except InputError as error:
        assert "too few accents" in str(error) and "encoding = " in str(error)


LOOKED_UP = [
    {"question": question, "answer": answer, "note": "#REF!"}
    for question, answer in [("a", "#N/A"), ("b", "#WOW!"), ("#VALUE!", "c"), ("d", "#WERT!"), ("#N/A", "#DIV/0!")]
]


@pytest.mark.parametrize(("reader", "name"), [(read, "a.csv"), (read, "a.xlsx"), (read_by_code, "a.csv")])
def test_a_spreadsheets_error_values_are_dropped_and_counted(tmp_path, reader, name):
    examples = reader(tmp_path, LOOKED_UP, name=name)
    assert [example.drop_reason or example.expected for example in examples] == [ERROR_CELL, "#WOW!", *[ERROR_CELL] * 3]


def test_an_error_value_is_text_in_json_and_no_answer_elsewhere(tmp_path):
    assert len(answers(read(tmp_path, LOOKED_UP))) == 5
    assert answers(read(tmp_path, LOOKED_UP, "opd", "a.csv")) == [None, "#WOW!", None]
    pairs = [{"prompt": "a", "chosen": chosen, "rejected": "c"} for chosen in ("#N/A", "b")]
    assert answers(read(tmp_path, pairs, "dpo", "a.csv")) == ["b"]
