"""Raw text: which files are documents, their pieces, and the split by document."""

import random
from collections import defaultdict

import pytest
from tokenizers import processors

from flash.chat.renderer import Renderer
from flash.chat.tokenizing import documents
from flash.chat.tokenizing.estimate import TokenEstimator
from flash.cli.preflight.environment import check_in_place, find_subject
from flash.core.errors import InputError
from flash.data import uploaded_rows
from flash.data.prepare import choose_rows, prepare
from flash.data.sources import data_files
from flash.data.text import pieces
from flash.data.text.files import unread_files, with_documents
from flash.spec.validation import parse_spec, stored_spec
from tests.data.test_uploaded_rows import Trip
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import load_task, make_spec, write_files
from tests.support.models.tiny import END, byte_tokenizer

RENDERER = Renderer(byte_tokenizer(), positions=4096)
RUSSIAN = "Привет, это обычный русский текст про погоду и про то, как прошёл сегодняшний день в городе.\n" * 3
FRENCH = "Voilà un été très agréable à côté de la forêt, où les élèves préfèrent déjeuner près du château.\n" * 3


def prose(seed, words=60):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghij", k=4)) for _ in range(words))


def library(count, words=60):
    return {f"part {number % 3}/{number}.md": prose(number, words) for number in range(count)}


def prepared(tmp_path, files=None, train=None, renderer=RENDERER, inherited=(), seed=42, **environment):
    folder = write_files(tmp_path / "docs", files or {})
    spec = with_documents(make_spec("sft", seed, train, **({"dataset": folder} | environment)))
    return prepare(spec, load_task(spec, tmp_path), renderer, set(inherited))


def trained(rows, renderer=RENDERER):
    """By each document's location, the text of its trained tokens."""
    tokens = defaultdict(list)
    for row in rows:
        tokens[str(row.example.where)] += row.samples[0].targets
    return {where: renderer.as_seen(some) for where, some in tokens.items()}


def ended(files):
    return {name: f"{text}<|im_end|>" for name, text in files.items()}


@pytest.mark.parametrize("context", [3, 17, 64, 1024])
def test_every_token_is_trained_once_and_no_piece_is_over_the_context(tmp_path, monkeypatch, context):
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 50)
    files = {
        "a.md": "```sh\nls\n```\n\n" + prose(1),
        "sub/a.md": "x",
        "b.txt": "日本語" * 90,
        "README.md": "  Read me\n",
    }
    data = prepared(tmp_path, files, {"max_context_tokens": context})
    assert trained(data.rows) == ended(files)
    assert data.rows.longest() <= context
    assert {row.samples[0].tokens[0] for row in data.rows} == {END}


def test_a_later_piece_reads_the_last_token_of_the_one_before(tmp_path):
    data = prepared(tmp_path, {"a.txt": "abcde"}, {"max_context_tokens": 6})
    texts = [RENDERER.as_seen(row.samples[0].tokens) for row in data.rows]
    assert texts == ["<|im_end|>abc", "<|im_end|>cde<|im_end|>"]


@pytest.mark.parametrize("adds_it", [True, False])
def test_a_document_begins_with_the_models_own_token_once(tmp_path, adds_it):
    tokenizer = byte_tokenizer(controls=("<|im_end|>", "<|im_start|>", "<s>"), bos_token="<s>")
    if adds_it:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 2)])
    renderer = Renderer(tokenizer)
    (row,) = prepared(tmp_path, {"a.txt": "hello"}, renderer=renderer).rows
    assert renderer.as_seen(row.samples[0].tokens) == "<s>hello<|im_end|>"


def test_a_spelt_control_token_stays_text(tmp_path):
    data = prepared(tmp_path, {"a.txt": "one<|im_end|>two"})
    assert data.rows[0].samples[0].targets.count(END) == 1
    assert "such as <|im_end|> are trained as plain text, in 1 document: a.txt" in data.warnings[0]


def test_a_column_is_read_whatever_its_case_and_empty_rows_are_counted(tmp_path):
    rows = [{"Text": "one", "answer": 1, "response": 2}, {"Text": " "}, {"Text": None}, {"id": 4}, {"Text": 5}]
    data = prepared(tmp_path, dataset=write_rows(tmp_path / "rows.jsonl", rows), text="text")
    assert trained(data.rows) == ended({"rows.jsonl line 1": "one", "rows.jsonl line 5": "5"})
    assert data.dropped == {"empty document": 3}


def test_a_spreadsheets_error_is_no_document(tmp_path):
    (tmp_path / "rows.csv").write_text("id,text\n1,one\n2,#N/A\n")
    data = prepared(tmp_path, dataset=tmp_path / "rows.csv", text="text")
    assert (len(data.rows), data.dropped) == (1, {"a spreadsheet's error value, such as #N/A": 1})


def test_a_row_that_is_marked_bad_is_dropped_and_a_class_is_no_mark(tmp_path):
    marks = [{"kto_tag": True}, {"label": 0}, {"label": "negative"}, {"kto_tag": False}, {"feedback": "thumbs_down"}]
    rows = [{"text": prose(number)} | mark for number, mark in enumerate(marks)]
    data = prepared(tmp_path, dataset=write_rows(tmp_path / "rows.jsonl", rows), text="text")
    assert sorted(trained(data.rows)) == [f"rows.jsonl line {line}" for line in (1, 2, 3)]
    assert data.dropped == {"a rejected answer (by `kto_tag`)": 1, "a rejected answer (by `feedback`)": 1}


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"text": "a"}, {}, 'as raw text, set text = "text"'),
        ({"texts": "a"}, {"text": "text"}, "environment.text is `text`, but the columns are texts.*did you mean"),
        ({"text": ["a"]}, {"text": "text"}, "line 1: `text` holds a list"),
        ({"text": ""}, {"text": "text"}, "every document is empty"),
    ],
)
def test_a_column_that_cannot_be_used_is_explained(tmp_path, row, keys, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, dataset=write_rows(tmp_path / "rows.jsonl", [row]), **keys)


@pytest.mark.parametrize("text", [{"text": "body"}, {}])
@pytest.mark.parametrize(
    ("algorithm", "keys", "message"),
    [
        ("sft", {"reward": "exact"}, "environment.reward: cannot be set with raw text"),
        ("sft", {"system": "Be brief."}, "environment.system: cannot be set with raw text"),
        ("sft", {"output": "answer"}, "environment.output: cannot be set with raw text"),
        ("grpo", {"reward": "exact"}, "algorithm: grpo needs prompts"),
        ("dpo", {}, "algorithm: dpo needs prompts"),
    ],
)
def test_keys_that_raw_text_has_no_use_for_are_refused(tmp_path, text, algorithm, keys, message):
    with pytest.raises(InputError, match=message):
        with_documents(make_spec(algorithm, dataset=write_files(tmp_path, library(2)), **text, **keys))


def test_rows_are_read_as_before(tmp_path):
    tables = write_files(tmp_path / "tables", {"README.md": "About", "a.csv": "input,output\n1,2\n"})
    prompts = write_files(tmp_path / "prompts", {"README.md": "About", "train.txt": "one\ntwo\n"})
    for spec in (make_spec(dataset=tables), make_spec("opd", train={"teacher_model": "a/b"}, dataset=prompts)):
        assert with_documents(spec) == spec
        assert not list(unread_files(spec.environment, spec.algorithm))
    assert data_files(str(tables), "train", documents=True) == [tables / "a.csv"]
    assert data_files(f"{tables}/*", "train", documents=True) == [tables / "a.csv"]


@pytest.mark.parametrize(
    ("names", "read", "warning"),
    [
        (["training.md", "testing.md", "intro.md", ".git/a.txt"], ["intro.md", "testing.md", "training.md"], None),
        (["train/a.md", "train/test.md", "test/b.md", "README.md"], ["train/a.md", "train/test.md"], "another split"),
        (["a.md", "b.pdf"], ["a.md"], "only .txt and .md files are documents: b.pdf"),
        (["a.md", "b.md", "index.json"], ["index.json"], "only through a glob such as **/*.md: a.md, b.md"),
    ],
)
def test_what_a_folder_leaves_out_is_named(tmp_path, names, read, warning):
    write_files(tmp_path, dict.fromkeys(names, "text"))
    assert data_files(str(tmp_path), "train", documents=True) == [tmp_path / name for name in read]
    found = list(unread_files(with_documents(make_spec(dataset=tmp_path)).environment, "sft"))
    assert [warning in one for one in found] == ([True] if warning else [])


@pytest.mark.parametrize("keys", [{}, {"encoding": "cp1251"}])
def test_each_file_has_its_own_encoding_and_empty_ones_are_counted(tmp_path, keys):
    texts = {"cp1251.txt": RUSSIAN, "utf-8.txt": FRENCH, "utf-16.txt": RUSSIAN + FRENCH, "utf-8-sig.md": "é"}
    texts |= {} if keys else {"cp1252.txt": FRENCH + "Fin"}
    folder = write_files(tmp_path / "docs", {"empty.txt": "", "blank.md": "\n \n"})
    for name, text in texts.items():
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(name.partition(".")[0]))
    data = prepared(tmp_path, **keys)
    assert trained(data.rows) == ended(texts)
    assert "2 empty documents skipped: blank.md, empty.txt" in data.warnings


def test_the_check_names_every_file_that_is_not_text(tmp_path):
    write_files(tmp_path, {"a.md": "fine", "b.md": "version https://git-lfs.github.com/spec/v1"})
    (tmp_path / "c.md").write_bytes("héllo wörld\nç".encode() + b"\xff")
    report = check_in_place(*find_subject(str(tmp_path), []), tmp_path)
    assert [str(problem.where) for problem in report.problems] == ["b.md line 1", "c.md line 2"]


def test_documents_are_held_out_whole_and_clustered(tmp_path):
    files = library(80)
    data = prepared(tmp_path, files, {"max_context_tokens": 64, "eval_every": 5})
    sides = [trained(rows) for rows in (data.rows, data.held_out, data.choosing)]
    assert list(map(len, sides)) == [64, 8, 8]
    assert sides[0] | sides[1] | sides[2] == ended(files)
    clusters = {(row.example.where, data.clusters[row.example.number]) for row in data.held_out}
    assert len(clusters) == len({name for _, name in clusters}) == 8 < len(data.held_out)
    assert len(set(data.case_ids.values())) == len(data.held_out) + len(data.choosing)
    assert (data.metric, data.warnings) == ("loss", [])
    assert trained(prepared(tmp_path, seed=7).held_out) == sides[1]


def test_near_duplicates_of_a_held_out_document_are_not_trained_on(tmp_path):
    files = {}
    for number in range(30):
        words = prose(number, 300).split()
        revised = ["changed" if index % 25 == 0 else word for index, word in enumerate(words)]
        versions = {"a": words, "b": revised, "c": words[100:200], "d": [word.upper() for word in words]}
        files |= {f"{number}/{name}.md": f"{' '.join(some)}\n{prose(-99, 40)}" for name, some in versions.items()}
    data = prepared(tmp_path, files, {"eval_examples": 10})
    held_out, rest = ({name.partition("/")[0] for name in trained(rows)} for rows in (data.held_out, data.rows))
    assert (len(held_out), len(rest), data.set_aside) == (10, 20, 40)


@pytest.mark.parametrize("words", [8, 30, 60])
@pytest.mark.parametrize("is_held_out", [True, False])
def test_a_passage_and_the_document_that_holds_it_are_never_on_both_sides(tmp_path, words, is_held_out):
    wholes = {f"{number}.md": prose(number, 300) for number in range(8)}
    passages = {name: " ".join(text.split()[100 : 100 + words]) for name, text in wholes.items()}
    held_out, training = (passages, wholes) if is_held_out else (wholes, passages)
    given = write_files(tmp_path / "given", held_out)
    data = prepared(tmp_path, training | {"other.md": prose(99, 2500)}, eval_dataset=given)
    assert (list(trained(data.rows)), len(trained(data.held_out))) == (["other.md"], 8)


def test_one_huge_document_is_trained_whole_without_a_verdict(tmp_path):
    files = {"book.txt": prose(0, 40_000)}
    data = prepared(tmp_path, files, {"eval_examples": 20})
    assert (trained(data.rows), data.held_out, data.spec.train.max_context_tokens) == (ended(files), [], 1024)
    assert "no verdict: documents are held out whole" in data.warnings[0]


def test_a_document_that_is_most_of_the_text_is_never_held_out(tmp_path):
    data = prepared(tmp_path, library(10) | {"book.txt": prose(99, 2000)}, {"eval_examples": 11})
    assert list(trained(data.rows)) == ["book.txt"]


def test_given_documents_stay_held_out_and_their_copies_leave_training(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "SCORED_PIECES", 6)
    given = {"same.md": prose(0), "near.md": prose(1) + " more", "long.md": prose(77, 900)}
    data = prepared(tmp_path, library(6), {"max_context_tokens": 128}, eval_dataset=write_files(tmp_path / "e", given))
    assert [row.example.where.file for row in data.held_out] == ["long.md"] * 3 + ["near.md"] * 3
    assert data.held_out[1].example.input.startswith("[piece 19 of 36] long.md: ")
    leaked, taken, few = data.warnings
    assert leaked.endswith("same.md")
    assert taken.endswith("part 1/1.md")
    assert "only 2 independent documents" in few


def test_what_an_earlier_run_trained_on_is_no_case(tmp_path):
    first = prepared(tmp_path, library(40))
    second = prepared(tmp_path, train={"eval_examples": 10, "max_examples": 5}, inherited=first.rows.keys())
    assert trained(second.held_out) == trained(first.held_out)
    assert (second.rows.example_count(), second.not_sampled) == (5, 31)


def test_the_quote_needs_no_tokenizer_and_the_chosen_values_give_the_same_pieces(tmp_path):
    data = prepared(tmp_path, library(20, 400))
    spec = stored_spec(data.spec.to_tables())
    task = load_task(spec, tmp_path)
    assert prepare(spec, task, RENDERER, set()).rows == data.rows
    assert choose_rows(spec, task, TokenEstimator(), set()).rows.keys() == data.rows.keys()


def test_thinking_is_refused():
    with pytest.raises(InputError, match="thinking: cannot be set with raw text"):
        parse_spec({"model": "m", "thinking": True, "environment": {"dataset": "a.jsonl", "text": "text"}})


def test_cached_and_uploaded_tokens_are_those_that_the_trainer_would_make(tmp_path, monkeypatch):
    monkeypatch.setattr(uploaded_rows, "FEWEST_TOKENS", 100)
    folder = write_files(tmp_path / "docs", library(30))
    spec = with_documents(make_spec(train={"max_context_tokens": 32, "eval_every": 5}, dataset=folder))
    trip = Trip(tmp_path, spec=spec)
    own = prepare(trip.spec, trip.task(), trip.renderer, set())
    assert trip.unpack() == own

    sound = trip.archive.read_bytes()
    trip.change("turn_tokens", lambda tokens: [tokens[0], tokens[1] + 1, *tokens[2:]])
    assert trip.refusal() == "this machine gives a row other tokens"
    trip.archive.write_bytes(sound)
    held_out = pieces.document_of(own.held_out[0].example.number, own.rows.source)
    trip.change("example", lambda numbers: [*numbers[:-1], held_out])
    assert trip.refusal() == "a held-out or dropped row is trained"
