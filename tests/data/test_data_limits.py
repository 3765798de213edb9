"""Rows, cells and files that would exhaust memory are refused quickly, and large ordinary ones are read."""

import base64
import gzip
import io
import json
import random
import subprocess
import sys
import zipfile
from functools import partial

import bson
import openpyxl
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from flash.chat.tokenizing.estimate import TokenEstimator
from flash.chat.vision import FAMILIES
from flash.data.location import LocatedError
from flash.data.prepare import choose_rows
from flash.data.readers import read_records
from flash.data.readers.data_file import MAX_CELL_CHARS, MAX_ROW_CHARS
from flash.data.task import MAX_TEXT_CHARS
from tests.support.harness.command import Flash, write_rows
from tests.support.harness.tasks import load_task, make_spec

ROWS = [{"input": f"question {number}", "output": f"answer {number}"} for number in range(3)]
# A child reports its own peak. That of a child of pytest would count pytest's memory from before the exec.
MEASURED = """
import atexit, pathlib, re
from flash.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
main()
"""


@pytest.fixture
def dry_run(tmp_path, tiny_model):
    """All that the command prints, once it has been seen to stay under 1 GiB."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")

    def dry_run(file, code):
        spec = tmp_path / "run.toml"
        spec.write_text(f'model = "{tiny_model}"\n[environment]\ndataset = "{file}"\n')
        command = [sys.executable, "-c", MEASURED, "train", spec, "--dry-run"]
        done = subprocess.run(command, env=Flash(tmp_path / "home").variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        assert int(done.stdout.split()[-1]) < 2**20
        return " ".join((done.stdout + done.stderr).split())

    return dry_run


def words(characters):
    chance = random.Random(0)
    return "".join(chance.choices("abcdefg  ", k=1000)) * (characters // 1000)


def workbook(path, **cells):
    book = openpyxl.Workbook()
    for row in [ROWS[0].keys(), *(row.values() for row in ROWS)]:
        book.active.append(list(row))
    for name, value in cells.items():
        book.active[name] = value
    book.save(path)
    return path


def test_rows_of_megabytes_are_dropped_and_the_others_trained(tmp_path, dry_run):
    long = [{"input": words(5_000_000), "output": "yes"}, {"input": "Say it all", "output": words(3_900_000)}]
    said = dry_run(write_rows(tmp_path / "rows.jsonl", ROWS + long), code=0)
    assert "1 training row dropped, over the limit of 4,000,000 characters of text: rows.jsonl line 4" in said
    assert "rows.jsonl line 5; the longest has 3,900,0" in said
    assert "their answers have 3,900,000 in all" in said
    assert "Settings: epochs = 2, lora_rank = 32" in said
    assert "3 training rows" in said


def test_a_small_gzip_of_one_huge_row_is_refused_by_the_limit(tmp_path, dry_run):
    file = tmp_path / "rows.jsonl.gz"
    file.write_bytes(gzip.compress(json.dumps({"input": words(30_000_000), "output": "yes"}).encode()))
    assert "line 1: over the limit of 4,000,000 characters of text" in dry_run(file, code=1)


def test_a_stray_blank_cell_in_the_far_corner_is_passed_over(tmp_path, dry_run):
    assert "3 training rows" in dry_run(workbook(tmp_path / "rows.xlsx", XFD5000=" "), code=0)


def test_a_stray_value_is_named_by_its_own_row(tmp_path):
    file = workbook(tmp_path / "rows.xlsx", A900="late", B900="row", A901="=1+1", XFD5000="note")
    records = list(read_records(file))
    assert [record.fields for record in records[:4]] == [*ROWS, {"input": "late", "output": "row"}]
    assert [record.where.line for record in records] == [2, 3, 4, 900, 901, 5000]
    assert "A901 holds a formula" in records[4].fault
    assert "'note' stands under no column name" in records[5].fault


def test_a_sheet_of_too_many_cells_is_refused(tmp_path):
    diagonal = {f"{openpyxl.utils.get_column_letter(number)}{number}": 1 for number in range(5, 5000)}
    with pytest.raises(LocatedError, match="over the limit of 20,000,000 cells"):
        list(read_records(workbook(tmp_path / "rows.xlsx", **diagonal)))


def test_files_that_swell_are_refused(tmp_path):
    file = tmp_path / "rows.jsonl.gz"
    file.write_bytes(gzip.compress(b"\n" * 2**24) * 600)  # 10 GB
    book = workbook(tmp_path / "rows.xlsx")
    with zipfile.ZipFile(book, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 2**26)
    for path in (file, book):
        with pytest.raises(LocatedError, match="unpacks to over 300 times its size"):
            list(read_records(path))


def test_a_gzipped_log_that_repeats_its_system_prompt_is_read(tmp_path):
    system = words(20_000)
    lines = (json.dumps({"system": system, "input": f"question {number}"}) + "\n" for number in range(3000))
    file = tmp_path / "rows.jsonl.gz"
    file.write_bytes(gzip.compress("".join(lines).encode()))
    assert sum(1 for _ in read_records(file)) == 3000


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("rows.jsonl", '{"input": "a"}\n{"input": "', '"}\n'),
        ("rows.json", '[{"input": "a"},\n{"input": "', '"}]'),
        ("rows.csv", "input,output\n", ",b\n"),
        ("rows.txt", "a\n", "\n"),
    ],
)
def test_a_row_over_the_limit_is_refused_at_its_line(tmp_path, name, before, after):
    file = tmp_path / name
    file.write_text(before + "x" * (MAX_ROW_CHARS + 2**17) + after)
    with pytest.raises(LocatedError, match="line 2: a row is over the limit of 100,000,000 characters"):
        list(read_records(file, encoding="utf-8"))
    file.unlink()


def test_a_parquet_row_over_the_limit_is_refused(tmp_path):
    file = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"input": ["x" * (MAX_ROW_CHARS + 1)]}), file, compression="zstd")
    with pytest.raises(LocatedError, match="a row is over the limit"):
        list(read_records(file))


def repeating_parquet(path, value, count, shape="column"):
    """It is written without ever holding the repeats."""
    values = pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * count, pyarrow.int32()), [value])
    if shape == "messages":
        turns = pyarrow.StructArray.from_arrays([pyarrow.array(["user"] * count), values], ["role", "content"])
        values = pyarrow.ListArray.from_arrays(range(count + 1), turns)
    outputs = [f"answer {number}" for number in range(count)]
    table = pyarrow.table({"input": values, "output": outputs})
    pyarrow.parquet.write_table(table, path, store_schema=False, dictionary_pagesize_limit=2**24)
    return path


def repeating_workbook(path, value, count):
    """With a table of shared strings, as Excel writes it."""
    cells = '<row r="{0}"><c r="A{0}" t="s"><v>{1}</v></c><c r="B{0}" s="0" t="s"><v>{2}</v></c></row>'
    rows = [cells.format(1, 0, 1), *(cells.format(number + 2, 2, number + 3) for number in range(count))]
    strings = ["input", "output", value, *(f"answer {number}" for number in range(count))]
    members = {
        "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{''.join(rows)}</sheetData></worksheet>",
        "xl/sharedStrings.xml": f"<sst>{''.join(f'<si><t>{text}</t></si>' for text in strings)}</sst>",
    }
    with zipfile.ZipFile(workbook(io.BytesIO())) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in ({name: source.read(name) for name in source.namelist()} | members).items():
            target.writestr(name, content)
    return path


REPEATING = {
    "column.parquet": repeating_parquet,
    "messages.parquet": partial(repeating_parquet, shape="messages"),
    "rows.xlsx": repeating_workbook,
}


@pytest.mark.parametrize("name", REPEATING)
def test_a_small_file_that_repeats_a_huge_value_is_refused(tmp_path, dry_run, name):
    file = REPEATING[name](tmp_path / name, words(3_000_000), 1000)
    assert "with its repeated values written out, it unpacks to over 300 times its size" in dry_run(file, code=1)


@pytest.mark.parametrize("name", REPEATING)
def test_a_short_value_has_a_limit_too(tmp_path, name):
    file = REPEATING[name](tmp_path / name, words(190_000), 20_000)
    with pytest.raises(LocatedError, match="repeated values"):
        next(read_records(file))


@pytest.mark.parametrize("name", REPEATING)
def test_a_log_that_stores_its_long_system_prompt_once_is_read(tmp_path, name):
    file = REPEATING[name](tmp_path / name, words(30_000), 5000)
    assert sum(not record.fault for record in read_records(file)) == 5000


@pytest.mark.parametrize(
    ("kind", "options"),
    [(pyarrow.json_(), {}), (pyarrow.string(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"})],
)
def test_repeats_count_in_json_columns_and_shared_prefixes(tmp_path, kind, options):
    file = tmp_path / "rows.parquet"
    values = pyarrow.array([json.dumps(words(1_000_000))] * 100, kind)
    pyarrow.parquet.write_table(pyarrow.table({"input": values}), file, data_page_size=2**24, **options)
    with pytest.raises(LocatedError, match="repeated values"):
        next(read_records(file))


def test_every_kind_of_parquet_column_is_measured_and_read(tmp_path):
    texts = [None if number % 7 == 0 else f'"{number:0600}"' for number in range(5000)]  # More than a dictionary takes.
    columns = {str(kind): pyarrow.array(texts, kind) for kind in (pyarrow.string_view(), pyarrow.json_())}
    columns["category"] = pyarrow.array(texts).dictionary_encode()
    columns["nothing"] = pyarrow.nulls(len(texts), pyarrow.large_string())
    columns["turns"] = [text and [{"role": "user", "content": text}, None] for text in texts]
    pairs = pyarrow.map_(pyarrow.string(), pyarrow.string())
    columns["pairs"] = pyarrow.array([[("key", text)] for text in texts], pairs)
    pyarrow.parquet.write_table(pyarrow.table(columns), file := tmp_path / "rows.parquet", row_group_size=4000)
    assert [record.fields["pairs"]["key"] for record in read_records(file)] == texts


def test_code_in_a_bson_file_is_trained_as_text(tmp_path):
    file = tmp_path / "rows.bson"
    turns = [{"role": "user", "content": "Return one"}, {"role": "assistant", "content": bson.Code("return 1")}]
    file.write_bytes(bson.encode({"messages": turns}))
    spec = make_spec(dataset=file)
    data = choose_rows(spec, load_task(spec, tmp_path), TokenEstimator(), set())
    assert data.rows[0].example.expected == "return 1"


def test_a_cell_over_the_limit_is_refused(tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text("input,output\n" + "x" * (MAX_CELL_CHARS + 1) + ",b\n")
    with pytest.raises(LocatedError, match="line 2: a cell is over the limit of 33,554,432 characters"):
        list(read_records(file))


def test_inline_images_are_not_text(tmp_path):
    noise = PIL.Image.frombytes("RGB", (1400, 1400), random.Random(0).randbytes(3 * 1400**2))
    image = io.BytesIO()
    noise.save(image, "BMP")
    uri = "data:image/bmp;base64," + base64.b64encode(image.getvalue()).decode()
    assert len(uri) > MAX_TEXT_CHARS
    spec = make_spec(dataset=write_rows(tmp_path / "rows.jsonl", [ROWS[0] | {"image": uri}]))
    data = choose_rows(spec, load_task(spec, tmp_path), TokenEstimator(FAMILIES["llava"]), set())
    assert data.rows[0].samples[0].images[0].data == image.getvalue()
