"""The tokens that the CLI uploads give what the trainer would have made, or are refused with the cause."""

import json
import re
import tarfile
from contextlib import closing

import numpy
import pytest

from flash.chat.renderer import Renderer
from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.wire import TRAINED_FILE
from flash.data import uploaded_rows
from flash.data.prepare import prepare
from flash.data.prepare_cache import cached_prepare
from flash.data.tables import arrow
from flash.data.tables.examples import FLAGS
from flash.data.uploaded_rows import pack_rows, unpack_rows
from flash.envs.dataset_task import DatasetTask
from flash.envs.loading import open_task
from flash.envs.packaging.package import pack
from flash.spec.validation import stored_spec
from flash.train.checkpoints.resume_checks import row_digests, scoring_digest
from tests.data.test_row_cache import ENVIRONMENT, LONG, ROWS
from tests.support.harness.command import write_rows
from tests.support.harness.control_plane import tar_gz
from tests.support.harness.tasks import make_spec, write_files
from tests.support.models.tiny import CHATML, byte_tokenizer

GREETING = [("user", "hi"), ("assistant", "hello")]
CHATS = [
    {"messages": [{"role": role, "content": text} for role, text in [*GREETING, *turns]]}
    for turns in ([("user", f"question {number}"), ("assistant", f"answer {number}")] for number in range(90))
]
# Earlier answers are rewritten, so each turn is a Sample of its own.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last or m.role != 'assistant' else m.content | upper }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Trip:
    """Rows that are packed in the user's workspace, and unpacked in a worker's."""

    def __init__(self, folder, rows=ROWS, algorithm="sft", template=CHATML, spec=None, **train):
        self.file = write_rows(folder / "rows.jsonl", rows)
        asked = spec or make_spec(algorithm, 42, train, dataset=self.file, reward="exact")
        self.renderer = Renderer(byte_tokenizer(template), positions=4096)
        self.worker = Workspace(folder / "worker")
        self.worker.init.mkdir(parents=True)
        user = Workspace(folder)
        pack(asked.environment, user.package)
        with closing(open_task(asked, user)) as task:
            data = cached_prepare(asked, task, self.renderer, user, folder / "cache")
        self.archive = pack_rows(data, asked, self.renderer, user)
        self.spec = stored_spec(data.spec.with_derived({"learning_rate": 1e-3}).to_tables())

    def task(self):
        pack(self.spec.environment, self.worker.package)
        return open_task(self.spec, self.worker)

    def unpack(self, by_input=False):
        self.worker.uploaded_rows.write_bytes(self.archive.read_bytes())
        return unpack_rows(self.spec, self.task(), self.renderer, self.worker, by_input)

    def files(self):
        with tarfile.open(self.archive) as tar:
            return {member.name: tar.extractfile(member).read() for member in tar}

    def change(self, name, change):
        files = self.files()
        if name == "notes.json":
            notes = json.loads(files[name])
            files[name] = json.dumps(notes | change(notes)).encode()
        else:
            files[name] = numpy.array(change(numpy.frombuffer(files[name], "<i4").tolist()), "<i4").tobytes()
        self.archive.write_bytes(tar_gz(files))

    def refusal(self, **options):
        with pytest.raises(InputError) as error:
            self.unpack(**options)
        assert {file.name for file in self.worker.root.iterdir()} == {"init", "environment", "package.tar.gz"}
        return str(error.value)


@pytest.fixture(autouse=True)
def small_data_travels(monkeypatch):
    monkeypatch.setattr(uploaded_rows, "FEWEST_TOKENS", 100)


@pytest.mark.parametrize(
    "options",
    [
        {"rows": [*ROWS, LONG], "eval_every": 2},
        {"rows": [*ROWS, LONG, {"input": "wordy", "output": "word " * 100}], "algorithm": "grpo"},
        {"max_examples": 20},
        {"eval_examples": 0},
        {"rows": CHATS},
        {"rows": CHATS, "template": FORGETFUL},
    ],
)
def test_they_are_what_the_trainer_would_make_and_enter_no_cache(tmp_path, options):
    trip = Trip(tmp_path, **options)
    data = trip.unpack()
    own = prepare(trip.spec, trip.task(), trip.renderer, set())
    assert data == own and data.rows.table.equals(own.rows.table)
    assert (row_digests(data), scoring_digest(data)) == (row_digests(own), scoring_digest(own))
    assert {file.name for file in trip.worker.root.iterdir()} == {"init", "environment", "package.tar.gz"}
    assert data.rows.keys() == own.rows.keys()
    assert data.rows.source.table.select(FLAGS).equals(own.rows.source.table.select(FLAGS))


@pytest.mark.parametrize("arguments", [{"city": "Zürich", "days": [1, 2.0, True, None]}, {"days": float("inf")}])
def test_the_trainer_reads_the_data_only_if_json_would_change_an_example(tmp_path, monkeypatch, arguments):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 7)
    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
    rows = [
        {
            "messages": [
                {"role": "system", "content": f"system {number % 9}"},
                {"role": "user", "content": f"question {number}", "name": "Ann"},
                {"role": "assistant", "tool_calls": [call], "reasoning": "look it up", "weight": 0},
                {"role": "tool", "content": "rain", "tool_call_id": "1"},
                {"role": "assistant", "content": f"answer {number}"},
            ],
            "tools": [{"name": "weather", "parameters": {"type": "object"}}],
        }
        for number in range(30)
    ]
    trip = Trip(tmp_path, rows)
    own = list(trip.task().read())
    reads = []
    monkeypatch.setattr(DatasetTask, "read", lambda _: reads.append(True) or iter(own))
    assert repr(list(trip.unpack().rows.source)) == repr(own)
    assert bool(reads) == ("city" not in arguments)
    if reads:
        own.pop()
        assert "reads the data differently" in trip.refusal()


def test_the_tokens_go_alone_if_the_examples_do_not_fit(tmp_path, monkeypatch):
    files = Trip(tmp_path).files()
    limits = uploaded_rows.ROWS_LIMITS._replace(unpacked=sum(map(len, files.values())) - 1)
    monkeypatch.setattr(uploaded_rows, "ROWS_LIMITS", limits)
    (tmp_path / "again").mkdir()
    trip = Trip(tmp_path / "again")
    assert "text" in files and "text" not in trip.files()
    assert trip.unpack() == prepare(trip.spec, trip.task(), trip.renderer, set())


def test_a_malformed_example_is_refused(tmp_path):
    trip = Trip(tmp_path)
    files = trip.files()
    prompts = re.compile(rb'\[\{"role":"user".*?\]')
    changes = [
        ("text", files["text"].replace(b'"content"', b'"payload"'), "example is malformed"),
        ("text", prompts.sub(lambda found: b"[]".ljust(len(found[0])), files["text"]), "example is malformed"),
        ("text", bytes(len(files["text"])), "example is malformed"),
        ("text", files["text"][:-1], "wrong length"),
        ("preamble", files["preamble"].replace(b"[[],[]]", b"[[],{}]"), "example is malformed"),
        ("keys", files["keys"][:-1] + b"\n", "keys are malformed"),
        ("keys", files["keys"][:-1], "keys are malformed"),
        ("flags", files["flags"][:-4], "different lengths"),
        ("batches", numpy.array([len(ROWS), 0], "<i4").tobytes(), "preamble is missing"),
        ("batches", files["batches"] + bytes(8 * 20_000), "too many batches"),
        ("preamble_numbers", numpy.ones(len(ROWS), "<i4").tobytes(), "out of range"),
    ]
    for name, content, cause in changes:
        trip.archive.write_bytes(tar_gz(files | {name: content}))
        assert cause in trip.refusal()


def test_a_case_is_still_not_scored_on_a_stock_greeting(tmp_path):
    assert {case.example.prompt[1]["weight"] for case in Trip(tmp_path, CHATS).unpack().held_out} == {0}


def test_small_data_large_data_and_an_environments_rows_stay_behind(tmp_path, monkeypatch):
    def archive(name, **options):
        (tmp_path / name).mkdir()
        found = Trip(tmp_path / name, **options).archive
        assert found or not Workspace(tmp_path / name).uploaded_rows.exists()
        return found

    assert archive("usual") and not archive("small", rows=ROWS[:2])
    (tmp_path / "private.txt").write_text("Not in the package. ")
    code = write_files(tmp_path / "code", {"environment.py": ENVIRONMENT.format(file=str(tmp_path / "private.txt"))})
    assert not archive("made by code", spec=make_spec("grpo", id=code))
    pairs = [{"prompt": f"question {number}", "chosen": "yes", "rejected": "no"} for number in range(40)]
    assert not archive("preferences", rows=pairs, algorithm="dpo")
    monkeypatch.setattr(uploaded_rows, "ROWS_LIMITS", uploaded_rows.ROWS_LIMITS._replace(unpacked=1000))
    assert not archive("large")


def test_whatever_decides_the_rows_must_be_the_same(tmp_path, monkeypatch):
    trip = Trip(tmp_path)
    assert "another split" in trip.refusal(by_input=True)
    tables = trip.spec.to_tables()
    changes = [
        (uploaded_rows, "source_digest", lambda: "other", "another version of Flash"),
        (uploaded_rows, "version", lambda _: "99.0.0", "another version of transformers"),
        (trip, "renderer", Renderer(byte_tokenizer(reverse=True), positions=4096), "another tokenizer"),
        (trip, "renderer", Renderer(byte_tokenizer(" " + CHATML), positions=4096), "chat template"),
        (trip, "spec", stored_spec(tables | {"seed": 1}), "another spec"),
        (trip, "spec", stored_spec(tables | {"train": tables["train"] | {"max_context_tokens": 63}}), "another spec"),
    ]
    for owner, name, value, cause in changes:
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, value)
            assert cause in trip.refusal()
    installed = uploaded_rows.version
    monkeypatch.setattr(uploaded_rows, "version", lambda name: ".".join([*installed(name).split(".")[:2], "99"]))
    assert trip.unpack().rows
    write_rows(trip.file, [*ROWS[:-1], {"input": "question 59", "output": "58"}])
    assert "another package" in trip.refusal()
    write_rows(trip.file, ROWS)
    (trip.worker.init / TRAINED_FILE).write_text("0123456789abcdef")
    assert "another split" in trip.refusal()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("turn_tokens", lambda old: [*old[:-1], 10**6], "out of range"),
        ("turn_tokens", lambda old: [*old[:-1], -1], "out of range"),
        ("turn_tokens", lambda old: old[:-1], "wrong length"),
        ("turn_tokens", lambda old: old[::-1], "other tokens"),
        ("turn_tokens.lengths", lambda old: [*old[:-2], old[-2] + 1, old[-1] - 1], "do not fit"),
        ("turn_bounds", lambda old: [*old[:-2], 0, old[-1]], "do not fit"),
        ("turn_bounds", lambda old: [*old[:-2], old[-1], old[-1]], "do not fit"),
        ("turn_bounds", lambda old: [*old[:-1], 2**31 - 1], "do not fit"),
        ("turn_bounds", lambda old: [*old[:-3], *(bound + 1 for bound in old[-3:])], "do not fit"),
        ("example", lambda old: [*old[:-1], len(ROWS)], "out of range"),
        ("example", lambda old: [*old[:-1], old[0]], "one twice"),
        ("example", lambda old: [*old[:-1], min(set(range(len(ROWS))) - set(old))], "held-out or dropped"),
        ("example", lambda old: [], "no row"),
        ("notes.json", lambda old: {"held_out": {"-1": []}}, "not in the data"),
        ("notes.json", lambda old: {"clusters": {}}, "clusters"),
        ("notes.json", lambda old: {"warnings": 1}, "malformed"),
    ],
)
def test_wrong_contents_are_refused(tmp_path, name, change, cause):
    trip = Trip(tmp_path)
    trip.change(name, change)
    assert cause in trip.refusal()


@pytest.mark.parametrize(
    ("turns", "length", "cause"), [(1, 5000, "too long"), (0, 0, "is empty"), (10**5, 2, "more turns than")]
)
def test_a_row_of_a_size_that_the_data_cannot_have_is_refused(tmp_path, turns, length, cause):
    trip = Trip(tmp_path)
    last = numpy.frombuffer(trip.files()["turn_tokens.lengths"], "<i4")[-1]
    trip.change("turn_tokens", lambda old: old[:-last] + [1] * turns * length)
    trip.change("turn_tokens.lengths", lambda old: [*old[:-1], turns * length])
    trip.change("turn_bounds", lambda old: old[:-3] + [0, 1, length] * turns)
    trip.change("turn_bounds.lengths", lambda old: [*old[:-1], 3 * turns])
    assert cause in trip.refusal()


def test_a_damaged_incomplete_or_swelling_archive_is_refused(tmp_path, monkeypatch):
    trip = Trip(tmp_path)
    whole = trip.archive.read_bytes()
    files = trip.files()
    monkeypatch.setattr(uploaded_rows, "ROWS_LIMITS", uploaded_rows.ROWS_LIMITS._replace(unpacked=2**20))
    archives = [
        (whole[:-100], "not a sound tar.gz"),
        (whole[:-8] + bytes(4) + whole[-4:], "CRC"),
        (tar_gz({"notes.json": files["notes.json"]}), "cannot be unpacked and read"),
        (tar_gz(files | {"turn_tokens": bytes(2**21)}), "over its limit"),
        (tar_gz(files | {"../outside": b""}), "outside its folder"),
    ]
    for content, cause in archives:
        trip.archive.write_bytes(content)
        assert cause in trip.refusal()
