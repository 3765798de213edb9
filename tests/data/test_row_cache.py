"""Prepared rows are made once on a machine, and never taken for those of other data, tokens or settings."""

import os
import stat
import time
from datetime import date
from types import SimpleNamespace

import pyarrow
import pytest

from flash.chat.renderer import Renderer
from flash.common.caches import rows_of_trainer
from flash.common.workspace import Workspace
from flash.core.wire import TRAINED_FILE
from flash.data import prepare_cache
from flash.data.prepare import prepare
from flash.data.tables import arrow
from flash.data.tables.arrow import CacheEntry, TableCache
from flash.envs.loading import open_task
from flash.envs.packaging.package import pack
from flash.spec.validation import parse_spec
from tests.support.harness.command import Flash, write_rows
from tests.support.harness.tasks import make_spec
from tests.support.models.tiny import CHATML, byte_tokenizer

ROWS = [{"input": f"question {number}", "output": str(number)} for number in range(60)]
LONG = {"input": "long " * 900, "output": "no"}
ENTRY = CacheEntry({"numbers": pyarrow.table({"number": range(1000)})}, "notes")
ENVIRONMENT = """
import pathlib
from flash.envs import EnvironmentSingleTurn, TaskExample

class Asked(EnvironmentSingleTurn):
    dataset = [TaskExample({{}}, f"question {{number}}", None, {{}}, "yes") for number in range(30)]

    def build_prompt_messages(self, example, prompt_text):
        return [{{"role": "user", "content": pathlib.Path({file!r}).read_text() + example.input}}]

    def score_response(self, example, response_text):
        return 1.0

def load_environment():
    return Asked()
"""


@pytest.fixture
def get(tmp_path, monkeypatch):
    """Prepares rows through the cache, holds them against those made without it, and says whether they were found."""
    made = []
    monkeypatch.setattr(prepare_cache, "prepare", lambda *arguments: made.append(1) or prepare(*arguments))
    workspace = Workspace(tmp_path / "workspace")
    workspace.init.mkdir(parents=True)

    def get(rows=ROWS, renderer=None, spec=None, seen="", by_input=False, algorithm="sft", seed=42, **train):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        spec = spec or make_spec(algorithm, seed, train, dataset=file, reward="exact")
        renderer = renderer or Renderer(byte_tokenizer(), positions=4096)
        (workspace.init / TRAINED_FILE).write_text(seen)
        pack(spec.environment, workspace.package)
        task = open_task(spec, workspace)
        made.clear()
        get.data = prepare_cache.cached_prepare(spec, task, renderer, workspace, tmp_path / "cache", by_input)
        assert get.data == prepare(spec, task, renderer, set(seen.split()), by_input)
        task.close()
        return "made" if made else "found"

    return get


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_the_trainer_finds_what_the_check_made_with_the_warnings_it_would_give(get, algorithm):
    rows = [*ROWS, LONG, {"input": "wordy", "output": "word " * 100}]
    assert get(rows, algorithm=algorithm, eval_every=2) == "made"
    assert get.data.dropped == {"too long": 1} and get.data.choosing
    chosen = parse_spec(get.data.spec.with_derived({"learning_rate": 1e-3}).to_tables())
    assert get(rows, algorithm=algorithm, eval_every=2) == "found"
    assert get(rows, spec=chosen) == "found"


def test_whatever_decides_the_rows_is_in_the_key(get, monkeypatch):
    dated = "{{ strftime_now('%d') }}" + CHATML
    changes = [
        {"rows": [*ROWS[:-1], {"input": "question 59", "output": "58"}]},
        {"renderer": Renderer(byte_tokenizer(reverse=True), positions=4096)},
        {"renderer": Renderer(byte_tokenizer(" " + CHATML), positions=4096)},
        {"renderer": Renderer(byte_tokenizer(), positions=4096, thinking=True)},
        {"renderer": Renderer(byte_tokenizer(), positions=2048)},
        {"renderer": Renderer(byte_tokenizer(dated), today=date(2025, 1, 1))},
        {"renderer": Renderer(byte_tokenizer(dated), today=date(2025, 1, 2))},
        {"algorithm": "grpo"},
        {"max_examples": 9},
        {"max_examples": 9, "seed": 1},
        {"max_context_tokens": 99},
        {"eval_examples": 3},
        {"by_input": True},
    ]
    assert get() == "made"
    changes.append({"seen": get.data.held_out[0].example.key})
    assert [get(**change) for change in changes] == ["made"] * len(changes)
    another_day = Renderer(byte_tokenizer(), positions=4096, today=date(2025, 1, 1))
    assert get(renderer=another_day, learning_rate=1e-3, lora_rank=4) == "found"
    monkeypatch.setattr(prepare_cache, "_code_digest", lambda: "another version")
    assert get() == "made"


def test_a_run_that_was_given_other_chosen_values_makes_its_own(get):
    get()
    tables = get.data.spec.to_tables()
    tables["train"]["max_context_tokens"] = 63
    assert get(spec=parse_spec(tables)) == "made"


def test_an_environment_that_gives_other_prompts_gets_other_tokens(get, tmp_path):
    file = tmp_path / "opening.txt"
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "environment.py").write_text(ENVIRONMENT.format(file=str(file)))
    spec = make_spec("grpo", id=tmp_path / "code")
    outcomes = []
    for opening in ("Hi. ", "Hi. ", "Ho. "):
        file.write_text(opening)
        outcomes.append(get(spec=spec))
    assert outcomes == ["made", "found", "made"]


@pytest.mark.parametrize("name", ["rows.arrow", "examples.arrow", "notes.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, file.stat().st_size // 2)])
def test_a_damaged_entry_is_made_again(get, tmp_path, name, damage):
    get()
    damage(next(tmp_path.glob(f"cache/*/{name}")))
    assert [get(), get()] == ["made", "found"]


def test_rows_are_prepared_all_the_same_where_nothing_can_be_stored(get, tmp_path, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(arrow.shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
        assert get() == "made" and not list(tmp_path.glob("cache/*"))
    (tmp_path / "cache").rmdir()
    (tmp_path / "cache").write_text("in the way")
    assert get() == "made"


def test_an_entry_is_private_mapped_and_outlives_its_files(tmp_path):
    tables = TableCache(tmp_path / "rows")
    tables.put("key", ENTRY)
    allocated = pyarrow.total_allocated_bytes()
    found = tables.get("key")
    assert pyarrow.total_allocated_bytes() <= allocated
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("rows", "rows/key")} == {0o700}
    tables.sweep(room=arrow.MAX_BYTES)
    assert tables.get("key") is None and found == ENTRY


def test_old_entries_drafts_and_those_used_longest_ago_are_swept(tmp_path, monkeypatch):
    tables = TableCache(tmp_path)
    ages = {"old": 8 * 86_400, "draft-killed": 7200, "used": 300, "unused": 200}
    for key in ages:
        tables.put(key, ENTRY)
    for key, age in ages.items():
        for file in (tmp_path / key).iterdir():
            os.utime(file, (time.time() - age,) * 2)
    assert tables.get("used")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["unused", "used"]
    monkeypatch.setattr(arrow, "MAX_BYTES", 20_000)
    tables.put("new", ENTRY)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["new", "used"]


def test_any_other_trainer_than_the_embedded_servers_keeps_to_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DATA_DIR", str(tmp_path / "home"))
    assert rows_of_trainer(Workspace(tmp_path / "attempt")).parent == tmp_path / "attempt"


def test_a_local_run_trains_on_the_entry_that_its_check_wrote(tmp_path, tiny_model):
    spec = tmp_path / "run.toml"
    write_rows(tmp_path / "rows.jsonl", ROWS)
    spec.write_text(f'model = "{tiny_model}"\n[environment]\ndataset = "rows.jsonl"\n[train]\nmax_steps = 1\n')
    with Flash(tmp_path / "home") as flash:
        flash.train(spec, "--dry-run")
        (rows,) = (tmp_path / "home").glob("rows/*/rows.arrow")
        written = rows.stat().st_mtime_ns
        run = flash.train(spec, "--background")
        checked = rows.with_name("notes.json").stat().st_mtime_ns
        assert flash.json("runs", "status", run["id"], "-f")["state"] == "done"
    assert list((tmp_path / "home").glob("rows/*/rows.arrow")) == [rows] and rows.stat().st_mtime_ns == written
    assert rows.with_name("notes.json").stat().st_mtime_ns > checked
