import csv
import gzip
import io
import json
import re
import subprocess
import sys
import tracemalloc
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import bson
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.common.text import read_text
from flash.core.errors import InputError
from flash.data.location import LocatedError
from flash.data.readers import is_data_file, json_file, read_records
from tests.support.paths import ROOT

HINT = ("input", "output", "question")
ROWS = [{"input": "Café, please", "output": "drink"}, {"input": 'Two\nlines "here"', "output": "007"}]
TABLE = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
CSV = 'input,output\n"Café, please",drink\n"Two\nlines ""here""",007\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(table, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(table)
    return text.getvalue()


def xlsx(*tables, merge=None):
    book = openpyxl.Workbook()
    data = io.BytesIO()
    for number, table in enumerate(tables, 1):
        sheet = book.create_sheet(f"S{number}")
        for row in table:
            sheet.append(row)
        if merge:
            sheet.merge_cells(merge)
    book.save(data)
    return data.getvalue()


def parquet(table):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), data)
    return data.getvalue()


def short_id(value):
    return value[:30] if isinstance(value, str) else type(value).__name__


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def read(name, content, columns=(), notes=None, encoding=None):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        notes = [] if notes is None else notes
        return list(
            read_records(folder / name, None, lambda where, text: notes.append(f"{where}: {text}"), columns, encoding)
        )

    return read


def fields(records):
    assert [record.fault for record in records if record.fault] == []
    return [record.fields for record in records]


@pytest.mark.parametrize("columns", [(), HINT], ids=["plain", "hinted"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r").encode("cp1252")),
        ("a.csv", delimited(TABLE, delimiter="\t").encode("utf-16")),
        ("a.csv", '\n input ;output\nCafé, please;drink\n;\n"Two\nlines ""here""";007'),
        ("a.csv", "sep=;\n" + delimited(TABLE, delimiter=";")),
        ("a.csv", 'input, output\n"Café, please", drink\n"Two\nlines ""here""", "007"'),
        ("a.csv", "Orders\nMarch\n" + CSV),
        ("a.csv", "Orders,\n,\n" + CSV),
        ("a.csv", "Orders, March 2024\n" + delimited(TABLE, delimiter=";")),
        ("a.csv", delimited([[*row, "", ""] for row in TABLE])),
        ("a.csv", delimited(TABLE[:2]) + "\ufeff" + delimited(TABLE[::2], quoting=csv.QUOTE_ALL)),
        ("a.Csv.GZ", gzip.compress(CSV.encode("cp1252"))),
        ("a.csv.gz", CSV),
        ("a.tsv", delimited(TABLE, delimiter="\t")),
        ("a.ndjson", JSONL.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.jsonl", JSONL.replace("\n", "\n\ufeff")),
        ("a.jsonl", JSONL.replace("\n", "")),
        ("a.jsonl", JSONL.replace('"input"', '" input "')),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", JSONL),
        ("a.json", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", json.dumps({"version": {"data": [1]}, "data": ROWS, "count": 2})),
        ("a.XLSX", xlsx([["Orders"], [], *TABLE], merge="A1:B2")),
        ("a.xlsx", xlsx([[], *([None, *row, " "] for row in TABLE)])),
        ("a.parquet", parquet(ROWS)),
        ("a.bson", b"".join(map(bson.encode, ROWS))),
    ],
    ids=short_id,
)
def test_the_same_rows_in_any_form(read, name, content, columns):
    assert fields(read(name, content, columns)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "inputs"),
    [
        ("a.txt", 'a, "b"\r\n\r\nc\u2028d', ['a, "b"', "c\u2028d"]),
        ("a.jsonl", '"a"\n"\\ud83d\\ude00"\n', ["a", "😀"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.csv", 'input\na, b\nc, d\n"e, f"\n', ["a, b", "c, d", "e, f"]),
        ("a.csv", "My prompts\ninput\na\n", ["a"]),
        ("a.csv", "Made by,Ann\ninput,output\na,b\n", ["a"]),
        ("a.csv", "input,label\nquestion,output\n", ["question"]),
        ("a.tsv", 'input\toutput\n"Hi" he said\tx\n"open\ty\n"whole"\tz\n', ['"Hi" he said', '"open', '"whole"']),
        ("a.tsv", 'input\toutput\n"open\tx\nshut"\ty\n5" nail\tz\n', ['"open', 'shut"', '5" nail']),
    ],
)
def test_inputs(read, name, content, inputs):
    assert [row["input"] for row in fields(read(name, content, HINT))] == inputs


def test_a_label_with_a_usual_name_is_not_a_header(read):
    assert fields(read("a.csv", "text,label\nwhy,question\n", HINT)) == [{"text": "why", "label": "question"}]


@pytest.mark.parametrize(
    ("name", "content", "locations"),
    [
        ("a.csv", 'sep=,\nTitle\n\na,b\n"1\n2",3\n\n4,5', ["line 5", "line 8"]),
        ("a.json", "\n" + json.dumps({"data": ROWS}, indent=1), ["line 4", "line 8"]),
        ("a.json", json.dumps(ROWS), ["row 1", "row 2"]),
        ("a.xlsx", xlsx([[], [], *TABLE]), ["row 4", "row 5"]),
        ("a.parquet", parquet(ROWS), ["row 1", "row 2"]),
    ],
    ids=short_id,
)
def test_source_locations(read, name, content, locations):
    assert [str(record.where) for record in read(name, content)] == [f"{name} {at}" for at in locations]


def test_nothing_is_skipped_without_a_count(read):
    read("a.csv", "Café\nLe menu de la journée\n\na,b\n1,2\n,\na,b\n3,4\n".encode("cp1252"), notes=(notes := []))
    read("a.jsonl", '"a"\n\n \n"b"\n', notes=notes)
    read("a.json", '{"system": "s", "data": ["a"]}', notes=notes)
    assert fields(read("a.xlsx", xlsx([["About"]], TABLE), HINT, notes)) == ROWS
    assert notes == [
        "a.csv: not UTF-8, so read as cp1252, which gives `Café journée`; if that is wrong, set environment.encoding",
        "a.csv line 1: skipped 2 title lines above the header in line 4",
        "a.csv line 3: skipped 2 blank rows",
        "a.csv line 7: skipped 1 repeated header row",
        "a.jsonl line 2: skipped 2 blank lines",
        "a.json: skipped 1 key beside `data`: `system`",
        "a.xlsx: read the sheet `S2` and skipped 1 sheet without the columns: `S1`",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": oops}\n"b"', "line 1: not valid JSON: Expecting value (column 7)"),
        ("a.jsonl", '[{"role": "user"}]\n"b"', "line 1: a row must be an object or a string, not list"),
        ("a.jsonl", '"a"\n{"a": "\\ud83d"}\n"b"', "line 2: the text holds half of a surrogate pair"),
        ("a.jsonl", '{"a": {"k": 1, "k": 2}}\n"b"', "line 1: two keys are named `k`"),
        ("a.jsonl", '{"a": 1, "a ": 2}\n"b"', "line 1: two keys are named `a`"),
        ("a.jsonl", '{"a": 1e999}\n"b"', "line 1: 1e999 is not a number"),
        ("a.jsonl", '"a"\n' + "[" * 10**5 + '\n"b"', "line 2: not valid JSON: Nested too deeply"),
        ("a.jsonl", b'"caf\xc3\xa9"\n"caf\xc3"\n"b"', "line 2: this is not text"),
        ("a.json", '[\n{"a": NaN},\n"b"]', "line 2: NaN is not a number"),
        ("a.txt", b"caf\xe9\ncaf\xc3\xa9", "line 1: this is not text"),
        ("a.csv", b"a,b\n\xff,1\n" + b"1,2\n" * 20000 + b"\xc3\xa9,1", "line 2: this is not text"),
        ("a.csv", 'a,b\n"1\n2",3\n4,5,6\n7,8', "line 4: 3 values under 2 column names"),
        ("a.csv", "a,b\n1\0,2\n7,8", "line 2: this is not text"),
        ("a.csv", "a,b\n1,2\n3\n7,8", "line 3: 1 value under 2 column names"),
        ("a.csv", "a,,b\n1,2,3\n7,,8", "line 2: '2' stands under no column name"),
        ("a.csv", 'a,b\n"1" 2,3\n7,8', "line 2: a quote is not closed properly"),
        ("a.xlsx", xlsx([["a", "b"], [1, 2, 3], [7, 8]]), "row 2: '3' stands under no column name"),
        ("a.xlsx", xlsx([["a", "b"], [1, "=A2"], [7, 8]]), "row 2: cell B2 holds a formula with no saved result"),
        ("a.xlsx", xlsx([["a", "b"], [1, 2], [3], [7, 8]], merge="B2:B3"), "row 3: a cell is merged with row 2"),
        ("a.parquet", parquet({"a": [b"\x89PNG", None]}), "row 1: `a` holds binary data"),
        ("a.parquet", parquet({"a": [[{"bytes": b"ID3", "path": "a.mp3"}], []]}), "row 1: `a` holds binary data"),
        ("a.parquet", parquet({"a": [float("nan"), 1.0]}), "row 1: `a` holds NaN"),
        ("a.bson", bson.encode({"a": b"1"}) + bson.encode({"a": 1}), "row 1: a field holds binary data"),
    ],
    ids=short_id,
)
def test_a_bad_row_does_not_stop_the_next(read, name, content, message):
    records = read(name, content, encoding="utf-8")
    (bad,) = [record for record in records if record.fault]
    assert f"{bad.where}: {bad.fault}".startswith(f"{name} {message}")
    assert (bad.fields, records[-1].fault) == ({}, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xls", "", ": Flash reads .jsonl"),
        *((name, "", ": the file has no rows") for name in ("a.csv", "a.tsv", "a.json", "a.txt", "a.bson")),
        ("a.csv", "input,output\n,\n", ": the file has no rows"),
        ("a.json", '{"data": []}', ": the file has no rows"),
        ("a.xlsx", xlsx(), ": the file has no rows"),
        ("a.csv", "a,b, a\n1,2,3", " line 1: two columns are named `a`"),
        ("a.csv", 'a,b\n"1,2\n3,4\n', " line 2: a quote is not closed"),
        ("a.csv", xlsx(TABLE), ": its encoding cannot be told"),
        ("a.tsv", 'a\tb\n"1\t2\n3"\t4\n', " line 2: a quote opens here and closes on a later line"),
        ("a.json", '[\n"a",\n {"b" 1}]', " line 3: not valid JSON: Expecting ':' delimiter (column 7)"),
        ("a.json", '// Mine\n[\n"a"\n]', " line 1: not valid JSON"),
        ("a.json", '[\n"a",\n"b"', " line 3: not valid JSON: The file ends too early"),
        ("a.json", '[\n"a"]\n["b"]', " line 3: not valid JSON: Extra data"),
        ("a.json", b'[\n"\xc3\xa9",\n"\xe9"]', " line 3: this is not text"),
        ("a.json", '{"data": ["a"], "data": ["b"]}', " line 1: two keys are named `data`"),
        ("a.json", '{"input": {"0": "a"}, "output": {"0": "b"}}', ": expected a list of rows"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", " line 1: this is a Git LFS pointer"),
        ("a.csv", "\n<!DOCTYPE html>\n<html>", " line 1: this is an HTML page"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], ": the gzip file is cut off"),
        ("a.parquet", parquet(ROWS)[:-9], ": not a readable Parquet file"),
        ("a.parquet", parquet({"a": [1], "a ": [2]}), ": two columns are named `a`"),
        ("a.xlsx", CSV, ": not a readable workbook"),
        ("a.xlsx", xlsx(TABLE, TABLE), ": several sheets hold data (`S1`, `S2`)"),
        ("a.bson", (bson.encode({"a": 1}) * 2)[:-2], " row 2: not valid BSON"),
    ],
    ids=short_id,
)
def test_a_fault_that_ends_the_file(read, name, content, message):
    with pytest.raises(LocatedError, match=re.escape(name + message)):
        read(name, content, HINT)


def test_a_missing_file_goes_by_its_given_name(tmp_path):
    with pytest.raises(LocatedError, match="my data: cannot be read"):
        list(read_records(tmp_path / "a.csv", "my data"))


def test_bson_without_pymongo(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "bson", None)
    with pytest.raises(LocatedError, match="pip install pymongo"):
        read("a.bson", b"")


def test_typed_cells_give_the_same_text(read):
    row = {
        "7": 7,
        "0.25": 0.25,
        "true": True,
        "1.5": Decimal("1.5"),
        "2024-01-02": date(2024, 1, 2),
        "2024-01-03": datetime(2024, 1, 3),
        "2024-01-02T03:04:00": datetime(2024, 1, 2, 3, 4),
        "03:04:00": time(3, 4),
        "30:05:00": timedelta(hours=30, minutes=5),
    }
    names = [f"as {text}" for text in row]
    sheet = xlsx([names, list(row.values())])
    table = parquet([dict(zip(names, row.values(), strict=True))])
    for (record,) in (read("a.xlsx", sheet), read("a.parquet", table)):
        assert [value if isinstance(value, str) else json.dumps(value) for value in record.fields.values()] == list(row)


def test_parquet_gives_back_nested_values_as_they_were_written(read):
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": [1, None]}}]}, {"calls": None}]
    assert fields(read("a.parquet", parquet(rows))) == rows
    columns = {
        "map": pa.array([[("k", 0.1)]], pa.map_(pa.string(), pa.float32())),
        "category": pa.array(["a"]).dictionary_encode(),
        "json": pa.array(['{"k": null}'], pa.json_()),
    }
    assert fields(read("a.parquet", parquet(columns))) == [{"map": {"k": 0.1}, "category": "a", "json": {"k": None}}]


@pytest.mark.parametrize("chunk", [1, 2, 3, 5, 7, 64])
def test_json_reads_the_same_wherever_the_buffer_ends(read, monkeypatch, chunk):
    monkeypatch.setattr(json_file, "_CHUNK", chunk)
    rows = [{"a": "😀\\" * size, "b": [-1.5e-7, False, None]} for size in range(20)]
    records = read("a.json", json.dumps({"size": 12345.678, "data": rows}, indent=1))
    assert fields(records) == rows
    assert [record.where.line for record in records] == list(range(4, 164, 8))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"a": "%s"}\n', ""),
        ("a.json", '{"data": [', '{"a": "%s"},', '"z"]}'),
        ("a.json", "", '{"a": "%s"}', ""),
        ("a.csv", "a,b\n", "%s,1\n", ""),
    ],
)
def test_a_big_file_is_not_held_in_memory(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("x" * 10_000) * 2000 + end)
    tracemalloc.start()
    try:
        assert sum(not record.fault for record in read_records(tmp_path / name)) >= 2000
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


cells = st.text("ab7 é€,;|\t\n\"'\\{[", max_size=8).map(str.strip)


@given(
    table=st.integers(2, 4).flatmap(
        lambda width: st.lists(st.lists(cells, min_size=width, max_size=width).filter(any), min_size=1, max_size=6)
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["My data"]], [["My data", "", ""], []]]),
    padding=st.sampled_from([[], ["", ""]]),
    gzipped=st.booleans(),
    columns=st.sampled_from([(), HINT]),
)
def test_any_table_reads_the_same_in_every_format(
    read, table, encoding, line_end, quoting, title, padding, gzipped, columns
):
    if title and not all(map(all, table)):
        columns = HINT  # By shape alone, a title over mostly empty cells could be the header of one column.
    names = ["input", "output", "Notes", "my id"][: len(table[0])]
    rows = [dict(zip(names, row, strict=True)) for row in table]
    sheet = [*title, *(row + padding for row in (names, *table))]
    texts = [
        ("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)),
        ("a.json", json.dumps(rows, ensure_ascii=False)),
        ("a.json", json.dumps({"data": rows}, indent=2)),
        *(("a.csv", delimited(sheet, delimiter=mark, quoting=quoting, lineterminator="\n")) for mark in ",;|"),
        ("a.tsv", delimited(sheet, delimiter="\t", quoting=quoting, lineterminator="\n")),
    ]
    files = [("a.xlsx", xlsx(sheet)), ("a.parquet", parquet(rows)), ("a.bson", b"".join(map(bson.encode, rows)))]
    for name, text in texts:
        data = text.replace("\n", line_end).encode(encoding)
        files.append((f"{name}.gz", gzip.compress(data)) if gzipped else (name, data))
    stated = encoding if encoding == "cp1252" else None  # Random characters are no language.
    for name, content in files:
        try:
            assert fields(read(name, content, columns, encoding=stated)) == rows, name
        except LocatedError as error:
            assert "one row or several" in error.cause


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("banking77/train.csv", 10003),
        ("banking77/test.csv", 3080),
        ("gsm8k/train.jsonl", 7473),
        ("gsm8k/test.jsonl", 1319),
        ("glaive/glaive_toolcall_en_demo.json", 300),
    ],
)
def test_public_data_reads_whole(public_data, name, count):
    assert len(fields(list(read_records(public_data / name)))) == count


def test_is_data_file():
    assert all(is_data_file(Path(name)) for name in ("a.JSONL", "a.b.tsv.gz", "a.xlsx"))
    assert not any(is_data_file(Path(name)) for name in ("a.py", "a.gz", "a.tar.gz", "a.parquet.gz", "csv"))


def test_importing_needs_only_the_standard_library():
    code = "import flash.data.readers, flash.common.text"
    subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=ROOT, check=True)


def test_read_text(tmp_path):
    path = tmp_path / "spec.toml"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        path.write_bytes("a\r\nOrder at the “café” on the corner\r".encode(encoding))
        assert read_text(path, "spec") == "a\nOrder at the “café” on the corner\n"
    path.write_bytes("a\nb".encode("utf-16")[:-1])
    with pytest.raises(InputError, match="spec line 2: this is not text"):
        read_text(path, "spec")
    path.write_bytes(b"a\n\x81")
    with pytest.raises(InputError, match="spec: its encoding cannot be told"):
        read_text(path, "spec")
